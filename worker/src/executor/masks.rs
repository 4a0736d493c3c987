//! Gets a step's masks to the device between its forward pass and its sampling.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flotilla_kernels::{Sampled, Sheets};
use flotilla_proto::internal::LearnGrammar;

use super::{Rank, Reporter};
use crate::error::Result;
use crate::guides::{Guide, Library, ReadCompiler, Workshop};

/// A mask that takes less is never slow: leaving its sequence out of steps would cost more than waiting.
const LEAST_PATIENCE: Duration = Duration::from_millis(1);

/// The outputs of a step that follow grammars.
pub struct Guided {
    outputs: Vec<(usize, Arc<Guide>)>,
    /// The last step that samples a token which these masks depend on.
    follows: u64,
    began: Instant,
    waited: Duration,
}

impl Guided {
    pub fn new(step: u64, outputs: Vec<(usize, Arc<Guide>)>) -> Option<Self> {
        let follows = outputs.iter().map(|(_, guide)| guide.join(step)).max()?;
        Some(Self { outputs, follows, began: Instant::now(), waited: Duration::ZERO })
    }

    /// Starts on the next masks.
    pub fn absorb(&self, step: u64, samples: &[Sampled]) {
        // A step is queued while the one before runs, so half of this is the forward pass that a mask can hide behind.
        let patience = (self.began.elapsed().saturating_sub(self.waited) / 2).max(LEAST_PATIENCE);
        for (output, guide) in &self.outputs {
            if let Some(sample) = samples.get(*output) {
                guide.absorb(step, sample.token, patience);
            }
        }
    }
}

impl<B: Sheets> Rank<B> {
    pub(super) fn learn_grammar(
        &mut self,
        library: &mut Library,
        order: LearnGrammar,
        read: ReadCompiler,
        reporter: &Reporter,
    ) -> Result<()> {
        if self.workshop.is_none() && self.assignment.stage().samples() {
            self.workshop = Some(Arc::new(Workshop::new(self.assignment.source(), self.assignment.shard.rank, read)?));
        }
        library.learn(order, self.workshop.clone(), reporter);
        Ok(())
    }

    /// Samples these outputs of the step that is being queued, whose forward pass runs meanwhile.
    pub(super) fn sample(&mut self, outputs: Range<usize>) -> Result<()> {
        if let Some(mut guided) = self.guided.take() {
            self.await_step(guided.follows)?;
            let (began, words) = (Instant::now(), self.assignment.capacity.vocabulary.div_ceil(32));
            for (output, guide) in guided.outputs.iter().filter(|(output, _)| outputs.contains(output)) {
                guide.apply(|mask| self.backend.allow(*output, &mask[..mask.len().min(words)])).transpose()?;
            }
            guided.waited += began.elapsed();
            self.guided = Some(guided);
        }
        self.allow_outlooks(&outputs)?;
        Ok(self.decoder.sample(&mut self.backend, outputs)?)
    }
}
