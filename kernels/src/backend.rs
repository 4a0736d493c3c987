//! The contract between a model's layers and a device.

use std::ops::Range;
use std::time::Duration;

use crate::{Batch, Result, Sampled, Slot, WeightBlock};

/// The sizes that a back end reserves for, so that no step allocates on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    /// Token rows in a step.
    pub tokens: usize,
    /// Slots, spans in a step, and outputs in one call of [`Backend::project_logits`].
    pub sequences: usize,
    /// Tokens in a sequence.
    pub context: usize,
    /// Rows of the whole output head; 0 in a stage that does not sample.
    pub vocabulary: usize,
}

/// Device memory in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    pub total: usize,
    pub free: usize,
    /// What this back end holds.
    pub held: usize,
}

/// `x Wᵀ + bias`.
pub struct Linear<B: Backend> {
    pub weight: B::Matrix,
    pub bias: Option<B::Vector>,
}

/// RMS norm.
pub struct Norm<B: Backend> {
    pub weight: B::Vector,
    pub epsilon: f32,
}

/// This rank's heads. `query_heads` is a multiple of `kv_heads`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionShape {
    pub query_heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// Multiplies the scores.
    pub scale: f32,
    /// A token sees at most this many tokens, itself included.
    pub window: Option<usize>,
}

/// Where [`Backend::project_residual`] adds its product, and what follows.
pub struct Residual<'a, B: Backend> {
    pub hidden: &'a mut B::Activations,
    /// Sums the product, bias included, over these ranks. Each ends with the same hidden state.
    pub group: Option<&'a mut B::Group>,
    /// Normalises the new hidden state for the next projection.
    pub next: Option<(&'a Norm<B>, &'a mut B::Normed)>,
}

/// Names a step between [`Backend::finish`] and the [`Backend::poll`] that returns it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepTicket(pub u64);

/// Time spent on other ranks, waiting for them included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ExchangeTime {
    /// In reductions and gathers.
    pub collective: Duration,
    /// In [`Backend::send`] and [`Backend::receive`].
    pub pipeline: Duration,
}

