//! Starts a process for each worker, keeps its record in the store, and starts another when it is lost.

use std::{
    path::PathBuf,
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use flotilla_cluster::{Backoff, Cluster, WorkerRecord, store::StoreError};
use flotilla_proto::internal::BUILD;
use futures::future::try_join_all;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, ChildStdin, Command},
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::devices::WorkerPlan;
use crate::logging::LogLevel;

const LAUNCH_DEADLINE: Duration = Duration::from_secs(60);
/// A killed worker may need a moment to give back its GPU's memory.
const EXIT_DEADLINE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Supervisor {
    cluster: Cluster,
    program: PathBuf,
    log_level: LogLevel,
    stop: CancellationToken,
    tasks: TaskTracker,
}

struct Process {
    child: Child,
    address: String,
    /// The worker exits when this closes, so it cannot outlive us.
    _lifeline: Option<ChildStdin>,
}

impl Supervisor {
    pub fn new(cluster: Cluster, log_level: LogLevel) -> anyhow::Result<Self> {
        let program = std::env::current_exe().context("cannot find this program's file, to start workers from")?;
        Ok(Self { cluster, program, log_level, stop: CancellationToken::new(), tasks: TaskTracker::new() })
    }

    /// Returns once every worker is listening.
    pub async fn start(&self, plans: Vec<WorkerPlan>) -> anyhow::Result<()> {
        let processes = try_join_all(plans.iter().map(|plan| self.launch(plan))).await?;
        for (plan, process) in plans.into_iter().zip(processes) {
            self.tasks.spawn(self.clone().keep_running(plan, process));
        }
        Ok(())
    }

    /// Kills the workers, and waits until they are gone.
    pub async fn stop(&self) {
        self.stop.cancel();
        self.tasks.close();
        if timeout(EXIT_DEADLINE, self.tasks.wait()).await.is_err() {
            tracing::warn!("a worker was killed, but has not exited after {EXIT_DEADLINE:?}");
        }
    }

    async fn launch(&self, plan: &WorkerPlan) -> anyhow::Result<Process> {
        let mut child = Command::new(&self.program)
            .args(plan.args.to_arguments())
            .args(["--log-level", self.log_level.as_str()])
            .envs(plan.environment.iter().cloned())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            // Out of reach of the terminal's Ctrl-C: we decide when workers stop.
            .process_group(0)
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("cannot start {} from {}", plan.id, self.program.display()))?;
        let mut output = BufReader::new(child.stdout.take().context("a worker has no standard output")?);
        let mut address = String::new();
        let read = timeout(LAUNCH_DEADLINE, output.read_line(&mut address)).await;
        if read.with_context(|| format!("{} did not start within {LAUNCH_DEADLINE:?}", plan.id))?? == 0 {
            bail!("{} ended as it started ({})", plan.id, child.wait().await?);
        }
        // NCCL logs to standard output.
        tokio::spawn(async move { tokio::io::copy_buf(&mut output, &mut tokio::io::stderr()).await });
        tracing::info!(pid = child.id(), device = %plan.args.device, "started {}", plan.id);
        Ok(Process { _lifeline: child.stdin.take(), child, address: address.trim().to_owned() })
    }

    async fn keep_running(self, plan: WorkerPlan, mut process: Process) {
        let mut backoff = Backoff::default();
        loop {
            let began = Instant::now();
            tokio::select! {
                biased;
                Ok(status) = process.child.wait() => tracing::error!("{} ended ({status})", plan.id),
                () = self.stop.cancelled() => {}
                registration = self.stay_registered(&plan, &process.address) => match registration {
                    Ok(()) => tracing::debug!("the coordinator gave up on {}", plan.id),
                    Err(error) => tracing::error!("cannot register {}: {error}", plan.id),
                },
            }
            let _ = self.cluster.delete::<WorkerRecord>(&plan.id).await;
            let _ = process.child.kill().await;
            backoff.ran_for(began.elapsed());
            match self.stop.run_until_cancelled(self.relaunch(&plan, &mut backoff)).await {
                Some(next) => process = next,
                None => return,
            }
        }
    }

    /// Returns when the record is gone: the coordinator removes that of a worker which is stuck or broken.
    async fn stay_registered(&self, plan: &WorkerPlan, address: &str) -> Result<(), StoreError> {
        let device = plan.args.device.to_string();
        let record = WorkerRecord { id: plan.id.clone(), address: address.to_owned(), device, build: BUILD.to_owned() };
        self.cluster.put(&record).await?;
        let _ = self.cluster.view().await?.wait_for(|view| !view.workers.contains_key(&plan.id)).await;
        Ok(())
    }

    async fn relaunch(&self, plan: &WorkerPlan, backoff: &mut Backoff) -> Process {
        loop {
            sleep(backoff.next_delay()).await;
            match self.launch(plan).await {
                Ok(process) => return process,
                Err(error) => tracing::error!("{error:#}"),
            }
        }
    }
}
