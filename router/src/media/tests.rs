//! Against what Pillow, torchvision and `transformers` make of the same input. `make_pictures.py` recorded that.

use std::{fs, path::PathBuf};

use flotilla_models::Filter;
use proptest::prelude::*;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{
    layout::Layout,
    picture::Picture,
    sizing::{Grid, Size, Tiling},
};

fn fixture(path: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(path)
}

fn recorded(name: &str) -> Vec<Value> {
    serde_json::from_slice(&fs::read(fixture(&format!("pictures/{name}.json"))).unwrap()).unwrap()
}

fn size_in(row: &Value) -> Size {
    let [height, width] = serde_json::from_value(row["size"].clone()).unwrap();
    Size { width, height }
}

fn draw(file: Vec<u8>, size: Option<Size>, filter: Filter) -> Result<(Size, Vec<u8>), String> {
    let picture = Picture::open(file.into(), 1 << 16)?;
    let (size, mut pixels) = (size.unwrap_or(picture.size()), Vec::new());
    Layout { canvas: size, picture: size, thumbnail: None, filter }.draw(&picture.decode()?, &mut pixels)?;
    Ok((size, pixels))
}

fn saved_files() -> Vec<(String, Vec<u8>)> {
    let entries = fs::read_dir(fixture("pictures/saved")).unwrap().map(Result::unwrap);
    let mut files: Vec<_> =
        entries.map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())).collect();
    files.sort();
    assert!(files.len() > 25);
    files
}

#[test]
fn files_decode_to_what_a_viewer_shows() {
    for (name, file) in saved_files() {
        let shown = image::open(fixture(&format!("pictures/shown/{name}.png"))).unwrap().into_rgb8();
        let (size, pixels) = draw(file, None, Filter::Bicubic).unwrap_or_else(|error| panic!("{name} {error}"));
        assert_eq!((size.width as u32, size.height as u32), shown.dimensions(), "{name}");
        let errors = pixels.iter().zip(shown.iter()).map(|(found, shown)| f64::from(found.abs_diff(*shown)));
        let mean = errors.sum::<f64>() / pixels.len() as f64;
        // Decoders of JPEG differ in their rounding.
        assert!(mean <= if name.ends_with(".jpg") { 1.0 } else { 0.0 }, "{name} is off by {mean}");
    }
}

#[test]
fn resizing_gives_torchvisions_bytes() {
    let file = fs::read(fixture("checkpoints/qwen2_vl/images/large.png")).unwrap();
    for row in recorded("resizes") {
        let filter = if row["filter"] == "bicubic" { Filter::Bicubic } else { Filter::Bilinear };
        let (_, pixels) = draw(file.clone(), Some(size_in(&row)), filter).unwrap();
        let digest: String = Sha256::digest(pixels).iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(digest, row["sha256"], "{row}");
    }
}

#[test]
fn sizes_are_those_of_each_familys_processor() {
    let sides = |size: Size| json!([size.height, size.width]);
    for row in recorded("sizes") {
        let size = size_in(&row);
        let picture = Grid { cell: 28, min_pixels: 3136, max_pixels: 12_845_056 }.fit(size);
        assert_eq!(picture.map_or(Value::Null, sides), row["qwen2"], "{row}");
        let video = Grid { cell: 32, min_pixels: 4096, max_pixels: 25_165_824 }.fit_video(size, 5, 2);
        assert_eq!(video.map_or(Value::Null, sides), row["qwen3_video"], "{row}");
        for (name, tile, most_tiles) in [("mllama", 560, 4), ("llama4", 336, 16), ("llama4_filled", 336, 16)] {
            let (canvas, picture) =
                Tiling { tile, most_tiles, fills_canvas: name == "llama4_filled" }.fit(size, |_| true);
            assert_eq!(json!([sides(canvas), sides(picture)]), row[name], "{name}: {row}");
        }
    }
}

proptest! {
    #[test]
    fn a_damaged_file_gives_whole_pixels_or_an_error(
        which: prop::sample::Index,
        changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let (_, mut file) = which.get(&saved_files()).clone();
        for (at, byte) in changes {
            *at.get_mut(&mut file) = byte;
        }
        if let Ok((size, pixels)) = draw(file, None, Filter::Bilinear) {
            prop_assert_eq!(pixels.len(), 3 * size.area());
        }
    }
}
