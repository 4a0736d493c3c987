//! A cluster of real processes around a real etcd.

mod etcd;
mod network;
mod node;
mod proxy;
mod status;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::ops::Deref;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use etcd::Etcd;
pub use network::{Host, Network};
pub use node::Node;
pub use proxy::StepProxy;
use status::ReplicaStatus;
pub use status::Status;
use tempfile::TempDir;
use tokio::process::Command;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::{Api, Checkpoint, Finished, Hub, MODEL, PATIENCE, flotilla, run};

/// Heartbeats are missed on a machine that runs many more processes than it has cores.
const CLUSTERS_AT_ONCE: u32 = 2;
static TURNS: Semaphore = Semaphore::const_new(CLUSTERS_AT_ONCE as usize);
/// Each look at the status starts a process.
const STATUS_INTERVAL: Duration = Duration::from_millis(100);
const LOG_LINES_SHOWN: usize = 40;

/// Dereferences to the API of its first router. Dropping it kills its processes, and shows their logs if the test is
/// failing.
pub struct Cluster {
    pub etcd: Etcd,
    /// Where processes run unless told otherwise.
    pub host: Host,
    nodes: BTreeMap<String, Node>,
    /// By the worker behind each.
    proxies: BTreeMap<String, StepProxy>,
    environment: Vec<(&'static str, OsString)>,
    checkpoints: Vec<Checkpoint>,
    logs: TempDir,
    _turn: SemaphorePermit<'static>,
}

impl Cluster {
    /// A cluster in which nothing runs yet, not even etcd.
    pub async fn unstarted() -> Self {
        Self::with_turns(1, Host::loopback()).await
    }

    /// A cluster in which only etcd runs.
    pub async fn new() -> Self {
        Self::on(Host::loopback()).await
    }

    pub async fn on(host: Host) -> Self {
        Self::with_turns(1, host).await.with_etcd().await
    }

    /// For measurements: no other cluster runs beside this one.
    pub async fn alone() -> Self {
        Self::with_turns(CLUSTERS_AT_ONCE, Host::loopback()).await.with_etcd().await
    }

    /// A router, a coordinator and `workers` workers, with `llama` added under `options`. It is yet to serve.
    pub async fn of(workers: usize, options: &str) -> Self {
        let mut cluster = Self::new().await;
        cluster.populate(workers, options).await;
        cluster
    }

    async fn with_turns(turns: u32, host: Host) -> Self {
        let turn = TURNS.acquire_many(turns).await.unwrap();
        let logs = TempDir::with_prefix("flotilla-logs-").unwrap();
        Self {
            etcd: Etcd::new(host.address, logs.path().join("etcd.log")),
            host,
            nodes: BTreeMap::new(),
            proxies: BTreeMap::new(),
            environment: Vec::new(),
            checkpoints: Vec::new(),
            logs,
            _turn: turn,
        }
    }

    async fn with_etcd(mut self) -> Self {
        self.etcd.start().await;
        self
    }

    /// For the processes that start from now on.
    pub fn set_variable(&mut self, name: &'static str, value: &str) {
        self.environment.push((name, value.into()));
    }

    /// Points the processes that start from now on at `hub`, with `cache` as their only Hugging Face cache.
    pub fn use_hub(&mut self, hub: &Hub, cache: &Path) {
        self.environment = vec![
            ("HF_ENDPOINT", hub.endpoint.clone().into()),
            ("HF_HOME", cache.into()),
            ("HF_HUB_CACHE", cache.join("hub").into()),
            ("HF_HUB_OFFLINE", "0".into()),
            ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1".into()),
            ("NO_PROXY", "*".into()),
        ];
    }

    /// Starts a router, a coordinator and `workers` workers, and adds `llama` under `options`.
    pub async fn populate(&mut self, workers: usize, options: &str) {
        self.add_router("").await;
        self.add_coordinator("").await;
        self.add_workers(workers, "").await;
        self.add_model(MODEL, &Checkpoint::with_long_context(), options).await;
    }

    /// Like the other `add` methods, it returns the node's name, here `router-1` and so on, once its port is open.
    pub async fn add_router(&mut self, flags: &str) -> String {
        let flags = format!("--host {} --port 0 --grpc-port 0 {flags}", self.host.address);
        self.launch(self.next_name("router"), self.host.clone(), format!("router {flags}")).await
    }

    pub async fn add_coordinator(&mut self, flags: &str) -> String {
        let name = self.next_name("coordinator");
        let arguments = format!("coordinator --name {name} --listen {}:0 {flags}", self.host.address);
        self.launch(name, self.host.clone(), arguments).await
    }

    pub async fn add_worker(&mut self, flags: &str) -> String {
        self.add_worker_on(self.host.clone(), flags).await
    }

