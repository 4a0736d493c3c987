//! Pictures and video as input.

mod caches;
mod files;
mod layouts;
pub mod memory;
mod prompts;
mod remote;
mod video;

use std::io::Cursor;

use flotilla_tests::{Choice, TOLERANCE, data_url, merged};
use image::{ImageFormat, RgbImage};
use serde_json::{Value, json};

fn saved(picture: &RgbImage, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    picture.write_to(&mut file, format).unwrap();
    file.into_inner()
}

/// The same bytes for the same area and `seed`, whatever the shape.
fn noise(width: u32, height: u32, seed: u32) -> Vec<u8> {
    let bytes = (0..3 * width * height).map(|index| ((index / 7 + seed).wrapping_mul(2_654_435_761) >> 24) as u8);
    saved(&RgbImage::from_vec(width, height, bytes.collect()).unwrap(), ImageFormat::Png)
}

fn at(url: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url}})
}

fn picture(file: &[u8]) -> Value {
    at(&data_url(file))
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

/// A short greedy chat of one message.
fn ask(parts: &[Value], changes: Value) -> Value {
    let request = json!({
        "messages": [{"role": "user", "content": parts}],
        "max_tokens": 2,
        "temperature": 0,
        "ignore_eos": true,
        "logprobs": true,
        "return_token_ids": true,
    });
    merged(request, changes)
}

fn is_alike(one: &Choice, other: &Choice) -> bool {
    let mut pairs = one.logprobs.iter().zip(&other.logprobs);
    assert!(pairs.len() > 0);
    (&one.prompt_ids, &one.ids) == (&other.prompt_ids, &other.ids)
        && pairs.all(|(one, other)| (one.logprob - other.logprob).abs() <= TOLERANCE)
}

#[track_caller]
fn assert_alike(one: &Choice, other: &Choice, what: &str) {
    assert!(is_alike(one, other), "{what}:\n{one:?}\n{other:?}");
}
