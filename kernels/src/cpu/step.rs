//! The back end's own copy of the batch, which outlives the caller's.

use std::ops::Range;

use super::sampler::{Request, Sampler};
use crate::{
    AdapterSlot, Batch, Capacity, Cross, Drafting, Error, Input, PAGE_TOKENS, PageId, Result, RopePositions, Sampled,
    Sight, StateId,
};

#[derive(Default)]
pub struct Step {
    /// One for each row, padding included.
    pub tokens: Vec<u32>,
    pub spans: Vec<SpanRows>,
    /// The token row of each output, padding included.
    pub output_rows: Vec<usize>,
    pub requests: Vec<Request>,
    pub results: Vec<Sampled>,
    pub drafting: Drafting,
}

pub struct SpanRows {
    pub rows: Range<usize>,
    pub position: usize,
    /// Exactly those that hold the sequence up to the span's end.
    pub pages: Vec<PageId>,
    pub state: StateId,
    pub adapter: Option<AdapterSlot>,
    /// Each token's positions on rope's axes.
    pub places: Vec<[u32; 3]>,
    cross_pages: Vec<PageId>,
    sights: Vec<Sight>,
}

impl SpanRows {
    pub fn cross(&self) -> Cross<'_> {
        Cross { pages: &self.cross_pages, sights: &self.sights }
    }
}

impl Step {
    pub fn new(batch: &Batch<'_>, capacity: Capacity, sampler: &Sampler) -> Result<Self> {
        let mut step = Self { drafting: batch.drafting.clone(), ..Self::default() };
        for span in &batch.spans {
            let first_row = step.tokens.len();
            match span.input {
                Input::Tokens(tokens) => step.tokens.extend(tokens),
                Input::LastChosen(slot) => step.tokens.push(sampler.last_chosen(slot)),
            }
            let end = span.position + span.tokens();
            let pages = span.pages.get(..end.div_ceil(PAGE_TOKENS)).filter(|_| end <= capacity.context);
            let pages = pages.ok_or_else(|| {
                let (pages, context) = (span.pages.len(), capacity.context);
                Error::Unsupported(format!("{end} tokens do not fit in {pages} pages and a context of {context}"))
            })?;
            if let RopePositions::Listed(places) = span.rope
                && places.len() != span.tokens()
            {
                return Err(Error::Unsupported(format!("{} tokens have {} positions", span.tokens(), places.len())));
            }
            step.spans.push(SpanRows {
                rows: first_row..step.tokens.len(),
                position: span.position,
                pages: pages.into(),
                state: span.state,
                adapter: span.adapter.filter(|_| batch.adapted),
                places: (0..span.tokens()).map(|index| span.rope.of(span.position, index)).collect(),
                cross_pages: span.cross.pages.into(),
                sights: span.cross.sights.into(),
            });
        }
        step.output_rows = batch.outputs.iter().map(|output| output.row).collect();
        step.requests = batch.outputs.iter().map(Request::new).collect();
        step.results = vec![Sampled::default(); batch.outputs.len()];
        if let Some(size) = batch.graph_size {
            step.tokens.resize(size.max(step.tokens.len()), 0);
            step.output_rows.resize(size.max(step.output_rows.len()), 0);
        }
        if step.rows() > capacity.tokens {
            let message = format!("a step of {} tokens exceeds the {} reserved", step.rows(), capacity.tokens);
            return Err(Error::Unsupported(message));
        }
        Ok(step)
    }

    pub fn rows(&self) -> usize {
        self.tokens.len()
    }

    pub fn unpadded_rows(&self) -> usize {
        self.spans.last().map_or(0, |span| span.rows.end)
    }
}
