//! Divides a model's layers among stages of given memory and speed.

use std::ops::Range;

use super::{Demand, width::Costs};

/// The part of the largest possible KV pool that is kept while layers move towards faster stages.
const KEPT_KV_PERCENT: u64 = 75;

/// It is as small and as slow as its weakest rank.
#[derive(Clone, Copy)]
pub struct Stage {
    pub budget: u64,
    pub speed: f32,
}

/// How far the stage at `index` gets from layer `start` with KV for `tokens`, leaving a layer for each later stage.
fn reach(costs: &Costs<'_>, stages: &[Stage], index: usize, start: usize, tokens: u64) -> usize {
    let later = stages.len() - 1 - index;
    let room = stages[index].budget.saturating_sub(costs.tables(index == 0, later == 0));
    let limit = costs.layers().saturating_sub(later).max(start);
    // Where layers are alike, the guess is right.
    let mut end = start + (room / costs.mean_layer_with(tokens)).min((limit - start) as u64) as usize;
    while end < limit && costs.layers_with(start..end + 1, tokens) <= room {
        end += 1;
    }
    while end > start && costs.layers_with(start..end, tokens) > room {
        end -= 1;
    }
    end
}

/// Whether the stages from `first` on hold the layers from `start` on, if each takes all that it can.
fn hold_rest(costs: &Costs<'_>, stages: &[Stage], first: usize, start: usize, tokens: u64) -> bool {
    let next = |start, index| Some(reach(costs, stages, index, start, tokens)).filter(|&end| end > start);
    (first..stages.len()).try_fold(start, next) == Some(costs.layers())
}

pub fn hold(costs: &Costs<'_>, stages: &[Stage], tokens: u64) -> bool {
    // Most that do not are far too small, which is quicker to see.
    let budget = stages.iter().fold(0, |sum: u64, stage| sum.saturating_add(stage.budget));
    budget >= costs.layers_with(0..costs.layers(), tokens) && hold_rest(costs, stages, 0, 0, tokens)
}

/// The stages must [`hold`] the model with `tokens`. They get equal work for their speed, as far as memory allows.
pub fn divide(demand: &Demand, costs: &Costs<'_>, stages: &[Stage], tokens: u64) -> Vec<Range<usize>> {
    if stages.len() == 1 {
        return std::iter::once(0..demand.layers).collect();
    }
    let most = highest(tokens, demand.most_tokens, |tokens| hold(costs, stages, tokens));
    let kept = (most / 100 * KEPT_KV_PERCENT).max(most.min(demand.roomy_tokens)).max(tokens);
    let kept = if hold(costs, stages, kept) { kept } else { most };

    let (mut start, mut shares) = (0, 0);
    let next_range = |(index, share): (usize, u64)| {
        shares += share;
        let furthest = reach(costs, stages, index, start, kept);
        let wished = costs.boundary(shares).max(start + 1);
        let end = (wished..furthest).find(|&end| hold_rest(costs, stages, index + 1, end, kept)).unwrap_or(furthest);
        std::mem::replace(&mut start, end)..end
    };
    fair_shares(costs, stages, kept).into_iter().enumerate().map(next_range).collect()
}

/// How many layers each stage would get if all were of average size.
fn fair_shares(costs: &Costs<'_>, stages: &[Stage], tokens: u64) -> Vec<u64> {
    let tables = |index: usize| costs.tables(index == 0, index + 1 == stages.len());
    let capacity = |index: usize| stages[index].budget.saturating_sub(tables(index)) / costs.mean_layer_with(tokens);
    let (capacities, layer): (Vec<_>, _) = ((0..stages.len()).map(capacity).collect(), costs.mean_layer_with(0));
    let mut counts = vec![1; stages.len()];
    for _ in stages.len()..costs.layers() {
        let time = |index: usize| {
            let bytes = (counts[index] + 1) as f64 * layer as f64 + tables(index) as f64;
            bytes / f64::from(stages[index].speed.max(f32::MIN_POSITIVE))
        };
        let open = (0..stages.len()).filter(|&index| counts[index] < capacities[index]);
        let quickest = open.min_by(|&one, &other| time(one).total_cmp(&time(other)));
        counts[quickest.unwrap_or(0)] += 1;
    }
    counts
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
