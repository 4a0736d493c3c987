//! Paged causal attention.
//!
//! For each KV head, a page holds one panel of keys, with a lane for each token, and then values as one panel for
//! every [`LANES`] elements of the head. So both of attention's products read the pages as they lie.

use std::cell::RefCell;
use std::ops::Range;

use super::buffer::{Buffer, Rows, SharedRows};
use super::elementwise::exponentiate;
use super::panel::{Panel, TILE_ROWS, accumulate};
use super::product::pieces;
use super::simd::{InstructionSet, Kernel, LANES, Simd};
use super::step::SpanRows;
use super::team::Team;
use crate::{AttentionShape, PAGE_TOKENS, PageId, Result};

const _: () = assert!(PAGE_TOKENS == LANES);
/// Queries in one task, counting each head of each token.
const TASK_QUERIES: usize = 4 * TILE_ROWS;

thread_local! {
    static SCORES: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

pub struct KvPool {
    pub(super) pages: usize,
    kv_heads: usize,
    head_size: usize,
    vectors: Buffer<[f32; LANES]>,
}

fn head_vectors(head_size: usize) -> usize {
    head_size + head_size.next_multiple_of(LANES)
}

pub fn page_bytes(shape: &AttentionShape) -> usize {
    shape.kv_heads * head_vectors(shape.head_size) * size_of::<[f32; LANES]>()
}

impl KvPool {
    pub(super) fn new(shape: &AttentionShape, pages: usize) -> Result<Self> {
        let AttentionShape { kv_heads, head_size, .. } = *shape;
        Ok(Self { pages, kv_heads, head_size, vectors: Buffer::zeroed(pages, kv_heads * head_vectors(head_size))? })
    }

    #[inline(always)]
    fn start(&self, page: PageId, head: usize) -> usize {
        (page.0 as usize * self.kv_heads + head) * head_vectors(self.head_size)
    }

    /// Stores one token's keys and values, for all heads.
    pub(super) fn store(&mut self, pages: &[PageId], position: usize, keys: &[f32], values: &[f32]) {
        let (page, token) = (pages[position / PAGE_TOKENS], position % PAGE_TOKENS);
        for (head, (key, value)) in keys.chunks(self.head_size).zip(values.chunks(self.head_size)).enumerate() {
            let start = self.start(page, head);
            let (keys, values) = self.vectors[start..].split_at_mut(self.head_size);
            keys.iter_mut().zip(key).for_each(|(vector, &element)| vector[token] = element);
            for (panel, elements) in value.chunks(LANES).enumerate() {
                values[panel * PAGE_TOKENS + token][..elements.len()].copy_from_slice(elements);
            }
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
        Query {
            row: self.span.rows.start + index / group,
            first_column: (self.kv_head * group + index % group) * self.shape.head_size,
            visible: self.shape.window.map_or(0, |window| end.saturating_sub(window))..end,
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
            let here = pool.start(pages[page], kv_head);
            let next = pages.get(page + 1).map_or(here, |&next| pool.start(next, kv_head));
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
