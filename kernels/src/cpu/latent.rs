//! Attention on the compressed latent itself. A head's key rows are folded into its query, and its value rows are
//! applied to the weighted sum of latents, so no key or value is ever expanded.
//!
//! A page is one panel, with a lane for each token: the latent, and then the rope key.

use std::ops::Range;

use super::CpuBackend;
use super::attention::KvPool;
use super::buffer::{Rows, SharedRows};
use super::elementwise::{exponentiate, rotate};
use super::matrix::{Matrix, Panels};
use super::norm::normalise;
use super::panel::{Panel, TILE_ROWS, accumulate, sum_lanes};
use super::product::pieces;
use super::simd::{Element, InstructionSet, Kernel, LANES, Simd};
use super::step::SpanRows;
use super::team::Team;
use crate::{Error, Expansion, LatentInputs, LatentShape, PAGE_TOKENS, Result};

/// Queries in one task, counting each head of each token.
const TASK_QUERIES: usize = 2 * TILE_ROWS;

pub fn check(shape: &LatentShape) -> Result<()> {
    let LatentShape { heads, latent_size, rope_size, key_size, value_size, scale } = *shape;
    if [heads, latent_size, rope_size, key_size, value_size].contains(&0) || rope_size % 2 != 0 || scale <= 0.0 {
        return Err(Error::Unsupported(format!("cannot attend with {shape:?}")));
    }
    Ok(())
}

/// Turns the queries, and caches the spans' tokens.
pub fn store(
    shape: &LatentShape,
    rope: &[f32],
    expansion: &Expansion<CpuBackend>,
    spans: &[SpanRows],
    inputs: &mut LatentInputs<'_, CpuBackend>,
    pool: &mut KvPool,
) {
    let LatentShape { heads, latent_size, rope_size, key_size, .. } = *shape;
    let mut token = vec![0.0; latent_size + rope_size];
    for span in spans {
        for (row, position) in span.rows.clone().zip(span.position..) {
            let turns = &rope[position * rope_size..][..rope_size];
            let queries = inputs.queries.row_mut(row).chunks_mut(key_size + rope_size).take(heads);
            queries.for_each(|query| rotate(&mut query[key_size..], turns));
            token.copy_from_slice(&inputs.compressed.row(row)[..latent_size + rope_size]);
            let (latent, key) = token.split_at_mut(latent_size);
            normalise(latent, &expansion.norm);
            rotate(key, turns);
            let lane = position % PAGE_TOKENS;
            for (vector, &element) in pool.page_mut(span.pages[position / PAGE_TOKENS]).iter_mut().zip(&token) {
                // Whole vectors are summed, and zero times what another sequence left need not be zero.
                vector[lane..].fill(0.0);
                vector[lane] = element;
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
        let tasks = spans
            .iter()
            .flat_map(|span| pieces(0..span.rows.len() * heads, TASK_QUERIES).map(move |queries| (span, queries)));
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
        }
    }
}

impl Task<'_> {
    #[inline(always)]
    fn attend<S: Simd, W: Element>(&self, simd: S, weights: &Panel<W>) {
        let SpanRows { rows, position, .. } = self.span;
        for tile in pieces(self.queries.clone(), TILE_ROWS) {
            // A short tile repeats its last query.
            let queries: [Query; TILE_ROWS] = std::array::from_fn(|place| {
                let index = (tile.start + place).min(tile.end - 1);
                let token = index % rows.len();
                Query { row: rows.start + token, head: index / rows.len(), end: position + token + 1 }
            });
            let mut latents = [const { Vec::new() }; TILE_ROWS];
            for (latent, query) in latents.iter_mut().zip(&queries) {
                *latent = self.absorb(simd, weights, query);
            }
            self.mix(simd, &queries, &mut latents);
            for (latent, query) in latents.iter().zip(&queries).take(tile.len()) {
                self.expand(simd, weights, query, latent);
            }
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
            absorbed.extend(sum_lanes(simd, [&lanes], vectors));
        }
        absorbed.extend(&values[key_size..]);
        absorbed
    }

    /// Replaces each absorbed query by the weighted mean of the latents that it sees.
    #[inline(always)]
    fn mix<S: Simd>(&self, simd: S, queries: &[Query; TILE_ROWS], latents: &mut [Vec<f32>; TILE_ROWS]) {
        let Attend { shape, pool, .. } = self.attend;
        let end = queries.iter().fold(0, |end, query| query.end.max(end));
        let pages: Vec<_> = self.span.pages[..end.div_ceil(PAGE_TOKENS)].iter().map(|&page| pool.page(page)).collect();
        let mut scores: [_; TILE_ROWS] = std::array::from_fn(|_| Vec::with_capacity(pages.len()));
        for page in &pages {
            let mut sums = [[simd.splat(0.0)]; TILE_ROWS];
            accumulate(simd, &mut sums, latents.each_ref().map(Vec::as_slice), [page], None);
            for (scores, [sums]) in scores.iter_mut().zip(sums) {
                scores.push(simd.store(sums));
            }
        }
        let mut totals = [0.0; TILE_ROWS];
        for ((scores, query), total) in scores.iter_mut().zip(queries).zip(&mut totals) {
            let (seen, unseen) = scores.as_flattened_mut().split_at_mut(query.end);
            unseen.fill(0.0);
            *total = exponentiate(seen, shape.scale);
        }
        for column in 0..shape.latent_size {
            let sums = sum_lanes(simd, scores.each_ref().map(Vec::as_slice), pages.iter().map(|page| &page[column]));
            for ((latent, sum), total) in latents.iter_mut().zip(sums).zip(totals) {
                latent[column] = sum / total;
            }
        }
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
