//! Attention on the compressed latent itself. A head's key rows are folded into its query, and its value rows are
//! applied to the weighted sum of latents, so no key or value is ever expanded.
//!
//! A page is one panel, with a lane for each token: the latent, and then the rope key.

use std::ops::Range;

use super::CpuBackend;
use super::attention::{KvPool, as_cached};
use super::buffer::{Rows, SharedRows};
use super::elementwise::{exponentiate, rotate};
use super::matrix::{Matrix, Panels};
use super::norm::normalise;
use super::panel::{Panel, TILE_ROWS, accumulate, sum_lanes};
use super::product::pieces;
use super::rope::Rope;
use super::simd::{Element, InstructionSet, Kernel, LANES, Simd};
use super::step::SpanRows;
use super::team::Team;
use crate::{Error, Expansion, LatentInputs, LatentShape, PAGE_TOKENS, Result};

/// Queries that are scored together. It divides the [`LANES`] queries that a task may have.
const TILE_QUERIES: usize = 4;

pub fn check(shape: &LatentShape) -> Result<()> {
    let LatentShape { heads, latent_size, rope_size, key_size, value_size, scale, .. } = *shape;
    if [heads, latent_size, rope_size, key_size, value_size].contains(&0) || rope_size % 2 != 0 || scale <= 0.0 {
        return Err(Error::Unsupported(format!("cannot attend with {shape:?}")));
    }
    Ok(())
}

/// Turns the queries, and caches the spans' tokens.
pub fn store(
    shape: &LatentShape,
    rope: &Rope,
    expansion: &Expansion<CpuBackend>,
    spans: &[SpanRows],
    inputs: &mut LatentInputs<'_, CpuBackend>,
    pool: &mut KvPool,
) {
    let LatentShape { heads, latent_size, rope_size, key_size, .. } = *shape;
    let (mut token, cache_scale) = (vec![0.0; latent_size + rope_size], pool.scales.key);
    for span in spans {
        for (row, position) in span.rows.clone().zip(span.position..) {
            let turns = &rope.turns(span.places[row - span.rows.start]);
            let queries = inputs.queries.row_mut(row).chunks_mut(key_size + rope_size).take(heads);
            queries.for_each(|query| rotate(&mut query[key_size..], turns));
            token.copy_from_slice(&inputs.compressed.row(row)[..latent_size + rope_size]);
            let (latent, key) = token.split_at_mut(latent_size);
            normalise(latent, &expansion.norm);
            rotate(key, turns);
            let lane = position % PAGE_TOKENS;
            for (vector, &element) in pool.page_mut(span.pages[position / PAGE_TOKENS]).iter_mut().zip(&token) {
                vector[lane] = as_cached(shape.cache, element, cache_scale);
            }
        }
    }
}

/// The pool already holds the spans' tokens.
pub struct Attend<'a> {
    pub shape: &'a LatentShape,
    pub weight: &'a Matrix,
    pub queries: &'a Rows,
    pub pool: &'a KvPool,
}

impl Attend<'_> {
    pub fn write(&self, team: &mut Team, instructions: InstructionSet, spans: &[SpanRows], out: &mut Rows) {
        let LatentShape { heads, latent_size, key_size, value_size, .. } = *self.shape;
        let work = |span: &SpanRows| span.rows.len() * (2 * (span.position + span.rows.len()) + key_size + value_size);
        let queries = |span: &SpanRows| span.rows.len() * heads;
        let thread_queries = spans.iter().map(queries).sum::<usize>().div_ceil(team.threads());
        let task_queries = thread_queries.next_multiple_of(TILE_QUERIES).clamp(TILE_QUERIES, LANES);
        let tasks = spans.iter().flat_map(|span| pieces(0..queries(span), task_queries).map(move |part| (span, part)));
        let out = &SharedRows::new(out);
        team.for_each(spans.iter().map(work).sum::<usize>() * heads * latent_size, tasks, |(span, queries)| {
            instructions.run(Task { attend: self, span, queries, out });
        });
    }
}

struct Task<'a> {
    attend: &'a Attend<'a>,
    span: &'a SpanRows,
    /// Numbers the span's queries by head and then by token, so that neighbours read the same weights.
    queries: Range<usize>,
    out: &'a SharedRows<'a>,
}

struct Query {
    row: usize,
    head: usize,
    /// It sees the positions before this one.
    end: usize,
}

impl Kernel for Task<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        match &self.attend.weight.panels {
            Panels::Bf16(weights) => self.attend(simd, weights),
            Panels::F16(weights) => self.attend(simd, weights),
            Panels::F32(weights) => self.attend(simd, weights),
            Panels::Packed(weights) => self.attend(simd, weights.whole()),
        }
    }
}

