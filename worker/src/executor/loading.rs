//! Gets a shard onto the device: from the Hub if need be, and not at all if it is there already.

use std::time::{Duration, Instant};

use flotilla_kernels::Sheets;
use flotilla_models::Files;
use flotilla_proto::internal::{Load, Phase};

use super::{Assignment, Executor, Rank, memory};
use crate::activity::Activity;
use crate::downloads::Wanted;
use crate::error::{Error, Result};
use crate::experts::Holding;
use crate::loader::Loader;

const DOWNLOAD_POLL_INTERVAL: Duration = Duration::from_millis(10);

impl<B: Sheets> Executor<'_, B> {
    pub(super) fn hold(&mut self, load: &Load) -> Result<&mut Rank<B>> {
        let is_held = self.rank.as_ref().is_some_and(|rank| rank.assignment.is_for(load)) && self.rearrange(load)?;
        let rank = self.rank.take_if(|_| is_held).map_or_else(|| self.read(load), Ok)?;
        Ok(self.rank.insert(rank))
    }

    /// Gives the shard that is held this load's experts. False if its files no longer have them.
    fn rearrange(&mut self, load: &Load) -> Result<bool> {
        let Some(rank) = &mut self.rank else { return Ok(false) };
        let Some(weights) = rank.keeper.weights.clone() else { return Ok(true) };
        let (activity, Assignment { architecture, shard, .. }) = (self.activity, &rank.assignment);
        let holdings = Holding::of_shard(architecture, shard, &load.experts)?;
        activity.enter(Phase::Loading);
        let observer = observer(activity, load, &rank.assignment, rank.weight_bytes);
        let mut loader = Loader::new(weights, shard.rank);
        loader.observer = &observer;
        match rank.arrange_experts(&loader, &holdings) {
            Err(Error::Weights(problem)) => {
                tracing::warn!("{problem}; loading the shard afresh");
                Ok(false)
            }
            outcome => outcome.map(|()| true),
        }
    }

    fn read(&mut self, load: &Load) -> Result<Rank<B>> {
        let activity = self.activity;
        activity.enter(Phase::Loading);
        self.download(load)?;
        let mut assignment = Assignment::new(load)?;
        let holdings = Holding::of_shard(&assignment.architecture, &assignment.shard, &load.experts)?;
        let mut loader = assignment.loader()?;
        let (device, shard) = (self.options.device, assignment.shard.clone());
        let weight_bytes = assignment.weight_bytes(device, &loader);
        memory::check_cap(self.options.memory, weight_bytes, 0)?;

        // Any other shard is dropped only now, so that a load that cannot work costs nothing.
        (self.rank, self.encoder) = (None, None);
        let observer = observer(activity, load, &assignment, weight_bytes);
        loader.observer = &observer;
        let start = Instant::now();
        let backend = (self.make_backend)(&assignment)?;
        let mut rank = Rank::load(assignment, &loader, weight_bytes, backend, activity.interrupt.clone())?;
        rank.arrange_experts(&loader, &holdings)?;
        let place = shard.rank.index();
        tracing::info!(%device, layers = ?shard.layers, place, "loaded the shard in {:.1?}", start.elapsed());
        Ok(rank)
    }

    pub(super) fn download(&self, load: &Load) -> Result<()> {
        let files = if load.dummy_weights { Files::Metadata } else { Files::WithWeights };
        self.obtain(&Wanted { model: load.model.clone(), commit: load.commit.clone(), files })?;
        let Some(asked) = load.speculation.as_ref().filter(|asked| !asked.draft.is_empty()) else { return Ok(()) };
        let drafts = load.placement.is_some_and(|placement| placement.stage + 1 == placement.stages);
        let files = if drafts && !load.dummy_weights { Files::DraftWeights } else { Files::DraftConfig };
        self.obtain(&Wanted { model: asked.draft.clone(), commit: asked.draft_commit.clone(), files })
    }

    fn obtain(&self, wanted: &Wanted) -> Result<()> {
        let Some(download) = self.activity.downloads.request(wanted)? else { return Ok(()) };
        self.activity.follow(download.progress.clone());
        while !self.activity.interrupt.is_raised() {
            if let Some(outcome) = download.outcome() {
                self.activity.enter(Phase::Loading);
                return outcome;
            }
            std::thread::sleep(DOWNLOAD_POLL_INTERVAL);
        }
        Err(superseded())
    }
}

/// Shows a load's progress, and ends it once another shard is wanted.
pub(super) fn observer<'a>(
    activity: &'a Activity,
    load: &Load,
    assignment: &Assignment,
    weight_bytes: u64,
) -> impl Fn(u64) -> Result<()> + use<'a> {
    let value_bytes = weight_bytes as f64 / assignment.weight_values().max(1) as f64;
    let load = Load { experts: Vec::new(), ..load.clone() };
    move |values| {
        activity.note_loaded((values as f64 * value_bytes) as u64, weight_bytes);
        if activity.has_superseded(&load) { Err(superseded()) } else { Ok(()) }
    }
}

fn superseded() -> Error {
    Error::Setup("the epoch ended before its shard was loaded".into())
}
