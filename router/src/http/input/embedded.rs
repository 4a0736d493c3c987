//! vLLM's `prompt_embeds` and SGLang's `input_embeds`.

use serde_json::Value;

use super::{
    Fields,
    fields::{FromJson, array_of},
};
use crate::{
    error::{ApiError, ApiResult},
    request::{Embedded, Prompt},
    tensor::{self, Tensor},
};

/// Empty if the request has neither.
pub fn embedded_prompts(fields: &mut Fields) -> ApiResult<Vec<Prompt>> {
    let mut prompts = Vec::new();
    for saved in fields.or_default::<Vec<String>>("prompt_embeds")?.iter().filter(|saved| !saved.is_empty()) {
        let tensor = tensor::read(saved).map_err(|complaint| ApiError::field("prompt_embeds", complaint))?;
        prompts.push(Prompt::Embedded(Embedded { field: "prompt_embeds", tensor }));
    }
    let listed = fields.or_default::<Vec<Tensor>>("input_embeds")?.into_iter();
    prompts.extend(listed.map(|tensor| Prompt::Embedded(Embedded { field: "input_embeds", tensor })));
    Ok(prompts)
}

impl FromJson for Vec<Tensor> {
    const EXPECTED: &'static str = "an array of equally long arrays of numbers, or an array of such";

    fn from_json(value: Value) -> Result<Self, Value> {
        if value[0].is_null() || value[0][0].is_array() { array_of(value) } else { Ok(vec![Tensor::from_json(value)?]) }
    }
}

impl FromJson for Tensor {
    const EXPECTED: &'static str = "an array of equally long arrays of numbers";

    fn from_json(value: Value) -> Result<Self, Value> {
        let rows = Vec::<Value>::from_json(value)?;
        let (shape, mut values) =
            (vec![rows.len(), rows.first().and_then(Value::as_array).map_or(0, Vec::len)], Vec::new());
        for row in rows {
            if row.as_array().is_none_or(|row| row.len() != shape[1]) {
                return Err(row);
            }
            values.extend(array_of::<f64>(row)?.into_iter().map(|value| value as f32));
        }
        Ok(Self::of_floats(shape, values))
    }
}
