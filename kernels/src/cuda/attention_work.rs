//! Divides a batch's attention into the items and tiles that blocks work on.

use std::cmp::Reverse;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::catalog::PROMPT_ROWS;
use super::rope;
use crate::{Batch, PAGE_TOKENS, PageId, Sight, Span};

/// Merging shares costs about as much as reading this many pages.
const LEAST_SHARE_PAGES: usize = 8;

/// One share of a decoding sequence's pages, for its tokens from this row and position on.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct DecodeItem {
    row: u32,
    /// Negative in padding.
    position: i32,
    first_page: u32,
    share: u8,
    shares: u8,
    tokens: u16,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct PromptTile {
    row: u32,
    rows: u32,
    position: u32,
    first_page: u32,
}

/// Cuts rows into tiles. `position` is given the number of rows before a tile.
pub fn tiles(
    rows: Range<usize>,
    first_page: usize,
    position: impl Fn(usize) -> usize,
) -> impl Iterator<Item = PromptTile> {
    rows.clone().step_by(PROMPT_ROWS).map(move |row| PromptTile {
        row: row as u32,
        rows: PROMPT_ROWS.min(rows.end - row) as u32,
        position: position(row - rows.start) as u32,
        first_page: first_page as u32,
    })
}

/// The work of one kind of attention.
#[derive(Default)]
pub struct Division {
    pub items: Vec<DecodeItem>,
    pub tiles: Vec<PromptTile>,
    decoding: Vec<DecodeItem>,
}

fn pages_through(position: usize) -> usize {
    position / PAGE_TOKENS + 1
}

impl Division {
    fn clear(&mut self) {
        self.tiles.clear();
        self.decoding.clear();
    }

    fn add_decoding(&mut self, rows: Range<usize>, position: usize, first_page: usize) {
        let (row, position, first_page) = (rows.start as u32, position as i32, first_page as u32);
        self.decoding.push(DecodeItem { row, position, first_page, share: 0, shares: 1, tokens: rows.len() as u16 });
    }

    /// Sequences are split only as far as it takes to make `busy_items` items, which is enough to fill the card.
    /// Split ones come first and are at most that many, so an item's index also places its partial result.
    fn share_out(&mut self, busy_items: usize, graph_size: Option<usize>) {
        // The longest work starts first, so that the card drains evenly.
        self.tiles.sort_unstable_by_key(|tile| Reverse(tile.position));
        self.decoding.sort_unstable_by_key(|item| Reverse(item.position));

        let all_pages: usize = self.decoding.iter().map(|item| pages_through(item.position as usize)).sum();
        let share_pages = all_pages.div_ceil(busy_items).max(LEAST_SHARE_PAGES);
        self.items.clear();
        for item in &self.decoding {
            let shares = (pages_through(item.position as usize) / share_pages).max(1) as u8;
            self.items.extend((0..shares).map(|share| DecodeItem { share, shares, ..*item }));
        }
        if let Some(size) = graph_size {
            self.items.resize(size + busy_items - 1, DecodeItem { position: -1, ..Zeroable::zeroed() });
        }
    }
}

/// Cross-attention's work. The position of an item or a tile is the last key that it sees.
#[derive(Default)]
pub struct CrossWork {
    pub division: Division,
    /// For each row: how many keys it sees, and whether it is fed.
    pub windows: Vec<u32>,
    pub fed: Vec<u32>,
}

impl CrossWork {
    fn add(&mut self, span: &Span<'_>, decodes: bool, pages: &mut Vec<PageId>) {
        let (first_page, end) = (pages.len(), span.position + span.tokens());
        let (mut position, mut keys_end) = (span.position, 0);
        while position < end {
            let next = span.cross.sights.iter().find(|sight| sight.position > position);
            let run_end = next.map_or(end, |sight| sight.position.min(end));
            let (keys, fed) = span.cross.sight(position).map_or((0..0, false), |it: &Sight| (it.keys.clone(), it.fed));
            let rows = self.fed.len()..self.fed.len() + run_end - position;
            self.windows.resize(rows.end, keys.len() as u32);
            self.fed.resize(rows.end, fed.into());
            match keys.clone().next_back() {
                None => {}
                Some(last) if decodes => {
                    rows.for_each(|row| self.division.add_decoding(row..row + 1, last, first_page))
                }
                Some(last) => self.division.tiles.extend(tiles(rows, first_page, |_| last)),
            }
            (position, keys_end) = (run_end, keys_end.max(keys.end));
        }
        pages.extend_from_slice(&span.cross.pages[..keys_end.div_ceil(PAGE_TOKENS)]);
    }
}

#[derive(Default)]
pub struct AttentionWork {
    pub causal: Division,
    /// These two only in a model that has such layers. Their kernels decode one token an item.
    pub latent: Option<Division>,
    pub cross: Option<CrossWork>,
    pub pages: Vec<PageId>,
    /// Each row's, for rope.
    pub places: Vec<[u32; 4]>,
}

impl AttentionWork {
    /// Spans of up to `decoded_tokens` take the decode path.
    pub fn plan(&mut self, batch: &Batch<'_>, decoded_tokens: usize, busy_items: usize) {
        self.pages.clear();
        self.places.clear();
        self.causal.clear();
        self.latent.iter_mut().for_each(Division::clear);
        for span in &batch.spans {
            let (row, tokens, first_page) = (self.places.len(), span.tokens(), self.pages.len());
            self.pages.extend_from_slice(&span.pages[..(span.position + tokens).div_ceil(PAGE_TOKENS)]);
            self.places.extend((0..tokens).map(|index| rope::place(span.rope.of(span.position, index))));
            let divisions = self.latent.iter_mut().map(|latent| (latent, 1)).chain([(&mut self.causal, tokens)]);
            for (division, together) in divisions {
                if tokens > decoded_tokens {
                    division.tiles.extend(tiles(row..row + tokens, first_page, |before| span.position + before));
                    continue;
                }
                for before in (0..tokens).step_by(together) {
                    division.add_decoding(row + before..row + before + together, span.position + before, first_page);
                }
            }
        }
        for division in self.latent.iter_mut().chain([&mut self.causal]) {
            division.share_out(busy_items, batch.graph_size);
        }
        let rows = batch.graph_size.unwrap_or(self.places.len());
        self.places.resize(rows, [0; 4]);

        let Some(cross) = &mut self.cross else { return };
        *cross = CrossWork::default();
        batch.spans.iter().for_each(|span| cross.add(span, span.tokens() <= decoded_tokens, &mut self.pages));
        cross.division.share_out(busy_items, batch.graph_size);
        cross.windows.resize(rows, 0);
        cross.fed.resize(rows, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Input;

    #[test]
    fn a_graph_has_room_for_every_share() {
        let pages = vec![PageId(0); 4096];
        for busy_items in [1, 2, 33, 132] {
            for positions in [&[0][..], &[60_000], &[60_000, 3, 17], &[5000; 7], &[255, 256, 511, 512]] {
                let span = |&position| Span::new(Input::Tokens(&[1]), position, &pages);
                let spans = positions.iter().map(span).collect();
                let mut work = AttentionWork::default();
                work.plan(&Batch { spans, graph_size: Some(positions.len()), ..Batch::default() }, 1, busy_items);

                let items = &work.causal.items;
                for row in 0..positions.len() as u32 {
                    let shares: Vec<_> = items.iter().filter(|item| item.position >= 0 && item.row == row).collect();
                    assert_eq!(shares.len(), usize::from(shares[0].shares), "{positions:?} in {busy_items}");
                }
                assert!(items[busy_items..].iter().all(|item| item.shares <= 1));
            }
        }
    }
}
