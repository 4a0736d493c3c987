//! Paged causal attention.
//!
//! For each KV head, a page holds one panel of keys, with a lane for each token, and then values as one panel for
//! every [`LANES`] elements of the head. So both of attention's products read the pages as they lie.

use std::cell::RefCell;
use std::ops::Range;

use super::CpuBackend;
use super::buffer::{Buffer, Rows, SharedRows};
use super::elementwise::{exponentiate, rotate};
use super::norm::normalise;
use super::panel::{Panel, TILE_ROWS, accumulate};
use super::product::pieces;
use super::simd::{InstructionSet, Kernel, LANES, Simd};
use super::step::SpanRows;
use super::team::Team;
use crate::{AttentionShape, Error, LatentShape, Norm, PAGE_TOKENS, PageId, Reach, Result, Sharpening, SparseBlocks};

const _: () = assert!(PAGE_TOKENS == LANES);
/// Queries in one task, counting each head of each token.
const TASK_QUERIES: usize = 4 * TILE_ROWS;

thread_local! {
    static SCORES: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

pub enum Attention {
    Heads(AttentionShape),
    Latent(LatentShape),
}

impl Attention {
    fn page_vectors(&self) -> usize {
        match self {
            Self::Heads(shape) => shape.kv_heads * head_vectors(shape.head_size),
            Self::Latent(shape) => shape.latent_size + shape.rope_size,
        }
    }

    pub(super) fn page_bytes(&self) -> usize {
        self.page_vectors() * size_of::<[f32; LANES]>()
    }
}

pub struct KvPool {
    pub(super) pages: usize,
    page_vectors: usize,
    vectors: Buffer<[f32; LANES]>,
}

#[inline(always)]
fn head_vectors(head_size: usize) -> usize {
    head_size + head_size.next_multiple_of(LANES)
}

impl KvPool {
    pub(super) fn new(attention: &Attention, pages: usize) -> Result<Self> {
        let page_vectors = attention.page_vectors();
        Ok(Self { pages, page_vectors, vectors: Buffer::zeroed(pages, page_vectors)? })
    }

    pub(super) fn page(&self, page: PageId) -> &Panel<f32> {
        &self.vectors[page.0 as usize * self.page_vectors..][..self.page_vectors]
    }

    pub(super) fn page_mut(&mut self, page: PageId) -> &mut Panel<f32> {
        &mut self.vectors[page.0 as usize * self.page_vectors..][..self.page_vectors]
    }
}

pub fn check(shape: &AttentionShape) -> Result<()> {
    let AttentionShape { query_heads, kv_heads, head_size, scale, reach, sharpening } = *shape;
    let heads_fit = query_heads > 0 && query_heads.is_multiple_of(kv_heads) && head_size > 0 && head_size % 2 == 0;
    let sees_itself = match reach {
        Reach::All => true,
        Reach::Window(tokens) | Reach::Chunk(tokens) => tokens > 0,
        Reach::Blocks(blocks) => blocks.tokens > 0 && blocks.local > 0 && blocks.stride > 0,
    };
    if heads_fit && scale > 0.0 && sees_itself && sharpening.is_none_or(|sharpening| sharpening.period > 0) {
        Ok(())
    } else {
        Err(Error::Unsupported(format!("cannot attend with {shape:?}")))
    }
}

/// Readies the queries and keys where they lie, and caches the spans' tokens.
pub fn store(
    shape: &AttentionShape,
    rope: Option<&[f32]>,
    head_norms: Option<(&Norm<CpuBackend>, &Norm<CpuBackend>)>,
    spans: &[SpanRows],
    qkv: &mut Rows,
    pool: &mut KvPool,
) {
    let (head_size, (query_norm, key_norm)) = (shape.head_size, head_norms.unzip());
    for span in spans {
        for (row, position) in span.rows.clone().zip(span.position..) {
            let (queries, keys_and_values) = qkv.row_mut(row).split_at_mut(shape.query_heads * head_size);
            let (keys, values) = keys_and_values.split_at_mut(shape.kv_heads * head_size);
            for (heads, norm) in [(&mut *queries, query_norm), (&mut *keys, key_norm)] {
                for head in heads.chunks_mut(head_size) {
                    if let Some(norm) = norm {
                        normalise(head, norm);
                    }
                    if let Some(rope) = rope {
                        rotate(head, &rope[position * head_size..][..head_size]);
                    }
                }
            }
            if let Some(Sharpening { period, strength }) = shape.sharpening {
                let factor = 1.0 + strength * (((position + 1) / period) as f32).ln_1p();
                queries.iter_mut().for_each(|element| *element *= factor);
            }
            store_token(pool.page_mut(span.pages[position / PAGE_TOKENS]), position, head_size, keys, values);
        }
    }
}

fn store_token(page: &mut Panel<f32>, position: usize, head_size: usize, keys: &[f32], values: &[f32]) {
    let (token, heads) = (position % PAGE_TOKENS, page.chunks_mut(head_vectors(head_size)));
    for (head, (key, value)) in heads.zip(keys.chunks(head_size).zip(values.chunks(head_size))) {
        let (keys, values) = head.split_at_mut(head_size);
        keys.iter_mut().zip(key).for_each(|(vector, &element)| vector[token] = element);
        for (panel, elements) in value.chunks(LANES).enumerate() {
            values[panel * PAGE_TOKENS + token][..elements.len()].copy_from_slice(elements);
        }
    }
}

/// Takes the blocks that this rank's head does not see out of its `scores`, which run from position 0 to its own.
fn hide_blocks(blocks: &SparseBlocks, head: usize, scores: &mut [f32]) {
    let distant = scores.len().div_ceil(blocks.tokens).saturating_sub(blocks.local);
    let offset = (blocks.first_head + head) * blocks.head_step + 1;
    for (block, scores) in scores.chunks_mut(blocks.tokens).take(distant).enumerate() {
        if !(block + offset).is_multiple_of(blocks.stride) {
            scores.fill(f32::NEG_INFINITY);
        }
    }
}

/// Attends with the queries at the start of each row of `qkv`. The pool already holds the spans' tokens.
pub fn attend(
    team: &mut Team,
    instructions: InstructionSet,
    shape: &AttentionShape,
    spans: &[SpanRows],
    qkv: &Rows,
    pool: &KvPool,
    out: &mut Rows,
) {
    let group = shape.query_heads / shape.kv_heads;
    let pairs: usize = spans.iter().map(|span| span.rows.len() * (span.position + span.rows.len())).sum();
    let tasks = spans.iter().flat_map(|span| {
        (0..shape.kv_heads).flat_map(move |kv_head| {
            pieces(0..span.rows.len() * group, TASK_QUERIES).map(move |queries| (span, kv_head, queries))
        })
    });
    let out = &SharedRows::new(out);
    team.for_each(pairs * shape.query_heads * shape.head_size * 2, tasks, |(span, kv_head, queries)| {
        SCORES.with_borrow_mut(|scores| {
            instructions.run(Task { shape, span, kv_head, queries, qkv, pool, out, scores });
        });
    });
}

struct Task<'a> {
    shape: &'a AttentionShape,
    span: &'a SpanRows,
    kv_head: usize,
    /// Numbers the span's queries that share this KV head, by token and then by head.
    queries: Range<usize>,
    qkv: &'a Rows,
    pool: &'a KvPool,
    out: &'a SharedRows<'a>,
    scores: &'a mut Vec<f32>,
}

