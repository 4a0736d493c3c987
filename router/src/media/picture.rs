//! A picture's file: what its header says, and the pixels that a viewer would show.

use std::{fmt::Display, io::Cursor, panic};

use bytes::Bytes;
use fast_image_resize::pixels::U8x4;
use image::{ColorType, ImageDecoder, ImageFormat, ImageReader, ImageResult, Limits, metadata::Orientation};

use super::{container, sizing::Size};

/// JPEG and GIF can have no more, and resizing needs memory in proportion to a side.
const LONGEST_SIDE: usize = 65_535;
/// For a decoder's tables, colour profile and comments.
const METADATA_BYTES: usize = 64 << 20;
/// What a decoder may need beside its result, as for a progressive JPEG's coefficients.
const WORKING_BYTES_PER_PIXEL: usize = 8;

#[derive(Clone)]
pub struct Picture {
    pub file: Bytes,
    format: ImageFormat,
    /// Before it is turned upright.
    stored: Size,
    color: ColorType,
    orientation: Orientation,
}

/// The first frame, as it is stored.
pub struct Pixels {
    bytes: Vec<u8>,
    stored: Size,
    color: ColorType,
    orientation: Orientation,
}

/// An error completes a sentence about the picture or the video.
pub fn check_size(size: Size, max_pixels: u64) -> Result<(), String> {
    let Size { width, height } = size;
    let limit = if width as u128 * height as u128 > u128::from(max_pixels) {
        format!("the limit is {max_pixels} (--max-source-pixels). Scale it down")
    } else if [width, height].iter().any(|side| !(1..=LONGEST_SIDE).contains(side)) {
        format!("a side may have from 1 to {LONGEST_SIDE}")
    } else {
        return Ok(());
    };
    Err(format!("is {width} x {height} pixels, and {limit}"))
}

impl Picture {
    /// Decodes nothing. An error completes a sentence about the picture.
    pub fn open(file: Bytes, max_pixels: u64) -> Result<Self, String> {
        let format = match image::guess_format(&file) {
            Ok(format @ (ImageFormat::Png | ImageFormat::Jpeg | ImageFormat::WebP | ImageFormat::Gif)) => format,
            other => return Err(format!("is {}. Send PNG, JPEG, WebP or GIF", describe(&file, other.ok()))),
        };
        let ((width, height), color, orientation) = attempt(format, || {
            let mut decoder = decoder(&file, format, 0)?;
            // Viewers show a picture whose Exif data is damaged.
            let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
            Ok((decoder.dimensions(), decoder.color_type(), orientation))
        })?;
        let stored = Size { width: width as usize, height: height as usize };
        check_size(stored, max_pixels)?;
        if !container::is_whole(format, &file, stored) {
            return Err(damaged(format, format!("its {} bytes end before the picture does", file.len())));
        }
        Ok(Self { file, format, stored, color, orientation })
    }

    pub fn size(&self) -> Size {
        upright(self.stored, self.orientation)
    }

    pub fn decoding_bytes(&self) -> usize {
        self.stored.area() * (usize::from(self.color.bytes_per_pixel()) + WORKING_BYTES_PER_PIXEL) + self.file.len()
    }

    pub fn decode(&self) -> Result<Pixels, String> {
        let Self { format, stored, color, orientation, .. } = *self;
        attempt(format, || {
            let decoder = decoder(&self.file, format, self.decoding_bytes())?;
            let mut bytes = vec![0; decoder.total_bytes() as usize];
            decoder.read_image(&mut bytes)?;
            Ok(Pixels { bytes, stored, color, orientation })
        })
    }
}

fn decoder(file: &[u8], format: ImageFormat, bytes: usize) -> ImageResult<impl ImageDecoder> {
    let (mut reader, mut limits) = (ImageReader::with_format(Cursor::new(file), format), Limits::default());
    limits.max_alloc = Some((bytes + METADATA_BYTES) as u64);
    reader.limits(limits);
    reader.into_decoder()
}

