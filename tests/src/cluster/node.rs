//! One router, coordinator or worker process.

use std::fs::{self, File};
use std::ops::Deref;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use super::Host;
use crate::{Api, Process, in_time, shard_loads};

/// Dereferences to the API on its port. Dropping it kills it.
pub struct Node {
    pub process: Process,
    pub host: Host,
    pub(super) arguments: String,
    api: Api,
    child: Child,
    /// Earlier processes of the same name wrote to this file up to `log_start`.
    log: PathBuf,
    log_start: usize,
}

impl Node {
    /// Runs `command` until it says where it listens.
    pub(super) async fn launch(mut command: Command, host: Host, arguments: String, log: PathBuf) -> Self {
        let stderr = File::options().create(true).append(true).open(&log).unwrap();
        let log_start = stderr.metadata().unwrap().len() as usize;
        host.adopt(&mut command);
        let mut child = command.stdout(Stdio::piped()).stderr(stderr).kill_on_drop(true).spawn().unwrap();
        let mut stdout = BufReader::new(child.stdout.take().unwrap()).lines();
        let line = in_time(&format!("{arguments} to listen"), stdout.next_line()).await.unwrap();
        let url = line.as_ref().and_then(|line| line.split_once(" is listening: ")?.1.split(' ').next());
        let (Some(url), Some(process)) = (url, child.id().and_then(Process::with_id)) else {
            panic!("{arguments} printed {line:?}:\n{}", fs::read_to_string(log).unwrap());
        };
        Self { process, host, arguments, api: Api::at(url), child, log, log_start }
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()[self.log_start..]).into_owned()
    }

    /// How often this worker process has read weights.
    pub fn shard_loads(&self) -> usize {
        shard_loads(&self.log())
    }

    pub(super) async fn ended(&mut self) -> ExitStatus {
        in_time(&format!("{} to exit", self.arguments), self.child.wait()).await.unwrap()
    }
}

impl Deref for Node {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}
