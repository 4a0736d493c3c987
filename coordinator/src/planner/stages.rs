//! Divides a model's layers among stages of given memory and speed.

use std::ops::Range;

use super::{Demand, costs::Costs};

/// The part of the largest possible KV pool that is kept while layers move towards faster stages.
const KEPT_KV_PERCENT: u64 = 75;
/// No KV is given up for a gain in speed that is smaller than this factor.
const NEGLIGIBLE_GAIN: f64 = 1.02;
/// They find the least time to within a fraction of that.
const TIME_BISECTIONS: usize = 10;

/// It is as small and as slow as its weakest rank.
#[derive(Clone, Copy)]
pub struct Stage {
    pub budget: u64,
    pub speed: f32,
}

impl Stage {
    fn pace(&self) -> f64 {
        self.speed.max(f32::MIN_POSITIVE).into()
    }
}

/// What every stage must manage.
#[derive(Clone, Copy)]
struct Terms {
    /// Of KV.
    tokens: u64,
    /// The most for a step, as work over speed.
    time: Option<f64>,
}

/// How far the stage at `index` gets from layer `start`, leaving a layer for each later stage.
fn reach(costs: &Costs<'_>, stages: &[Stage], index: usize, start: usize, Terms { tokens, time }: Terms) -> usize {
    let later = stages.len() - 1 - index;
    let room = stages[index].budget.saturating_sub(costs.tables(index == 0, later == 0));
    let mut limit = costs.layers().saturating_sub(later).max(start);
    if let Some(time) = time {
        limit = limit.min(costs.end_within(start, (time * stages[index].pace()) as u64));
    }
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
fn hold_rest(costs: &Costs<'_>, stages: &[Stage], first: usize, start: usize, terms: Terms) -> bool {
    let next = |start, index| Some(reach(costs, stages, index, start, terms)).filter(|&end| end > start);
    (first..stages.len()).try_fold(start, next) == Some(costs.layers())
}

pub fn hold(costs: &Costs<'_>, stages: &[Stage], tokens: u64) -> bool {
    // Most that do not are far too small, which is quicker to see.
    let budget = stages.iter().fold(0, |sum: u64, stage| sum.saturating_add(stage.budget));
    budget >= costs.layers_with(0..costs.layers(), tokens)
        && hold_rest(costs, stages, 0, 0, Terms { tokens, time: None })
}

/// The stages must [`hold`] the model with `tokens`. The slowest becomes as fast as memory allows.
pub fn divide(demand: &Demand, costs: &Costs<'_>, stages: &[Stage], tokens: u64) -> Vec<Range<usize>> {
    if stages.len() == 1 {
        return std::iter::once(0..demand.layers).collect();
    }
    let (terms, mut start) = (best_terms(demand, costs, stages, tokens), 0);
    let next_range = |index: usize| {
        let furthest = reach(costs, stages, index, start, terms);
        let wished = fair_end(costs, &stages[index..], start).max(start + 1);
        let end = (wished..furthest).find(|&end| hold_rest(costs, stages, index + 1, end, terms)).unwrap_or(furthest);
        std::mem::replace(&mut start, end)..end
    };
    (0..stages.len()).map(next_range).collect()
}

/// The least time that leaves enough KV, and then the most KV at about that time. The stages were seen to meet them.
fn best_terms(demand: &Demand, costs: &Costs<'_>, stages: &[Stage], tokens: u64) -> Terms {
    let meet = |tokens, time| hold_rest(costs, stages, 0, 0, Terms { tokens, time });
    let most = highest(tokens, demand.most_tokens, |tokens| hold(costs, stages, tokens));
    let kept = (most / 100 * KEPT_KV_PERCENT).max(most.min(demand.roomy_tokens)).max(tokens);
    let kept = if hold(costs, stages, kept) { kept } else { most };

    let work = costs.work(0..costs.layers()) as f64;
    let mut low = work / stages.iter().map(Stage::pace).sum::<f64>();
    let mut high = work / stages.iter().map(Stage::pace).fold(f64::MAX, f64::min);
    let mut time = None;
    for _ in 0..TIME_BISECTIONS {
        let middle = (low * high).sqrt();
        if meet(kept, Some(middle)) {
            (high, time) = (middle, Some(middle));
        } else {
            low = middle;
        }
    }
    let time = time.map(|time| time * NEGLIGIBLE_GAIN).filter(|&time| meet(kept, Some(time))).or(time);
    let with_sixteenths = |regained: u64| kept + (most - kept) * regained / 16;
    Terms { tokens: with_sixteenths(highest(0, 16, |regained| meet(with_sixteenths(regained), time))), time }
}

/// The boundary that is nearest to giving the first of `stages` its share, by speed, of the work from layer `start` on.
fn fair_end(costs: &Costs<'_>, stages: &[Stage], start: usize) -> usize {
    let part = stages[0].pace() / stages.iter().map(Stage::pace).sum::<f64>();
    let share = (costs.work(start..costs.layers()) as f64 * part) as u64;
    let end = costs.end_within(start, share);
    let is_next_nearer = end < costs.layers() && costs.work(start..end + 1) - share < share - costs.work(start..end);
    end + usize::from(is_next_nearer)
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
