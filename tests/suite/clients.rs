//! Other people's clients. `scripts/test` installs them, and without them these tests fail.

use flotilla_tests::{CHAT, MODEL, Reference, Reply, Server, assert_names, run};
use serde_json::{Value, json};
use tokio::process::Command;

#[tokio::test]
async fn the_openai_python_client_works() {
    let case = Reference::of("qwen2").case("chat");
    let server = Server::of("qwen2", "").await;
    let recorded = json!({
        "model": MODEL,
        "messages": case.messages,
        "prompt": case.prompt_text,
        "text": case.greedy_text,
        "logprobs": case.greedy.iter().map(|step| step.logprob).collect::<Vec<_>>(),
    });
    let mut python = Command::new("python3");
    python.args(["-c", include_str!("openai_client.py"), &format!("{}/v1", server.url)]).env("NO_PROXY", "*");
    assert_eq!(run(&mut python, &recorded.to_string()).await.success(), "ok\n");
}

#[tokio::test]
async fn grpcurl_works_by_reflection() {
    let case = Reference::of("qwen2").case("chat");
    let server = Server::of("qwen2", "").await;
    let grpcurl = async |arguments: &str, request: &Value| {
        let mut command = Command::new("grpcurl");
        command.args(["-plaintext", "-d", "@", &server.grpc_address]).args(arguments.split(' '));
        run(&mut command, &request.to_string()).await
    };
    let call = async |method: &str, request: &Value| -> Vec<Value> {
        let output = grpcurl(method, request).await.success();
        serde_json::Deserializer::from_str(&output).into_iter().map(Result::unwrap).collect()
    };

    let services = grpcurl("list", &json!({})).await.success();
    assert_names(&services, &["flotilla.v1.Inference", "grpc.health.v1.Health"]);
    assert!(!services.contains("internal"), "{services}");
    assert_names(&grpcurl("describe flotilla.v1.Inference", &json!({})).await.success(), &["ChatStream"]);
    for service in ["", "flotilla.v1.Inference"] {
        assert_eq!(call("grpc.health.v1.Health/Check", &json!({"service": service})).await[0]["status"], "SERVING");
    }

    let chat = json!({"model": MODEL, "messages": case.messages, "options": {"temperature": 0, "max_tokens": 24}});
    assert_eq!(call("flotilla.v1.Inference/Chat", &chat).await[0]["choices"][0]["text"], case.greedy_text);
    let pieces = call("flotilla.v1.Inference/ChatStream", &chat).await;
    assert!(pieces.len() > 1);
    let text: String = pieces.iter().filter_map(|piece| piece["choices"][0]["text"].as_str()).collect();
    assert_eq!(text, case.greedy_text);

    let refused = grpcurl("flotilla.v1.Inference/Chat", &json!({"model": MODEL})).await;
    assert_names(&refused.stderr, &["InvalidArgument", "messages"]);
}

#[tokio::test]
async fn the_python_client_of_the_grpc_guide_works() {
    let block = |language: &str| {
        let (_, rest) = include_str!("../../docs/grpc.md").split_once(&format!("```{language}\n")).unwrap();
        rest.split_once("```").unwrap().0
    };
    let root = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(concat!(env!("CARGO_MANIFEST_DIR"), "/../proto"), root.path().join("proto")).unwrap();
    run(Command::new("sh").args(["-ec", block("sh")]).current_dir(&root), "").await.success();
    std::fs::write(root.path().join("client/ask.py"), block("python")).unwrap();

    let (question, key) = ("What is a flotilla?", "sk-of-the-guide");
    let server = Server::of("qwen2", &format!("--api-key {key}")).await;
    let ask = async |key: &str| {
        let mut python = Command::new("python3");
        python.args(["client/ask.py", &server.grpc_address, question]).current_dir(&root);
        run(python.env("FLOTILLA_API_KEY", key).env("no_grpc_proxy", "127.0.0.1"), "").await
    };
    let chat = json!({"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 24});
    let answer = Reply::to(server.request_with(CHAT, chat).bearer_auth(key)).await.ok();
    let (text, usage) = (answer["choices"][0]["message"]["content"].as_str().unwrap(), &answer["usage"]);
    assert!(!text.is_empty());
    let expected = format!("{text}\n[{} tokens in, {} out]\n", usage["prompt_tokens"], usage["completion_tokens"]);
    assert_eq!(ask(key).await.success(), expected);
    assert_names(&ask("another").await.failure(), &["UNAUTHENTICATED"]);
}
