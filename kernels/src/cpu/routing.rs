//! Which experts a token chooses, and with what weights.

use super::elementwise::{exponentiate, sigmoid};
use super::matrix::Matrix;
use crate::{Error, ExpertCounts, ExpertGroups, HeldExpert, Result, Routing, Scoring};

/// Keeps weights that have all underflowed from being divided by zero.
const LEAST_TOTAL: f32 = 1e-20;

pub struct Router {
    pub(super) weight: Matrix,
    /// One for each expert.
    pub(super) bias: Vec<f32>,
    pub(super) held: Vec<Option<HeldExpert>>,
    pub(super) counts: ExpertCounts,
}

#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Pick {
    pub expert: u32,
    pub weight: f32,
}

impl Pick {
    /// What a row of padding picks.
    pub const NONE: Self = Self { expert: u32::MAX, weight: 0.0 };
}

impl Router {
    pub(super) fn new(routing: &Routing, weight: Matrix, bias: Option<&[f32]>) -> Result<Self> {
        let experts = routing.experts;
        let bias = bias.map_or_else(|| vec![0.0; experts], <[f32]>::to_vec);
        if weight.rows != experts + usize::from(routing.shared_gate) || bias.len() != experts {
            let (rows, biases) = (weight.rows, bias.len());
            return Err(Error::Unsupported(format!("{rows} rows and {biases} biases cannot route with {routing:?}")));
        }
        let counts = ExpertCounts { tokens: vec![0; experts], ..ExpertCounts::default() };
        Ok(Self { weight, bias, held: vec![None; experts], counts })
    }

    /// The slot that serves this row's pick, if this rank does.
    pub(super) fn slot(&self, row: usize, pick: Pick) -> Option<usize> {
        let held = (*self.held.get(pick.expert as usize)?)?;
        ((row + pick.expert as usize) % held.copies == held.copy).then_some(held.slot)
    }
}

pub fn check(routing: &Routing) -> Result<()> {
    let eligible = match routing.groups {
        None => routing.experts,
        Some(ExpertGroups { count, kept, judged_by })
            if routing.experts.is_multiple_of(count)
                && (1..=count).contains(&kept)
                && (1..=routing.experts / count).contains(&judged_by) =>
        {
            routing.experts / count * kept
        }
        Some(_) => 0,
    };
    if (1..=eligible).contains(&routing.chosen) {
        Ok(())
    } else {
        Err(Error::Unsupported(format!("cannot route with {routing:?}")))
    }
}

/// Turns a token's logits into scores, and fills `picks`, best first. A NaN ranks last, so picks are always distinct
/// experts.
pub fn pick(routing: &Routing, bias: &[f32], scores: &mut [f32], picks: &mut [Pick]) {
    match routing.scoring {
        Scoring::Softmax => {
            let total = exponentiate(scores, 1.0);
            scores.iter_mut().for_each(|score| *score /= total);
        }
        Scoring::Sigmoid => scores.iter_mut().for_each(|score| *score = sigmoid(*score)),
    }
    let merits: Vec<f32> = scores.iter().zip(bias).map(|(score, bias)| score + bias).collect();
    let eligible = match routing.groups {
        None => (0..routing.experts).collect(),
        Some(ExpertGroups { count, kept, judged_by }) => {
            let size = routing.experts / count;
            let members = |group: usize| group * size..(group + 1) * size;
            let worth = |group| best(&merits, members(group).collect(), judged_by).iter().map(|&at| merits[at]).sum();
            let worths: Vec<f32> = (0..count).map(worth).collect();
            best(&worths, (0..count).collect(), kept).into_iter().flat_map(members).collect()
        }
    };
    let chosen = best(&merits, eligible, routing.chosen);
    let total = match routing.renormalise {
        true => chosen.iter().map(|&expert| scores[expert]).sum::<f32>() + LEAST_TOTAL,
        false => 1.0,
    };
    for (pick, expert) in picks.iter_mut().zip(chosen) {
        *pick = Pick { expert: expert as u32, weight: scores[expert] / total * routing.scale };
    }
}

/// The `count` candidates with the highest merits, best first.
fn best(merits: &[f32], mut candidates: Vec<usize>, count: usize) -> Vec<usize> {
    // `max` passes over a NaN, and adding zero makes both zeros one.
    let merit = |candidate: usize| merits[candidate].max(f32::NEG_INFINITY) + 0.0;
    let order = |&one: &usize, &other: &usize| merit(other).total_cmp(&merit(one)).then(one.cmp(&other));
    candidates.select_nth_unstable_by(count - 1, order);
    candidates.truncate(count);
    candidates.sort_unstable_by(order);
    candidates
}
