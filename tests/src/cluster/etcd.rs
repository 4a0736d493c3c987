//! A one-member etcd that keeps its address when it is stopped or wiped.

use std::fs::{self, File};
use std::net::{IpAddr, TcpListener};
use std::path::PathBuf;
use std::process::Stdio;

use tempfile::TempDir;
use tokio::process::Child;

use crate::process::supervised;
use crate::{Api, Process, eventually};

pub struct Etcd {
    pub url: String,
    peer_url: String,
    /// Without TLS, whatever `url` has.
    health_url: String,
    flags: String,
    log: PathBuf,
    child: Option<Child>,
    data: TempDir,
}

impl Etcd {
    /// `address` is the cluster's own, so no other test takes these ports while etcd is down.
    pub(super) fn new(address: IpAddr, log: PathBuf) -> Self {
        let listeners = [(); 3].map(|()| TcpListener::bind((address, 0)).unwrap());
        let [url, peer_url, health_url] =
            listeners.map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        Self { url, peer_url, health_url, flags: String::new(), log, child: None, data: data_folder() }
    }

    /// From its next start it speaks only TLS to clients. `flags` are etcd's own, and name its certificates.
    pub fn require_tls(&mut self, flags: &str) {
        self.url = self.url.replace("http://", "https://");
        self.flags = flags.to_owned();
    }

    /// Runs it until it answers.
    pub async fn start(&mut self) {
        assert!(self.child.is_none(), "etcd is running");
        let mut command = supervised("etcd");
        command.arg("--data-dir").arg(self.data.path().join("etcd"));
        command.args(["--listen-client-urls", &self.url, "--advertise-client-urls", &self.url]);
        command.args(["--listen-peer-urls", &self.peer_url, "--initial-advertise-peer-urls", &self.peer_url]);
        command.args(["--initial-cluster", &format!("default={}", self.peer_url)]);
        command.args(["--listen-metrics-urls", &self.health_url]).args(self.flags.split_whitespace());
        // A lone member still waits for one election before it serves.
        command.args(["--heartbeat-interval", "20", "--election-timeout", "200"]);
        let log = File::options().create(true).append(true).open(&self.log).unwrap();
        let spawned = command.stdout(Stdio::null()).stderr(log).kill_on_drop(true).spawn();
        let child = self.child.insert(spawned.expect("cannot run etcd; put it on PATH, or use scripts/test"));

        let api = Api::at(&self.health_url);
        eventually("etcd answers", async || {
            assert!(child.try_wait().unwrap().is_none(), "etcd ended:\n{}", fs::read_to_string(&self.log).unwrap());
            api.answers("/health").await
        })
        .await;
    }

    /// What `etcdctl` prints.
    pub async fn control(&self, arguments: &[&str]) -> String {
        let mut command = tokio::process::Command::new("etcdctl");
        crate::run(command.args(["--endpoints", &self.url]).args(arguments).env("NO_PROXY", "*"), "").await.success()
    }

    pub fn process(&self) -> Process {
        self.child.as_ref().and_then(Child::id).and_then(Process::with_id).expect("etcd is running")
    }

    pub async fn kill(&mut self) {
        self.child.take().expect("etcd is running").kill().await.unwrap();
    }

    /// Kills it and deletes all that it knew.
    pub async fn wipe(&mut self) {
        self.kill().await;
        self.data = data_folder();
    }
}

fn data_folder() -> TempDir {
    TempDir::with_prefix("flotilla-etcd-").unwrap()
}
