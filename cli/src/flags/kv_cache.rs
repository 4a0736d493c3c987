//! The type of the KV cache, and its scales.

use std::collections::BTreeMap;

use flotilla_cluster::Fp8Cache;
use serde::Deserialize;

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Model options")]
pub struct KvCacheFlags {
    /// fp8 halves the KV cache on a GPU [default: auto, which is --dtype]
    #[arg(long, env = "FLOTILLA_KV_CACHE_DTYPE", value_name = "auto|fp8", value_parser = cache_type)]
    kv_cache_dtype: Option<CacheType>,

    /// A JSON file of that cache's scales, by rank and layer [default: the checkpoint's, or 1]
    #[arg(long, env = "FLOTILLA_QUANTIZATION_PARAM_PATH", value_name = "FILE", value_parser = read_scales)]
    #[arg(requires = "kv_cache_dtype")]
    quantization_param_path: Option<Fp8Cache>,
}

#[derive(Clone, Copy, PartialEq)]
enum CacheType {
    Auto,
    Fp8,
}

impl KvCacheFlags {
    pub fn applied_to(&self, old: Option<Fp8Cache>) -> Option<Fp8Cache> {
        match self.kv_cache_dtype {
            None => old,
            Some(CacheType::Auto) => None,
            Some(CacheType::Fp8) => Some(self.quantization_param_path.clone().unwrap_or_default()),
        }
    }
}

fn cache_type(text: &str) -> Result<CacheType, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "auto" => Ok(CacheType::Auto),
        "fp8" | "fp8_e4m3" => Ok(CacheType::Fp8),
        _ => Err("give auto, or fp8, which is E4M3"),
    }
}

#[derive(Deserialize)]
struct File {
    kv_cache: Scales,
}

#[derive(Deserialize)]
struct Scales {
    scaling_factor: BTreeMap<usize, BTreeMap<usize, f32>>,
}

fn read_scales(path: &str) -> Result<Fp8Cache, String> {
    let form = r#"{"kv_cache": {"scaling_factor": {"RANK": {"LAYER": SCALE}}}}"#;
    let text = std::fs::read_to_string(path).map_err(|error| error.to_string())?;
    let file: File = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| format!("{error}; it must be {form}"))?;
    let of_rank = |layers: BTreeMap<usize, f32>| match layers.values().find(|it| !it.is_normal() || **it < 0.0) {
        Some(scale) => Err(format!("a scale is {scale}; each must be above 0")),
        None => in_order(layers, "layers"),
    };
    let ranks = in_order(file.kv_cache.scaling_factor, "ranks")?;
    Ok(Fp8Cache { scales: ranks.into_iter().map(of_rank).collect::<Result<_, _>>()? })
}

fn in_order<T>(numbered: BTreeMap<usize, T>, what: &str) -> Result<Vec<T>, String> {
    match (0..numbered.len().max(1)).find(|number| !numbered.contains_key(number)) {
        Some(missing) => Err(format!("its {what} must be numbered from 0, but {missing} is missing")),
        None => Ok(numbered.into_values().collect()),
    }
}
