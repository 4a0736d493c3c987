//! Attention within a sheet. Its keys and values go into pages of its own, and paged attention does the rest, so it
//! holds the scores of only a few rows at a time.

use std::cell::RefCell;

use super::attend::{Keys, Readers, attend};
use super::attention::{self, Attention, KvPool};
use super::buffer::Rows;
use super::rope::Rope;
use super::simd::InstructionSet;
use super::team::Team;
use crate::{AttentionShape, Error, PAGE_TOKENS, PageId, Result, Segment, SheetAttentionShape};

pub struct SheetAttention {
    pub(super) shape: AttentionShape,
    most_rows: usize,
    pages: Vec<PageId>,
    pool: RefCell<KvPool>,
    segments: Vec<Segment>,
    places: Vec<[u32; 3]>,
}

impl SheetAttention {
    pub(super) fn new(SheetAttentionShape { heads, head_size, scale, most_rows }: SheetAttentionShape) -> Result<Self> {
        let shape = AttentionShape { scale, ..AttentionShape::plain(heads, heads, head_size) };
        attention::check(&shape)?;
        let pool = KvPool::new(&Attention::Heads(shape), most_rows.div_ceil(PAGE_TOKENS))?;
        let pages = (0..pool.pages as u32).map(PageId).collect();
        Ok(Self { shape, most_rows, pages, pool: pool.into(), segments: Vec::new(), places: Vec::new() })
    }

    pub(super) fn arrange(&mut self, segments: &[Segment], places: &[[u32; 3]]) -> Result<()> {
        let mut segments = segments.to_vec();
        segments.retain(|segment| !segment.queries.is_empty());
        segments.sort_by_key(|segment| segment.queries.start);
        let follow = |end, segment: &Segment| (segment.queries.start == end).then_some(segment.queries.end);
        let fits = |&rows: &usize| {
            let has_keys = segments.iter().all(|segment| !segment.keys.is_empty() && segment.keys.end <= rows);
            has_keys && rows <= self.most_rows && [0, rows].contains(&places.len())
        };
        if segments.iter().try_fold(0, follow).filter(fits).is_none() {
            return Err(Error::Unsupported(format!(
                "{} segments and {} positions must cover the same rows once, at most {}, and have keys among them",
                segments.len(),
                places.len(),
                self.most_rows
            )));
        }
        (self.segments, self.places) = (segments, places.to_vec());
        Ok(())
    }

    /// Those that have been arranged.
    pub(super) fn rows(&self) -> usize {
        self.segments.last().map_or(0, |segment| segment.queries.end)
    }

    pub(super) fn attend(
        &self,
        team: &mut Team,
        instructions: InstructionSet,
        rope: Option<&Rope>,
        qkv: &mut Rows,
        out: &mut Rows,
    ) -> Result<()> {
        let (shape, pool) = (&self.shape, &mut *self.pool.borrow_mut());
        if let Some(rope) = rope {
            rope.check_size(shape.head_size)?;
            if self.places.len() != self.rows() {
                return Err(Error::Unsupported("rope needs the rows to be arranged with their positions".into()));
            }
            for (row, &place) in self.places.iter().enumerate() {
                rope.turn(place, &mut qkv.row_mut(row)[..2 * shape.output_width()], shape.head_size);
            }
        }
        (0..self.rows()).for_each(|row| pool.store(shape, &self.pages, row, &qkv.row(row)[shape.output_width()..]));
        let readers = self.segments.iter().map(|Segment { queries, keys }| Readers {
            rows: queries.clone(),
            pages: &self.pages,
            keys: Keys::Fixed(keys.clone()),
        });
        attend(team, instructions, shape, &readers.collect::<Vec<_>>(), qkv, pool, out);
        Ok(())
    }
}
