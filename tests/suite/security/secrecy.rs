//! Secrets stay out of help, logs and children's command lines, and ports stay on loopback.

use std::fs;
use std::net::Ipv4Addr;

use flotilla_tests::{
    COMPLETIONS, Checkpoint, Cluster, MODEL, Process, Reply, Server, eventually, flotilla, run, serve,
};
use serde_json::json;

use super::{SECRET, peers::assert_refuses_bare_calls};

fn proc_file(process: Process, name: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{}/{name}", process.id())).unwrap()).into_owned()
}

/// The addresses and ports on which this process of ours listens.
fn listening(process: Process) -> Vec<(Ipv4Addr, u16)> {
    const LISTEN: &str = "0A";
    let descriptors = fs::read_dir(format!("/proc/{}/fd", process.id())).unwrap();
    let own: Vec<_> = descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok()).collect();
    let table = proc_file(process, "net/tcp");
    let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let rows = rows.filter(|row| row[3] == LISTEN && own.contains(&format!("socket:[{}]", row[9]).into()));
    let parse = |(address, port)| {
        (u32::from_str_radix(address, 16).unwrap().to_ne_bytes().into(), u16::from_str_radix(port, 16).unwrap())
    };
    rows.map(|row| parse(row[1].split_once(':').unwrap())).collect()
}

#[tokio::test]
async fn help_shows_no_secret_from_the_environment() {
    for command in ["serve", "router", "coordinator", "worker", "status", "model add", "chat", "bench"] {
        let secrets = ["API_KEY", "CLUSTER_SECRET", "ETCD_PASSWORD"].map(|name| (format!("FLOTILLA_{name}"), SECRET));
        let help = run(flotilla(&format!("{command} --help")).envs(secrets), "").await.success();
        assert!((help.contains("--api-key") || help.contains("--cluster-secret")) && !help.contains(SECRET), "{help}");
    }
}

#[tokio::test]
async fn serve_keeps_to_loopback_and_guards_its_own_ports_with_a_secret_that_it_shows_nobody() {
    let checkpoint = Checkpoint::of("llama");
    let server = Server::launch(serve(checkpoint.path(), "--pp 2 --api-key sk-right").env("RUST_LOG", "trace")).await;
    for (key, status) in [("sk-right", 200), ("sk-wrong", 401)] {
        let request = server.request_with(COMPLETIONS, json!({"prompt": [1, 2], "max_tokens": 1}));
        assert_eq!(Reply::to(request.bearer_auth(key)).await.status, status);
    }

    let ports: Vec<_> =
        server.workers.iter().chain([&server.process]).flat_map(|&process| listening(process)).collect();
    assert!(ports.iter().all(|(address, _)| address.is_loopback()), "{ports:?}");
    let urls = ports.iter().map(|(address, port)| format!("http://{address}:{port}"));
    let inner: Vec<_> =
        urls.filter(|url| *url != server.url && *url != format!("http://{}", server.grpc_address)).collect();
    assert_eq!(inner.len(), 3, "a coordinator and two workers: {ports:?}");
    for url in inner {
        assert_refuses_bare_calls(&url, "cluster secret").await;
    }

    let environment = proc_file(server.workers[0], "environ");
    let secret = environment.split('\0').find_map(|it| it.strip_prefix("FLOTILLA_CLUSTER_SECRET=")).unwrap();
    for text in [server.log(), proc_file(server.workers[0], "cmdline")] {
        assert_eq!([secret, "sk-right", "sk-wrong"].map(|secret| text.contains(secret)), [false; 3]);
    }
}

#[tokio::test]
async fn a_workers_children_get_its_secrets_but_not_on_their_command_lines() {
    let mut cluster = Cluster::new().await;
    let secrets = format!("--cluster-secret {SECRET} --etcd-user flotilla --etcd-password={SECRET} --log-level trace");
    let parent = cluster.add_worker(&format!("--device cpu,cpu {secrets}")).await;
    cluster.add_coordinator(&format!("--arrival-wait 10ms {secrets}")).await;
    cluster.add_model(MODEL, &Checkpoint::of("llama"), "--pp 2 --wait").await;
    let children = cluster.node(&parent).process.children();
    assert_eq!(children.len(), 2);

    let line = proc_file(children[0], "cmdline");
    cluster.operate(&format!("restart worker {parent}-0")).await.success();
    eventually("a child has restarted", async || proc_file(children[0], "cmdline").len() > line.len()).await;
    for child in children {
        let line = proc_file(child, "cmdline");
        assert!(line.contains("--etcd-user") && !line.contains(SECRET), "{line}");
        assert_eq!(proc_file(child, "environ").matches(SECRET).count(), 2);
    }
    assert!(![&parent, "coordinator-1"].iter().any(|name| cluster.node(name).log().contains(SECRET)));
}
