//! Mixtures of experts: how tokens choose them, and which of them a rank holds.

use crate::{Backend, Quantisation, WeightBlock};

/// The experts that one rank holds, of all its layers together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExpertShape {
    pub hidden_size: usize,
    /// This rank's slice of an expert's intermediate values.
    pub intermediate_size: usize,
    /// How many experts there is room for. A slot may hold an expert of any layer, or none.
    pub slots: usize,
    /// The ranks whose tokens meet in an [`Exchange`]; 1 without one.
    pub sources: usize,
    /// Whether any of them may be packed. Their formats may differ, and some may be plain.
    pub packed: bool,
    pub routing: Routing,
}

/// A token takes the `chosen` experts with the highest score plus bias; ties go to the lowest number. An expert's
/// weight is its score without the bias.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Routing {
    /// In one layer, on all ranks.
    pub experts: usize,
    pub chosen: usize,
    pub scoring: Scoring,
    pub groups: Option<ExpertGroups>,
    /// Divides a token's weights by their sum.
    pub renormalise: bool,
    /// Then multiplies them.
    pub scale: f32,
    /// A weight multiplies its expert's input, and not its output.
    pub weigh_input: bool,
    /// A router has one more row, whose sigmoid multiplies the shared expert's output.
    pub shared_gate: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    Softmax,
    Sigmoid,
}

/// Experts form `count` equal runs, and a token chooses only within the best `kept` of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertGroups {
    pub count: usize,
    pub kept: usize,
    /// A group is as good as the sum of this many (1 or 2) of its highest biased scores.
    pub judged_by: usize,
}

/// `down(silu(gate(x)) * up(x))`, each stored `[out, in]`.
#[derive(Clone, Copy)]
pub struct ExpertWeights<'a> {
    pub gate: WeightBlock<'a>,
    pub up: WeightBlock<'a>,
    pub down: WeightBlock<'a>,
}

impl ExpertWeights<'_> {
    pub fn quantised(&self, to: Quantisation) -> ExpertWeights<'_> {
        ExpertWeights { gate: self.gate.quantised(to), up: self.up.quantised(to), down: self.down.quantised(to) }
    }
}

/// The copy of an expert that this rank holds. Token row `r` uses copy `(r + expert) % copies`, so the ranks
/// agree on who serves it without talking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeldExpert {
    pub slot: usize,
    pub copy: usize,
    pub copies: usize,
}

/// Ranks that attend to different sequences. Each sends its token rows to all the others, which lay them end to
/// end in rank order, run the experts that they hold, and send back their part of each row's sum.
pub struct Exchange<'a, B: Backend> {
    pub group: &'a mut B::Group,
    /// Each rank's token rows in this step, padding included. None is 0.
    pub rows: &'a [usize],
}

/// What one layer's router has seen since it was made.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ExpertCounts {
    /// How many of this rank's own tokens chose each expert, wherever it is held. Padding does not count.
    pub tokens: Vec<u64>,
    pub steps: u64,
    /// The distinct experts that this rank ran in a step, summed over the steps.
    pub used: u64,
}
