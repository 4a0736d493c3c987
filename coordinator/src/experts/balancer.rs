//! Evens out the load of expert ranks with few moves. It is synchronous and does no I/O.

use flotilla_cluster::{ExpertLayout, LayerExperts};

use super::{
    counts::{Counts, copies, rank_loads},
    imbalance,
    placement::{arrivals, sorted},
};

/// Experts stop moving once the busiest rank is this close to the mean.
const EVEN_ENOUGH: f64 = 1.005;
/// A spare copy passes to another expert only if that one's copies are this much busier than those left behind.
const HOTTER_BY: f64 = 1.1;

/// What a change must gain, in the busiest rank's load over the mean, to be worth loading experts for.
#[derive(Clone, Copy, Debug)]
pub struct Eagerness {
    pub(super) layer_gain: f64,
    pub(super) mean_gain: f64,
    /// Fewer tokens for the average expert say more about chance than about the traffic.
    least_tokens: f64,
}

impl Eagerness {
    pub const ASKED: Self = Self { layer_gain: 0.01, mean_gain: 0.0, least_tokens: 0.0 };
    pub const AUTOMATIC: Self = Self { layer_gain: 0.02, mean_gain: 0.03, least_tokens: 256.0 };
}

#[derive(Debug)]
pub struct Rebalanced {
    pub layers: Vec<LayerExperts>,
    /// Copies that a rank must load.
    pub moves: usize,
    /// The busiest rank's load over the mean, averaged over the layers.
    pub before: f64,
    pub after: f64,
}

impl Rebalanced {
    pub fn summary(&self) -> String {
        let Self { moves, before, after, .. } = self;
        let plural = if *moves == 1 { "" } else { "s" };
        format!("moving {moves} expert{plural} takes the busiest rank from {before:.2} to {after:.2} times the mean")
    }
}

/// Runs of neighbours, and spare copies as if every expert were used equally.
pub fn initial(layout: &ExpertLayout) -> Vec<LayerExperts> {
    let start = |rank: u32| rank * (layout.experts / layout.ep) + rank.min(layout.experts % layout.ep);
    let ranks = (0..layout.ep).map(|rank| (start(rank)..start(rank + 1)).collect()).collect();
    let tokens = vec![1; layout.experts as usize];
    let mut board = Board::new(layout, ranks, &tokens);
    board.use_spare_copies();
    let layers = layout.layers.iter().map(|&layer| LayerExperts { layer, ranks: board.ranks.clone() });
    sorted(&layers.collect::<Vec<_>>())
}

/// `current` must be valid. `None` if no change is worth making.
pub fn rebalance(
    layout: &ExpertLayout,
    current: &[LayerExperts],
    counts: &Counts,
    eagerness: Eagerness,
) -> Option<Rebalanced> {
    if counts.per_expert() < eagerness.least_tokens {
        return None;
    }
    let mut outcome = Rebalanced { layers: Vec::new(), moves: 0, before: 0.0, after: 0.0 };
    for (old, tokens) in current.iter().zip(&counts.0) {
        let mut board = Board::new(layout, old.ranks.clone(), tokens);
        board.release_cold_copies();
        board.use_spare_copies();
        while board.relieve_busiest() {}
        let new = LayerExperts { layer: old.layer, ranks: board.ranks };

        let judge = |layer| imbalance(&rank_loads(layer, tokens)).unwrap_or(1.0);
        let kept = if judge(old) - judge(&new) >= eagerness.layer_gain { &new } else { old };
        outcome.before += judge(old) / current.len() as f64;
        outcome.after += judge(kept) / current.len() as f64;
        outcome.moves += arrivals(old, kept).sum::<usize>();
        outcome.layers.push(kept.clone());
    }
    let is_worth_it = outcome.before - outcome.after > eagerness.mean_gain;
    is_worth_it.then(|| Rebalanced { layers: sorted(&outcome.layers), ..outcome })
}

/// One layer's placement while it is being changed.
struct Board<'a> {
    ranks: Vec<Vec<u32>>,
    tokens: &'a [u64],
    copies: Vec<usize>,
    slots: usize,
    /// How many copies there are to be, of all experts together.
    total: usize,
}

impl<'a> Board<'a> {
    fn new(layout: &ExpertLayout, ranks: Vec<Vec<u32>>, tokens: &'a [u64]) -> Self {
        let copies = copies(&ranks, tokens.len());
        let total = (tokens.len() + layout.redundant as usize).max(copies.iter().sum());
        Self { ranks, tokens, copies, slots: layout.slots(), total }
    }

    fn share(&self, expert: u32) -> f64 {
        self.tokens[expert as usize] as f64 / self.copies[expert as usize] as f64
    }

