//! Divides a batch's attention into the items and tiles that blocks work on.

use std::cmp::Reverse;

use bytemuck::{Pod, Zeroable};

use super::catalog::PROMPT_ROWS;
use crate::{Batch, PAGE_TOKENS, PageId};

/// Merging shares costs about as much as reading this many pages.
const LEAST_SHARE_PAGES: usize = 8;

/// One share of a decoding sequence's pages.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct DecodeItem {
    row: u32,
    /// Negative in padding.
    position: i32,
    first_page: u32,
    share: u16,
    shares: u16,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct PromptTile {
    row: u32,
    rows: u32,
    position: u32,
    first_page: u32,
}

#[derive(Default)]
pub struct AttentionWork {
    pub items: Vec<DecodeItem>,
    pub tiles: Vec<PromptTile>,
    pub pages: Vec<PageId>,
    decoding: Vec<DecodeItem>,
}

fn pages_through(position: usize) -> usize {
    position / PAGE_TOKENS + 1
}

impl AttentionWork {
    /// Sequences are split only as far as it takes to make `busy_items` items, which is enough to fill the card.
    /// Split ones come first and are at most that many, so an item's index also places its partial result.
    pub fn plan(&mut self, batch: &Batch<'_>, busy_items: usize) {
        self.pages.clear();
        self.tiles.clear();
        self.decoding.clear();
        let mut row = 0;
        for span in &batch.spans {
            let (tokens, first_page) = (span.tokens(), self.pages.len() as u32);
            self.pages.extend_from_slice(&span.pages[..(span.position + tokens).div_ceil(PAGE_TOKENS)]);
            if tokens == 1 {
                self.decoding.push(DecodeItem { row, position: span.position as i32, first_page, share: 0, shares: 1 });
            } else {
                self.tiles.extend((0..tokens).step_by(PROMPT_ROWS).map(|start| PromptTile {
                    row: row + start as u32,
                    rows: PROMPT_ROWS.min(tokens - start) as u32,
                    position: (span.position + start) as u32,
                    first_page,
                }));
            }
            row += tokens as u32;
        }
        // The longest work starts first, so that the card drains evenly.
        self.tiles.sort_unstable_by_key(|tile| Reverse(tile.position));
        self.decoding.sort_unstable_by_key(|item| Reverse(item.position));

        let all_pages: usize = self.decoding.iter().map(|item| pages_through(item.position as usize)).sum();
        let share_pages = all_pages.div_ceil(busy_items).max(LEAST_SHARE_PAGES);
        self.items.clear();
        for item in &self.decoding {
            let shares = (pages_through(item.position as usize) / share_pages).max(1) as u16;
            self.items.extend((0..shares).map(|share| DecodeItem { share, shares, ..*item }));
        }
        if let Some(size) = batch.graph_size {
            self.items.resize(size + busy_items - 1, DecodeItem { position: -1, ..Zeroable::zeroed() });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Input, Span};

    #[test]
    fn a_graph_has_room_for_every_share() {
        let pages = vec![PageId(0); 4096];
        for busy_items in [1, 2, 33, 132] {
            for positions in [&[0][..], &[60_000], &[60_000, 3, 17], &[5000; 7], &[255, 256, 511, 512]] {
                let span = |&position| Span { input: Input::Tokens(&[1]), position, pages: &pages };
                let spans = positions.iter().map(span).collect();
                let mut work = AttentionWork::default();
                work.plan(&Batch { spans, outputs: Vec::new(), graph_size: Some(positions.len()) }, busy_items);

                for row in 0..positions.len() as u32 {
                    let shares: Vec<_> =
                        work.items.iter().filter(|item| item.position >= 0 && item.row == row).collect();
                    assert_eq!(shares.len(), usize::from(shares[0].shares), "{positions:?} in {busy_items}");
                }
                assert!(work.items[busy_items..].iter().all(|item| item.shares <= 1));
            }
        }
    }
}
