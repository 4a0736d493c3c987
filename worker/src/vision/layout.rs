//! The rows of one pass through a tower: what each stands for, which of them see each other, and what they look up.

use std::ops::Range;

use flotilla_kernels::{Segment, Tap};
use flotilla_models::{Cutting, MediaShape, TableIndex, Vision};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowKind {
    Patch,
    /// A patch of a tile that only fills up a canvas.
    Blank,
    Class,
    Padding,
}

#[derive(Clone, Copy, Debug)]
pub struct Row {
    pub kind: RowKind,
    /// Its group of frames, or its tile.
    pub sheet: usize,
    /// In patches, within the frame or the tile.
    pub y: usize,
    pub x: usize,
}

pub struct Layout<'a> {
    vision: &'a Vision,
    shape: MediaShape,
    /// Any padding comes last.
    pub rows: Vec<Row>,
    pub segments: Vec<Segment>,
    /// Empty unless the tower has windows.
    pub windows: Vec<Segment>,
    /// The rows that features are made from, in their order.
    pub counted: Vec<Tap>,
}

const NOTHING: Tap = Tap { row: 0, weight: 0.0 };

fn copy(row: usize) -> Tap {
    Tap { row: row as u32, weight: 1.0 }
}

fn closed(rows: Range<usize>) -> Segment {
    Segment { queries: rows.clone(), keys: rows }
}

fn rectangle(rows: Range<usize>, columns: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
    rows.flat_map(move |y| columns.clone().map(move |x| (y, x)))
}

impl<'a> Layout<'a> {
    /// For some of the [`Vision::pieces`] of a picture or a video.
    pub fn new(vision: &'a Vision, shape: MediaShape, pieces: Range<usize>) -> Self {
        let mut layout =
            Self { vision, shape, rows: Vec::new(), segments: Vec::new(), windows: Vec::new(), counted: Vec::new() };
        for piece in pieces {
            match vision.cutting {
                Cutting::Grid { window } => layout.add_frame(piece, window),
                Cutting::Tiles { size } => layout.add_tile(piece, size / vision.cell_size()),
                Cutting::Canvas { size, most, .. } => layout.add_canvas(most, size / vision.patch_size),
            }
        }
        layout
    }

    fn add_cell(&mut self, sheet: usize, (top, left): (usize, usize)) {
        let merge = self.vision.merge_size;
        let patches = rectangle(top * merge..(top + 1) * merge, left * merge..(left + 1) * merge);
        self.rows.extend(patches.map(|(y, x)| Row { kind: RowKind::Patch, sheet, y, x }));
    }

    /// Window by window, so that each is a run of rows.
    fn add_frame(&mut self, sheet: usize, window: Option<usize>) {
        let (start, cell_rows) = (self.rows.len(), self.vision.merge_size.pow(2));
        let [height, width] = [self.shape.height, self.shape.width].map(|side| side / self.vision.cell_size());
        let side = window.unwrap_or(height.max(width));
        let mut cell_starts = vec![0; height * width];
        for (down, across) in rectangle(0..height.div_ceil(side), 0..width.div_ceil(side)) {
            let (first, top, left) = (self.rows.len(), down * side, across * side);
            for (y, x) in rectangle(top..height.min(top + side), left..width.min(left + side)) {
                cell_starts[y * width + x] = self.rows.len();
                self.add_cell(sheet, (y, x));
            }
            self.windows.extend(window.map(|_| closed(first..self.rows.len())));
        }
        self.segments.push(closed(start..self.rows.len()));
        self.counted.extend(cell_starts.into_iter().flat_map(|first| first..first + cell_rows).map(copy));
    }

    fn add_tile(&mut self, sheet: usize, cells: usize) {
        let start = self.rows.len();
        rectangle(0..cells, 0..cells).for_each(|cell| self.add_cell(sheet, cell));
        self.counted.extend((start..self.rows.len()).map(copy));
        self.rows.push(Row { kind: RowKind::Class, sheet, y: 0, x: 0 });
        self.segments.push(closed(start..self.rows.len()));
    }

