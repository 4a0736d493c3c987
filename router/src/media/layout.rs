//! Resizes a picture and lays it out as the tower reads it.

use fast_image_resize::{
    FilterType, ResizeAlg, ResizeOptions, Resizer,
    images::{TypedImage, TypedImageRef},
    pixels::U8x4,
};
use flotilla_models::Filter;

use super::{picture::Pixels, sizing::Size};

/// Rows are converted and narrowed this many at a time, so that the full picture is in memory only once.
const STRIP_ROWS: usize = 32;
/// Between its two passes a picture may have this many pixels, or as many as it came with.
const MOST_INTERIM_PIXELS: usize = 1 << 26;

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// Black wherever the picture does not reach.
    pub canvas: Size,
    /// In the canvas's top left.
    pub picture: Size,
    /// The whole picture again, after the canvas.
    pub thumbnail: Option<Size>,
    pub filter: Filter,
}

impl Layout {
    pub fn bytes(&self) -> usize {
        3 * (self.canvas.area() + self.thumbnail.map_or(0, Size::area))
    }

    /// What [`Self::draw`] needs beside its result.
    pub fn working_bytes(&self, source: Size) -> usize {
        let width = self.picture.width.max(self.thumbnail.map_or(0, |size| size.width));
        size_of::<U8x4>() * (source.width * STRIP_ROWS + width * source.height + self.canvas.area())
    }

    /// For a frame that it was not made for. An error completes a sentence about that frame.
    pub fn check_shape(&self, frame: Size) -> Result<(), String> {
        let Size { width, height } = frame;
        if self.picture.width * height > frame.area().max(MOST_INTERIM_PIXELS) {
            return Err(format!(
                "is {width} x {height} pixels, too unlike the first frame to be stretched to its shape. Give all frames \
                 one size"
            ));
        }
        Ok(())
    }

    /// Appends [`Self::bytes`] of RGB8.
    pub fn draw(&self, pixels: &Pixels, out: &mut Vec<u8>) -> Result<(), String> {
        for (canvas, size) in [(self.canvas, self.picture)].into_iter().chain(self.thumbnail.map(|size| (size, size))) {
            let (resized, start) = (self.resize(pixels, size)?, out.len());
            out.resize(start + 3 * canvas.area(), 0);
            let rows = out[start..].as_chunks_mut::<3>().0.chunks_mut(canvas.width);
            for (row, resized) in rows.zip(resized.chunks(size.width)) {
                for (bytes, pixel) in row.iter_mut().zip(resized) {
                    let [red, green, blue, _] = pixel.0;
                    *bytes = [red, green, blue];
                }
            }
        }
        Ok(())
    }

    /// Across first and then down, rounding to bytes in between, as torchvision does. One call would go down first.
    fn resize(&self, pixels: &Pixels, size: Size) -> Result<Vec<U8x4>, String> {
        let blank = |count| vec![U8x4::new([0; 4]); count];
        let (source, mut resizer) = (pixels.size(), Resizer::new());
        let options = ResizeOptions::new().use_alpha(false).resize_alg(match self.filter {
            Filter::Nearest => ResizeAlg::Nearest,
            Filter::Lanczos => ResizeAlg::Convolution(FilterType::Lanczos3),
            Filter::Bilinear => ResizeAlg::Convolution(FilterType::Bilinear),
            Filter::Bicubic => ResizeAlg::Convolution(FilterType::CatmullRom),
        });
        let mut pass = |from: &[U8x4], from_width: usize, to: &mut [U8x4]| -> Option<()> {
            let from = TypedImageRef::new(from_width as u32, (from.len() / from_width) as u32, from).ok()?;
            let mut to = TypedImage::from_pixels_slice(size.width as u32, (to.len() / size.width) as u32, to).ok()?;
            resizer.resize_typed(&from, &mut to, &options).ok()
        };
        let failed = || format!("cannot be resized to {} x {} pixels", size.width, size.height);

        let (mut strip, mut narrowed) = (blank(source.width * STRIP_ROWS), blank(size.width * source.height));
        for (index, rows) in narrowed.chunks_mut(size.width * STRIP_ROWS).enumerate() {
            let strip = &mut strip[..rows.len() / size.width * source.width];
            for (y, row) in (index * STRIP_ROWS..).zip(strip.chunks_mut(source.width)) {
                pixels.read_row(y, row);
            }
            pass(strip, source.width, rows).ok_or_else(failed)?;
        }
        if size.height == source.height {
            return Ok(narrowed);
        }
        let mut resized = blank(size.area());
        pass(&narrowed, size.width, &mut resized).ok_or_else(failed)?;
        Ok(resized)
    }
}
