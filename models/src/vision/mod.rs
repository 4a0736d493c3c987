//! How a model sees: the way that pictures are cut into patches, and the tower that turns patches into features.

mod sizes;
mod tower;

pub use sizes::TowerRoom;
pub use tower::{
    Activation, Block, Mlp, PatchRope, Readout, ReadoutPart, Share, Table, TableIndex, Tower, TowerAttention, TowerStep,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Vision {
    pub tokens: VisionTokens,
    /// A patch's side in pixels.
    pub patch_size: usize,
    /// The side, in patches, of the square that becomes one row of features.
    pub merge_size: usize,
    /// The frames in a patch. A picture, or the last frame of a video, is repeated to fill it.
    pub temporal_patch_size: usize,
    pub cutting: Cutting,
    /// None where the model takes no video.
    pub video: Option<VideoStyle>,
    /// The reference normalises pixels in bfloat16, whatever the model's type.
    pub rounds_pixels: bool,
    /// The text model's hidden size. A row of features is this wide, and as much again for each deepstack layer.
    pub hidden_size: usize,
    /// Part `i + 1` of a row of features is added to its token's hidden state after text layer `i`.
    pub deepstack_layers: usize,
    pub tower: Tower,
    /// What the names of the tower's tensors start with.
    pub(crate) prefixes: &'static [&'static str],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VisionTokens {
    /// Stands for one row of a picture's features, or under cross-attention for the whole picture.
    pub image: u32,
    pub video: Option<u32>,
    /// Around a picture or a video, where the config names them.
    pub start: Option<u32>,
    pub end: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cutting {
    /// A frame has any size whose sides are multiples of [`Vision::cell_size`]. `window` is the side, in cells, of the
    /// squares within which windowed blocks attend.
    Grid { window: Option<usize> },
    /// Squares of `size` pixels, each encoded by itself with a class row. Several are followed by a thumbnail.
    Tiles { size: usize },
    /// Squares of `size` pixels, filled up to `most` with blank ones and encoded together, each with a class row. The
    /// text reads them by cross-attention. `arrangements` has the rows and columns of tiles that the model knows.
    Canvas { size: usize, most: usize, arrangements: Vec<[usize; 2]> },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum VideoStyle {
    /// One run of tokens. Rope's time axis advances by one for each patch's frames, or else at this rate.
    Run { positions_per_second: Option<f32> },
    /// A run of tokens for each patch's frames, after its time as text.
    Timestamped,
}

/// A picture or a video as the tower gets it. With tiles it is the whole canvas, without the thumbnail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MediaShape {
    /// 1 for a picture.
    pub frames: usize,
    pub height: usize,
    pub width: usize,
}

impl Vision {
    /// The side, in pixels, of the square that becomes one row of features.
    pub fn cell_size(&self) -> usize {
        self.patch_size * self.merge_size
    }

    pub fn tile_size(&self) -> Option<usize> {
        match self.cutting {
            Cutting::Grid { .. } => None,
            Cutting::Tiles { size } | Cutting::Canvas { size, .. } => Some(size),
        }
    }

    pub fn uses_cross_attention(&self) -> bool {
        matches!(self.cutting, Cutting::Canvas { .. })
    }

    pub fn feature_width(&self) -> usize {
        self.hidden_size * (1 + self.deepstack_layers)
    }

    /// Says why the tower cannot take this shape. The other methods expect one that it can.
    pub fn check(&self, shape: MediaShape) -> Result<(), String> {
        let MediaShape { frames, height, width } = shape;
        let unit = self.tile_size().unwrap_or(self.cell_size());
        if [height, width].iter().any(|&side| !(1..=1 << 20).contains(&side) || !side.is_multiple_of(unit)) {
            return Err(format!("a picture of {width} x {height} pixels does not consist of squares of {unit}"));
        }
        if !(1..=if self.video.is_some() { 1 << 20 } else { 1 }).contains(&frames) {
            return Err(format!("this model cannot take {frames} frames"));
        }
        match &self.cutting {
            Cutting::Canvas { arrangements, .. } if !arrangements.contains(&[height / unit, width / unit]) => {
                Err(format!("this model cannot take {} rows of {} tiles", height / unit, width / unit))
            }
            _ => Ok(()),
        }
    }

    /// The parts of a picture or a video that do not attend to each other: a patch's frames, or a separate tile.
    pub fn pieces(&self, shape: MediaShape) -> usize {
        match self.cutting {
            Cutting::Grid { .. } => shape.frames.div_ceil(self.temporal_patch_size),
            Cutting::Tiles { .. } => self.tiles(shape),
            Cutting::Canvas { .. } => 1,
        }
    }

    /// Those that have pixels, a thumbnail included.
    pub fn tiles(&self, shape: MediaShape) -> usize {
        let tiles = self.tile_size().map_or(0, |size| (shape.height / size) * (shape.width / size));
        tiles + usize::from(tiles > 1 && matches!(self.cutting, Cutting::Tiles { .. }))
    }

    /// A tile's patches and its class row.
    pub fn tile_rows(&self) -> usize {
        self.tile_size().map_or(0, |size| (size / self.patch_size).pow(2) + 1)
    }

    /// The rows that the tower works on for one piece.
    pub fn piece_rows(&self, shape: MediaShape) -> usize {
        match self.cutting {
            Cutting::Grid { .. } => (shape.height / self.patch_size) * (shape.width / self.patch_size),
            Cutting::Tiles { .. } => self.tile_rows(),
            Cutting::Canvas { most, .. } => most * self.tile_rows().next_multiple_of(8),
        }
    }

    /// As many as the tokens that it takes in a prompt, or under cross-attention its keys.
    pub fn feature_rows(&self, shape: MediaShape) -> usize {
        match self.cutting {
            Cutting::Grid { .. } => self.pieces(shape) * self.piece_rows(shape) / self.merge_size.pow(2),
            Cutting::Tiles { size } => self.tiles(shape) * (size / self.cell_size()).pow(2),
            Cutting::Canvas { most, .. } => most * self.tile_rows(),
        }
    }

    /// Of its frames in RGB8, or of its canvas and then its thumbnail.
    pub fn pixel_bytes(&self, shape: MediaShape) -> usize {
        3 * self.tile_size().map_or(shape.frames * shape.height * shape.width, |size| self.tiles(shape) * size * size)
    }
}
