//! How many tokens chose each expert, and the load that this puts on each rank.

use flotilla_cluster::{Assignment, ExpertLayout, LayerExperts, rpc};
use flotilla_proto::internal::{Pulse, WatchRequest};
use futures::future::join_all;

use crate::ticks::unless_silent;

/// For each layer that has experts, the tokens of each expert.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Counts(pub Vec<Vec<u64>>);

impl Counts {
    pub fn none(layout: &ExpertLayout) -> Self {
        Self(vec![vec![0; layout.experts as usize]; layout.layers.len()])
    }

    /// The first pulse, with counts, of each coordinator of these replicas that answers.
    pub async fn pulses(replicas: &[&Assignment]) -> Vec<Pulse> {
        let mut addresses: Vec<_> = replicas.iter().map(|replica| &replica.coordinator.address).collect();
        addresses.sort();
        addresses.dedup();
        let first = async |address: &String| {
            let mut client = rpc::coordinator_client(address).ok()?;
            client.watch(WatchRequest { expert_counts: true }).await.ok()?.into_inner().message().await.ok()?
        };
        let pulses = join_all(addresses.into_iter().map(|address| unless_silent(first(address)))).await;
        pulses.into_iter().flatten().flatten().collect()
    }

    /// The recent counts of these replicas together.
    pub fn recent(layout: &ExpertLayout, replicas: &[&Assignment], pulses: &[Pulse]) -> Self {
        let mut counts = Self::none(layout);
        let reports = pulses.iter().flat_map(|pulse| &pulse.replicas);
        for report in reports.filter(|report| replicas.iter().any(|replica| replica.id == report.id)) {
            for (sums, layer) in counts.0.iter_mut().zip(report.experts.iter().flat_map(|experts| &experts.layers)) {
                sums.iter_mut().zip(&layer.tokens).for_each(|(sum, &tokens)| *sum = sum.saturating_add(tokens));
            }
        }
        counts
    }

    /// How often the average expert was chosen, in the layer that has counted least.
    pub fn per_expert(&self) -> f64 {
        let mean = |layer: &Vec<u64>| layer.iter().map(|&tokens| tokens as f64).sum::<f64>() / layer.len() as f64;
        self.0.iter().map(mean).reduce(f64::min).unwrap_or(0.0)
    }
}

pub(super) fn copies(ranks: &[Vec<u32>], experts: usize) -> Vec<usize> {
    let mut copies = vec![0; experts];
    ranks.iter().flatten().for_each(|&expert| copies[expert as usize] += 1);
    copies
}

/// The copies of an expert share its tokens equally.
pub fn rank_loads(layer: &LayerExperts, tokens: &[u64]) -> Vec<f64> {
    let copies = copies(&layer.ranks, tokens.len());
    let share = |&expert: &u32| tokens[expert as usize] as f64 / copies[expert as usize] as f64;
    layer.ranks.iter().map(|held| held.iter().map(share).fold(0.0, |sum, more| sum + more)).collect()
}
