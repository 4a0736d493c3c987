//! API keys, on HTTP and gRPC.

use flotilla_proto::v1::{self, inference_client::InferenceClient};
use flotilla_tests::{Api, CHAT, COMPLETIONS, Cluster, MODEL, Reply, Server, assert_names, eventually, flotilla, run};
use reqwest::{Client, Method};
use serde_json::json;
use tonic::{Code, Request};

use super::{files::Files, grpcurl};

const METHODS: [&str; 8] =
    ["Chat", "ChatStream", "Complete", "CompleteStream", "ListModels", "GetModel", "Tokenize", "Detokenize"];

async fn ask(api: &Api, method: Method, path: &str, authorization: Option<&str>) -> Reply {
    let client = Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    let request = client.request(method, format!("{}{path}", api.url));
    Reply::to(authorization.into_iter().fold(request, |request, it| request.header("authorization", it))).await
}

async fn admits(api: &Api, key: &str) -> bool {
    match ask(api, Method::GET, "/v1/models", Some(&format!("Bearer {key}"))).await.status {
        200 => true,
        401 => false,
        status => panic!("/v1/models answered {status}"),
    }
}

async fn list_by_grpc(server: &Server, key: &str) -> Result<usize, Code> {
    let mut client = InferenceClient::connect(format!("http://{}", server.grpc_address)).await.unwrap();
    let mut request = Request::new(v1::ListModelsRequest::default());
    request.metadata_mut().insert("authorization", format!("Bearer {key}").parse().unwrap());
    client.list_models(request).await.map(|reply| reply.into_inner().models.len()).map_err(|status| status.code())
}