fn attempt<T>(format: ImageFormat, work: impl FnOnce() -> ImageResult<T>) -> Result<T, String> {
    match panic::catch_unwind(panic::AssertUnwindSafe(work)) {
        Ok(outcome) => outcome.map_err(|error| damaged(format, error.to_string().trim().trim_end_matches('.'))),
        Err(_) => Err(damaged(format, "its decoder gave up")),
    }
}

fn damaged(format: ImageFormat, cause: impl Display) -> String {
    format!("is a damaged {} file: {cause}. Save it again", name(format))
}

fn name(format: ImageFormat) -> String {
    if format == ImageFormat::WebP { "WebP".to_owned() } else { format!("{format:?}").to_uppercase() }
}

fn describe(file: &[u8], format: Option<ImageFormat>) -> String {
    let name = match (format, file) {
        (Some(format), _) => &name(format),
        (_, []) => return "empty".to_owned(),
        (_, [b'%', b'P', b'D', b'F', ..]) => "PDF",
        (_, [_, _, _, _, b'f', b't', b'y', b'p', b'h', b'e', b'i', ..]) => "HEIC",
        (_, [b'<', ..]) => "SVG or HTML",
        _ => return "not a picture in a known format".to_owned(),
    };
    format!("in the format {name}")
}

fn upright(stored: Size, orientation: Orientation) -> Size {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    match orientation {
        Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => Size { width: stored.height, height: stored.width },
        _ => stored,
    }
}

impl Pixels {
    pub fn rgb(bytes: Vec<u8>, size: Size) -> Self {
        Self { bytes, stored: size, color: ColorType::Rgb8, orientation: Orientation::NoTransforms }
    }

    pub fn size(&self) -> Size {
        upright(self.stored, self.orientation)
    }

    /// Row `y` of the upright picture, in 8 bits and on white.
    pub fn read_row(&self, y: usize, row: &mut [U8x4]) {
        let (width, last_row) = (self.stored.width, self.stored.height - 1);
        let down = width.cast_signed();
        let (first, step) = match self.orientation {
            Orientation::NoTransforms => (y * width, 1),
            Orientation::FlipHorizontal => (y * width + width - 1, -1),
            Orientation::FlipVertical => ((last_row - y) * width, 1),
            Orientation::Rotate180 => ((last_row - y) * width + width - 1, -1),
            Orientation::Rotate90FlipH => (y, down),
            Orientation::Rotate90 => (last_row * width + y, -down),
            Orientation::Rotate270 => (width - 1 - y, down),
            Orientation::Rotate270FlipH => (last_row * width + width - 1 - y, -down),
        };
        let (stride, channels) = (usize::from(self.color.bytes_per_pixel()), usize::from(self.color.channel_count()));
        let mut at = first;
        for pixel in row {
            let stored = &self.bytes[at * stride..][..stride];
            let mut narrowed = [0; 4];
            let values = if stride == channels { stored } else { narrow(stored, &mut narrowed) };
            pixel.0 = match *values {
                [red, green, blue] => [red, green, blue, 0],
                [red, green, blue, alpha] => [on_white(red, alpha), on_white(green, alpha), on_white(blue, alpha), 0],
                [grey, alpha] => [on_white(grey, alpha); 4],
                _ => [values[0]; 4],
            };
            at = at.wrapping_add_signed(step);
        }
    }
}

fn narrow<'a>(wide: &[u8], narrowed: &'a mut [u8; 4]) -> &'a [u8] {
    for (value, &pair) in narrowed.iter_mut().zip(wide.as_chunks().0) {
        *value = ((u32::from(u16::from_ne_bytes(pair)) + 128) / 257) as u8;
    }
    &narrowed[..wide.len() / 2]
}

fn on_white(value: u8, alpha: u8) -> u8 {
    255 - ((u32::from(255 - value) * u32::from(alpha) + 127) / 255) as u8
}