impl Task<'_> {
    #[inline(always)]
    fn attend<S: Simd, W: Element>(&self, simd: S, weights: &Panel<W>) {
        let SpanRows { rows, position, .. } = self.span;
        let query = |index: usize| {
            let token = index % rows.len();
            Query { row: rows.start + token, head: index / rows.len(), end: position + token + 1 }
        };
        let queries: Vec<Query> = self.queries.clone().map(query).collect();
        let end = queries.iter().fold(0, |end, query| query.end.max(end));
        let pages = &self.span.pages[..end.div_ceil(PAGE_TOKENS)];
        let pages: Vec<_> = pages.iter().map(|&page| self.attend.pool.page(page)).collect();

        let mut absorbed = Vec::new();
        for query in &queries {
            absorbed.push(self.absorb(simd, weights, query));
        }
        let mut shares = vec![[0.0; LANES]; end];
        for (lane, (scores, query)) in score(simd, &absorbed, &pages).iter_mut().zip(&queries).enumerate() {
            let seen = &mut scores.as_flattened_mut()[..query.end];
            let total = exponentiate(seen, self.attend.shape.scale);
            shares.iter_mut().zip(seen).for_each(|(shares, weight)| shares[lane] = *weight / total);
        }
        let means = mix(simd, &shares, &pages, self.attend.shape.latent_size);
        for (lane, query) in queries.iter().enumerate() {
            self.expand(simd, weights, query, &means.iter().map(|means| means[lane]).collect::<Vec<_>>());
        }
    }

    /// The query as it applies to a cached token.
    #[inline(always)]
    fn absorb<S: Simd, W: Element>(&self, simd: S, weights: &Panel<W>, query: &Query) -> Vec<f32> {
        let LatentShape { latent_size, rope_size, key_size, value_size, .. } = *self.attend.shape;
        let values = &self.attend.queries.row(query.row)[query.head * (key_size + rope_size)..][..key_size + rope_size];
        let first_row = query.head * (key_size + value_size);
        let panels = first_row / LANES..(first_row + key_size).div_ceil(LANES);
        let mut lanes = vec![[0.0; LANES]; panels.len()];
        lanes.as_flattened_mut()[first_row % LANES..][..key_size].copy_from_slice(&values[..key_size]);
        let mut absorbed = Vec::with_capacity(latent_size + rope_size);
        for column in 0..latent_size {
            let vectors = panels.clone().map(|panel| &weights[panel * latent_size + column]);
            absorbed.push(sum_lanes(simd, &lanes, vectors));
        }
        absorbed.extend(&values[key_size..]);
        absorbed
    }

    #[allow(unsafe_code)]
    #[inline(always)]
    fn expand<S: Simd, W: Element>(&self, simd: S, weights: &Panel<W>, query: &Query, latent: &[f32]) {
        let LatentShape { latent_size, key_size, value_size, .. } = *self.attend.shape;
        let first_row = query.head * (key_size + value_size) + key_size;
        let mut values = Vec::with_capacity(value_size + 2 * LANES);
        for panel in first_row / LANES..(first_row + value_size).div_ceil(LANES) {
            let mut sums = [[simd.splat(0.0)]];
            accumulate(simd, &mut sums, [latent], [&weights[panel * latent_size..][..latent_size]], None);
            values.extend(simd.store(sums[0][0]));
        }
        // SAFETY: each head of each token belongs to one task.
        let cells = unsafe { self.out.cells(query.row, query.head * value_size..(query.head + 1) * value_size) };
        cells.copy_from_slice(&values[first_row % LANES..][..value_size]);
    }
}

/// For each query, a vector for each page.
#[inline(always)]
fn score<S: Simd>(simd: S, absorbed: &[Vec<f32>], pages: &[&Panel<f32>]) -> Vec<Vec<[f32; LANES]>> {
    let mut scores: Vec<_> = absorbed.iter().map(|_| Vec::with_capacity(pages.len())).collect();
    for page in pages {
        for (tile, scores) in absorbed.chunks(TILE_QUERIES).zip(scores.chunks_mut(TILE_QUERIES)) {
            // A short tile repeats its last query.
            let inputs = std::array::from_fn(|place| &tile[place.min(tile.len() - 1)][..]);
            let mut sums = [[simd.splat(0.0)]; TILE_QUERIES];
            accumulate(simd, &mut sums, inputs, [page], None);
            for (scores, [sums]) in scores.iter_mut().zip(sums) {
                scores.push(simd.store(sums));
            }
        }
    }
    scores
}

/// The weighted means of the latents. In `shares`, for each token, and in the result, a query has a lane.
#[inline(always)]
fn mix<S: Simd>(simd: S, shares: &Panel<f32>, pages: &[&Panel<f32>], latent_size: usize) -> Vec<[f32; LANES]> {
    let mut means = Vec::with_capacity(latent_size);
    for elements in pieces(0..latent_size, TILE_ROWS) {
        let mut sums = [[simd.splat(0.0)]; TILE_ROWS];
        // The shares end before what another sequence left in the last page.
        for (page, shares) in pages.iter().zip(shares.chunks(PAGE_TOKENS)) {
            let inputs = std::array::from_fn(|place| &page[(elements.start + place).min(elements.end - 1)][..]);
            accumulate(simd, &mut sums, inputs, [shares], None);
        }
        for [sums] in &sums[..elements.len()] {
            means.push(simd.store(*sums));
        }
    }
    means
}
