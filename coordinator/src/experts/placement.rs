//! Comparing placements, and sending them to workers.

use flotilla_cluster::LayerExperts;
use flotilla_proto::internal::{LayerPlacement, RankExperts};

/// With each rank's experts ascending, which is how placements are compared and sent.
pub(super) fn sorted(layers: &[LayerExperts]) -> Vec<LayerExperts> {
    let mut layers = layers.to_vec();
    layers.iter_mut().flat_map(|layer| &mut layer.ranks).for_each(|held| held.sort_unstable());
    layers
}

/// How many experts each rank must load to get from one to the other.
pub(super) fn arrivals<'a>(old: &'a LayerExperts, new: &'a LayerExperts) -> impl Iterator<Item = usize> {
    old.ranks.iter().zip(&new.ranks).map(|(old, new)| new.iter().filter(|expert| !old.contains(expert)).count())
}

pub fn to_wire(layer: &LayerExperts) -> LayerPlacement {
    let ranks = layer.ranks.iter().map(|experts| RankExperts { experts: experts.clone() }).collect();
    LayerPlacement { layer: layer.layer as u32, ranks }
}
