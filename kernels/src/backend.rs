//! The contract between a model's layers and a device.

use std::ops::Range;
use std::time::Duration;

use crate::{
    AdapterShape, AdapterSlot, AttentionShape, Batch, CacheScales, DeltaShape, DeltaWeights, Exchange, Expansion,
    ExpertCounts, ExpertShape, ExpertWeights, HeldExpert, LatentShape, LowRank, Result, RopeShape, Sampled, Slot,
    StateId, StoredBlock, WeightBlock, WideNorm,
};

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

/// `scale * x Wᵀ + bias`.
pub struct Linear<B: Backend> {
    pub weight: B::Matrix,
    pub bias: Option<B::Vector>,
    pub scale: f32,
    /// Only [`Backend::project`], [`Backend::project_gated`] and [`Backend::project_residual`] apply them.
    pub adapters: Option<B::Adapters>,
}

pub struct Norm<B: Backend> {
    pub kind: NormKind,
    pub weight: B::Vector,
    pub bias: Option<B::Vector>,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    /// `x / sqrt(mean(x²) + epsilon) * weight + bias`.
    Rms,
    /// The same, after the mean has been taken from `x`.
    Centred,
    /// `x` as it is, for a block that has no norm before it.
    Identity,
}

/// How a feed-forward block joins its gate `g` and its up values `u`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gate {
    /// `silu(g) * u`.
    Silu,
    /// `g * sigmoid(1.702 g) * (u + 1)`, after clamping `g` from above and `u` on both sides to the limit.
    ClampedGelu { limit: f32 },
}

/// Where [`Backend::project_residual`] adds its product, and what follows.
pub struct Residual<'a, B: Backend> {
    pub hidden: &'a mut B::Activations,
    /// Sums the product, bias included, over these ranks. Each ends with the same hidden state.
    pub group: Option<&'a mut B::Group>,
    /// Normalises that sum before it is added, with room as wide as the hidden state.
    pub post_norm: Option<(&'a Norm<B>, &'a mut B::Activations)>,
    /// Normalises the new hidden state for the next projection.
    pub next: Option<(&'a Norm<B>, &'a mut B::Normed)>,
}

/// What [`Backend::attend_latent`] reads.
pub struct LatentInputs<'a, B: Backend> {
    pub queries: &'a mut B::Activations,
    pub compressed: &'a B::Activations,
}

/// What becomes of the values that an operation's result lands on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Update {
    Replace,
    Add,
}

/// Which row of another buffer each token row takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowOrder {
    Same,
    /// The one that the batch's [`crate::Drafting::sources`] names.
    Sources,
}

