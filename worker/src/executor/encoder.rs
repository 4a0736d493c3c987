//! A worker that holds only a vision tower, outside any replica's communicator.

use std::time::Instant;

use flotilla_kernels::Sheets;
use flotilla_models::TensorRank;
use flotilla_proto::internal::{self, Content, EncodeRequest, Load, Placement, Ready, report};
use tokio::sync::oneshot;

use super::loading::observer;
use super::{Assignment, Executor, Phase, Reporter, memory};
use crate::error::{Error, Result, require};
use crate::vision::Tower;

/// Dropped unanswered if the epoch ends. An error is about the picture, and the epoch goes on.
pub type Answer = oneshot::Sender<Result<Content, String>>;

/// The tower drops before its back end.
pub struct Encoder<B: Sheets> {
    tower: Tower<B>,
    backend: B,
    assignment: Assignment,
}

impl<B: Sheets> Executor<'_, B> {
    pub(super) fn become_encoder(&mut self, load: &Load, reporter: &Reporter) -> Result<(Phase<B>, report::Kind)> {
        if !self.encoder.as_ref().is_some_and(|encoder| encoder.assignment.is_for(load)) {
            self.encoder = Some(self.read_tower(load)?);
        }
        self.load_has_faulted = false;
        self.activity.enter(internal::Phase::Serving);
        reporter.start_meter(Placement::default());
        Ok((Phase::Encoding, report::Kind::Ready(Ready::default())))
    }

    fn read_tower(&mut self, load: &Load) -> Result<Encoder<B>> {
        let (activity, device) = (self.activity, self.options.device);
        activity.enter(internal::Phase::Loading);
        self.download(load)?;
        let mut assignment = Assignment::new(load)?;
        let mut loader = assignment.loader()?;
        let vision = assignment.architecture.vision.as_ref();
        let vision = vision.ok_or_else(|| Error::Command("the model has no vision tower for an encoder".into()))?;
        let weight_bytes = assignment.weight_bytes(device, &loader);
        memory::check_cap(self.options.memory, weight_bytes, 0)?;

        (self.rank, self.encoder) = (None, None);
        let observer = observer(activity, load, &assignment, weight_bytes);
        loader.observer = &observer;
        let (start, mut backend) = (Instant::now(), (self.make_backend)(&assignment)?);
        let mut tower = Tower::load(&mut backend, &loader, vision, TensorRank::ALONE, assignment.most_pixels)?;
        activity.enter(internal::Phase::WarmingUp);
        tower.warm_up(&mut backend, None)?;
        tracing::info!(%device, "loaded the vision tower in {:.1?}", start.elapsed());
        Ok(Encoder { tower, backend, assignment })
    }

    pub(super) fn encode(&mut self, request: EncodeRequest, answer: Answer) -> Result<()> {
        require!(matches!(self.phase, Phase::Encoding), "a picture came to a worker that is not an encoder");
        let Some(Encoder { tower, backend, .. }) = self.encoder.as_mut().filter(|_| !answer.is_closed()) else {
            return Ok(());
        };
        let (media, pixels) = (request.media.unwrap_or_default(), request.pixels.unwrap_or_default());
        let features = match tower.encode(backend, None, &media, &pixels.data, Some(&self.activity.tower_times)) {
            Err(Error::Command(problem)) => Err(problem),
            outcome => Ok(outcome?),
        };
        // Whoever has stopped waiting asks another encoder, or has no more use for it.
        let _ = answer.send(features);
        Ok(())
    }
}