    pub async fn add_workers(&mut self, count: usize, flags: &str) -> Vec<String> {
        let mut names = Vec::new();
        for _ in 0..count {
            names.push(self.add_worker(flags).await);
        }
        names
    }

    pub async fn add_worker_on(&mut self, host: Host, flags: &str) -> String {
        let name = self.next_name("worker");
        let arguments = format!("worker --name {name} --listen {}:0 --device cpu --threads 1 {flags}", host.address);
        self.launch(name, host, arguments).await
    }

    /// A worker that coordinators reach only through the proxy.
    pub async fn add_worker_behind_proxy(&mut self) -> (String, StepProxy) {
        let proxy = StepProxy::bind(self.host.address).await;
        let name = self.add_worker(&format!("--advertise {}", proxy.address)).await;
        proxy.forward_to(&self.node(&name).url);
        self.proxies.insert(name.clone(), proxy.clone());
        (name, proxy)
    }

    /// Starts a node that has ended again, under the same name and on a new port.
    pub async fn revive(&mut self, name: &str) {
        let mut old = self.nodes.remove(name).unwrap();
        old.ended().await;
        self.launch(name.to_owned(), old.host.clone(), old.arguments.clone()).await;
        if let Some(proxy) = self.proxies.get(name) {
            proxy.forward_to(&self.node(name).url);
        }
    }

    fn next_name(&self, role: &str) -> String {
        format!("{role}-{}", self.nodes.keys().filter(|name| name.starts_with(role)).count() + 1)
    }

    async fn launch(&mut self, name: String, host: Host, arguments: String) -> String {
        let log = self.logs.path().join(format!("{name}.log"));
        let node = Node::launch(self.command(&arguments), host, arguments, log).await;
        self.nodes.insert(name.clone(), node);
        name
    }

    #[track_caller]
    pub fn node(&self, name: &str) -> &Node {
        self.nodes.get(name).unwrap_or_else(|| panic!("no node is called {name}"))
    }

    /// Sends SIGTERM, and waits for the node to exit with success.
    pub async fn terminate(&mut self, name: &str) {
        self.node(name).process.signal(libc::SIGTERM);
        self.await_drained(name).await;
    }

    pub async fn await_drained(&mut self, name: &str) {
        let status = self.nodes.get_mut(name).unwrap().ended().await;
        assert!(status.success(), "{name} ended with {status}");
    }

    /// `flotilla` with `arguments`, aimed at this cluster.
    pub fn command(&self, arguments: &str) -> Command {
        let mut command = flotilla(arguments);
        command.args(["--etcd", &self.etcd.url]).envs(self.environment.clone());
        command
    }

    /// Runs an operator's command.
    pub async fn operate(&self, arguments: &str) -> Finished {
        run(&mut self.command(arguments), "").await
    }

    pub async fn add_model(&mut self, name: &str, checkpoint: &Checkpoint, options: &str) {
        let mut command = self.command(&format!("model add --served-model-name {name} {options}"));
        run(command.arg(checkpoint.path()), "").await.success();
        self.checkpoints.push(checkpoint.clone());
    }

    pub async fn status(&self) -> Status {
        Status::parse(&self.operate("status --json").await.success())
    }

    pub async fn await_status(&self, what: &str, mut condition: impl FnMut(&Status) -> bool) -> Status {
        let start = Instant::now();
        loop {
            let status = self.status().await;
            if condition(&status) {
                return status;
            }
            assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}: {status:#?}");
            tokio::time::sleep(STATUS_INTERVAL).await;
        }
    }

    /// Waits until there are exactly `count` replicas, all serving on live workers, and the first router is ready.
    pub async fn await_replicas(&self, count: usize) -> Status {
        let is_whole = |replica: &ReplicaStatus| {
            replica.is_serving() && replica.workers.iter().all(|worker| self.node(worker).process.is_alive())
        };
        let status = self
            .await_status(&format!("{count} replicas serve"), |status| {
                status.replicas.len() == count && status.replicas.iter().all(is_whole)
            })
            .await;
        self.await_ready().await;
        status
    }
}

impl Deref for Cluster {
    type Target = Api;

    fn deref(&self) -> &Api {
        self.node("router-1")
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let names: Vec<String> = std::mem::take(&mut self.nodes).into_keys().collect();
        let logs = names.iter().map(|name| {
            let log = fs::read(self.logs.path().join(format!("{name}.log"))).unwrap_or_default();
            (name, String::from_utf8_lossy(&log).into_owned())
        });
        if thread::panicking() {
            for (name, log) in logs {
                let lines: Vec<&str> = log.lines().collect();
                eprintln!("---- {name} ----\n{}", lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n"));
            }
            eprintln!("The whole logs are in {}", self.logs.path().display());
            self.logs.disable_cleanup(true);
        } else {
            logs.for_each(|(name, log)| assert!(!log.contains("panicked"), "{name} panicked:\n{log}"));
        }
    }
}
