//! What a tower and its features take, for the planner to count and the worker to reserve.
//!
//! A tower that is whole is that of [`TensorRank::ALONE`].

use std::ops::Range;

use super::{Block, Cutting, MediaShape, ReadoutPart, Vision};
use crate::{Architecture, Dtype, Layer, TensorRank};

/// Several small pieces run together up to this many rows, so no tower has room for fewer.
const FEWEST_ROWS: usize = 4096;
/// The largest `max_pixels` of any published preprocessor.
const MOST_PIXELS: usize = 1 << 24;

/// The values that a tower works in for each row, by their use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TowerRoom {
    pub hidden: usize,
    pub kept: usize,
    /// For pixels, queries with keys and values, and the MLP's first result.
    pub wide: usize,
    /// For what is made from those.
    pub narrow: usize,
}

impl Vision {
    /// The most pixels in a picture or a frame, for which workers reserve memory. `room` is a [`Self::pixel_room`].
    pub fn most_pixels(&self, max_model_len: usize, room: Option<u32>) -> usize {
        let most = room.map_or(MOST_PIXELS, |room| room as usize);
        match self.cutting {
            Cutting::Grid { .. } => most.min(max_model_len * self.cell_size().pow(2)),
            _ => MOST_PIXELS,
        }
    }

    /// What pictures sized to `max_pixels` need, if that is less than any picture might. Rounding a narrow picture to
    /// whole cells, or a video to whole groups of frames, can add almost half.
    pub fn pixel_room(&self, max_model_len: usize, max_pixels: Option<u32>) -> Option<u32> {
        let room = (max_pixels? as usize * 3 / 2).max(FEWEST_ROWS * self.patch_size.pow(2));
        (self.tile_size().is_none() && room < self.most_pixels(max_model_len, None)).then_some(room as u32)
    }

    /// The rows to reserve for, given the most pixels in a picture or a frame.
    pub fn most_rows(&self, most_pixels: usize) -> usize {
        let smallest = self.tile_size().unwrap_or(self.cell_size());
        let piece = match self.cutting {
            Cutting::Grid { .. } => most_pixels / self.patch_size.pow(2),
            _ => self.piece_rows(MediaShape { frames: 1, height: smallest, width: smallest }),
        };
        piece.max(FEWEST_ROWS).next_multiple_of(self.merge_size.pow(2))
    }

    pub fn room(&self, rank: TensorRank) -> TowerRoom {
        let tower = &self.tower;
        let attended = rank.tower_heads(tower).len() * tower.head_size();
        let mut wide = tower.patches.weight.columns.max(3 * attended).max(tower.kept_width);
        let mut narrow = tower.width;
        for Block { mlp, .. } in tower.blocks() {
            let size = rank.intermediate(mlp.up.weight.rows()).len();
            wide = wide.max(size * (1 + usize::from(mlp.gate.is_some())));
            narrow = narrow.max(mlp.gate.as_ref().map_or(0, |_| size));
        }
        // A readout goes back and forth between the two, and projects only merged rows.
        let outputs = tower.readouts().flat_map(|readout| &readout.chain).map(|part| match part {
            ReadoutPart::Project(projection) => projection.weight.rows().next_multiple_of(8),
            _ => 0,
        });
        let read = outputs.max().unwrap_or(0).div_ceil(self.merge_size.pow(2)).max(tower.width);
        TowerRoom { hidden: tower.width, kept: tower.kept_width, wide: wide.max(read), narrow: narrow.max(read) }
    }

    /// The tower's working memory for each of its [`Self::most_rows`].
    pub fn row_bytes(&self, rank: TensorRank, dtype: Dtype) -> u64 {
        let TowerRoom { hidden, kept, wide, narrow } = self.room(rank);
        let features = self.feature_width().div_ceil(self.merge_size.pow(2));
        // A GPU copies keys and values into padded heads, once for whole frames and once for windows.
        let attentions = 1 + usize::from(matches!(self.cutting, Cutting::Grid { window: Some(_) }));
        let keys = attentions * 2 * rank.tower_heads(&self.tower).len() * self.tower.head_size().next_multiple_of(64);
        // One more hidden state holds a rank's part of a sum, and pixels arrive as bytes.
        let values = 2 * hidden + kept + wide + narrow + features + keys;
        (values * dtype.bytes() + self.tower.patches.weight.columns) as u64
    }

    pub fn feature_bytes(&self, shape: MediaShape, dtype: Dtype) -> u64 {
        (self.feature_rows(shape) as u64).saturating_mul((self.feature_width() * dtype.bytes()) as u64)
    }
}

impl Architecture {
    /// Whether any of these layers reads features: in place of tokens, by deepstack or by cross-attention.
    pub fn reads_features(&self, layers: Range<usize>) -> bool {
        let Some(vision) = self.vision.as_ref().filter(|_| !layers.is_empty()) else { return false };
        match vision.uses_cross_attention() {
            true => self.layers[layers].iter().any(Layer::is_cross),
            false => layers.start < vision.deepstack_layers.max(1),
        }
    }

    /// The model without its tower, whose tensors a checkpoint then need not have.
    #[must_use]
    pub fn language_only(mut self) -> Self {
        if let Some(vision) = self.vision.take() {
            self.ignore(vision.prefixes);
        }
        self
    }
}
