//! Finds a quantiser's settings among a checkpoint's files, and tells which tool wrote them.

use std::path::Path;

use serde_json::Value;

use super::Quantisation;
use super::schemes::{SUPPORTED, forecast};
use crate::json::{Document, Fields};
use crate::{Architecture, Result};

const OF_MODELOPT: &str = "hf_quant_config.json";
const OF_AUTOGPTQ: &str = "quantize_config.json";
const OF_AUTOAWQ: &str = "quant_config.json";
/// Where those tools keep their settings, if the config has none.
pub const FILES: [&str; 3] = [OF_MODELOPT, OF_AUTOGPTQ, OF_AUTOAWQ];

/// Older settings have no `quant_method`, but each has a key that only its tool writes.
const TELLING_KEYS: [(&str, &str); 7] = [
    ("load_in_4bit", "bitsandbytes"),
    ("load_in_8bit", "bitsandbytes"),
    ("quant_algo", "modelopt"),
    ("kv_cache_quant_algo", "modelopt"),
    ("w_bit", "awq"),
    ("desc_act", "gptq"),
    ("damp_percent", "gptq"),
];

/// None for a plain checkpoint.
pub fn read(model: &Architecture, config: &Fields<'_>, folder: Option<&Path>) -> Result<Option<Quantisation>> {
    for place in [Some(config.clone()), config.object("text_config")?].into_iter().flatten() {
        if place.get("quantization").is_some() {
            return Err(place.refuse("quantization", format!("MLX's quantisation is not supported: {SUPPORTED}")));
        }
        let settings = [place.object("quantization_config")?, place.object("compression_config")?];
        if let Some(fields) = settings.into_iter().flatten().find(|fields| fields.keys().next().is_some()) {
            return of_settings(model, &fields, Some(""));
        }
    }
    let Some(folder) = folder else { return Ok(None) };
    // Other tools use the last name too, for files that say nothing of these weights.
    for (name, owner) in [(OF_MODELOPT, Some("modelopt")), (OF_AUTOGPTQ, Some("gptq")), (OF_AUTOAWQ, None)] {
        if let Some(document) = Document::read(&folder.join(name))? {
            return of_settings(model, &document.fields(), owner);
        }
    }
    Ok(None)
}

fn of_settings(model: &Architecture, outer: &Fields<'_>, fallback: Option<&str>) -> Result<Option<Quantisation>> {
    // ModelOpt wraps them.
    let fields = outer.object("quantization").ok().flatten().unwrap_or_else(|| outer.clone());
    let implied = TELLING_KEYS.into_iter().find(|(key, _)| fields.get(key).is_some()).map(|(_, method)| method);
    let method = outer.text("quant_method")?.or(implied).or(fallback);
    method.map(|method| forecast(model, &fields, method)).transpose()
}

/// What AutoGPTQ calls its one file of weights, if its settings are in this folder.
pub fn gptq_weights_file(folder: &Path) -> Result<Option<String>> {
    let Some(document) = Document::read(&folder.join(OF_AUTOGPTQ))? else { return Ok(None) };
    let fields = document.fields();
    let [bits, group] = ["bits", "group_size"].map(|key| fields.get(key).unwrap_or(&Value::Null));
    Ok(Some(match fields.text("model_file_base_name")? {
        Some(name) => format!("{name}.safetensors"),
        None => format!("gptq_model-{bits}bit-{group}g.safetensors"),
    }))
}
