//! Runs a child process for each worker, and starts another when one is lost.

use std::{
    ffi::OsString,
    io::{self, BufRead},
    path::PathBuf,
    process::Stdio,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use flotilla_cluster::Backoff;
use futures::future::{BoxFuture, try_join_all};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStdin, Command},
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::system;

const LAUNCH_DEADLINE: Duration = Duration::from_secs(60);
/// A killed worker may need a moment to give back its GPU's memory.
const EXIT_DEADLINE: Duration = Duration::from_secs(10);

/// How to start one child of this program.
pub struct Launch {
    pub name: String,
    pub arguments: Vec<OsString>,
    pub environment: Vec<(String, String)>,
    /// Runs beside each process, from the first line that it prints. If it ends, the process is replaced.
    pub attend: Box<dyn Fn(String) -> BoxFuture<'static, ()> + Send + Sync>,
}

#[derive(Clone)]
pub struct Supervisor {
    program: PathBuf,
    draining: CancellationToken,
    stop: CancellationToken,
    tasks: TaskTracker,
}

struct Process {
    child: Child,
    first_line: String,
    /// See [`follow_parent`].
    lifeline: ChildStdin,
}

/// Makes this child drain when its parent writes to the pipe between them, and exit when the pipe closes, which it does
/// however the parent dies.
pub fn follow_parent(draining: CancellationToken) {
    thread::spawn(move || {
        io::stdin().lock().lines().map_while(Result::ok).for_each(|_| draining.cancel());
        system::exit_at_once(0)
    });
}

impl Supervisor {
    pub fn new() -> anyhow::Result<Self> {
        let (draining, stop) = (CancellationToken::new(), CancellationToken::new());
        Ok(Self { program: system::program()?, draining, stop, tasks: TaskTracker::new() })
    }

    /// Returns once every child has printed its first line.
    pub async fn start(&self, launches: Vec<Launch>) -> anyhow::Result<()> {
        let processes = try_join_all(launches.iter().map(|launch| self.launch(launch))).await?;
        for (launch, process) in launches.into_iter().zip(processes) {
            self.tasks.spawn(self.clone().keep_running(launch, process));
        }
        Ok(())
    }

    /// Tells the children to drain, and waits until they have exited.
    pub async fn drain(&self) {
        self.draining.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Kills the children, and waits until they are gone.
    pub async fn stop(&self) {
        self.stop.cancel();
        if timeout(EXIT_DEADLINE, self.drain()).await.is_err() {
            tracing::warn!("a worker was killed, but has not exited after {EXIT_DEADLINE:?}");
        }
    }

    async fn launch(&self, Launch { name, arguments, environment, .. }: &Launch) -> anyhow::Result<Process> {
        let mut child = Command::new(&self.program)
            .args(arguments)
            .envs(environment.iter().cloned())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            // Out of reach of the terminal's Ctrl-C: we decide when workers stop.
            .process_group(0)
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("cannot start {name} from {}", self.program.display()))?;
        let (lifeline, output) = child.stdin.take().zip(child.stdout.take()).context("a worker has no pipes")?;
        let (mut output, mut first_line) = (BufReader::new(output), String::new());
        let read = timeout(LAUNCH_DEADLINE, output.read_line(&mut first_line)).await;
        if read.with_context(|| format!("{name} did not start within {LAUNCH_DEADLINE:?}"))?? == 0 {
            bail!("{name} ended as it started ({})", child.wait().await?);
        }
        // NCCL logs to standard output.
        tokio::spawn(async move { tokio::io::copy_buf(&mut output, &mut tokio::io::stderr()).await });
        tracing::info!(pid = child.id(), "started {name}");
        Ok(Process { child, first_line: first_line.trim().to_owned(), lifeline })
    }

    async fn keep_running(self, launch: Launch, mut process: Process) {
        let mut backoff = Backoff::default();
        loop {
            let began = Instant::now();
            tokio::select! {
                biased;
                Ok(status) = process.child.wait() => tracing::error!("{} ended ({status})", launch.name),
                () = self.draining.cancelled() => {
                    let _ = process.lifeline.write_all(b"drain\n").await;
                    self.stop.run_until_cancelled(process.child.wait()).await;
                }
                () = (launch.attend)(process.first_line) => tracing::warn!("replacing {}", launch.name),
            }
            let _ = process.child.kill().await;
            backoff.ran_for(began.elapsed());
            match self.draining.run_until_cancelled(self.relaunch(&launch, &mut backoff)).await {
                Some(next) => process = next,
                None => return,
            }
        }
    }

    async fn relaunch(&self, launch: &Launch, backoff: &mut Backoff) -> Process {
        loop {
            sleep(backoff.next_delay()).await;
            match self.launch(launch).await {
                Ok(process) => return process,
                Err(error) => tracing::error!("{error:#}"),
            }
        }
    }
}
