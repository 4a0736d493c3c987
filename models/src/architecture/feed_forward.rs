//! What works on each position by itself.

use super::{ExpertStorage, Parameter, Projection};

#[derive(Clone, Debug, PartialEq)]
pub enum FeedForward {
    Dense(Box<Dense>),
    Experts(Box<Experts>),
}

/// `down(activation(gate(x), up(x)))`.
#[derive(Clone, Debug, PartialEq)]
pub struct Dense {
    pub intermediate_size: usize,
    pub activation: Gate,
    pub gate: Projection,
    pub up: Projection,
    pub down: Projection,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gate {
    Silu,
    /// Phi-3-small's GEGLU. The limit may be infinite.
    ClampedGelu {
        limit: f32,
    },
}

/// The weighted sum of the experts that a token chooses, plus a shared one. All are gated by SiLU.
#[derive(Clone, Debug, PartialEq)]
pub struct Experts {
    pub routing: Routing,
    /// Of one routed expert.
    pub intermediate_size: usize,
    /// A row for each expert.
    pub router: Parameter,
    /// Added to the scores for choosing, but not for weighing.
    pub router_bias: Option<Parameter>,
    /// Has no biases.
    pub shared: Option<Dense>,
    /// One row, whose sigmoid multiplies the shared expert's output.
    pub shared_gate: Option<Parameter>,
    pub(crate) storage: ExpertStorage,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Routing {
    pub experts: usize,
    /// By each token.
    pub chosen: usize,
    pub scoring: Scoring,
    pub groups: Option<ExpertGroups>,
    /// Whether the chosen scores are made to sum to 1, before `scale` multiplies them.
    pub renormalise: bool,
    pub scale: f32,
    /// Whether the weight goes on an expert's input.
    pub weigh_input: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    Softmax,
    Sigmoid,
}

/// A token chooses within the best `kept` of `count` groups, each judged by its `judged_by` highest scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertGroups {
    pub count: usize,
    pub kept: usize,
    pub judged_by: usize,
}

/// One routed expert. Each parameter is a single run of rows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExpertParameters {
    pub gate: Parameter,
    pub up: Parameter,
    pub down: Parameter,
}

impl From<Dense> for FeedForward {
    fn from(dense: Dense) -> Self {
        Self::Dense(Box::new(dense))
    }
}

impl From<Experts> for FeedForward {
    fn from(experts: Experts) -> Self {
        Self::Experts(Box::new(experts))
    }
}

impl FeedForward {
    /// The part that every token runs.
    pub fn dense(&self) -> Option<&Dense> {
        match self {
            Self::Dense(dense) => Some(dense),
            Self::Experts(experts) => experts.shared.as_ref(),
        }
    }
}

impl Dense {
    pub(crate) fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        [&self.gate, &self.up, &self.down].into_iter().flat_map(Projection::parameters)
    }
}

impl Experts {
    pub(crate) fn router_parameters(&self) -> impl Iterator<Item = &Parameter> {
        std::iter::once(&self.router).chain(&self.router_bias).chain(&self.shared_gate)
    }
}
