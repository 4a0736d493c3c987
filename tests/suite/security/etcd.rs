//! A real etcd that asks for a client certificate and a password.

use std::time::Duration;

use flotilla_tests::{Checkpoint, Cluster, MODEL, assert_names, eventually, flotilla, run};

use super::files::Files;

const PASSWORD: &str = "the-etcd-password";

async fn enable_users(cluster: &Cluster, files: &Files) {
    let [ca, certificate, key] = ["ca.crt", "client.crt", "client.key"].map(|name| files.path(name));
    for command in [
        "user add root:unused",
        &format!("user add flotilla:{PASSWORD}"),
        "role add flotilla",
        "role grant-permission flotilla --prefix readwrite /flotilla/default/",
        "user grant-role flotilla flotilla",
        "auth enable",
    ] {
        let tls = ["--cacert", &ca, "--cert", &certificate, "--key", &key];
        cluster.etcd.control(&tls.into_iter().chain(command.split(' ')).collect::<Vec<_>>()).await;
    }
}

#[tokio::test]
async fn roles_and_commands_use_etcds_certificates_and_users_and_renew_their_tokens() {
    let (files, mut cluster) = (Files::with_authorities().await, Cluster::unstarted().await);
    files.issue("etcd", "ca", &format!("IP:{}", cluster.host.address)).await;
    files.issue("client", "ca", "DNS:client").await;
    files.issue("forged", "other-ca", "DNS:client").await;
    files.openssl("pkey -in etcd.key -pubout -out etcd.pub").await;
    files.openssl("pkey -in etcd.key -traditional -out etcd.sec1").await;
    let [ca, other_ca, etcd] = ["ca.crt", "other-ca.crt", "etcd"].map(|name| files.path(name));
    // Unlike etcd's simple tokens, these expire however much they are used.
    let tokens = format!("jwt,pub-key={etcd}.pub,priv-key={etcd}.sec1,sign-method=ES256,ttl=8s");
    cluster.etcd.require_tls(&format!(
        "--cert-file {etcd}.crt --key-file {etcd}.key --client-cert-auth --trusted-ca-file {ca} \
         --auth-token {tokens} --bcrypt-cost 4"
    ));
    cluster.etcd.start().await;
    let shown = |own| format!("--etcd-cert-file {0}.crt --etcd-key-file {0}.key", files.path(own));
    let tls = format!("--etcd-ca-file {ca} {}", shown("client"));
    let password = files.write("password", &format!("{PASSWORD}\r\n"));
    let right = format!("{tls} --etcd-user flotilla --etcd-password-file {password}");

    // One role has its user before etcd asks for any.
    cluster.add_router(&right).await;
    cluster.await_metric("flotilla_etcd_connected", 1.0).await;
    enable_users(&cluster, &files).await;
    cluster.add_worker(&right).await;
    cluster.add_coordinator(&format!("--arrival-wait 10ms {right}")).await;
    let checkpoint = Checkpoint::of("llama");
    cluster.add_model(MODEL, &checkpoint, &right).await;
    cluster.await_ready().await;
    cluster.assert_answers_of("llama").await;

    let user = format!("--etcd-user flotilla --etcd-password {PASSWORD}");
    for (flags, cause) in [
        (format!("{tls} --etcd-user flotilla --etcd-password a-wrong-password"), "--etcd-password"),
        (tls.clone(), "permission denied"),
        (format!("{right} --cluster another"), "permission denied"),
        (format!("{user} --etcd-ca-file {other_ca} {}", shown("client")), "UnknownIssuer"),
        (format!("{user} --etcd-ca-file {ca} {}", shown("forged")), "cannot reach etcd"),
        (format!("{user} --etcd-ca-file {ca}"), "cannot reach etcd"),
        (format!("{tls} --etcd-user flotilla:a-wrong-password"), "--etcd-password"),
    ] {
        let mut complaint = String::new();
        // On a busy machine etcd may be late, and that is no refusal.
        eventually("etcd answers in time", async || {
            complaint = cluster.operate(&format!("model remove {MODEL} {flags}")).await.failure();
            !complaint.contains("no answer within")
        })
        .await;
        assert_names(&complaint, &[cause]);
        assert!(!complaint.contains(PASSWORD) && !complaint.contains("a-wrong-password"), "{complaint}");
    }
    let plain = cluster.etcd.url.replace("https", "http");
    assert_names(&run(&mut flotilla(&format!("status --etcd {plain} {right}")), "").await.failure(), &["https://"]);

    // By now every role's first token has expired.
    tokio::time::sleep(Duration::from_secs(9)).await;
    let mut add = cluster.command(&format!("model add --served-model-name second --wait {user} {tls}"));
    cluster.operate(&format!("model remove {MODEL} {right}")).await.success();
    run(add.arg(checkpoint.path()), "").await.success();
    eventually("the router has it", async || cluster.get("/v1/models/second").await.status == 200).await;
    for name in ["router-1", "coordinator-1", "worker-1"] {
        let log = cluster.node(name).log();
        assert!(!log.contains("invalid auth token") && !log.contains(PASSWORD), "{name}: {log}");
    }
}