/// Coarse, fused operations on buffers that the caller owns.
///
/// A step is `begin`, operations on that batch's token rows, then `finish`. Operations may only be queued when
/// they return. A back end stays on the thread that made it.
pub trait Backend: Sized + 'static {
    type Matrix;
    type Vector;
    /// One row for each token.
    type Activations;
    /// A normalised hidden state. Only a projection can read it, so a back end may leave part of the norm to that.
    type Normed;
    /// One float32 row for each output.
    type Logits;
    type Rope;
    /// Attention of one shape, shared by the layers that have it.
    type Attention;
    /// One layer's KV pages.
    type KvPool;
    /// The hosting rank's end of a group that has not formed yet.
    type Invitation;
    /// Ranks that exchange data. Dropping it aborts them, after every graph that used it has been dropped.
    type Group;
    type Graph;

    /// The most steps that may be finished and not yet returned by `poll` when another begins.
    const STEPS_IN_FLIGHT: usize;

    /// None where memory is the host's, and pools are committed as they are touched.
    fn memory(&self) -> Result<Option<Memory>>;

    /// Stacks blocks of `columns` columns, top to bottom.
    fn matrix(&mut self, columns: usize, blocks: &[WeightBlock<'_>]) -> Result<Self::Matrix>;
    fn vector(&mut self, values: &[f32]) -> Result<Self::Vector>;
    fn activations(&mut self, width: usize) -> Result<Self::Activations>;
    fn normed(&mut self, width: usize) -> Result<Self::Normed>;
    fn logits(&mut self, width: usize) -> Result<Self::Logits>;
    /// `table` holds `head_size / 2` pairs (cos, sin) for each position. Pair i turns elements i and
    /// i + head_size / 2.
    fn rope(&mut self, head_size: usize, table: &[f32]) -> Result<Self::Rope>;
    fn attention(&mut self, shape: AttentionShape) -> Result<Self::Attention>;
    /// The bytes of one page in one layer.
    fn page_bytes(&self, attention: &Self::Attention) -> usize;
    fn kv_pool(&mut self, attention: &Self::Attention, pages: usize) -> Result<Self::KvPool>;

    /// Starts a group, and returns the ticket that the other ranks need.
    fn invite(&mut self) -> Result<(Self::Invitation, Vec<u8>)>;
    /// Forms the group as its rank 0. Blocks until all have joined, or a deadline passes.
    fn host(&mut self, invitation: Self::Invitation, ranks: usize) -> Result<Self::Group>;
    fn join(&mut self, ticket: &[u8], rank: usize, ranks: usize) -> Result<Self::Group>;

    /// Sets the token counts that a slot's penalties use. Call it between steps.
    fn reset_counts(&mut self, slot: Slot, prompt: &[u32], generated: &[u32]) -> Result<()>;
    fn begin(&mut self, batch: &Batch<'_>) -> Result<()>;

    /// Looks up the batch's tokens in a table whose first row is `first_token`. A token outside it gives zeros.
    fn embed(&mut self, table: &Self::Matrix, first_token: usize, hidden: &mut Self::Activations) -> Result<()>;
    fn normalise(&mut self, hidden: &Self::Activations, norm: &Norm<Self>, out: &mut Self::Normed) -> Result<()>;
    fn project(&mut self, input: &Self::Normed, linear: &Linear<Self>, out: &mut Self::Activations) -> Result<()>;
    /// `silu(gate) * up`, where `linear` holds the gate's rows and then the up rows. `scratch` is as wide as both.
    fn project_gated(
        &mut self,
        input: &Self::Normed,
        linear: &Linear<Self>,
        scratch: &mut Self::Activations,
        out: &mut Self::Activations,
    ) -> Result<()>;
    fn project_residual(
        &mut self,
        input: &Self::Activations,
        linear: &Linear<Self>,
        residual: Residual<'_, Self>,
    ) -> Result<()>;
    /// Normalises each query and key head if `head_norms` (query, key) is given, applies rope, stores keys and
    /// values, and attends causally. A row of `qkv` holds queries, keys, then values, and is clobbered.
    fn attend(
        &mut self,
        attention: &Self::Attention,
        rope: &Self::Rope,
        head_norms: Option<(&Norm<Self>, &Norm<Self>)>,
        qkv: &mut Self::Activations,
        pool: &mut Self::KvPool,
        out: &mut Self::Activations,
    ) -> Result<()>;
    /// Normalises and projects the token rows of these outputs into the first rows of `logits`, which may be
    /// wider than `head` is tall. In a padded batch the range is `0..graph_size`.
    fn project_logits(
        &mut self,
        hidden: &Self::Activations,
        outputs: Range<usize>,
        norm: &Norm<Self>,
        head: &Self::Matrix,
        scratch: &mut Self::Normed,
        logits: &mut Self::Logits,
    ) -> Result<()>;
    /// Chooses a token for each of these outputs, from the first rows of `logits`. Never part of a graph.
    fn sample(&mut self, logits: &Self::Logits, outputs: Range<usize>) -> Result<()>;

    fn all_reduce(&mut self, group: &mut Self::Group, values: &mut Self::Activations) -> Result<()>;
    /// Lays the first `rows` rows of every rank's `part` side by side in `whole`, cutting off what does not fit.
    /// All parts are equally wide. `scratch` is as wide as all of them together.
    fn gather_logits(
        &mut self,
        group: &mut Self::Group,
        rows: usize,
        part: &Self::Logits,
        scratch: &mut Self::Logits,
        whole: &mut Self::Logits,
    ) -> Result<()>;
    /// From rank 0 of a group of two.
    fn send(&mut self, edge: &mut Self::Group, values: &Self::Activations) -> Result<()>;
    fn receive(&mut self, edge: &mut Self::Group, values: &mut Self::Activations) -> Result<()>;

    fn finish(&mut self) -> Result<StepTicket>;
    /// The step's results, one for each output, once it has run. Poll steps in order. It fails if a group has.
    fn poll(&mut self, step: StepTicket) -> Result<Option<Vec<Sampled>>>;
    /// Of the steps that have run since the last call. It may be an estimate, and is None if there is not even that.
    fn take_exchange_time(&mut self) -> Option<ExchangeTime> {
        None
    }

    /// Ascending sizes of the decode graphs worth having, at most `Capacity::sequences` and `Capacity::tokens`.
    fn graph_sizes(&self) -> Vec<usize>;
    /// Records operations without running them, in a step with a padded batch. That step, or an earlier one of
    /// the same size, must have run the same operations.
    fn capture(&mut self, operations: impl FnOnce(&mut Self) -> Result<()>) -> Result<Self::Graph>;
    /// Runs the recorded operations on the current batch, which is padded to the same size. The buffers that
    /// they used must still exist.
    fn replay(&mut self, graph: &Self::Graph) -> Result<()>;
}
