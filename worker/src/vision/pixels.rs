//! Cuts RGB8 frames into the rows that a tower's first projection reads.

use flotilla_models::{MediaShape, Vision};
use flotilla_proto::internal::Media;
use half::bf16;

use super::layout::{Row, RowKind};
use crate::error::{Error, Result, require};

/// The device waits while pixels are cut.
const THREADS: usize = 4;
/// Fewer are not worth a thread.
const FEWEST_PATCHES: usize = 1024;

/// The shape of a picture or a video, if the model can take it.
pub fn shape_of(vision: &Vision, media: &Media) -> Result<MediaShape> {
    let shape =
        MediaShape { frames: media.frames as usize, height: media.height as usize, width: media.width as usize };
    vision.check(shape).map_err(Error::Command)?;
    let (rows, said) = (vision.feature_rows(shape), media.rows);
    require!(rows == said as usize, "{shape:?} makes {rows} rows of features, and not {said}");
    Ok(shape)
}

/// What the tower reads for each byte of each channel.
pub fn levels(vision: &Vision, media: &Media) -> Result<[[f32; 256]; 3]> {
    let (mean, std) = (&media.mean, &media.std);
    require!(mean.len() == 3 && std.len() == 3, "pixels need three means and deviations, not {mean:?} and {std:?}");
    let round = |value: f32| bf16::from_f32(value).to_f32();
    let level = |channel: usize, byte: f32| match vision.rounds_pixels {
        true => {
            let [value, mean, std] = [byte, mean[channel], std[channel]].map(|value| round(value / 255.0));
            round(round(value - mean) / std)
        }
        false => (byte - mean[channel]) / std[channel],
    };
    Ok(std::array::from_fn(|channel| std::array::from_fn(|byte| level(channel, byte as f32))))
}

/// Fills `out` with each patch among `rows`, by channel, frame, row and column.
pub fn cut(vision: &Vision, shape: MediaShape, pixels: &[u8], rows: &[Row], out: &mut Vec<u8>) {
    let patches: Vec<&Row> = rows.iter().filter(|row| row.kind == RowKind::Patch).collect();
    let (width, share) = (vision.tower.patches.weight.columns, patches.len().div_ceil(THREADS).max(FEWEST_PATCHES));
    out.resize(patches.len() * width, 0);
    std::thread::scope(|scope| {
        let mut parts = patches.chunks(share).zip(out.chunks_mut(share * width));
        let own = parts.next();
        for (patches, out) in parts {
            scope.spawn(move || cut_patches(vision, shape, pixels, patches, out));
        }
        if let Some((patches, out)) = own {
            cut_patches(vision, shape, pixels, patches, out);
        }
    });
}

fn cut_patches(vision: &Vision, shape: MediaShape, pixels: &[u8], patches: &[&Row], out: &mut [u8]) {
    let (side, depth, pixels) = (vision.patch_size, vision.temporal_patch_size, pixels.as_chunks::<3>().0);
    let (area, frame_area) = (side * side, shape.height * shape.width);
    for (row, patch) in patches.iter().zip(out.chunks_exact_mut(3 * depth * area)) {
        let (red, rest) = patch.split_at_mut(depth * area);
        let (green, blue) = rest.split_at_mut(depth * area);
        let (first_frame, corner, stride) = match vision.tile_size() {
            None => (row.sheet * depth, 0, shape.width),
            Some(size) if row.sheet * size * size == frame_area => (0, frame_area, size),
            Some(size) => {
                let across = shape.width / size;
                (0, (row.sheet / across * shape.width + row.sheet % across) * size, shape.width)
            }
        };
        for (frame, start) in (first_frame..).zip((0..depth * area).step_by(area)) {
            if frame >= shape.frames {
                for channel in [&mut *red, &mut *green, &mut *blue] {
                    channel.copy_within(start - area..start, start);
                }
                continue;
            }
            let first = frame * frame_area + corner + (row.y * stride + row.x) * side;
            for y in 0..side {
                let (line, to) = (&pixels[first + y * stride..][..side], start + y * side..start + (y + 1) * side);
                let outputs = red[to.clone()].iter_mut().zip(&mut green[to.clone()]).zip(&mut blue[to]);
                for (((red, green), blue), pixel) in outputs.zip(line) {
                    [*red, *green, *blue] = *pixel;
                }
            }
        }
    }
}
