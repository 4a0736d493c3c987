//! Which version of each model to run: the one asked for once it has been checked, or else the last that worked.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use flotilla_cluster::{Assignment, LoadFormat, ModelSpec, ModelState, WorkerRecord};

use super::round::Round;
use crate::{leader::errands::Errand, planner::Demand, ticks::back_off};

const FIRST_CHECK_RETRY: Duration = Duration::from_secs(1);
const FIRST_LOAD_RETRY: Duration = Duration::from_secs(15);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

/// By model name.
#[derive(Default)]
pub struct Versions(BTreeMap<String, Lineage>);

pub struct Lineage {
    pub wanted: Version,
    /// The last version that served, if it is not `wanted`.
    fallback: Option<Version>,
    pub is_proven: bool,
    pub halt: Option<Halt>,
    load_failures: u32,
}

pub struct Version {
    pub spec: ModelSpec,
    check: Check,
    check_failures: u32,
    /// Whether each worker that was asked to download it has finished.
    fetches: BTreeMap<String, bool>,
}

enum Check {
    Due,
    Running,
    Passed(Arc<Demand>),
    Failed { cause: String, retry_at: Instant },
}

pub struct Halt {
    pub cause: String,
    /// It applies only where there is no version to fall back on: a rollout stays halted until the next update.
    retry_at: Instant,
}

/// What the planner is to work towards.
pub struct Target {
    pub spec: ModelSpec,
    pub demand: Arc<Demand>,
    pub is_halted: bool,
    /// It is the fallback, so replicas of the wanted version are not out of date either.
    pub is_fallback: bool,
}

impl Version {
    fn new(spec: &ModelSpec) -> Self {
        Self { spec: spec.clone(), check: Check::Due, check_failures: 0, fetches: BTreeMap::new() }
    }

    pub fn check_failure(&self) -> Option<&String> {
        match &self.check {
            Check::Failed { cause, .. } => Some(cause),
            _ => None,
        }
    }

    fn demand(&self) -> Option<&Arc<Demand>> {
        match &self.check {
            Check::Passed(demand) => Some(demand),
            _ => None,
        }
    }

    fn check_if_due(&mut self, round: &mut Round<'_>) {
        match &mut self.check {
            Check::Due => self.check = Check::Running,
            // It stays failed until the new outcome is known.
            Check::Failed { retry_at, .. } if round.has_come(*retry_at) => *retry_at = round.now + LONGEST_RETRY,
            _ => return,
        }
        round.decision.errands.push(Errand::Check(self.spec.clone()));
    }
}

impl Lineage {
    /// What an earlier leader left in the store counts too.
    fn recall(spec: &ModelSpec, round: &Round<'_>) -> Self {
        let status = round.view.model_status.get(&spec.name);
        let proven = status.and_then(|status| status.proven.as_ref());
        let fallback = proven.filter(|proven| !proven.runs_like(spec)).map(Version::new);
        let failed = status.filter(|it| it.state == ModelState::Failed && it.generation == spec.generation);
        let cause = failed.filter(|_| fallback.is_some()).and_then(|status| status.error.clone());
        let halt = cause.map(|cause| Halt { cause, retry_at: round.now });
        let is_proven = proven.is_some() && fallback.is_none();
        Self { wanted: Version::new(spec), fallback, is_proven, halt, load_failures: 0 }
    }

    fn update(&mut self, spec: &ModelSpec) {
        let is_same = self.wanted.spec.runs_like(spec);
        if !is_same || self.wanted.spec.generation != spec.generation {
            (self.halt, self.load_failures) = (None, 0);
        }
        if is_same && (self.is_proven || self.wanted.spec.generation == spec.generation) {
            self.wanted.spec.clone_from(spec);
            return;
        }
        let old = std::mem::replace(&mut self.wanted, Version::new(spec));
        if std::mem::take(&mut self.is_proven) {
            self.fallback = Some(old);
        } else if let Some(restored) = self.fallback.take_if(|fallback| fallback.spec.runs_like(spec)) {
            (self.wanted.check, self.is_proven) = (restored.check, true);
        }
    }

    pub fn proven(&self) -> Option<&ModelSpec> {
        if self.is_proven { Some(&self.wanted.spec) } else { self.fallback.as_ref().map(|it| &it.spec) }
    }

    fn versions(&mut self) -> impl Iterator<Item = &mut Version> {
        std::iter::once(&mut self.wanted).chain(&mut self.fallback)
    }

    fn halt(&mut self, cause: String, now: Instant) {
        tracing::error!(model = self.wanted.spec.name, "the model has failed: {cause}");
        let retry_at = now + back_off(FIRST_LOAD_RETRY, self.load_failures, LONGEST_RETRY);
        self.halt = Some(Halt { cause, retry_at });
    }
}

