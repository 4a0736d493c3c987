//! A rank's part of a placement, checked.

use std::collections::BTreeSet;

use flotilla_models::{Architecture, Shard, StageRank};
use flotilla_proto::internal::LayerPlacement;

use crate::error::{Error, Result, require};

/// What this rank is to hold of one layer.
pub struct Holding {
    pub layer: usize,
    /// For each expert that it holds: which copy that is, and of how many.
    pub copies: Vec<Option<(usize, usize)>>,
}

impl Holding {
    /// For every one of the shard's layers that has experts. With one expert rank there is nothing to be told.
    pub fn of_shard(architecture: &Architecture, shard: &Shard, placements: &[LayerPlacement]) -> Result<Vec<Self>> {
        let layers = architecture.expert_layers().filter(|(layer, _)| shard.layers.contains(layer));
        if shard.rank.layout().expert_ranks() == 1 {
            return Ok(layers
                .map(|(layer, all)| Self { layer, copies: vec![Some((0, 1)); all.routing.experts] })
                .collect());
        }
        let holdings = Self::of_layers(architecture, shard, placements)?;
        require!(holdings.len() == layers.count(), "a load must place the experts of all of its layers");
        Ok(holdings)
    }

    /// For a draft, whose experts never move.
    pub fn at_home(architecture: &Architecture, rank: StageRank) -> Vec<Self> {
        let of_layer = |(layer, all): (usize, &flotilla_models::Experts)| {
            let (experts, own) =
                (all.routing.experts, rank.layout().home_experts(all.routing.experts, rank.expert_rank()));
            Self { layer, copies: (0..experts).map(|expert| own.contains(&expert).then_some((0, 1))).collect() }
        };
        architecture.expert_layers().map(of_layer).collect()
    }

    /// For those of the placed layers that are the shard's.
    pub fn of_layers(architecture: &Architecture, shard: &Shard, placements: &[LayerPlacement]) -> Result<Vec<Self>> {
        let (mut holdings, mut seen) = (Vec::new(), BTreeSet::new());
        for placement in placements {
            let layer = placement.layer as usize;
            require!(seen.insert(layer), "layer {layer} is placed twice");
            let experts = architecture.layers.get(layer).and_then(|layer| layer.experts());
            let experts = experts.ok_or_else(|| Error::Command(format!("layer {layer} has no experts to place")))?;
            if shard.layers.contains(&layer) {
                holdings.push(Self::new(placement, experts.routing.experts, shard.rank)?);
            }
        }
        Ok(holdings)
    }

    fn new(placement: &LayerPlacement, experts: usize, rank: StageRank) -> Result<Self> {
        let (layer, layout) = (placement.layer as usize, rank.layout());
        let (ranks, most) = (placement.ranks.len(), layout.slots_per_layer(experts));
        require!(
            ranks == layout.expert_ranks(),
            "layer {layer} is placed on {ranks} of {} ranks",
            layout.expert_ranks()
        );
        let (mut counts, mut own) = (vec![0; experts], vec![None; experts]);
        for (holder, held) in placement.ranks.iter().map(|rank| &rank.experts).enumerate() {
            require!(
                held.len() <= most
                    && held.is_sorted_by(|one, next| one < next)
                    && held.last().is_none_or(|&last| (last as usize) < experts),
                "in layer {layer}, {held:?} are not up to {most} ascending experts among {experts}"
            );
            for expert in held.iter().map(|&expert| expert as usize) {
                if holder == rank.expert_rank() {
                    own[expert] = Some(counts[expert]);
                }
                counts[expert] += 1;
            }
        }
        if let Some(expert) = counts.iter().position(|&copies| copies == 0) {
            return Err(Error::Command(format!("in layer {layer}, no rank holds expert {expert}")));
        }
        Ok(Self { layer, copies: own.into_iter().zip(counts).map(|(copy, copies)| Some((copy?, copies))).collect() })
    }
}
