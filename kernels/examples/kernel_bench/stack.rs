//! A stack of decoder layers with random weights, and the time that its operations take.

use std::time::Instant;

use flotilla_kernels::cuda::CudaBackend as Cuda;
use flotilla_kernels::{
    AttentionShape, Backend, Batch, Choice, Filters, Gate, Input, Linear, Norm, NormKind, Output, PAGE_TOKENS, PageId,
    Penalties, Quantisation, Residual, Result, RopeShape, Slot, Span, WeightBlock,
};

use crate::{CONTEXT, Sizes, Work};

type Tensor = <Cuda as Backend>::Activations;
const POOL_PAGES: usize = 15_360;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Qkv,
    Attention,
    Output,
    GateUp,
    Down,
    Head,
}

impl Operation {
    pub const LAYER: [Self; 5] = [Self::Qkv, Self::Attention, Self::Output, Self::GateUp, Self::Down];
}

struct Layer {
    linears: [Linear<Cuda>; 4],
    pool: <Cuda as Backend>::KvPool,
}

pub struct Stack {
    layers: Vec<Layer>,
    head: Linear<Cuda>,
    norm: Norm<Cuda>,
    attention: <Cuda as Backend>::Attention,
    rope: <Cuda as Backend>::Rope,
    normed: <Cuda as Backend>::Normed,
    buffers: [Tensor; 5],
    logits: Tensor,
    vocabulary: usize,
}

pub fn random_block(seed: u64, (rows, columns): (usize, usize)) -> WeightBlock<'static> {
    WeightBlock::Random { rows, seed, std: 0.02, first_index: 0, row_stride: columns }
}

pub fn random(backend: &mut Cuda, seed: u64, size: (usize, usize)) -> Result<Linear<Cuda>> {
    Ok(Linear { weight: backend.matrix(size.1, &[random_block(seed, size)])?, bias: None, scale: 1.0, adapters: None })
}

pub fn wait(backend: &mut Cuda) -> Result<()> {
    let step = backend.finish()?;
    while backend.poll(step)?.is_none() {}
    Ok(())
}

/// Median seconds for one call of `queue`, over batches of calls that last about 2 ms.
pub fn median_seconds(
    backend: &mut Cuda,
    batch: &Batch<'_>,
    mut queue: impl FnMut(&mut Cuda) -> Result<()>,
) -> Result<f64> {
    let mut run = |calls: usize| {
        backend.begin(batch)?;
        let started = Instant::now();
        (0..calls).try_for_each(|_| queue(backend))?;
        wait(backend).map(|()| started.elapsed().as_secs_f64() / calls as f64)
    };
    let calls = (2e-3 / run(2)?).ceil() as usize;
    let mut times = [run(calls)?, run(calls)?, run(calls)?];
    times.sort_by(f64::total_cmp);
    Ok(times[1])
}

impl Stack {
    pub fn new(backend: &mut Cuda, sizes: &Sizes, packed: Option<Quantisation>) -> Result<Self> {
        let random = |backend: &mut Cuda, seed, size: (usize, usize)| {
            let block = random_block(seed, size);
            let weight = backend.matrix(size.1, &[packed.map_or(block, |to| block.quantised(to))])?;
            Result::Ok(Linear { weight, bias: None, scale: 1.0, adapters: None })
        };
        let Sizes { query_heads, kv_heads, head_size, .. } = *sizes;
        let attention = backend.attention(AttentionShape::plain(query_heads, kv_heads, head_size))?;
        let mut layers = Vec::new();
        for layer in 0..sizes.layers as u64 {
            let mut linear =
                |operation: Operation| random(backend, layer * 8 + operation as u64, sizes.matrix(operation));
            let linears = [
                linear(Operation::Qkv)?,
                linear(Operation::Output)?,
                linear(Operation::GateUp)?,
                linear(Operation::Down)?,
            ];
            layers.push(Layer { linears, pool: backend.kv_pool(&attention, POOL_PAGES)? });
        }
        let table: Vec<f32> = (0..CONTEXT * head_size / 2).flat_map(|i| [(i as f32).cos(), (i as f32).sin()]).collect();
        let widths =
            [sizes.hidden, sizes.matrix(Operation::Qkv).0, query_heads * head_size, 2 * sizes.inner, sizes.inner];
        let [hidden, qkv, attended, gate_up, gated] = widths.map(|width| backend.activations(width));
        let mut stack = Self {
            layers,
            head: random(backend, u64::MAX, sizes.matrix(Operation::Head))?,
            norm: Norm {
                kind: NormKind::Rms,
                weight: backend.vector(&vec![1.0; sizes.hidden])?,
                bias: None,
                epsilon: 1e-5,
            },
            attention,
            rope: backend.rope(RopeShape::single_axis(head_size), &table)?,
            normed: backend.normed(sizes.hidden)?,
            buffers: [hidden?, qkv?, attended?, gate_up?, gated?],
            logits: backend.logits(sizes.vocabulary)?,
            vocabulary: sizes.vocabulary,
        };
        stack.fill_pools(backend)?;
        Ok(stack)
    }