    /// The reference's mask hides only the rows without content from each other, so those with content see them.
    fn add_canvas(&mut self, most: usize, side: usize) {
        let (tiles, tile_rows) = (self.vision.tiles(self.shape), self.vision.tile_rows());
        for sheet in 0..most {
            let kind = if sheet < tiles { RowKind::Patch } else { RowKind::Blank };
            self.rows.push(Row { kind: RowKind::Class, sheet, y: 0, x: 0 });
            self.rows.extend(rectangle(0..side, 0..side).map(|(y, x)| Row { kind, sheet, y, x }));
        }
        self.counted.extend((0..self.rows.len()).map(copy));
        let padding = rectangle(0..most, tile_rows..tile_rows.next_multiple_of(8));
        self.rows.extend(padding.map(|(sheet, _)| Row { kind: RowKind::Padding, sheet, y: 0, x: 0 }));
        let (real, all) = (tiles * tile_rows, self.rows.len());
        self.segments = vec![Segment { queries: 0..real, keys: 0..all }, Segment { queries: real..all, keys: 0..real }];
    }

    pub fn unpadded_rows(&self) -> usize {
        self.rows.partition_point(|row| row.kind != RowKind::Padding)
    }

    /// Spreads the rows that have pixels among those that have none, short of the padding. None if all have pixels.
    pub fn spread(&self) -> Option<Vec<Tap>> {
        let mut patches = (0..).map(copy);
        let rows = self.rows[..self.unpadded_rows()].iter();
        let taps = rows.map(|row| if row.kind == RowKind::Patch { patches.next().unwrap_or(NOTHING) } else { NOTHING });
        self.vision.tile_size().map(|_| taps.collect())
    }

    pub fn padded(&self) -> Vec<Tap> {
        (0..self.unpadded_rows()).map(copy).chain(std::iter::repeat(NOTHING)).take(self.rows.len()).collect()
    }

    /// On rope's axes; empty if the tower has no rope.
    pub fn positions(&self) -> Vec<[u32; 3]> {
        let position = |row: &Row| match (&self.vision.cutting, row.kind) {
            (Cutting::Grid { .. }, _) => [row.y as u32, row.x as u32, 0],
            (_, RowKind::Patch) => [row.x as u32 + 1, row.y as u32 + 1, 0],
            _ => [0; 3],
        };
        self.vision.tower.rope.map_or_else(Vec::new, |_| self.rows.iter().map(position).collect())
    }

    /// What the first `rows` rows read of a table: equally many taps for each.
    pub fn lookups(&self, index: TableIndex, rows: usize) -> Vec<Tap> {
        let (rows, vision) = (&self.rows[..rows], self.vision);
        let (places, tile_size) = (vision.tile_rows(), vision.tile_size().unwrap_or(1));
        let first_tile = match &vision.cutting {
            Cutting::Canvas { most, arrangements, .. } => {
                let own = [self.shape.height / tile_size, self.shape.width / tile_size];
                most * arrangements.iter().position(|&known| known == own).map_or(0, |index| index + 1)
            }
            _ => 0,
        };
        let place = |row: &Row| match (row.kind, vision.uses_cross_attention()) {
            (RowKind::Class, true) => 0,
            (RowKind::Class, false) => places - 1,
            (_, class_is_first) => usize::from(class_is_first) + row.y * (tile_size / vision.patch_size) + row.x,
        };
        let each =
            |read: &dyn Fn(&Row) -> Option<usize>| rows.iter().map(|row| read(row).map_or(NOTHING, copy)).collect();
        match index {
            TableIndex::Stretched { side } => self.stretched(side, rows),
            TableIndex::Class => each(&|row| (row.kind == RowKind::Class).then_some(0)),
            TableIndex::Place => each(&|row| Some(place(row))),
            TableIndex::Tile { with_class } => {
                each(&|row| (with_class || row.kind != RowKind::Class).then_some(first_tile + row.sheet))
            }
            TableIndex::TilePlace => each(&|row| Some((first_tile + row.sheet) * places + place(row))),
        }
    }

    /// Bilinear, with four taps a row.
    fn stretched(&self, side: usize, rows: &[Row]) -> Vec<Tap> {
        let [down, across] = [self.shape.height, self.shape.width].map(|pixels| {
            let patches = pixels / self.vision.patch_size;
            let neighbours = |patch: usize| {
                let at = (patch * (side - 1)) as f32 / (patches - 1).max(1) as f32;
                let before = (at as usize).min(side - 1);
                [(before, 1.0 - at.fract()), ((before + 1).min(side - 1), at.fract())]
            };
            (0..patches).map(neighbours).collect::<Vec<_>>()
        });
        let mut taps = Vec::with_capacity(4 * rows.len());
        for row in rows {
            for (y, share) in down[row.y] {
                taps.extend(across[row.x].map(|(x, part)| Tap { row: (y * side + x) as u32, weight: share * part }));
            }
        }
        taps
    }
}
