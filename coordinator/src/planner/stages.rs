//! Divides a model's layers among stages of given memory and speed.

use std::ops::Range;

use super::{Demand, demand::Costs};

/// The part of the largest possible KV pool that is kept while layers move towards faster stages.
const KEPT_KV_PERCENT: u64 = 75;

/// A tensor group, which is as small and as slow as its weakest rank.
#[derive(Clone, Copy)]
pub struct Stage {
    pub budget: u64,
    pub speed: f32,
}

/// The most layers that each stage can hold with KV for `tokens`.
fn capacities(costs: &Costs, stages: &[Stage], tokens: u64) -> impl Iterator<Item = u64> {
    let layer = costs.layer_with(tokens);
    stages.iter().enumerate().map(move |(index, stage)| {
        stage.budget.saturating_sub(costs.tables(index == 0, index + 1 == stages.len())) / layer
    })
}

pub fn hold(demand: &Demand, costs: &Costs, stages: &[Stage], tokens: u64) -> bool {
    let add = |sum: u64, layers| (layers > 0).then_some(sum.saturating_add(layers));
    capacities(costs, stages, tokens).try_fold(0, add).is_some_and(|layers| layers >= demand.layers as u64)
}

/// The stages must [`hold`] the model with `tokens`. They get equal work for their speed, as far as memory allows.
pub fn divide(demand: &Demand, costs: &Costs, stages: &[Stage], tokens: u64) -> Vec<Range<usize>> {
    let last = stages.len() - 1;
    if last == 0 {
        return std::iter::once(0..demand.layers).collect();
    }
    let most = highest(tokens, demand.most_tokens, |tokens| hold(demand, costs, stages, tokens));
    let kept = (most / 100 * KEPT_KV_PERCENT).max(most.min(demand.roomy_tokens)).max(tokens);
    let capacities: Vec<_> = capacities(costs, stages, kept).collect();

    let mut counts = vec![1; stages.len()];
    for _ in stages.len()..demand.layers {
        let time = |index: usize| {
            let bytes =
                (counts[index] + 1) as f64 * costs.layer as f64 + costs.tables(index == 0, index == last) as f64;
            bytes / f64::from(stages[index].speed.max(f32::MIN_POSITIVE))
        };
        let open = (0..stages.len()).filter(|&index| counts[index] < capacities[index]);
        let quickest = open.min_by(|&one, &other| time(one).total_cmp(&time(other)));
        counts[quickest.unwrap_or(0)] += 1;
    }
    let mut end = 0;
    let next_range = |count: u64| {
        let start = end;
        end += count as usize;
        start..end
    };
    counts.into_iter().map(next_range).collect()
}

/// Bisects for the highest value up to `high` that `works`. It is `low`, or a value that was seen to work.
pub fn highest(mut low: u64, mut high: u64, mut works: impl FnMut(u64) -> bool) -> u64 {
    while low < high {
        let middle = high - (high - low) / 2;
        if works(middle) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    low
}
