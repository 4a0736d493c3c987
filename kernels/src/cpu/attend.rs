//! Queries attend to keys in pages, a few at a time, so that only those few rows of scores ever exist.

use std::cell::RefCell;
use std::ops::Range;

use super::attention::{KvPool, head_vectors};
use super::buffer::{Rows, SharedRows};
use super::elementwise::exponentiate;
use super::panel::{Panel, TILE_ROWS, accumulate};
use super::product::pieces;
use super::simd::{InstructionSet, Kernel, LANES, Simd};
use super::step::SpanRows;
use super::team::Team;
use crate::{AttentionShape, Cross, PAGE_TOKENS, PageId, Reach, SparseBlocks};

/// Queries in one task, counting each head of each token.
const TASK_QUERIES: usize = 4 * TILE_ROWS;

thread_local! {
    static SCORES: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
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

/// Consecutive rows whose queries read the same pages.
pub struct Readers<'a> {
    pub rows: Range<usize>,
    pub pages: &'a [PageId],
    pub keys: Keys<'a>,
}

/// Those that the rows see. A position is the first row's.
pub enum Keys<'a> {
    Earlier { position: usize },
    InSight { position: usize, cross: Cross<'a> },
    Fixed(Range<usize>),
}

impl<'a> Readers<'a> {
    pub fn causal(span: &'a SpanRows) -> Self {
        Self { rows: span.rows.clone(), pages: &span.pages, keys: Keys::Earlier { position: span.position } }
    }

    pub fn cross(span: &'a SpanRows) -> Self {
        let cross = span.cross();
        Self { rows: span.rows.clone(), pages: cross.pages, keys: Keys::InSight { position: span.position, cross } }
    }

    /// To the row that has this many before it.
    fn visible(&self, reach: Reach, index: usize) -> Range<usize> {
        let end = match &self.keys {
            Keys::Earlier { position } => position + index + 1,
            Keys::InSight { position, cross } => {
                return cross.sight(position + index).map_or(0..0, |sight| sight.keys.clone());
            }
            Keys::Fixed(keys) => return keys.clone(),
        };
        match reach {
            Reach::All | Reach::Blocks(_) | Reach::Cross => 0..end,
            Reach::Window(tokens) => end.saturating_sub(tokens)..end,
            Reach::Chunk(tokens) => (end - 1) / tokens * tokens..end,
        }
    }

    /// Roughly, of a row and a key that it sees.
    fn pairs(&self, reach: Reach) -> usize {
        self.rows.len() * self.visible(reach, self.rows.len().saturating_sub(1)).len()
    }
}

/// Attends with the queries at the start of each row of `qkv`. The pool already holds the keys that they see.
pub fn attend(
    team: &mut Team,
    instructions: InstructionSet,
    shape: &AttentionShape,
    readers: &[Readers<'_>],
    qkv: &Rows,
    pool: &KvPool,
    out: &mut Rows,
) {
    let group = shape.query_heads / shape.kv_heads;
    let pairs: usize = readers.iter().map(|readers| readers.pairs(shape.reach)).sum();
    let tasks = readers.iter().flat_map(|readers| {
        (0..shape.kv_heads).flat_map(move |kv_head| {
            pieces(0..readers.rows.len() * group, TASK_QUERIES).map(move |queries| (readers, kv_head, queries))
        })
    });
    let out = &SharedRows::new(out);
    team.for_each(pairs * shape.query_heads * shape.head_size * 2, tasks, |(readers, kv_head, queries)| {
        SCORES.with_borrow_mut(|scores| {
            instructions.run(Task { shape, readers, kv_head, queries, qkv, pool, out, scores });
        });
    });
}

struct Task<'a> {
    shape: &'a AttentionShape,
    readers: &'a Readers<'a>,
    kv_head: usize,
    /// Numbers the rows' queries that share this KV head, by token and then by head.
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
        Query {
            row: self.readers.rows.start + index / group,
            first_column: (self.kv_head * group + index % group) * self.shape.head_size,
            visible: self.readers.visible(self.shape.reach, index / group),
        }
    }

    #[allow(unsafe_code)]
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize>(&mut self, simd: S, first_query: usize) {
        let (pool, kv_head, head_size) = (self.pool, self.kv_head, self.shape.head_size);
        let queries: [Query; ROWS] = std::array::from_fn(|row| self.query(first_query + row));
        let seen = queries.iter().map(|query| query.visible.clone()).filter(|visible| !visible.is_empty());
        let seen = seen.reduce(|one, other| one.start.min(other.start)..one.end.max(other.end)).unwrap_or(0..0);
        let first_page = seen.start / PAGE_TOKENS;
        let pages = &self.readers.pages[first_page..seen.end.div_ceil(PAGE_TOKENS)];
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

        let mut totals = [1.0; ROWS];
        for (row, (query, total)) in queries.iter().zip(&mut totals).enumerate() {
            let scores = &mut self.scores[row * width..][..width];
            if query.visible.is_empty() {
                scores.fill(0.0);
                continue;
            }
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
                // Around them lie the values of others, and zero times those need not be zero.
                let first = start + page * PAGE_TOKENS;
                let tokens = seen.start.saturating_sub(first)..PAGE_TOKENS.min(seen.end - first);
                let (values, ahead) = panel(page, head_size + elements.start + tokens.start, tokens.len());
                let weights = std::array::from_fn(|row| &self.scores[row * width + first - start + tokens.start..]);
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
