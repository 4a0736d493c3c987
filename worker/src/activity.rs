//! What the executor's thread and the service know of each other.

use std::sync::Mutex;
use std::time::Duration;

use flotilla_cluster::monitoring::{Histogram, STEP_TIMES};
use flotilla_kernels::cpu::Interrupt;
use flotilla_models::Progress;
use flotilla_proto::internal::{Heartbeat, Load, Phase};
use tokio::time::MissedTickBehavior;

use crate::downloads::Downloads;
use crate::error::Error;
use crate::stash::Stash;
use crate::{Device, lock};

const TICK: Duration = Duration::from_millis(250);
/// How long the executor may hold on to an epoch that has ended before it counts as stuck.
const STUCK_TIME: Duration = Duration::from_secs(3);
/// Warming up may be compiling a kernel. And on a GPU, each collective that is still queued spins for a while before
/// it sees the abort.
const SLOW_STUCK_TIME: Duration = Duration::from_secs(20);
/// And before only the end of the process can free its device.
const HOPELESS_TIME: Duration = Duration::from_secs(30);

pub struct Activity {
    /// Raised for each switch of epoch that the executor has not taken up.
    pub interrupt: Interrupt,
    pub downloads: Downloads,
    pub stash: Stash,
    pub tower_times: Histogram,
    device: Device,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    phase: Phase,
    download: Progress,
    /// Bytes of weights: those read, and all.
    loaded: (u64, u64),
    /// Counted in ticks, so that time for which the whole process was stopped does not count.
    unheeded_for: Duration,
    newest_load: Load,
    fatal: Option<String>,
}

/// Another placement of experts is no reason to abandon a load, since it is reached from any other.
fn without_experts(load: &Load) -> Load {
    Load { experts: Vec::new(), ..load.clone() }
}

impl Activity {
    pub fn new(device: Device, downloads: Downloads) -> Self {
        Self {
            interrupt: Interrupt::default(),
            downloads,
            stash: Stash::default(),
            tower_times: Histogram::new(STEP_TIMES),
            device,
            state: Mutex::default(),
        }
    }

    pub fn enter(&self, phase: Phase) {
        let mut state = lock(&self.state);
        (state.phase, state.loaded, state.unheeded_for) = (phase, (0, 0), Duration::ZERO);
    }

    pub fn follow(&self, download: Progress) {
        lock(&self.state).download = download;
        self.enter(Phase::Downloading);
    }

    pub fn note_loaded(&self, done: u64, total: u64) {
        lock(&self.state).loaded = (done.min(total), total);
    }

    pub fn note_load(&self, load: &Load) {
        lock(&self.state).newest_load = without_experts(load);
    }

    /// Whether a later epoch has asked for something else.
    pub fn has_superseded(&self, load: &Load) -> bool {
        lock(&self.state).newest_load != without_experts(load)
    }

    /// Has the process end, so that whatever supervises it starts a sound one.
    pub fn give_up(&self, cause: &Error) {
        lock(&self.state).fatal.get_or_insert_with(|| cause.to_string());
    }

    pub fn heartbeat(&self, last_finished_step: u64) -> Heartbeat {
        let state = lock(&self.state);
        let patience =
            if state.phase == Phase::WarmingUp || self.device != Device::Cpu { SLOW_STUCK_TIME } else { STUCK_TIME };
        let phase = if state.unheeded_for >= patience || state.fatal.is_some() { Phase::Stuck } else { state.phase };
        let (loaded, download) = (state.loaded, state.download.clone());
        drop(state);
        let (done_bytes, total_bytes) = if phase == Phase::Downloading { download.bytes() } else { loaded };
        Heartbeat { last_finished_step, phase: phase.into(), done_bytes, total_bytes }
    }

    /// Returns once the executor is past saving.
    pub async fn watch(&self) -> Error {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let cause = loop {
            ticks.tick().await;
            let mut state = lock(&self.state);
            // A load that the next epoch also wants runs to its end.
            let is_unheeded = self.interrupt.is_raised() && !matches!(state.phase, Phase::Downloading | Phase::Loading);
            state.unheeded_for = if is_unheeded { state.unheeded_for + TICK } else { Duration::ZERO };
            if state.unheeded_for >= HOPELESS_TIME {
                break format!("the device did not let go of an ended epoch within {HOPELESS_TIME:?}");
            }
            if let Some(cause) = &state.fatal {
                break cause.clone();
            }
        };
        // The fault is still on its way to the coordinator.
        tokio::time::sleep(TICK).await;
        Error::Unrecoverable(format!("{cause}; the worker is exiting, and needs to be started again"))
    }
}
