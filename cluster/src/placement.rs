//! What makes a placement of experts valid, and how even it is.

use crate::{ExpertLayout, ExpertPlacement, LayerExperts, View};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Invalid {
    #[error("layer {0} has no experts in this model")]
    NoSuchLayer(usize),
    #[error("layer {0} is given twice, or out of order")]
    LayerOrder(usize),
    #[error("layer {0} is missing")]
    MissingLayer(usize),
    #[error("layer {layer} lists {given} ranks, and the model runs with {ranks} expert ranks")]
    Ranks { layer: usize, given: usize, ranks: u32 },
    #[error("layer {layer} names expert {expert}, and a layer has experts 0 to {}", experts.saturating_sub(1))]
    NoSuchExpert { layer: usize, expert: u32, experts: u32 },
    #[error("layer {layer} gives rank {rank} expert {expert} twice, and a rank holds one copy")]
    Twice { layer: usize, rank: usize, expert: u32 },
    #[error(
        "layer {layer} gives rank {rank} {given} experts, and it has room for {slots}; --redundant-experts makes more"
    )]
    Crowded { layer: usize, rank: usize, given: usize, slots: usize },
    #[error("layer {layer} gives expert {expert} to no rank")]
    Unplaced { layer: usize, expert: usize },
}

pub fn check(layout: &ExpertLayout, layers: &[LayerExperts]) -> Result<(), Invalid> {
    if let Some(stranger) = layers.iter().find(|it| layout.layers.binary_search(&it.layer).is_err()) {
        return Err(Invalid::NoSuchLayer(stranger.layer));
    }
    if let Some(pair) = layers.windows(2).find(|pair| pair[0].layer >= pair[1].layer) {
        return Err(Invalid::LayerOrder(pair[1].layer));
    }
    if let Some(&missing) = layout.layers.iter().find(|&&layer| layers.iter().all(|it| it.layer != layer)) {
        return Err(Invalid::MissingLayer(missing));
    }
    layers.iter().try_for_each(|layer| check_layer(layout, layer))
}

fn check_layer(layout: &ExpertLayout, &LayerExperts { layer, ref ranks }: &LayerExperts) -> Result<(), Invalid> {
    if ranks.len() != layout.ep as usize {
        return Err(Invalid::Ranks { layer, given: ranks.len(), ranks: layout.ep });
    }
    let (experts, slots) = (layout.experts, layout.slots());
    let mut last_holders = vec![None; experts as usize];
    for (rank, held) in ranks.iter().enumerate() {
        for &expert in held {
            let holder =
                last_holders.get_mut(expert as usize).ok_or(Invalid::NoSuchExpert { layer, expert, experts })?;
            if holder.replace(rank) == Some(rank) {
                return Err(Invalid::Twice { layer, rank, expert });
            }
        }
        if held.len() > slots {
            return Err(Invalid::Crowded { layer, rank, given: held.len(), slots });
        }
    }
    last_holders.iter().position(Option::is_none).map_or(Ok(()), |expert| Err(Invalid::Unplaced { layer, expert }))
}

/// The stored placement if it is valid for this layout, or else the last one that was.
pub fn in_force<'a>(view: &'a View, id: &str, layout: &ExpertLayout) -> Option<&'a ExpertPlacement> {
    let stored = view.expert_placements.get(id).into_iter().chain(view.proven_placements.get(id).map(|it| &it.0));
    stored.into_iter().find(|placement| check(layout, &placement.layers).is_ok())
}

/// The busiest rank's load over the mean; `None` with no load.
pub fn imbalance(loads: &[f64]) -> Option<f64> {
    let total: f64 = loads.iter().sum();
    (total > 0.0).then(|| loads.iter().copied().fold(0.0, f64::max) * loads.len() as f64 / total)
}

/// Over the layers that have counted any tokens.
pub fn mean_imbalance(layers: impl Iterator<Item = Option<f64>>) -> Option<f64> {
    let known: Vec<_> = layers.flatten().collect();
    (!known.is_empty()).then(|| known.iter().sum::<f64>() / known.len() as f64)
}