    fn loads(&self) -> Vec<f64> {
        self.ranks.iter().map(|held| held.iter().map(|&expert| self.share(expert)).sum()).collect()
    }

    /// The expert that gains most from another copy.
    fn hottest(&self, copies: &[usize]) -> Option<(usize, f64)> {
        let open = (0..copies.len()).filter(|&expert| copies[expert] < self.ranks.len());
        least(open.map(|expert| (expert, -(self.tokens[expert] as f64) / copies[expert] as f64)))
            .map(|(expert, share)| (expert, -share))
    }

    /// Drops the spare copies that other experts have more use for.
    fn release_cold_copies(&mut self) {
        let mut planned = self.copies.clone();
        for _ in 0..self.total {
            let copied = (0..planned.len()).filter(|&expert| planned[expert].min(self.copies[expert]) > 1);
            let coldest = least(copied.map(|it| (it, self.tokens[it] as f64 / (planned[it] - 1) as f64)));
            let Some(((cold, left), (hot, share))) = coldest.zip(self.hottest(&planned)) else { return };
            if share <= left * HOTTER_BY {
                return;
            }
            (planned[cold], planned[hot]) = (planned[cold] - 1, planned[hot] + 1);
            let loads = self.loads();
            let holders = (0..loads.len()).filter(|&rank| self.ranks[rank].contains(&(cold as u32)));
            let Some((rank, _)) = least(holders.map(|rank| (rank, -loads[rank]))) else { return };
            self.ranks[rank].retain(|&expert| expert as usize != cold);
            self.copies[cold] -= 1;
        }
    }

    fn use_spare_copies(&mut self) {
        for _ in self.copies.iter().sum()..self.total {
            let Some((hot, _)) = self.hottest(&self.copies) else { return };
            self.add_copy(hot as u32);
        }
    }

    /// To the idlest rank that lacks it, preferring one with room. A full one passes an expert on to a rank with room.
    fn add_copy(&mut self, expert: u32) -> Option<()> {
        let loads = self.loads();
        let idlest = |wanted: &dyn Fn(&Vec<u32>) -> bool| {
            least(loads.iter().copied().enumerate().filter(|&(rank, _)| wanted(&self.ranks[rank]))).map(|it| it.0)
        };
        let (has_room, lacks) = (|held: &Vec<u32>| held.len() < self.slots, |held: &Vec<u32>| !held.contains(&expert));
        let rank = match idlest(&|held| has_room(held) && lacks(held)) {
            Some(rank) => rank,
            None => {
                let (full, roomy) = (idlest(&lacks)?, idlest(&has_room)?);
                let place = self.ranks[full].iter().position(|other| !self.ranks[roomy].contains(other))?;
                let passed = self.ranks[full].swap_remove(place);
                self.ranks[roomy].push(passed);
                full
            }
        };
        self.ranks[rank].push(expert);
        self.copies[expert as usize] += 1;
        Some(())
    }

    /// Makes the one move or swap that does the busiest rank most good, if any does.
    fn relieve_busiest(&mut self) -> bool {
        let loads = self.loads();
        let mean = loads.iter().sum::<f64>() / loads.len() as f64;
        let busiest = least(loads.iter().map(|load| -load).enumerate()).map_or(0, |(rank, _)| rank);
        let lacking = |from: usize, to: usize| -> Vec<u32> {
            self.ranks[from].iter().copied().filter(|expert| !self.ranks[to].contains(expert)).collect()
        };
        // A gain of a thousandth is not worth a move, and requiring one ends the search.
        let (mut best, mut lowest_peak) = (None, loads[busiest] - mean / 1000.0);
        for other in (0..loads.len()).filter(|&other| other != busiest && loads[busiest] > mean * EVEN_ENOUGH) {
            let nothing = (self.ranks[other].len() < self.slots).then_some(None);
            let returns: Vec<_> = nothing.into_iter().chain(lacking(other, busiest).into_iter().map(Some)).collect();
            for given in lacking(busiest, other) {
                for &taken in &returns {
                    let shifted = self.share(given) - taken.map_or(0.0, |taken| self.share(taken));
                    let peak = (loads[busiest] - shifted).max(loads[other] + shifted);
                    if peak < lowest_peak {
                        (best, lowest_peak) = (Some((other, given, taken)), peak);
                    }
                }
            }
        }
        let Some((other, given, taken)) = best else { return false };
        self.ranks[busiest].retain(|&expert| expert != given);
        self.ranks[busiest].extend(taken);
        self.ranks[other].retain(|&expert| Some(expert) != taken);
        self.ranks[other].push(given);
        true
    }
}

/// The first of those with the least value.
fn least(values: impl Iterator<Item = (usize, f64)>) -> Option<(usize, f64)> {
    values.min_by(|one, other| one.1.total_cmp(&other.1))
}
