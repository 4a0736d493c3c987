//! A picture that a client has put through the tower itself, as vLLM's `image_embeds` part carries it.

use bytes::Bytes;
use flotilla_models::{MediaShape, Vision};
use flotilla_proto::internal::Form;
use serde_json::Value;

use super::{parts::upload, sizing::Size};
use crate::tensor::{self, Dtype, Tensor};

const LONGEST_SIDE: i64 = 1 << 16;

pub struct Features {
    pub rows: Bytes,
    pub form: Form,
    /// Of the pixels that they came from.
    pub size: Size,
}

impl Features {
    /// `part` is the tensor, or an object with it and its layout. An error completes a sentence about it.
    pub fn read(part: &Value, uploads: &[Bytes], vision: &Vision) -> Result<Self, String> {
        let (given, width) = (part.get("image_embeds").unwrap_or(part), vision.feature_width());
        let tensor = match (upload(given, uploads), given.as_str()) {
            (Some(data), _) => {
                let (dtype, bytes) = if part["bfloat16"] == true { (Dtype::Bf16, 2) } else { (Dtype::F32, 4) };
                if !data.len().is_multiple_of(width * bytes) {
                    return Err(format!(
                        "has {} bytes, which is no whole number of rows of {width} values",
                        data.len()
                    ));
                }
                Tensor { shape: vec![data.len() / (width * bytes), width], dtype, data: data.into() }
            }
            (_, Some(text)) => tensor::read(text)?,
            _ => return Err("must have a tensor saved by PyTorch, in base64, as its `image_embeds`".to_owned()),
        };
        let size = size(part, vision)?;
        let shape = MediaShape { frames: 1, height: size.height, width: size.width };
        vision.check(shape).map_err(|why| format!("has a layout that cannot be: {why}"))?;
        let rows = vision.feature_rows(shape);
        if tensor.shape.last() != Some(&width) || tensor.shape.iter().product::<usize>() != rows * width {
            return Err(format!("has the shape {:?}, but its layout needs [{rows}, {width}]", tensor.shape));
        }
        let (form, rows) = tensor.into_features()?;
        Ok(Self { rows, form, size })
    }
}

fn size(part: &Value, vision: &Vision) -> Result<Size, String> {
    let (key, unit, meaning) = match vision.tile_size() {
        Some(tile) => ("aspect_ratios", tile, "[rows, columns] of tiles"),
        None => ("image_grid_thw", vision.patch_size, "[1, rows, columns] of patches"),
    };
    let numbers = match &part[key] {
        Value::Null if vision.tile_size().is_some() => Some(vec![1, 1]),
        Value::String(text) => tensor::read(text).map_err(|why| format!("has an `{key}` that {why}"))?.integers(),
        Value::Array(list) => match &list[..] {
            [Value::Array(inner)] => inner.iter().map(Value::as_i64).collect(),
            list => list.iter().map(Value::as_i64).collect(),
        },
        _ => None,
    };
    match numbers.as_deref() {
        Some(&[1, rows, columns] | &[rows, columns])
            if [rows, columns].iter().all(|side| (1..=LONGEST_SIDE).contains(side)) =>
        {
            Ok(Size { width: columns as usize * unit, height: rows as usize * unit })
        }
        _ => Err(format!("must have `{key}` beside its tensor, as {meaning}")),
    }
}
