//! The cluster secret and mutual TLS, on the ports of coordinators and workers.

use std::net::SocketAddr;

use flotilla_proto::internal::{
    FetchRequest, GenerateRequest, WatchRequest, coordinator_client::CoordinatorClient, worker_client::WorkerClient,
};
use flotilla_tests::{Api, Checkpoint, Cluster, MODEL, assert_names, eventually};
use futures::stream;
use reqwest::Identity;
use tonic::{Code, Response, Status, Streaming, transport::Channel};

use super::{SECRET, files::Files, trusting};

/// What the coordinator's two calls and the worker's two say to a caller that shows nothing.
async fn bare_calls(url: &str) -> [Option<Status>; 4] {
    let channel = Channel::from_shared(url.to_owned()).unwrap().connect().await.unwrap();
    let (mut coordinator, mut worker) = (CoordinatorClient::new(channel.clone()), WorkerClient::new(channel));
    [
        failure(coordinator.watch(WatchRequest::default()).await).await,
        failure(coordinator.generate(GenerateRequest::default()).await).await,
        failure(worker.control(stream::empty()).await).await,
        worker.fetch(FetchRequest::default()).await.err(),
    ]
}

async fn failure<T>(call: Result<Response<Streaming<T>>, Status>) -> Option<Status> {
    async { call?.into_inner().message().await }.await.err()
}

/// The port's own two calls are refused for this cause. It does not have the other two.
pub async fn assert_refuses_bare_calls(url: &str, cause: &str) {
    let statuses = bare_calls(url).await.map(|status| status.expect("a call was accepted"));
    let refusals: Vec<_> = statuses.iter().filter(|status| status.code() != Code::Unimplemented).collect();
    assert_eq!(refusals.len(), 2, "{statuses:?}");
    for status in refusals {
        assert_eq!(status.code(), Code::Unauthenticated, "{status}");
        assert_names(status.message(), &[cause]);
    }
}

async fn assert_open_to_probes(api: &Api) {
    api.await_ready().await;
    assert_eq!([api.get("/health").await.status, api.get("/metrics").await.status], [200; 2]);
}

/// Every kind of connection: router to coordinator, coordinator to worker, and worker to worker.
async fn serving(cluster: &mut Cluster, flags: &str) {
    cluster.add_router(flags).await;
    cluster.add_workers(2, flags).await;
    cluster.add_coordinator(&format!("--arrival-wait 10ms {flags}")).await;
    cluster.add_model(MODEL, &Checkpoint::of("llama"), "--tp 2").await;
    cluster.await_ready().await;
    cluster.assert_answers_of("llama").await;
}

/// What `status` learns of the workers, which takes a call to their coordinator, and what it logs.
async fn phase_seen(cluster: &Cluster, flags: &str) -> (String, String) {
    let finished = cluster.operate(&format!("status --json {flags}")).await;
    let log = finished.stderr.clone();
    let status: serde_json::Value = serde_json::from_str(&finished.success()).unwrap();
    (status["replicas"][0]["ranks"][0]["phase"].as_str().unwrap().to_owned(), log)
}

async fn await_accepted(cluster: &Cluster, flags: &str) {
    eventually("status hears the coordinator", async || phase_seen(cluster, flags).await.0 == "serving").await;
}

async fn await_refused(cluster: &Cluster, flags: &str, cause: &str) {
    eventually(&format!("status is refused for {cause:?}"), async || {
        let (phase, log) = phase_seen(cluster, flags).await;
        assert_eq!(phase, "unknown", "{flags}");
        log.contains(cause)
    })
    .await;
}

async fn await_log(cluster: &Cluster, node: &str, text: &str) {
    eventually(&format!("{node} logs {text:?}"), async || cluster.node(node).log().contains(text)).await;
}

