//! Gets a shard onto the device: from the Hub if need be, and not at all if it is there already.

use std::time::{Duration, Instant};

use flotilla_kernels::Backend;
use flotilla_models::{Dtype, Files};
use flotilla_proto::internal::{Load, Phase};

use super::{Assignment, Executor, Rank, memory};
use crate::downloads::Wanted;
use crate::error::{Error, Result};

const DOWNLOAD_POLL_INTERVAL: Duration = Duration::from_millis(10);

impl<B: Backend> Executor<'_, B> {
    pub(super) fn hold(&mut self, load: &Load) -> Result<&mut Rank<B>> {
        let held = self.rank.take_if(|rank| rank.assignment.is_for(load));
        let rank = held.map_or_else(|| self.read(load), Ok)?;
        Ok(self.rank.insert(rank))
    }

    fn read(&mut self, load: &Load) -> Result<Rank<B>> {
        let activity = self.activity;
        activity.enter(Phase::Loading);
        self.download(load)?;
        let assignment = Assignment::new(load)?;
        let mut loader = assignment.loader()?;
        let (device, shard) = (self.options.device, assignment.shard.clone());
        let weight_bytes = assignment.weight_bytes(device, &loader);
        memory::check_cap(self.options.memory, weight_bytes, 0)?;

        // Any other shard is dropped only now, so that a load that cannot work costs nothing.
        self.rank = None;
        let value_bytes = 2 * weight_bytes / assignment.architecture.weight_bytes(&shard, Dtype::Bf16).max(1);
        let observer = |values| {
            activity.note_loaded(values * value_bytes, weight_bytes);
            if activity.has_superseded(load) { Err(superseded()) } else { Ok(()) }
        };
        loader.observer = &observer;
        let start = Instant::now();
        let backend = (self.make_backend)(&assignment)?;
        let rank = Rank::load(assignment, &loader, weight_bytes, backend, activity.interrupt.clone())?;
        let tensor_rank = shard.tensor.rank();
        tracing::info!(%device, layers = ?shard.layers, tensor_rank, "loaded the shard in {:.1?}", start.elapsed());
        Ok(rank)
    }

    fn download(&self, load: &Load) -> Result<()> {
        let files = if load.dummy_weights { Files::Config } else { Files::WithWeights };
        let wanted = Wanted { model: load.model.clone(), commit: load.commit.clone(), files };
        let Some(download) = self.activity.downloads.request(&wanted)? else { return Ok(()) };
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

fn superseded() -> Error {
    Error::Setup("the epoch ended before its shard was loaded".into())
}
