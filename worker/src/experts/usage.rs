//! Turns the routers' running counts into reports of what is new.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use flotilla_kernels::{Backend, ExpertCounts};
use flotilla_proto::internal::{ExpertUse, LayerUse};

use crate::error::Result;
use crate::layers::ExpertPool;

const REPORT_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Usage {
    reported: BTreeMap<usize, ExpertCounts>,
    /// None while every step has been reported.
    due: Option<Instant>,
}

impl Usage {
    pub fn note_step(&mut self) {
        self.due.get_or_insert_with(|| Instant::now() + REPORT_INTERVAL);
    }

    pub fn due_in(&self) -> Option<Duration> {
        self.due.map(|due| due.saturating_duration_since(Instant::now()))
    }

    /// What has been counted since the last call. Of steps in flight, that may be only a part.
    pub fn take<B: Backend>(&mut self, backend: &mut B, pool: &ExpertPool<B>, with_tokens: bool) -> Result<ExpertUse> {
        self.due = None;
        let mut layers = Vec::new();
        for (&layer, router) in &pool.routers {
            let now = backend.expert_counts(router)?;
            let before = self.reported.entry(layer).or_default();
            before.tokens.resize(now.tokens.len(), 0);
            let tokens = now.tokens.iter().zip(&before.tokens).map(|(now, before)| now.saturating_sub(*before));
            layers.push(LayerUse {
                layer: layer as u32,
                tokens: if with_tokens { tokens.collect() } else { Vec::new() },
                steps: now.steps.saturating_sub(before.steps),
                used: now.used.saturating_sub(before.used),
            });
            *before = now;
        }
        Ok(ExpertUse { layers })
    }
}