/// Values from the host for consecutive token rows.
#[derive(Clone, Copy)]
pub struct Overlay<'a> {
    pub first_row: usize,
    pub values: StoredBlock<'a>,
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
    /// One projection's low-rank updates, for every slot.
    type Adapters;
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
    /// A gated delta net of one shape, shared by the layers that have it.
    type Delta;
    /// One layer's recurrent states.
    type StatePool;
    /// The experts of all of a rank's layers, and the room that they work in.
    type Experts;
    /// One layer's choice among its experts: weights, placement and counts.
    type Router;
    /// The hosting rank's end of a group that has not formed yet.
    type Invitation;
    /// Ranks that exchange data. Dropping it aborts them, after every graph that used it has been dropped.
    type Group;
    type Graph;

    /// The most steps that may be finished and not yet returned by `poll` when another begins.
    const STEPS_IN_FLIGHT: usize;

    /// None where memory is the host's, and pools are committed as they are touched.
    fn memory(&self) -> Result<Option<Memory>>;

    /// The most that a span will hold, up to [`crate::MAX_DRAFTS`]. Call it before any attention or delta net is made.
    fn expect_drafts(&mut self, drafts: usize);

    /// Stacks blocks of `columns` columns, top to bottom.
    fn matrix(&mut self, columns: usize, blocks: &[WeightBlock<'_>]) -> Result<Self::Matrix>;
    fn vector(&mut self, values: &[f32]) -> Result<Self::Vector>;
    /// Stays in float32, whatever the type of the other weights.
    fn exact_vector(&mut self, values: &[f32]) -> Result<Self::Vector> {
        self.vector(values)
    }
    /// A slot changes nothing until it is filled. Call it before any step.
    fn adapters(&mut self, shape: AdapterShape) -> Result<Self::Adapters>;
    /// Replaces a slot's updates, one for each part. Between steps, it takes effect after those that have been finished.
    fn load_adapter(
        &mut self,
        adapters: &mut Self::Adapters,
        slot: AdapterSlot,
        updates: &[Option<LowRank<'_>>],
    ) -> Result<()>;
    fn activations(&mut self, width: usize) -> Result<Self::Activations>;
    fn normed(&mut self, width: usize) -> Result<Self::Normed>;
    fn logits(&mut self, width: usize) -> Result<Self::Logits>;
    /// `table` holds `size / 2` pairs (cos, sin) for each position.
    fn rope(&mut self, shape: RopeShape<'_>, table: &[f32]) -> Result<Self::Rope>;
    fn attention(&mut self, shape: AttentionShape) -> Result<Self::Attention>;
    fn latent_attention(&mut self, shape: LatentShape) -> Result<Self::Attention>;
    /// The bytes of one page in one layer.
    fn page_bytes(&self, attention: &Self::Attention) -> usize;
    fn kv_pool(&mut self, attention: &Self::Attention, pages: usize) -> Result<Self::KvPool>;
    /// For an FP8 pool, before it is used. They start as [`CacheScales::ONE`].
    fn scale_cache(&mut self, pool: &mut Self::KvPool, scales: CacheScales);
    fn delta(&mut self, shape: DeltaShape) -> Result<Self::Delta>;
    /// The bytes of one state in one layer, with what its convolution remembers.
    fn state_bytes(&self, delta: &Self::Delta) -> usize;
    fn state_pool(&mut self, delta: &Self::Delta, states: usize) -> Result<Self::StatePool>;
    /// Takes effect after the operations queued so far. Never part of a graph.
    fn copy_state(&mut self, pool: &mut Self::StatePool, from: StateId, to: StateId) -> Result<()>;

    fn experts(&mut self, shape: ExpertShape) -> Result<Self::Experts>;
    /// Fills a slot. Between steps, it takes effect after those that have been finished.
    fn load_expert(&mut self, experts: &mut Self::Experts, slot: usize, weights: ExpertWeights<'_>) -> Result<()>;
    /// `weight` has a row for each expert, and then the shared expert's gate if there is one. The router starts
    /// with no expert held.
    fn router(&mut self, experts: &Self::Experts, weight: Self::Matrix, bias: Option<&[f32]>) -> Result<Self::Router>;
    /// Says which of the layer's experts this rank serves from the next step on. Graphs stay valid.
    fn place_experts(&mut self, router: &mut Self::Router, held: &[Option<HeldExpert>]) -> Result<()>;
    /// Does not wait for the steps in flight, so it may include a part of them.
    fn expert_counts(&mut self, router: &Self::Router) -> Result<ExpertCounts>;

    /// Starts a group, and returns the ticket that the other ranks need.
    fn invite(&mut self) -> Result<(Self::Invitation, Vec<u8>)>;
    /// Forms the group as its rank 0. Blocks until all have joined, or a deadline passes.
    fn host(&mut self, invitation: Self::Invitation, ranks: usize) -> Result<Self::Group>;
    fn join(&mut self, ticket: &[u8], rank: usize, ranks: usize) -> Result<Self::Group>;

    /// Sets the token counts that a slot's penalties use. Call it between steps.
    fn reset_counts(&mut self, slot: Slot, prompt: &[u32], generated: &[u32]) -> Result<()>;
    /// Adds generated tokens to those counts. Call it between steps.
    fn add_counts(&mut self, slot: Slot, generated: &[u32]) -> Result<()>;
    fn begin(&mut self, batch: &Batch<'_>) -> Result<()>;

    /// Looks up the batch's tokens in a table whose first row is `first_token`. A token outside it gives zeros.
    fn embed(
        &mut self,
        table: &Self::Matrix,
        first_token: usize,
        scale: f32,
        hidden: &mut Self::Activations,
    ) -> Result<()>;
    /// The overlays' rows are as wide as `hidden`. Never part of a graph.
    fn overlay(&mut self, overlays: &[Overlay<'_>], update: Update, hidden: &mut Self::Activations) -> Result<()>;
    fn normalise(&mut self, hidden: &Self::Activations, norm: &Norm<Self>, out: &mut Self::Normed) -> Result<()>;
    /// Copies rows, through the norm if there is one, into the columns of `out` from `first_column` on. That and the
    /// width of `from` are multiples of 8.
    fn copy_rows(
        &mut self,
        from: &Self::Activations,
        order: RowOrder,
        norm: Option<&Norm<Self>>,
        out: &mut Self::Activations,
        first_column: usize,
    ) -> Result<()>;
    fn project(&mut self, input: &Self::Normed, linear: &Linear<Self>, out: &mut Self::Activations) -> Result<()>;
    /// `linear` holds the gate's rows and then the up rows. `scratch` is as wide as both.
    fn project_gated(
        &mut self,
        input: &Self::Normed,
        linear: &Linear<Self>,
        gate: Gate,
        scratch: &mut Self::Activations,
        out: &mut Self::Activations,
    ) -> Result<()>;
    fn project_residual(
        &mut self,
        input: &Self::Activations,
        linear: &Linear<Self>,
        residual: Residual<'_, Self>,
    ) -> Result<()>;
    /// Normalises the queries and the keys of `qkv` in place, each over the heads of all these ranks.
    fn normalise_wide(
        &mut self,
        qkv: &mut Self::Activations,
        norms: &[WideNorm<Self>; 2],
        group: Option<&mut Self::Group>,
    ) -> Result<()>;
    /// To `-limit..=limit`.
    fn clamp(&mut self, values: &mut Self::Activations, limit: f32) -> Result<()>;
    /// Applies the RMS `head_norms` (query, key) to each head and then rope, where they are given, stores keys and
    /// values, and attends causally. A row of `qkv` holds queries, keys, values and any gates, and is clobbered.
    fn attend(
        &mut self,
        attention: &Self::Attention,
        rope: Option<&Self::Rope>,
        head_norms: Option<(&Norm<Self>, &Norm<Self>)>,
        qkv: &mut Self::Activations,
        pool: &mut Self::KvPool,
        out: &mut Self::Activations,
    ) -> Result<()>;
    /// `queries` holds `key_size` and then `rope_size` values for each head, and is clobbered. `compressed` holds a
    /// token's latent and then its rope key, which are cached after their norm and their rope. Rope goes by the
    /// position in the sequence alone.
    fn attend_latent(
        &mut self,
        attention: &Self::Attention,
        rope: &Self::Rope,
        expansion: &Expansion<Self>,
        inputs: LatentInputs<'_, Self>,
        pool: &mut Self::KvPool,
        out: &mut Self::Activations,
    ) -> Result<()>;
    /// For attention of [`crate::Reach::Cross`], with no rope. `queries` is clobbered.
    fn attend_cross(
        &mut self,
        attention: &Self::Attention,
        query_norm: Option<&Norm<Self>>,
        queries: &mut Self::Activations,
        pool: &Self::KvPool,
        out: &mut Self::Activations,
    ) -> Result<()>;
    /// Sets to zero the rows of the tokens that have no [`crate::Sight`] that is `fed`.
    fn mask_unfed(&mut self, values: &mut Self::Activations) -> Result<()>;
    /// Runs each span on its state. `projected` is clobbered.
    fn recur(
        &mut self,
        delta: &Self::Delta,
        weights: &DeltaWeights<Self>,
        projected: &mut Self::Activations,
        pool: &mut Self::StatePool,
        out: &mut Self::Activations,
    ) -> Result<()>;
    /// Routes the batch's tokens, and runs the experts that this rank serves. The results stay in `experts`.
    fn run_experts(
        &mut self,
        experts: &mut Self::Experts,
        router: &mut Self::Router,
        input: &Self::Normed,
        exchange: Option<Exchange<'_, Self>>,
    ) -> Result<()>;
    /// As [`Self::project_residual`], for the weighted sum of those results and the last projection of a shared
    /// expert, which has no bias.
    fn add_experts(
        &mut self,
        experts: &mut Self::Experts,
        shared: Option<(&Self::Activations, &Linear<Self>)>,
        residual: Residual<'_, Self>,
    ) -> Result<()>;
    /// Makes the outputs' rows the batch's only ones, in their order, for dense products without adapters and for
    /// [`Self::project_logits`]. There is at least one output, and no more than there are rows.
    fn keep_output_rows(&mut self, hidden: &mut Self::Activations, scratch: &mut Self::Normed) -> Result<()>;
    /// Normalises and projects the token rows of these outputs into the first rows of `logits`, which may be
    /// wider than `head` is tall. Its bias may hold minus infinity. In a padded batch the range is `0..graph_size`.
    fn project_logits(
        &mut self,
        hidden: &Self::Activations,
        outputs: Range<usize>,
        norm: &Norm<Self>,
        head: &Linear<Self>,
        scratch: &mut Self::Normed,
        logits: &mut Self::Logits,
    ) -> Result<()>;
    /// Leaves this output of the current step only the tokens whose bits are set, as if the others were banned. Token
    /// `t` is bit `t % 32` of word `t / 32`; tokens beyond the mask are not allowed. Call it before that output's
    /// [`Self::sample`]. Earlier steps may be polled before this one is finished.
    fn allow(&mut self, output: usize, mask: &[u32]) -> Result<()>;
    /// Chooses a token for each of these outputs, from the first rows of `logits`. Never part of a graph.
    fn sample(&mut self, logits: &Self::Logits, outputs: Range<usize>) -> Result<()>;
    /// For each range of token rows, the sum of those rows after the norm. It waits for all that is queued.
    fn sum_rows(
        &mut self,
        hidden: &Self::Activations,
        norm: &Norm<Self>,
        rows: &[Range<usize>],
    ) -> Result<Vec<Vec<f32>>>;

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
