//! What one step computes, and what it returns.

use std::ops::Range;

use crate::AdapterSlot;

/// Tokens in one KV page.
pub const PAGE_TOKENS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct PageId(pub u32);

/// Where a back end keeps a running sequence's last sample and token counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(pub u32);

/// A place in the pools of recurrent state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StateId(pub u32);

/// One step's work. Its token rows are the spans' tokens, in order.
#[derive(Default)]
pub struct Batch<'a> {
    /// Spans of one token come first: they take the decode path.
    pub spans: Vec<Span<'a>>,
    /// Empty except in the last stage.
    pub outputs: Vec<Output<'a>>,
    /// Pads the token rows and the outputs to a graph's size. Every span must then take the decode path, and there
    /// may be no span at all.
    pub graph_size: Option<usize>,
    pub drafting: Drafting,
    /// Whether the spans' adapters apply. A graph holds only for the value that it was recorded with.
    pub adapted: bool,
}

/// The most draft tokens that follow a sequence's last certain one.
pub const MAX_DRAFTS: usize = 7;

/// Only for a back end that has been told to [`crate::Backend::expect_drafts`].
#[derive(Clone, Debug, Default)]
pub struct Drafting {
    /// Spans of a token and up to the expected drafts take the decode path too, and a sequence's next span may then
    /// start anywhere after the first of those tokens. A graph holds only for the value that it was recorded with.
    pub short_spans: bool,
    /// For [`crate::RowOrder::Sources`]: one for each token row, or empty.
    pub sources: Vec<usize>,
}

/// Consecutive tokens of one sequence.
pub struct Span<'a> {
    pub input: Input<'a>,
    /// The first token's position, which is also how many tokens the pages already hold.
    pub position: usize,
    /// The sequence's pages from its start, enough to hold this span.
    pub pages: &'a [PageId],
    /// The recurrent state that it continues and updates. At position 0 it starts from zeros, whatever lies there.
    pub state: StateId,
    pub rope: RopePositions<'a>,
    pub cross: Cross<'a>,
    pub adapter: Option<AdapterSlot>,
}

/// Where a span's tokens lie on rope's three axes.
#[derive(Clone, Copy, Debug)]
pub enum RopePositions<'a> {
    /// At their positions in the sequence plus this, on every axis.
    Shifted(i32),
    /// One for each token.
    Listed(&'a [[u32; 3]]),
}

impl RopePositions<'_> {
    /// Of token `index` in a span that starts at `position`.
    pub fn of(&self, position: usize, index: usize) -> [u32; 3] {
        match *self {
            Self::Shifted(shift) => [((position + index) as u32).saturating_add_signed(shift); 3],
            Self::Listed(positions) => positions[index],
        }
    }
}

/// What a span's tokens see in cross-attention.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cross<'a> {
    /// In the pools of the cross-attention layers.
    pub pages: &'a [PageId],
    /// Ascending, and of the whole sequence. A token before the first sees nothing and is not fed.
    pub sights: &'a [Sight],
}

/// Holds from a position of the sequence up to the next sight's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sight {
    pub position: usize,
    /// If it is empty, attention gives zeros.
    pub keys: Range<usize>,
    /// See [`crate::Backend::mask_unfed`].
    pub fed: bool,
}

impl<'a> Cross<'a> {
    pub fn sight(&self, position: usize) -> Option<&'a Sight> {
        self.sights[..self.sights.partition_point(|sight| sight.position <= position)].last()
    }
}

#[derive(Clone, Copy)]
pub enum Input<'a> {
    Tokens(&'a [u32]),
    /// The token last chosen for this slot, which the host may not have seen yet.
    LastChosen(Slot),
}

impl<'a> Span<'a> {
    /// Of text alone, in a model without recurrent state.
    pub fn new(input: Input<'a>, position: usize, pages: &'a [PageId]) -> Self {
        Self {
            input,
            position,
            pages,
            state: StateId(0),
            rope: RopePositions::Shifted(0),
            cross: Cross::default(),
            adapter: None,
        }
    }

    pub fn tokens(&self) -> usize {
        match self.input {
            Input::Tokens(tokens) => tokens.len(),
            Input::LastChosen(_) => 1,
        }
    }
}

/// A token row whose logits are wanted.
pub struct Output<'a> {
    pub row: usize,
    pub choice: Choice<'a>,
    /// The slot that records the chosen token as its last, and counts it. None when scoring a prompt.
    pub slot: Option<Slot>,
    /// How many alternatives to report with the logprob, at most [`Output::MAX_TOP_LOGPROBS`].
    pub logprobs: Option<usize>,
    /// The slot records nothing, and its penalties also count these generated tokens, at most [`MAX_DRAFTS`].
    pub tentative: Option<&'a [u32]>,
}

impl Output<'_> {
    pub const MAX_TOP_LOGPROBS: usize = 128;
    /// The most biases and banned tokens of one output together.
    pub const MAX_ADJUSTMENTS: usize = 1280;
}

pub enum Choice<'a> {
    Forced(u32),
    /// Biases and bans apply first, then penalties, temperature, min-p, top-k and top-p. The winner is the
    /// surviving token with the highest `score / temperature + noise::gumbel(noise_key, token)`, or the highest
    /// score at temperature 0. Ties go to the lowest id. A NaN never wins; if nothing can, token 0 does.
    Sample {
        /// Ids from here on are never chosen.
        vocabulary_size: usize,
        /// Added to the logits of distinct tokens.
        biases: &'a [(u32, f32)],
        banned: &'a [u32],
        /// They use the counts of the output's slot.
        penalties: Option<Penalties>,
        temperature: f32,
        filters: Filters,
        noise_key: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Penalties {
    /// Divides a positive score, or multiplies a negative one, of a token in the prompt or generated.
    pub repetition: f32,
    /// Then subtracted from a token that was generated.
    pub presence: f32,
    /// And subtracted for each time that it was.
    pub frequency: f32,
}

/// Each filter keeps or drops tokens of equal score together, and always keeps the best.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Filters {
    /// Keeps tokens at least this probable, relative to the best.
    pub min_p: f32,
    /// Keeps a token if fewer than this many score higher; 0 keeps all.
    pub top_k: usize,
    /// Keeps a token if those that score higher hold less than this share of what is left.
    pub top_p: f32,
}

impl Filters {
    pub const NONE: Self = Self { min_p: 0.0, top_k: 0, top_p: 1.0 };
}

/// The result for one [`Output`]. Logprobs are of the unmodified logits, over the whole head.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sampled {
    pub token: u32,
    /// 0 unless asked for.
    pub logprob: f32,
    /// Best first; ties go to the lowest id.
    pub top: Vec<(u32, f32)>,
}