struct Query {
    row: usize,
    first_column: usize,
    /// The positions that it sees.
    visible: Range<usize>,
}

impl Kernel for Task<'_> {
    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        for queries in pieces(self.queries.clone(), TILE_ROWS) {
            match queries.len() {
                1 => self.tile::<S, 1>(simd, queries.start),
                2 => self.tile::<S, 2>(simd, queries.start),
                3 => self.tile::<S, 3>(simd, queries.start),
                4 => self.tile::<S, 4>(simd, queries.start),
                5 => self.tile::<S, 5>(simd, queries.start),
                _ => self.tile::<S, TILE_ROWS>(simd, queries.start),
            }
        }
    }
}

impl Task<'_> {
    fn query(&self, index: usize) -> Query {
        let group = self.shape.query_heads / self.shape.kv_heads;
        let end = self.span.position + index / group + 1;
        let start = match self.shape.reach {
            Reach::All | Reach::Blocks(_) => 0,
            Reach::Window(tokens) => end.saturating_sub(tokens),
            Reach::Chunk(tokens) => (end - 1) / tokens * tokens,
        };
        Query {
            row: self.span.rows.start + index / group,
            first_column: (self.kv_head * group + index % group) * self.shape.head_size,
            visible: start..end,
        }
    }

    #[allow(unsafe_code)]
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize>(&mut self, simd: S, first_query: usize) {
        let (pool, kv_head, head_size) = (self.pool, self.kv_head, self.shape.head_size);
        let queries: [Query; ROWS] = std::array::from_fn(|row| self.query(first_query + row));
        let (first_page, end) = (queries[0].visible.start / PAGE_TOKENS, queries[ROWS - 1].visible.end);
        let pages = &self.span.pages[first_page..end.div_ceil(PAGE_TOKENS)];
        let (start, width) = (first_page * PAGE_TOKENS, pages.len() * PAGE_TOKENS);
        if self.scores.len() < ROWS * width {
            self.scores.resize(ROWS * width, 0.0);
        }
        // A panel of this page, and how far on the same panel of the following page lies.
        let panel = |page: usize, first: usize, vectors: usize| -> (&Panel<f32>, isize) {
            let head = |page: &PageId| page.0 as usize * pool.page_vectors + kv_head * head_vectors(head_size);
            let here = head(&pages[page]);
            let next = pages.get(page + 1).map_or(here, head);
            (
                &pool.vectors[here + first..][..vectors],
                (next as isize - here as isize) * size_of::<[f32; LANES]>() as isize,
            )
        };

        let inputs = queries.each_ref().map(|query| &self.qkv.row(query.row)[query.first_column..]);
        for page in 0..pages.len() {
            let (keys, ahead) = panel(page, 0, head_size);
            let mut sums = [[simd.splat(0.0)]; ROWS];
            accumulate(simd, &mut sums, inputs, [keys], Some(ahead));
            for (row, [sums]) in sums.into_iter().enumerate() {
                self.scores[row * width + page * PAGE_TOKENS..][..LANES].copy_from_slice(&simd.store(sums));
            }
        }

        let mut totals = [0.0; ROWS];
        for ((scores, query), total) in self.scores.chunks_mut(width).zip(&queries).zip(&mut totals) {
            let visible = query.visible.start - start..query.visible.end - start;
            scores[..visible.start].fill(0.0);
            scores[visible.end..].fill(0.0);
            if let Reach::Blocks(blocks) = &self.shape.reach {
                hide_blocks(blocks, query.first_column / head_size, &mut scores[visible.clone()]);
            }
            *total = exponentiate(&mut scores[visible], self.shape.scale);
        }

        for elements in pieces(0..head_size, LANES) {
            let mut sums = [[simd.splat(0.0)]; ROWS];
            for page in 0..pages.len() {
                // Past the end lies what another sequence left, and zero times that need not be zero.
                let tokens = PAGE_TOKENS.min(end - start - page * PAGE_TOKENS);
                let (values, ahead) = panel(page, head_size + elements.start, tokens);
                let weights = std::array::from_fn(|row| &self.scores[row * width + page * PAGE_TOKENS..]);
                accumulate(simd, &mut sums, weights, [values], Some(ahead));
            }
            for (([sums], query), total) in sums.into_iter().zip(&queries).zip(totals) {
                let columns = query.first_column + elements.start..query.first_column + elements.end;
                // SAFETY: each head of each token belongs to one task.
                let cells = unsafe { self.out.cells(query.row, columns) };
                cells.iter_mut().zip(simd.store(sums)).for_each(|(cell, sum)| *cell = sum / total);
            }
        }
    }
}