#[tokio::test]
async fn every_http_route_but_the_probes_needs_a_key() {
    let server = Server::of("qwen2", "--api-key sk-first --api-key sk-second").await;
    let posts = [CHAT, COMPLETIONS, "/tokenize", "/detokenize", "/v1/embeddings"].map(|path| (Method::POST, path));
    let gets = ["/v1/models", "/v1/models/test-model", "/status", "/health/x", "/page/%2e%2e%2fstatus/x"];
    for (method, path) in posts.into_iter().chain(gets.map(|path| (Method::GET, path))) {
        for header in [None, Some("Bearer"), Some("Basic sk-first"), Some("sk-first")] {
            ask(&server, method.clone(), path, header).await.assert_error(401, &["Authorization: Bearer"]);
        }
        for key in ["sk-wrong", "sk-firs", "sk-firstt", "SK-FIRST"] {
            let reply = ask(&server, method.clone(), path, Some(&format!("Bearer {key}"))).await;
            reply.assert_error(401, &["incorrect"]);
            assert!(reply.text.contains(r#""code":"invalid_api_key""#) && !reply.text.contains(key), "{}", reply.text);
            assert_eq!(reply.headers["www-authenticate"], "Bearer");
        }
    }
    let large = Reply::to(server.request(COMPLETIONS).body(vec![b' '; 4 << 20])).await;
    large.assert_error(401, &["API key"]);
    for path in ["/health", "/ready", "/metrics"] {
        assert_eq!(server.get(path).await.status, 200, "{path}");
    }
    assert_eq!(ask(&server, Method::OPTIONS, CHAT, None).await.status, 200, "a browser's preflight has no key");

    for header in ["Bearer sk-first", "bearer  sk-second"] {
        let request = server.request_with(COMPLETIONS, json!({"prompt": "Hi", "max_tokens": 3, "ignore_eos": true}));
        assert_eq!(Reply::to(request.header("authorization", header)).await.ok()["usage"]["completion_tokens"], 3);
    }
    let chat =
        async |key| run(&mut flotilla(&format!("chat --url {} -q Hi --max-tokens 1 {key}", server.url)), "").await;
    assert_names(&chat("").await.failure(), &["401", "--api-key"]);
    chat("--api-key sk-first").await.success();
}

#[tokio::test]
async fn every_grpc_method_but_health_needs_a_key_and_no_key_reaches_the_cluster() {
    let server = Server::of("qwen2", "--api-key sk-right").await;
    let address = &server.grpc_address;
    let client = Client::builder().no_proxy().tls_certs_only([]).http2_prior_knowledge().build().unwrap();
    let status_of = async |path: &str, key: Option<&str>| {
        let request = client.post(format!("http://{address}/{path}")).header("content-type", "application/grpc");
        let reply = Reply::to(key.into_iter().fold(request.body(vec![0; 5]), |it, key| it.bearer_auth(key))).await;
        reply.headers.get("grpc-status").map_or(Code::Ok, |code| Code::from_bytes(code.as_bytes()))
    };
    let reflection = ["v1", "v1alpha"].map(|it| format!("grpc.reflection.{it}.ServerReflection/ServerReflectionInfo"));
    for path in METHODS.map(|method| format!("flotilla.v1.Inference/{method}")).iter().chain(&reflection) {
        assert_eq!(status_of(path, None).await, Code::Unauthenticated, "{path}");
        assert_eq!(status_of(path, Some("sk-wrong")).await, Code::Unauthenticated, "{path}");
        assert!(matches!(status_of(path, Some("sk-right")).await, Code::Ok | Code::InvalidArgument), "{path}");
    }
    assert_eq!(status_of("grpc.health.v1.Health/Check", None).await, Code::Ok);
    for path in ["flotilla.internal.Coordinator/Watch", "flotilla.internal.Worker/Fetch", "etcdserverpb.KV/Txn"] {
        assert_eq!(status_of(path, Some("sk-right")).await, Code::Unimplemented, "{path}");
    }
    for method in [Method::POST, Method::PUT, Method::DELETE] {
        for path in ["/v1/models", "/v1/models/test-model", "/status"] {
            assert_eq!(ask(&server, method.clone(), path, Some("Bearer sk-right")).await.status, 405, "{path}");
        }
    }

    let request =
        json!({"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "options": {"max_tokens": 2}});
    let (key, method) = ("authorization: Bearer sk-right", "flotilla.v1.Inference/Chat");
    let answer = grpcurl(&["-plaintext", "-H", key, "-d", &request.to_string(), address, method]).await.success();
    assert_names(&answer, &["choices", "usage"]);
}

#[tokio::test]
async fn a_file_of_keys_follows_a_secret_and_outlives_a_bad_edit() {
    let files = Files::new();
    files.mount(&[("keys", "web: sk-old\n")]);
    let server = Server::of("qwen2", &format!("--api-keys-file {}", files.path("mount/keys"))).await;
    assert!(admits(&server, "sk-old").await && !admits(&server, "sk-new").await);

    files.mount(&[("keys", "web: sk-new\n")]);
    eventually("the new key works", async || admits(&server, "sk-new").await).await;
    assert!(!admits(&server, "sk-old").await);
    assert_eq!(list_by_grpc(&server, "sk-new").await, Ok(1));
    assert_eq!(list_by_grpc(&server, "sk-old").await, Err(Code::Unauthenticated));

    files.mount(&[("keys", "web: sk-third\nsk-nameless\n")]);
    eventually("the bad file is reported", async || server.log().contains("line 2")).await;
    assert!(admits(&server, "sk-new").await && !admits(&server, "sk-third").await);

    files.write("mount/keys", "# nobody\n");
    eventually("the last key is withdrawn", async || !admits(&server, "sk-new").await).await;
    assert!(!server.log().contains("sk-"), "{}", server.log());
}

#[tokio::test]
async fn a_router_follows_a_folder_of_keys() {
    let (files, mut cluster) = (Files::new(), Cluster::unstarted().await);
    files.mount(&[("web", "sk-web\n"), ("batch", "sk-batch")]);
    cluster.add_router(&format!("--api-keys-file {}", files.path("mount"))).await;
    assert!(admits(&cluster, "sk-web").await && admits(&cluster, "sk-batch").await && !admits(&cluster, "web").await);

    files.mount(&[("web", "sk-web\n")]);
    eventually("the key is withdrawn", async || !admits(&cluster, "sk-batch").await).await;
    assert!(admits(&cluster, "sk-web").await);
}
