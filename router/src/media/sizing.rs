//! The size that a picture is given, by the arithmetic of each family's own processor.

/// Qwen's processors refuse a picture that is longer than this many times its width.
const LONGEST_RATIO: f64 = 200.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub width: usize,
    pub height: usize,
}

impl Size {
    pub fn area(self) -> usize {
        self.width * self.height
    }

    fn map(self, side: impl Fn(f64) -> f64) -> Self {
        Self { width: side(self.width as f64) as usize, height: side(self.height as f64) as usize }
    }
}

/// Keeps a picture's shape as well as whole cells can.
#[derive(Clone, Copy)]
pub struct Grid {
    pub cell: usize,
    pub min_pixels: usize,
    pub max_pixels: usize,
}

impl Grid {
    /// An error completes a sentence about the picture.
    pub fn fit(self, size: Size) -> Result<Size, String> {
        self.fit_together(size, 1, 1)
    }

    /// The bounds are on all the frames together. They are encoded in groups of `group`.
    pub fn fit_video(self, size: Size, frames: usize, group: usize) -> Result<Size, String> {
        let growth = (self.cell as f64 / size.width.min(size.height) as f64).max(1.0);
        let frames = frames.max(group);
        let rounded = (frames as f64 / group as f64).round_ties_even() as usize * group;
        self.fit_together(size.map(|side| side * growth), frames, rounded)
    }

    fn fit_together(self, size: Size, frames: usize, rounded_frames: usize) -> Result<Size, String> {
        let Size { width, height } = size;
        if width.max(height) as f64 / width.min(height) as f64 > LONGEST_RATIO {
            return Err(format!(
                "is {width} x {height} pixels, and this model takes no side more than {LONGEST_RATIO} times as long as \
                 the other. Crop it or add a margin"
            ));
        }
        let (cell, pixels) = (self.cell as f64, (frames * size.area()) as f64);
        let nearest = size.map(|side| (side / cell).round_ties_even() * cell);
        Ok(if rounded_frames * nearest.area() > self.max_pixels {
            self.shrink(size, pixels / self.max_pixels as f64)
        } else if rounded_frames * nearest.area() < self.min_pixels {
            let growth = (self.min_pixels as f64 / pixels).sqrt();
            size.map(|side| (side * growth / cell).ceil() * cell)
        } else {
            nearest
        })
    }

    /// To no more than its area divided by `excess`, unless a side would vanish.
    pub fn shrink(self, size: Size, excess: f64) -> Size {
        let cell = self.cell as f64;
        size.map(|side| ((side / excess.sqrt() / cell).floor() * cell).max(cell))
    }
}

/// Puts a picture, in its own shape, into the top left of a canvas of square tiles.
#[derive(Clone, Copy)]
pub struct Tiling {
    pub tile: usize,
    pub most_tiles: usize,
    pub fills_canvas: bool,
}

impl Tiling {
    /// The canvas, and the picture within it. `is_known` says whether the model takes so many rows and columns.
    pub fn fit(self, size: Size, is_known: impl Fn([usize; 2]) -> bool) -> (Size, Size) {
        let scales = |to: Size| (to.width as f64 / size.width as f64, to.height as f64 / size.height as f64);
        let rank = |canvas: &Size| {
            let (across, down) = scales(*canvas);
            let scale = across.min(down);
            // The least growth is best, and failing that the least loss.
            (scale < 1.0, if scale < 1.0 || self.fills_canvas { -scale } else { scale }, canvas.area())
        };
        let canvases = (1..=self.most_tiles)
            .flat_map(|rows| (1..=self.most_tiles / rows).map(move |columns| [rows, columns]))
            .filter(|&tiles| is_known(tiles))
            .map(|[rows, columns]| Size { width: columns * self.tile, height: rows * self.tile });
        let best = canvases.reduce(|best, other| if rank(&other) < rank(&best) { other } else { best });
        let canvas = best.unwrap_or(Size { width: self.tile, height: self.tile });

        let room = |side: usize, most: usize| if self.fills_canvas { most } else { side.clamp(self.tile, most) };
        let room = Size { width: room(size.width, canvas.width), height: room(size.height, canvas.height) };
        let scaled = |side: usize, scale: f64, most: usize| ((side as f64 * scale) as usize).clamp(1, most);
        match scales(room) {
            (across, down) if across < down => {
                (canvas, Size { height: scaled(size.height, across, room.height), ..room })
            }
            (_, down) => (canvas, Size { width: scaled(size.width, down, room.width), ..room }),
        }
    }
}