#[tokio::test]
async fn only_holders_of_the_secret_get_in_and_it_can_change_under_a_running_cluster() {
    const NEXT: &str = "the-next-secret-of-this-cluster";
    let (files, mut cluster) = (Files::new(), Cluster::new().await);
    files.mount(&[("secret", &format!("{SECRET}\n"))]);
    serving(&mut cluster, &format!("--cluster-secret-file {}", files.path("mount/secret"))).await;
    for node in ["coordinator-1", "worker-1", "worker-2"].map(|name| cluster.node(name)) {
        assert_refuses_bare_calls(&node.url, "--cluster-secret").await;
        assert_open_to_probes(node).await;
    }
    let [old, new] = [SECRET, NEXT].map(|secret| format!("--cluster-secret {secret}"));
    await_accepted(&cluster, &old).await;
    await_refused(&cluster, "", "needs the cluster secret").await;
    await_refused(&cluster, &new, "another cluster secret").await;

    for (flags, cause) in [("", "needs the cluster secret"), (&new, "another cluster secret")] {
        let router = cluster.add_router(flags).await;
        await_log(&cluster, &router, cause).await;
        assert!(!cluster.node(&router).is_ready().await);
    }
    files.mount(&[("secret", &format!("{SECRET}\n{NEXT}\n"))]);
    cluster.node("router-3").await_ready().await;
    await_accepted(&cluster, &old).await;
    files.mount(&[("secret", NEXT)]);
    eventually("the old secret is refused", async || phase_seen(&cluster, &old).await.1.contains("another")).await;
    cluster.assert_answers_of("llama").await;
}

#[tokio::test]
async fn a_worker_with_another_secret_or_none_gets_no_shard() {
    let mut cluster = Cluster::new().await;
    cluster.add_worker("--pool wrong --cluster-secret the-secret-of-another-cluster").await;
    cluster.add_worker("--pool none").await;
    cluster.add_coordinator(&format!("--arrival-wait 10ms --cluster-secret {SECRET}")).await;
    for pool in ["wrong", "none"] {
        cluster.add_model(pool, &Checkpoint::of("llama"), &format!("--pool {pool}")).await;
    }
    eventually("status gives both causes", async || {
        let status = cluster.operate("status").await.success();
        status.contains("another cluster secret") && status.contains("has no cluster secret")
    })
    .await;
    assert_eq!(["worker-1", "worker-2"].map(|name| cluster.node(name).shard_loads()), [0; 2]);
}

#[tokio::test]
async fn mutual_tls_takes_only_certificates_with_the_clusters_authority_and_name() {
    let (files, mut cluster) = (Files::with_authorities().await, Cluster::new().await);
    files.issue("role", "ca", "DNS:flotilla").await;
    files.issue("forged", "other-ca", "DNS:flotilla").await;
    files.issue("neighbour", "ca", "DNS:neighbour").await;
    files.write("both.crt", &(files.read("ca.crt") + &files.read("other-ca.crt")));
    let flags = |own: &str, authorities: &str| {
        let (own, authorities) = (files.path(own), files.path(authorities));
        format!(
            "--cluster-tls-cert-file {own}.crt --cluster-tls-key-file {own}.key --cluster-tls-ca-file {authorities}.crt"
        )
    };
    let secret = format!("--cluster-secret {SECRET}");
    let right = format!("{} {secret}", flags("role", "ca"));
    serving(&mut cluster, &right).await;

    for node in ["coordinator-1", "worker-1", "worker-2"].map(|name| cluster.node(name)) {
        assert_refuses_bare_calls(&node.url, "--cluster-tls-cert-file").await;
        assert_open_to_probes(node).await;
        let address: SocketAddr = node.url.strip_prefix("http://").unwrap().parse().unwrap();
        for own in [Some("role"), Some("forged"), Some("neighbour"), None] {
            let pem = own.map(|own| files.read(&format!("{own}.crt")) + &files.read(&format!("{own}.key")));
            let client = trusting(&files.path("ca.crt")).resolve("flotilla", address);
            let client =
                pem.iter().fold(client, |client, pem| client.identity(Identity::from_pem(pem.as_bytes()).unwrap()));
            let reply = client.build().unwrap().get(format!("https://flotilla:{}/health", address.port())).send().await;
            assert_eq!(reply.is_ok(), own == Some("role"), "{own:?}: {reply:?}");
        }
    }
    await_accepted(&cluster, &right).await;
    await_refused(&cluster, &secret, "needs mutual TLS").await;
    await_refused(&cluster, &flags("role", "ca"), "needs the cluster secret").await;
    await_refused(&cluster, &format!("{} {secret}", flags("forged", "both")), "UnknownCA").await;
    // In these two it is the caller that refuses the coordinator's certificate.
    await_refused(&cluster, &format!("{} {secret}", flags("forged", "other-ca")), "UnknownIssuer").await;
    let neighbour = format!("{} {secret} --cluster-tls-name neighbour", flags("neighbour", "ca"));
    await_refused(&cluster, &neighbour, "not valid for name").await;

    for own in ["forged", "neighbour"] {
        let complaint = cluster.operate(&format!("coordinator {}", flags(own, "ca"))).await.failure();
        assert_names(&complaint, &[&format!("{own}.crt"), "ca.crt", "--cluster-tls-name"]);
    }
}
