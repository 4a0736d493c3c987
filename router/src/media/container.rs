//! Finds, without decoding, that a file was cut short or cannot hold what its header claims.
//! The decoders would notice only at the end, or fill the gap with grey.

use image::ImageFormat;

use super::sizing::Size;

/// The most that Deflate can shrink data.
const DEFLATE_RATIO: usize = 1032;

/// `size` is the header's.
pub fn is_whole(format: ImageFormat, file: &[u8], size: Size) -> bool {
    match format {
        // A pixel takes at least a bit before compression.
        ImageFormat::Png => png_data_bytes(file).is_some_and(|bytes| bytes * DEFLATE_RATIO >= size.area() / 8),
        // A block of 64 pixels takes at least a bit.
        ImageFormat::Jpeg => jpeg_scan_bytes(file).is_some_and(|bytes| bytes * 8 >= size.area() / 64),
        ImageFormat::WebP => webp_frame_fits(file, size) == Some(true),
        _ => true,
    }
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

fn png_data_bytes(file: &[u8]) -> Option<usize> {
    let (mut rest, mut total) = (file.get(8..)?, 0);
    while !rest.is_empty() && field(rest, 4)? != *b"IEND" {
        let length = u32::from_be_bytes(field(rest, 0)?) as usize;
        total += if field(rest, 4)? == *b"IDAT" { length } else { 0 };
        rest = rest.get(length + 12..)?;
    }
    Some(total)
}

/// Segments are skipped by their lengths, since a thumbnail in one has an end marker of its own.
fn jpeg_scan_bytes(file: &[u8]) -> Option<usize> {
    let (mut at, mut total) = (2, 0);
    loop {
        let skipped = file.get(at..)?.iter().position(|&byte| byte == 0xFF)?;
        at += skipped + 1;
        total += skipped + 1;
        match *file.get(at)? {
            0xD9 => return Some(total),
            // Padding, an escaped byte, and markers that have no segment.
            0xFF | 0x00 | 0x01 | 0xD0..=0xD8 => {}
            _ => at += 1 + usize::from(u16::from_be_bytes(field(file, at + 1)?)),
        }
    }
}

/// A lossy frame has a size of its own, which the decoder believes.
fn webp_frame_fits(file: &[u8], canvas: Size) -> Option<bool> {
    let length = |chunk| Some(u32::from_le_bytes(field(chunk, 4)?) as usize);
    let mut rest = file.get(12..length(file)? + 8)?;
    loop {
        let content = rest.get(8..8 + length(rest)?)?;
        let side = |at| Some(usize::from(u16::from_le_bytes(field(content, at)?) & 0x3FFF));
        match &field(rest, 0)? {
            b"VP8 " => return Some(side(6)? <= canvas.width && side(8)? <= canvas.height),
            b"VP8L" => return Some(true),
            b"ANMF" => rest = content.get(16..)?,
            _ => rest = rest.get(8 + content.len().next_multiple_of(2)..)?,
        }
    }
}
