//! A running `flotilla serve`.

use std::ffi::OsStr;
use std::fs;
use std::ops::Deref;
use std::process::{ExitStatus, Stdio};

use tempfile::NamedTempFile;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::{Api, Checkpoint, Process, eventually, flotilla, in_time, shard_loads};

/// The name under which [`serve`] serves every model.
pub const MODEL: &str = "test-model";

/// `flotilla serve` on free ports. Unless `flags` say otherwise, each worker is one CPU thread.
pub fn serve(model: impl AsRef<OsStr>, flags: &str) -> Command {
    let mut command = flotilla("serve");
    command.arg(model).args(flags.split_whitespace());
    for (flag, value) in
        [("--port", "0"), ("--grpc-port", "0"), ("--device", "cpu"), ("--threads", "1"), ("--served-model-name", MODEL)]
    {
        if !flags.split_whitespace().any(|given| given == flag) {
            command.args([flag, value]);
        }
    }
    command
}

/// Dereferences to its API. Dropping it kills its processes, and prints its log if the test is failing.
pub struct Server {
    /// `HOST:PORT`.
    pub grpc_address: String,
    pub process: Process,
    /// In the order in which they were started.
    pub workers: Vec<Process>,
    api: Api,
    child: Child,
    log: NamedTempFile,
    checkpoint: Option<Checkpoint>,
}

impl Server {
    /// Serves an unchanged fixture.
    pub async fn of(fixture: &str, flags: &str) -> Self {
        Self::start(&Checkpoint::of(fixture), flags).await
    }

    pub async fn start(checkpoint: &Checkpoint, flags: &str) -> Self {
        let mut server = Self::launch(&mut serve(checkpoint.path(), flags)).await;
        server.checkpoint = Some(checkpoint.clone());
        server
    }

    /// Runs `command` until it says that it is ready.
    pub async fn launch(command: &mut Command) -> Self {
        Self::try_launch(command).await.unwrap_or_else(|(status, log)| panic!("serve ended with {status}:\n{log}"))
    }

    /// The complaint of a `command` that must refuse to start.
    pub async fn refusal(command: &mut Command) -> String {
        let Err((status, stderr)) = Self::try_launch(command).await else {
            panic!("{:?} started, and should not have", command.as_std());
        };
        crate::Finished { status, stdout: String::new(), stderr }.failure()
    }

    async fn try_launch(command: &mut Command) -> Result<Self, (ExitStatus, String)> {
        let log = NamedTempFile::new().unwrap();
        let stderr = fs::File::options().append(true).open(log.path()).unwrap();
        let read_log = || String::from_utf8_lossy(&fs::read(log.path()).unwrap()).into_owned();
        let mut child = command.stdout(Stdio::piped()).stderr(stderr).kill_on_drop(true).spawn().unwrap();
        let mut stdout = BufReader::new(child.stdout.take().unwrap()).lines();
        // Starting may include a download.
        let Ok(line) = tokio::time::timeout(4 * crate::PATIENCE, stdout.next_line()).await else {
            panic!("serve did not become ready:\n{}", read_log());
        };
        let Some(line) = line.unwrap() else {
            return Err((in_time("serve to exit", child.wait()).await.unwrap(), read_log()));
        };
        let (url, grpc_address) = line
            .strip_prefix("Flotilla is ready: ")
            .and_then(|rest| rest.strip_suffix(')')?.split_once(" (gRPC "))
            .unwrap_or_else(|| panic!("serve printed {line:?}"));
        let process = child.id().and_then(Process::with_id).unwrap_or_else(|| panic!("serve ended:\n{}", read_log()));
        Ok(Self {
            grpc_address: grpc_address.to_owned(),
            process,
            workers: process.children(),
            api: Api::at(url),
            child,
            log,
            checkpoint: None,
        })
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap_or_default()).into_owned()
    }

    /// How often its workers, past and present, have read weights.
    pub fn shard_loads(&self) -> usize {
        shard_loads(&self.log())
    }

    /// Waits until the server and all its workers are gone.
    pub async fn ended(&mut self) -> ExitStatus {
        let status = in_time("serve to exit", self.child.wait()).await.unwrap();
        eventually("the workers are gone", async || !self.workers.iter().any(|worker| worker.is_alive())).await;
        status
    }
}

impl Deref for Server {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let log = self.log();
        for process in self.process.children().iter().chain(&self.workers).chain([&self.process]).rev() {
            process.signal(libc::SIGKILL);
        }
        if std::thread::panicking() {
            eprintln!("---- the server's log ----\n{log}");
        } else {
            assert!(!log.contains("panicked"), "the server panicked:\n{log}");
        }
    }
}