    /// One of a layer's four.
    pub fn weight(&self, index: usize) -> &<Cuda as Backend>::Matrix {
        &self.layers[0].linears[index].weight
    }

    /// Zeros would run faster than real keys and values.
    fn fill_pools(&mut self, backend: &mut Cuda) -> Result<()> {
        let (tokens, pages): (Vec<u32>, Vec<_>) = ((0..8192).collect(), (0..POOL_PAGES as u32).map(PageId).collect());
        for pages in pages.chunks(tokens.len() / PAGE_TOKENS) {
            let spans = vec![Span::new(Input::Tokens(&tokens), 0, pages)];
            backend.begin(&Batch { spans, ..Batch::default() })?;
            self.start(backend)?;
            self.run(backend, &Operation::LAYER, 0)?;
            wait(backend)?;
        }
        Ok(())
    }

    fn start(&mut self, backend: &mut Cuda) -> Result<()> {
        backend.embed(&self.head.weight, 0, 1.0, &mut self.buffers[0])?;
        backend.normalise(&self.buffers[0], &self.norm, &mut self.normed)
    }

    /// Once for each layer, so that no weights are found in the cache.
    fn run(&mut self, backend: &mut Cuda, operations: &[Operation], outputs: usize) -> Result<()> {
        let Self { layers, head, norm, attention, rope, normed, logits, buffers, .. } = self;
        let [hidden, qkv, attended, gate_up, gated] = buffers;
        for Layer { linears, pool } in layers {
            for operation in operations {
                let residual =
                    Residual { hidden: &mut *hidden, group: None, post_norm: None, next: Some((&*norm, &mut *normed)) };
                match operation {
                    Operation::Output => backend.project_residual(attended, &linears[1], residual),
                    Operation::Down => backend.project_residual(gated, &linears[3], residual),
                    Operation::Qkv => backend.project(normed, &linears[0], qkv),
                    Operation::Attention => backend.attend(attention, Some(rope), None, qkv, pool, attended),
                    Operation::GateUp => backend.project_gated(normed, &linears[2], Gate::Silu, gate_up, gated),
                    Operation::Head => backend.project_logits(hidden, 0..outputs, norm, head, normed, logits),
                }?;
            }
        }
        Ok(())
    }

    fn with_batch<T>(&mut self, work: Work, sampling: Sampling, act: impl FnOnce(&mut Self, &Batch<'_>) -> T) -> T {
        let Work { sequences, tokens, context } = work;
        let ids: Vec<u32> = (0..(sequences * tokens) as u32).collect();
        let pages: Vec<_> = (0..POOL_PAGES as u32).map(PageId).collect();
        let sequence_pages = pages.chunks(context.div_ceil(PAGE_TOKENS));
        let span = |(ids, pages)| Span::new(Input::Tokens(ids), context - tokens, pages);
        let output = |sequence: usize| {
            let Sampling { temperature, filters, penalties } = sampling;
            let (vocabulary_size, noise_key) = (self.vocabulary, sequence as u64);
            let choice = Choice::Sample {
                vocabulary_size,
                biases: &[],
                banned: &[],
                penalties,
                temperature,
                filters,
                noise_key,
            };
            Output {
                row: sequence * tokens,
                choice,
                slot: Some(Slot(sequence as u32)),
                logprobs: None,
                tentative: None,
            }
        };
        let spans = ids.chunks(tokens).zip(sequence_pages).map(span).collect();
        let batch = Batch {
            spans,
            outputs: (0..sequences).map(output).collect(),
            graph_size: (tokens == 1).then_some(sequences),
            ..Batch::default()
        };
        act(self, &batch)
    }

    /// Seconds for one layer's worth of these operations, replayed from a graph.
    pub fn time(&mut self, backend: &mut Cuda, work: Work, operations: &[Operation]) -> Result<f64> {
        self.with_batch(work, Sampling::GREEDY, |stack, batch| {
            backend.begin(batch)?;
            stack.start(backend)?;
            stack.run(backend, operations, work.sequences)?;
            let graph = backend.capture(|backend| stack.run(backend, operations, work.sequences))?;
            wait(backend)?;
            Ok(median_seconds(backend, batch, |backend| backend.replay(&graph))? / stack.layers.len() as f64)
        })
    }

    /// Of the logits that the head last left.
    pub fn time_sampling(&mut self, backend: &mut Cuda, work: Work, sampling: Sampling) -> Result<f64> {
        self.with_batch(work, sampling, |stack, batch| {
            median_seconds(backend, batch, |backend| backend.sample(&stack.logits, 0..work.sequences))
        })
    }
}

#[derive(Clone, Copy)]
pub struct Sampling {
    temperature: f32,
    filters: Filters,
    penalties: Option<Penalties>,
}

impl Sampling {
    pub const GREEDY: Self = Self { temperature: 0.0, filters: Filters::NONE, penalties: None };
    pub const PLAIN: Self = Self { temperature: 1.0, ..Self::GREEDY };
    pub const FILTERED: Self = Self {
        temperature: 0.7,
        filters: Filters { min_p: 0.0, top_k: 50, top_p: 0.9 },
        penalties: Some(Penalties { repetition: 1.1, presence: 0.1, frequency: 0.1 }),
    };
}
