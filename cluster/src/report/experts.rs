//! What `status` says of a replica's experts. As JSON, its fields and their values are public.

use flotilla_proto::internal::{LayerPulse, ReplicaPulse};
use serde::Serialize;

use crate::placement::{imbalance, in_force, mean_imbalance};
use crate::{Assignment, View};

#[derive(Serialize)]
pub struct Experts {
    pub per_layer: u32,
    pub redundant: u32,
    pub pinned: bool,
    /// The busiest rank's recent load over the mean, averaged over the layers.
    pub imbalance: Option<f64>,
    pub moving_layers: Option<u32>,
    /// Why the last placement that was written did not take effect.
    pub refused: Option<String>,
    /// Those that have counted any tokens.
    pub layers: Vec<LayerLoad>,
}

#[derive(Serialize)]
pub struct LayerLoad {
    pub layer: u32,
    /// Each expert rank's recent load over the mean.
    pub rank_loads: Vec<f32>,
}

impl LayerLoad {
    fn new(pulse: &LayerPulse) -> Option<Self> {
        let mean = pulse.rank_tokens.iter().sum::<f32>() / pulse.rank_tokens.len() as f32;
        let rank_loads = pulse.rank_tokens.iter().map(|tokens| tokens / mean).collect();
        (mean > 0.0).then_some(Self { layer: pulse.layer, rank_loads })
    }
}

impl Experts {
    pub fn new(assignment: &Assignment, view: &View, pulse: Option<&ReplicaPulse>) -> Option<Self> {
        let layout = assignment.experts.as_ref().filter(|layout| layout.suits(assignment.split().width()))?;
        let placement = assignment.placement_id().and_then(|id| in_force(view, &id, layout));
        let pulse = pulse.and_then(|pulse| pulse.experts.as_ref());
        let of_layer = |it: &LayerPulse| imbalance(&it.rank_tokens.iter().copied().map(f64::from).collect::<Vec<_>>());
        Some(Self {
            per_layer: layout.experts,
            redundant: layout.redundant,
            pinned: placement.is_some_and(|placement| placement.pinned),
            imbalance: pulse.and_then(|pulse| mean_imbalance(pulse.layers.iter().map(of_layer))),
            moving_layers: pulse.map(|pulse| pulse.moving_layers),
            refused: placement.and_then(|placement| placement.refused.clone()),
            layers: pulse.iter().flat_map(|pulse| &pulse.layers).filter_map(LayerLoad::new).collect(),
        })
    }

    pub fn text(&self, ep: u32) -> String {
        let mut parts = vec![format!("experts: {} a layer", self.per_layer)];
        parts.extend((self.redundant > 0).then(|| format!("{} redundant", self.redundant)));
        parts.extend(self.imbalance.filter(|_| ep > 1).map(|it| format!("busiest rank at {it:.2} times the mean")));
        parts.extend(self.pinned.then(|| "pinned".to_owned()));
        parts.extend(self.moving_layers.filter(|&layers| layers > 0).map(|it| format!("layers left to move: {it}")));
        parts.extend(self.refused.as_ref().map(|cause| format!("refused: {cause}")));
        parts.join(", ")
    }
}
