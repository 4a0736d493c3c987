//! Other people's monitoring servers, which `scripts/test-monitoring` installs. Dropping one kills it.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener};

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::process::supervised;
use crate::{Api, Span, eventually};

pub struct Monitor {
    pub api: Api,
    _child: Child,
    _folder: TempDir,
}

fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

impl Monitor {
    /// It scrapes `targets` every second.
    pub async fn prometheus(targets: impl IntoIterator<Item = &Api>) -> Self {
        let (folder, address) = (TempDir::new().unwrap(), free_address());
        let targets: Vec<_> = targets.into_iter().map(|api| api.url.trim_start_matches("http://")).collect();
        let job = json!({"job_name": "flotilla", "scrape_interval": "1s", "static_configs": [{"targets": targets}]});
        fs::write(folder.path().join("prometheus.yml"), json!({"scrape_configs": [job]}).to_string()).unwrap();
        let mut command = supervised("prometheus");
        command.args([
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            &format!("--web.listen-address={address}"),
        ]);
        Self::launch(command, folder, address, "/-/ready").await
    }

    /// Arize Phoenix, which takes OTLP over HTTP at its own address.
    pub async fn phoenix() -> Self {
        let (folder, address) = (TempDir::new().unwrap(), free_address());
        let mut command = supervised("phoenix");
        command.arg("serve").env("PHOENIX_WORKING_DIR", folder.path()).envs([
            ("PHOENIX_HOST", address.ip().to_string().as_str()),
            ("PHOENIX_PORT", &address.port().to_string()),
            ("PHOENIX_GRPC_PORT", &free_address().port().to_string()),
            ("PHOENIX_TELEMETRY_ENABLED", "false"),
            ("PHOENIX_ALLOW_EXTERNAL_RESOURCES", "false"),
            ("PHOENIX_DISABLE_AGENT_ASSISTANT", "true"),
        ]);
        Self::launch(command, folder, address, "/healthz").await
    }

    async fn launch(mut command: Command, folder: TempDir, address: SocketAddr, probe: &str) -> Self {
        let (path, api) = (folder.path().join("log"), Api::at(&format!("http://{address}")));
        let log = File::create(&path).unwrap();
        command.current_dir(folder.path()).stdout(log.try_clone().unwrap()).stderr(log).kill_on_drop(true);
        let mut child = command.spawn().expect("scripts/test-monitoring installs it");
        eventually(&format!("{command:?} answers"), async || {
            assert!(child.try_wait().unwrap().is_none(), "it ended:\n{}", fs::read_to_string(&path).unwrap());
            api.answers(probe).await
        })
        .await;
        Self { api, _child: child, _folder: folder }
    }

    /// What Phoenix holds. It keeps no attributes of processes.
    pub async fn spans(&self) -> Vec<Span> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let read = |span: &Value| Span {
            name: text(&span["name"]),
            trace: text(&span["context"]["trace_id"]),
            id: text(&span["context"]["span_id"]),
            parent: text(&span["parent_id"]),
            has_failed: span["status_code"] == "ERROR",
            attributes: serde_json::from_value(span["attributes"].clone()).unwrap(),
        };
        let listed = self.api.get("/v1/projects/default/spans?limit=1000").await.ok();
        listed["data"].as_array().unwrap().iter().map(read).collect()
    }
}
