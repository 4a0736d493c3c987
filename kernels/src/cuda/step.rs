//! Turns a batch into the arrays that kernels read.

use super::adapters::Tile;
use super::attention::StagedWork;
use super::attention_work::{AttentionWork, CrossWork, DecodeItem, Division, PromptTile};
use super::delta::{DeltaWork, StagedDelta};
use super::memory::Address;
use super::staging::Writer;
use crate::{Batch, Capacity, Input, PAGE_TOKENS, PageId, Result};

/// Room for padding items and for the alignment of each array.
const SLACK_BYTES: usize = 8192;
/// What a sequence may see in cross-attention, on average over a step.
const CROSS_PAGES: usize = 16_384;

/// The current batch, as it lies on the device.
#[derive(Clone, Copy, Default)]
pub struct Staged {
    pub rows: usize,
    /// How many of them are not padding.
    pub live_rows: Address,
    pub tokens: Address,
    pub outputs: usize,
    pub output_rows: Address,
    pub attention: StagedWork,
    pub sources: Address,
    pub latent: StagedWork,
    pub cross: StagedWork,
    pub fed: Address,
    pub delta: StagedDelta,
    /// With their number, if adapters apply.
    pub adapter_tiles: Option<(Address, usize)>,
}

/// Works out only what the model's kinds of layer need.
#[derive(Default)]
pub struct StepPlanner {
    /// Set by the first attention shape, since all layers share one division of the batch.
    pub busy_items: Option<usize>,
    pub drafts: usize,
    pub adapter_slots: usize,
    attention: AttentionWork,
    delta: Option<DeltaWork>,
}

impl StepPlanner {
    pub fn expect_cross_attention(&mut self) {
        self.attention.cross.get_or_insert_default();
    }

    pub fn expect_latent_attention(&mut self) {
        self.attention.latent.get_or_insert_default();
    }

    pub fn expect_recurrence(&mut self) {
        self.delta.get_or_insert_default();
    }

    /// The most that [`Self::stage`] writes.
    pub fn bytes(&self, capacity: &Capacity) -> usize {
        let division = |pages: usize| {
            capacity.tokens * (2 * size_of::<u32>() + size_of::<PromptTile>() + size_of::<DecodeItem>())
                + capacity.sequences * pages * size_of::<PageId>()
        };
        division(capacity.context.div_ceil(PAGE_TOKENS))
            + capacity.tokens * size_of::<[u32; 4]>()
            // For latent attention, and the sources.
            + division(0)
            + self.attention.cross.as_ref().map_or(0, |_| division(CROSS_PAGES))
            + DeltaWork::bytes(capacity)
            + Tile::most(capacity.tokens, self.adapter_slots) * size_of::<Tile>()
            + SLACK_BYTES
    }

    /// A graph's size fixes the length of every array before the pages, and so every address that it uses.
    pub fn stage(&mut self, batch: &Batch<'_>, writer: &mut Writer<'_>) -> Result<Staged> {
        let mut tokens = Vec::new();
        for span in &batch.spans {
            match span.input {
                Input::Tokens(known) => tokens.extend_from_slice(known),
                Input::LastChosen(slot) => tokens.push(!slot.0),
            }
        }
        let mut output_rows: Vec<u32> = batch.outputs.iter().map(|output| output.row as u32).collect();
        let live_rows = tokens.len() as u32;
        let decoded_tokens = if batch.drafting.short_spans { 1 + self.drafts } else { 1 };
        if let Some(size) = batch.graph_size {
            assert!(tokens.len() <= size && batch.spans.iter().all(|span| span.tokens() <= decoded_tokens));
            tokens.resize(size, 0);
            output_rows.resize(size, 0);
        }
        self.attention.plan(batch, decoded_tokens, self.busy_items.unwrap_or(1));
        let mut staged = Staged {
            rows: tokens.len(),
            live_rows: writer.array(&[live_rows])?,
            tokens: writer.array(&tokens)?,
            outputs: output_rows.len(),
            output_rows: writer.array(&output_rows)?,
            attention: stage_division(&self.attention.causal, writer)?,
            ..Staged::default()
        };
        staged.attention.places = writer.array(&self.attention.places)?;
        staged.attention.short_spans = decoded_tokens > 1;
        if self.drafts > 0 {
            let mut sources: Vec<u32> = batch.drafting.sources.iter().map(|&row| row as u32).collect();
            sources.resize(tokens.len(), 0);
            staged.sources = writer.array(&sources)?;
        }
        if let Some(division) = &self.attention.latent {
            staged.latent = stage_division(division, writer)?;
        }
        if let Some(CrossWork { division, windows, fed }) = &self.attention.cross {
            staged.cross = StagedWork { windows: writer.array(windows)?, ..stage_division(division, writer)? };
            staged.fed = writer.array(fed)?;
        }
        if let Some(delta) = &mut self.delta {
            staged.delta = delta.stage(batch, decoded_tokens, writer)?;
        }
        if batch.adapted {
            let tiles = Tile::sort(batch, tokens.len(), self.adapter_slots);
            staged.adapter_tiles = Some((writer.array(&tiles)?, tiles.len()));
        }
        let pages = writer.array(&self.attention.pages)?;
        (staged.attention.pages, staged.latent.pages, staged.cross.pages) = (pages, pages, pages);
        Ok(staged)
    }
}

fn stage_division(Division { items, tiles, .. }: &Division, writer: &mut Writer<'_>) -> Result<StagedWork> {
    Ok(StagedWork {
        items: writer.array(items)?,
        item_count: items.len(),
        tiles: writer.array(tiles)?,
        tile_count: tiles.len(),
        ..StagedWork::default()
    })
}
