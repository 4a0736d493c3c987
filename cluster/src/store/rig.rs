//! The two stores under test, and a real etcd to break.

use std::{
    env,
    net::TcpListener,
    process::{Child, Command, Stdio},
    sync::Arc,
    time::Duration,
};

use tempfile::TempDir;
use tokio::time::{sleep, timeout};
use tonic::{Request, codegen::http::uri::PathAndQuery, transport};

use super::{Endpoint, EtcdStore, Keys, MemoryStore, Store};

const PATIENCE: Duration = Duration::from_secs(60);

/// Makes a test of each `async fn(Rig)` for each store.
macro_rules! on_both_stores {
    ($($test:ident,)*) => {
        mod in_process {
            $(#[tokio::test]
            async fn $test() {
                $crate::store::rig::soon(super::$test($crate::store::rig::Rig::Memory(Default::default()))).await;
            })*
        }
        mod on_etcd {
            $(#[tokio::test]
            async fn $test() {
                let etcd = $crate::store::rig::Etcd::start().await;
                $crate::store::rig::soon(super::$test($crate::store::rig::Rig::Etcd(etcd))).await;
            })*
        }
    };
}
pub(crate) use on_both_stores;

pub async fn soon<T>(work: impl Future<Output = T>) -> T {
    timeout(PATIENCE, work).await.expect("it did not happen in time")
}

pub enum Rig {
    Memory(Arc<MemoryStore>),
    Etcd(Etcd),
}

impl Rig {
    pub fn store(&self) -> Arc<dyn Store> {
        match self {
            Self::Memory(store) => store.clone(),
            Self::Etcd(etcd) => Arc::new(EtcdStore::new(&[etcd.endpoint()], Default::default())),
        }
    }

    /// Forgets all history.
    pub async fn compact(&self) {
        #[derive(prost::Message)]
        struct Compaction {
            #[prost(uint64, tag = "1")]
            revision: u64,
        }
        let etcd = match self {
            Self::Memory(store) => return store.compact(),
            Self::Etcd(etcd) => etcd,
        };
        let request =
            Request::new(Compaction { revision: self.store().read(Keys::One("any")).await.unwrap().revision.0 });
        let channel = transport::Endpoint::new(etcd.endpoint().to_string()).unwrap().connect().await.unwrap();
        let (mut client, path) =
            (tonic::client::Grpc::new(channel), PathAndQuery::from_static("/etcdserverpb.KV/Compact"));
        client.ready().await.unwrap();
        client.unary::<_, (), _>(request, path, tonic_prost::ProstCodec::default()).await.unwrap();
    }
}

pub struct Etcd {
    pub data: TempDir,
    client_port: u16,
    peer_port: u16,
    /// Every member, as `--initial-cluster` lists them.
    members: String,
    process: Option<Child>,
}

impl Etcd {
    /// The members of one etcd, not yet started.
    pub fn members<const N: usize>() -> [Self; N] {
        let held = [(); N].map(|()| [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap()));
        let ports = held.map(|pair| pair.map(|listener| listener.local_addr().unwrap().port()));
        let members = ports.map(|[_, peer]| format!("m{peer}=http://127.0.0.1:{peer}")).join(",");
        ports.map(|[client_port, peer_port]| Self {
            data: TempDir::new().unwrap(),
            client_port,
            peer_port,
            members: members.clone(),
            process: None,
        })
    }

    pub async fn start() -> Self {
        let [mut etcd] = Self::members();
        etcd.launch();
        etcd.answering().await;
        etcd
    }

    pub fn endpoint(&self) -> Endpoint {
        format!("127.0.0.1:{}", self.client_port).parse().unwrap()
    }

    pub fn launch(&mut self) {
        let program = env::var_os("FLOTILLA_ETCD_BIN").unwrap_or_else(|| "etcd".into());
        let (client, peer) = (self.endpoint().to_string(), format!("http://127.0.0.1:{}", self.peer_port));
        let process = Command::new(program)
            .args(["--name", &format!("m{}", self.peer_port), "--initial-cluster", &self.members])
            .args(["--listen-client-urls", &client, "--advertise-client-urls", &client])
            .args(["--listen-peer-urls", &peer, "--initial-advertise-peer-urls", &peer])
            .args(["--heartbeat-interval", "50", "--election-timeout", "500", "--data-dir"])
            .arg(self.data.path())
            .stderr(Stdio::null())
            .spawn();
        self.process =
            Some(process.expect("these tests need etcd on PATH or in FLOTILLA_ETCD_BIN; scripts/test installs it"));
    }

    pub async fn answering(&self) {
        let store = EtcdStore::new(&[self.endpoint()], Default::default());
        soon(async {
            while store.read(Keys::One("any")).await.is_err() {
                sleep(Duration::from_millis(50)).await;
            }
        })
        .await;
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }

    /// Sends a signal such as `STOP`.
    pub fn signal(&self, name: &str) {
        let command = format!("kill -s {name} {}", self.process.as_ref().unwrap().id());
        assert!(Command::new("sh").args(["-c", &command]).status().unwrap().success());
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        self.kill();
    }
}
