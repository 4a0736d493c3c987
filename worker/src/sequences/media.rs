//! What a sequence's pictures, video and given embeddings mean for each of its spans.

use std::ops::Range;

use flotilla_kernels::{Cross, PAGE_TOKENS, PageId, Sight, Span};
use flotilla_models::{Architecture, Vision};
use flotilla_proto::internal::{Media, MediaKind};

use super::positions::Positions;
use crate::error::{Error, Result, require};
use crate::vision::shape_of;

/// What admissions' media are checked against.
#[derive(Default)]
pub struct MediaRules {
    vision: Option<Vision>,
    has_rope_axes: bool,
    hidden_size: usize,
    cross_pages: usize,
    /// See [`Architecture::input_vocabulary`].
    pub input_vocabulary: usize,
}

/// Features in the stash.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source {
    pub id: u64,
    pub rows: usize,
    pub width: usize,
}

/// Rows of features that a step needs.
pub struct Read<'a> {
    pub source: Source,
    pub rows: Range<usize>,
    pub target: Target<'a>,
}

#[derive(Clone, Copy)]
pub enum Target<'a> {
    Tokens { first_row: usize },
    Keys { first_key: usize, pages: &'a [PageId] },
}

/// Consecutive rows of features, and the token or the cross-attention key that the first becomes.
struct Run {
    source: Source,
    rows: Range<usize>,
    first: usize,
}

#[derive(Default)]
pub struct Illustrations {
    overlays: Vec<Run>,
    positions: Positions,
    keys: Vec<Run>,
    sights: Vec<Sight>,
    cross_pages: Vec<PageId>,
    /// Where the sequence's first span starts.
    first_position: usize,
}

impl MediaRules {
    pub fn new(architecture: &Architecture, cross_pages: usize) -> Self {
        Self {
            vision: architecture.vision.clone(),
            has_rope_axes: !architecture.rope.axes().is_empty(),
            hidden_size: architecture.hidden_size,
            cross_pages,
            input_vocabulary: architecture.input_vocabulary(),
        }
    }

    /// `tokens` are those that are left to compute. None for a sequence of text alone.
    pub fn admit(
        &self,
        all: &[Media],
        cross_pages: &[u32],
        tokens: Range<usize>,
    ) -> Result<Option<Box<Illustrations>>> {
        if all.is_empty() {
            return Ok(None);
        }
        let mut own = Illustrations { first_position: tokens.start, ..Illustrations::default() };
        let (mut reached, mut crossing) = (0, Vec::new());
        for media in all {
            let ranges: Vec<_> = media.ranges.iter().map(|range| range.start as usize..range.end as usize).collect();
            for range in &ranges {
                let fits = reached <= range.start && range.start < range.end && range.end <= tokens.end;
                require!(fits, "media at tokens {range:?} are out of order, or beyond the {} tokens", tokens.end);
                reached = range.end;
            }
            let mut source = Source { id: media.id, rows: media.rows as usize, width: self.hidden_size };
            if media.kind() != MediaKind::PromptEmbeddings {
                let vision =
                    self.vision.as_ref().ok_or_else(|| Error::Command("this model takes no pictures".into()))?;
                let shape = shape_of(vision, media)?;
                source.width = vision.feature_width();
                if vision.uses_cross_attention() {
                    require!(ranges.len() == 1, "a picture for cross-attention has one token, not {ranges:?}");
                    crossing.push((source, ranges[0].start, vision.tiles(shape) * vision.tile_rows()));
                    continue;
                }
                for range in ranges.iter().filter(|_| self.has_rope_axes) {
                    own.positions.place(vision, shape, media.seconds_per_frame, range.clone())?;
                }
            }
            own.lay_over(source, &ranges)?;
        }
        if self.has_rope_axes {
            own.positions.list_text(tokens.end);
        }
        let (keys, pages) = (own.look_at(&crossing), cross_pages.len());
        require!(keys <= pages * PAGE_TOKENS, "{pages} pages cannot hold {keys} keys for cross-attention");
        for &page in cross_pages {
            require!(
                (page as usize) < self.cross_pages,
                "cross page {page} is outside the pool of {}",
                self.cross_pages
            );
            own.cross_pages.push(PageId(page));
        }
        Ok(Some(Box::new(own)))
    }
}

impl Illustrations {
    fn lay_over(&mut self, source: Source, ranges: &[Range<usize>]) -> Result<()> {
        let mut row = 0;
        for range in ranges {
            self.overlays.push(Run { source, rows: row..row + range.len(), first: range.start });
            row += range.len();
        }
        require!(row == source.rows, "{} rows of features cannot fill {row} tokens", source.rows);
        Ok(())
    }

    /// Each picture comes with its token's position and the rows of its real tiles. Returns the number of keys.
    ///
    /// A token sees the real tiles of the latest run of pictures, so those come first, where each sight is one range.
    /// As in the reference, tokens before the first picture see all tiles of all pictures, and are not fed.
    fn look_at(&mut self, pictures: &[(Source, usize, usize)]) -> usize {
        let mut keys = 0;
        for &(source, position, real_rows) in pictures {
            let neighbour = self.sights.last().filter(|sight| sight.position + 1 == position);
            let first = neighbour.map_or(keys, |sight| sight.keys.start);
            self.keys.push(Run { source, rows: 0..real_rows, first: keys });
            keys += real_rows;
            self.sights.push(Sight { position, keys: first..keys, fed: true });
        }
        for &(source, _, real_rows) in pictures {
            self.keys.push(Run { source, rows: real_rows..source.rows, first: keys });
            keys += source.rows - real_rows;
        }
        if self.sights.first().is_some_and(|first| first.position > 0) {
            self.sights.insert(0, Sight { position: 0, keys: 0..keys, fed: false });
        }
        keys
    }

    pub fn rope(&self, tokens: Range<usize>) -> flotilla_kernels::RopePositions<'_> {
        self.positions.of(tokens)
    }

    /// Gives a span its positions and sights, and notes the features that it reads.
    pub fn apply<'a>(&'a self, span: &mut Span<'a>, first_row: usize, reads: &mut Vec<Read<'a>>) {
        let (start, end) = (span.position, span.position + span.tokens());
        span.rope = self.positions.of(start..end);
        span.cross = Cross { pages: &self.cross_pages, sights: &self.sights };
        if start == self.first_position {
            reads.extend(self.keys.iter().map(|run| Read {
                source: run.source,
                rows: run.rows.clone(),
                target: Target::Keys { first_key: run.first, pages: &self.cross_pages },
            }));
        }
        let passed = self.overlays.partition_point(|run| run.first + run.rows.len() <= start);
        for run in self.overlays[passed..].iter().take_while(|run| run.first < end) {
            let (from, to) = (start.max(run.first), end.min(run.first + run.rows.len()));
            let rows = run.rows.start + from - run.first..run.rows.start + to - run.first;
            reads.push(Read {
                source: run.source,
                rows,
                target: Target::Tokens { first_row: first_row + from - start },
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbouring_pictures_are_seen_together_and_replace_earlier_ones() {
        let (mut own, source) = (Illustrations::default(), Source { id: 1, rows: 40, width: 8 });
        assert_eq!(own.look_at(&[(source, 2, 10), (source, 5, 20), (source, 6, 40), (source, 9, 10)]), 160);
        let sights: Vec<_> = own.sights.iter().map(|sight| (sight.position, sight.keys.clone(), sight.fed)).collect();
        let expected = [(0, 0..160, false), (2, 0..10, true), (5, 10..30, true), (6, 10..70, true), (9, 70..80, true)];
        assert_eq!(sights, expected);
    }
}
