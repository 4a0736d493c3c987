//! What one step computes, and what it returns.

/// Tokens in one KV page.
pub const PAGE_TOKENS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct PageId(pub u32);

/// Where a back end keeps a running sequence's last sample and token counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(pub u32);

/// One step's work. Its token rows are the spans' tokens, in order.
#[derive(Default)]
pub struct Batch<'a> {
    /// Spans of one token come first: they take the decode path.
    pub spans: Vec<Span<'a>>,
    /// Empty except in the last stage.
    pub outputs: Vec<Output<'a>>,
    /// Pads the token rows and the outputs to a graph's size. Every span must then hold one token, and there
    /// may be no span at all.
    pub graph_size: Option<usize>,
}

/// Consecutive tokens of one sequence.
pub struct Span<'a> {
    pub input: Input<'a>,
    /// The first token's position, which is also how many tokens the pages already hold.
    pub position: usize,
    /// The sequence's pages from its start, enough to hold this span.
    pub pages: &'a [PageId],
}

#[derive(Clone, Copy)]
pub enum Input<'a> {
    Tokens(&'a [u32]),
    /// The token last chosen for this slot, which the host may not have seen yet.
    LastChosen(Slot),
}

impl Span<'_> {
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