impl Versions {
    pub fn follow(&mut self, round: &mut Round<'_>) {
        let view = round.view;
        self.0.retain(|name, _| view.models.contains_key(name));
        for spec in view.models.values() {
            let lineage = self.0.entry(spec.name.clone()).or_insert_with(|| Lineage::recall(spec, round));
            lineage.update(spec);
            if round.is_served(spec) && round.replicas_of(&spec.name).all(|it| it.model.runs_like(spec)) {
                (lineage.is_proven, lineage.fallback) = (true, None);
                (lineage.halt, lineage.load_failures) = (None, 0);
            }
            for version in lineage.versions() {
                version.check_if_due(round);
                if let Check::Passed(demand) = &mut version.check {
                    demand.follow_max_pixels(version.spec.options.max_pixels);
                }
            }
        }
    }

    pub fn lineages(&self) -> impl Iterator<Item = &Lineage> {
        self.0.values()
    }

    /// A model with no version that has passed its check has none, and is left as it is.
    pub fn targets(&self, round: &mut Round<'_>) -> BTreeMap<String, Target> {
        let mut target = |lineage: &Lineage| {
            let is_on_hold = lineage.halt.is_some() || lineage.wanted.demand().is_none();
            let fallback = lineage.fallback.as_ref().filter(|_| is_on_hold);
            let version = fallback.unwrap_or(&lineage.wanted);
            let is_waiting = lineage.halt.as_ref().is_some_and(|halt| !round.has_come(halt.retry_at));
            let is_halted = is_waiting && (fallback.is_none() || lineage.load_failures > 1);
            let (spec, demand) = (version.spec.clone(), version.demand()?.clone());
            Some(Target { spec, demand, is_halted, is_fallback: fallback.is_some() })
        };
        self.0.iter().filter_map(|(name, lineage)| Some((name.clone(), target(lineage)?))).collect()
    }

    pub fn checked(&mut self, spec: &ModelSpec, outcome: Result<Arc<Demand>, String>, now: Instant) {
        let Some(version) = self.version(spec).filter(|version| version.demand().is_none()) else { return };
        version.check = match outcome {
            Ok(demand) => Check::Passed(demand),
            Err(cause) => {
                tracing::error!(model = spec.name, "the model cannot be served: {cause}");
                version.check_failures += 1;
                Check::Failed {
                    cause,
                    retry_at: now + back_off(FIRST_CHECK_RETRY, version.check_failures, LONGEST_RETRY),
                }
            }
        };
    }

    /// Whether these workers have the version's weights at hand. Those that do not are asked to download them.
    pub fn is_fetched(&mut self, round: &mut Round<'_>, spec: &ModelSpec, workers: &[WorkerRecord]) -> bool {
        let needs_download = spec.commit.is_some() && spec.options.load_format != LoadFormat::Dummy;
        let Some(version) = self.version(spec).filter(|_| needs_download) else { return true };
        for worker in workers {
            version.fetches.entry(worker.id.clone()).or_insert_with(|| {
                round.decision.errands.push(Errand::Fetch(worker.clone(), spec.clone()));
                false
            });
        }
        workers.iter().all(|worker| version.fetches[&worker.id])
    }

    pub fn fetched(&mut self, worker: &WorkerRecord, spec: &ModelSpec, outcome: Result<(), String>, now: Instant) {
        let Some(version) = self.version(spec) else { return };
        version.fetches.insert(worker.id.clone(), true);
        if let Err(cause) = outcome
            && self.is_on_trial(spec)
            && let Some(lineage) = self.0.get_mut(&spec.name)
        {
            lineage.load_failures += 1;
            lineage.halt(cause, now);
        }
    }

    /// Whether it is being rolled out over a version that worked.
    pub fn is_on_trial(&self, spec: &ModelSpec) -> bool {
        self.0.get(&spec.name).is_some_and(|it| it.fallback.is_some() && it.wanted.spec.runs_like(spec))
    }

    /// Whether the worker is the likelier cause. If not, the version is halted.
    pub fn failed_to_load(&mut self, round: &Round<'_>, replica: &Assignment, cause: &str) -> bool {
        let is_on_trial = self.is_on_trial(&replica.model);
        let Some(lineage) = self.0.get_mut(&replica.model.name) else { return false };
        let is_known = lineage.versions().any(|version| version.spec.runs_like(&replica.model));
        if !is_on_trial && round.is_served(&replica.model) {
            return true;
        }
        if !is_known {
            return false;
        }
        lineage.load_failures += 1;
        let is_spare = |worker: &WorkerRecord| {
            worker.pool == replica.model.pool && !round.view.assignments.values().any(|it| it.uses(&worker.id))
        };
        // A second opinion tells a worker with a bad disk from a bad checkpoint.
        if !is_on_trial && lineage.load_failures == 1 && round.view.workers.values().any(is_spare) {
            return true;
        }
        lineage.halt(cause.to_owned(), round.now);
        false
    }

    fn version(&mut self, spec: &ModelSpec) -> Option<&mut Version> {
        self.0.get_mut(&spec.name)?.versions().find(|version| version.spec.runs_like(spec))
    }
}
