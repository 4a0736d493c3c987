//! What a request, or one of its parts, says about sizes and frames.

use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use crate::error::{ApiError, ApiResult, excerpt};

const COUNTS: RangeInclusive<f64> = 1.0..=1e12;
const RATES: RangeInclusive<f64> = 1e-3..=1e3;
const KWARGS: [&str; 6] = ["min_pixels", "max_pixels", "size", "fps", "num_frames", "max_frames"];

#[derive(Clone, Copy, Default)]
pub struct Wishes {
    pub min_pixels: Option<usize>,
    pub max_pixels: Option<usize>,
    pub fps: Option<f64>,
    pub num_frames: Option<usize>,
    pub max_frames: Option<usize>,
    pub low_detail: bool,
}

impl Wishes {
    /// vLLM's `mm_processor_kwargs`, in which nothing is ignored.
    pub fn of_kwargs(kwargs: &Map<String, Value>) -> ApiResult<Self> {
        const FIELD: &str = "mm_processor_kwargs";
        if let Some((key, _)) = kwargs.iter().find(|(key, value)| !value.is_null() && !KWARGS.contains(&key.as_str())) {
            let complaint = format!("has `{}`, but may have only: {}", excerpt(key), KWARGS.join(", "));
            return Err(ApiError::field(FIELD, complaint));
        }
        let mut wishes = Self::default();
        match kwargs.get("size") {
            None | Some(Value::Null) => {}
            Some(Value::Object(size)) if size.keys().all(|key| key == "shortest_edge" || key == "longest_edge") => {
                let path = format!("{FIELD}.size");
                wishes.min_pixels = count(size, &path, "shortest_edge")?;
                wishes.max_pixels = count(size, &path, "longest_edge")?;
            }
            Some(_) => {
                return Err(ApiError::field(format!("{FIELD}.size"), "may have `shortest_edge` and `longest_edge`"));
            }
        }
        wishes.with(kwargs, FIELD)
    }

    /// What `fields` say wins. `path` is theirs.
    pub fn with(self, fields: &Map<String, Value>, path: &str) -> ApiResult<Self> {
        let low_detail = match fields.get("detail").filter(|detail| !detail.is_null()).map(Value::as_str) {
            None => self.low_detail,
            Some(Some(detail @ ("low" | "auto" | "high" | "original"))) => detail == "low",
            Some(_) => return Err(ApiError::field(format!("{path}.detail"), "must be auto, low, high or original")),
        };
        let wishes = Self {
            min_pixels: count(fields, path, "min_pixels")?.or(self.min_pixels),
            max_pixels: count(fields, path, "max_pixels")?.or(self.max_pixels),
            fps: number(fields, path, "fps", RATES)?.or(self.fps),
            num_frames: count(fields, path, "num_frames")?.or(self.num_frames),
            max_frames: count(fields, path, "max_frames")?.or(self.max_frames),
            low_detail,
        };
        match wishes.min_pixels.zip(wishes.max_pixels).filter(|(least, most)| least > most) {
            Some((least, most)) => {
                Err(ApiError::field(path, format!("has a `min_pixels` of {least}, above its `max_pixels` of {most}")))
            }
            None => Ok(wishes),
        }
    }
}

fn count(fields: &Map<String, Value>, path: &str, key: &str) -> ApiResult<Option<usize>> {
    Ok(number(fields, path, key, COUNTS)?.map(|count| count as usize))
}

fn number(fields: &Map<String, Value>, path: &str, key: &str, range: RangeInclusive<f64>) -> ApiResult<Option<f64>> {
    let Some(value) = fields.get(key).filter(|value| !value.is_null()) else { return Ok(None) };
    // Qwen's helpers give a list with the rate of each video.
    let only = value.as_array().filter(|values| values.len() == 1).map_or(value, |values| &values[0]);
    only.as_f64().filter(|number| range.contains(number)).map(Some).ok_or_else(|| {
        let (least, most, value) = (range.start(), range.end(), excerpt(&value.to_string()));
        ApiError::field(format!("{path}.{key}"), format!("must be a number from {least} to {most}, but is {value}"))
    })
}
