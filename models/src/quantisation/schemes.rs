//! Reads each quantiser's settings, and refuses by name what the loader cannot unpack.

use std::collections::{BTreeSet, HashMap};

use serde_json::Value;

use super::modules::{Modules, layer_matrices, tower_matrices};
use super::{Packing, Quantisation, Scheme};
use crate::json::{Fields, as_integer};
use crate::{Architecture, Result};

pub const SUPPORTED: &str = "the supported methods are fp8, compressed-tensors, gptq, awq, bitsandbytes and modelopt";
/// Each tool has its own key for the modules that it left alone.
const LEFT_OUT: [&str; 5] =
    ["modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "llm_int8_skip_modules"];
const ALGORITHM: &str = "quant_algo";
const ROTATED: &str = "rotated weights are not supported; use a checkpoint without it";
const FP8_ROWS: Packing = Packing { bits: 8, group: None };
const NVFP4: Packing = Packing { bits: 4, group: Some(16) };

struct Settings {
    scheme: Scheme,
    /// The first that holds a module decides, and else `usual` does.
    exceptions: Vec<(Modules, Option<Packing>)>,
    usual: Option<Packing>,
    packs_head: bool,
    /// The rows of blocks. Their columns are in the packings.
    block_heights: Vec<usize>,
    promised_parts: Vec<(&'static str, &'static str)>,
}

impl Settings {
    fn new(scheme: Scheme, usual: Packing) -> Self {
        let (exceptions, block_heights, promised_parts) = Default::default();
        Self { scheme, exceptions, usual: Some(usual), packs_head: false, block_heights, promised_parts }
    }
}

pub fn forecast(model: &Architecture, fields: &Fields<'_>, method: &str) -> Result<Quantisation> {
    let Settings { scheme, mut exceptions, usual, packs_head, block_heights, promised_parts } =
        match method.to_lowercase().as_str() {
            "fp8" | "fbgemm_fp8" => fp8(fields)?,
            "compressed-tensors" | "compressed_tensors" => compressed_tensors(model, fields)?,
            "gptq" => gptq(model, fields)?,
            "awq" => awq(fields)?,
            "bitsandbytes" => bitsandbytes(fields)?,
            "modelopt" | "modelopt_fp4" => modelopt(model, fields)?,
            _ => return Err(fields.refuse("quant_method", SUPPORTED)),
        };
    // GPTQModel then turns the input of each down projection, and no tensor shows that.
    if fields.get("rotation").is_some() {
        return Err(fields.refuse("rotation", ROTATED));
    }
    for key in LEFT_OUT {
        let entries = fields.list(key, "names of modules", Value::as_str)?;
        exceptions.splice(..0, entries.map(|entries| (Modules::listed(model, entries), None)));
    }
    let mut tensors = layer_matrices(model);
    tensors.extend(model.head.weight.iter().filter(|_| packs_head).map(|head| head.tensor.name.clone()));
    // The others seldom touch a tower, and do not say so.
    if matches!(scheme, Scheme::CompressedTensors | Scheme::Bitsandbytes | Scheme::ModelOpt) {
        tensors.extend(tower_matrices(model));
    }
    let packed = |tensor: String| {
        let exception = exceptions.iter().find(|(modules, _)| modules.contains(tensor.trim_end_matches(".weight")));
        Some((tensor, exception.map_or(usual, |(_, packing)| *packing)?))
    };
    let named = usual.into_iter().chain(exceptions.iter().filter_map(|(_, packing)| *packing));
    let group_sizes = BTreeSet::from_iter(named.filter_map(|packing| packing.group).chain(block_heights));
    Ok(Quantisation { scheme, packings: tensors.into_iter().filter_map(packed).collect(), group_sizes, promised_parts })
}

/// Refuses a setting that is given and is none of these, in any case.
fn one_of(fields: &Fields<'_>, key: &str, supported: &[&str]) -> Result<()> {
    match fields.text(key)? {
        Some(given) if !supported.iter().any(|name| name.eq_ignore_ascii_case(given)) => {
            Err(fields.refuse(key, format!("it is not supported, so use a checkpoint with {}", supported.join(" or "))))
        }
        _ => Ok(()),
    }
}

fn bits(fields: &Fields<'_>, key: &str, supported: &[usize]) -> Result<Option<usize>> {
    let names: Vec<_> = supported.iter().map(usize::to_string).collect();
    let read = |value| usize::try_from(as_integer(value)?).ok().filter(|bits| supported.contains(bits));
    fields.typed(key, &format!("{}, since other widths are not supported", names.join(" or ")), read)
}

/// -1 is a whole row.
fn group(fields: &Fields<'_>, key: &str, default: Option<usize>) -> Result<Option<usize>> {
    let read = |value| as_integer(value).filter(|size| matches!(size, -1 | 1..=1_000_000));
    Ok(fields.typed(key, "a number of columns, or -1", read)?.map_or(default, |size| size.try_into().ok()))
}

/// Its rows and columns, as a list or as `128x128`.
fn block(fields: &Fields<'_>, key: &str) -> Result<Option<[usize; 2]>> {
    fields.typed(key, "a block's rows and columns", |value| {
        let sides: Option<Vec<usize>> = match value.as_str() {
            Some(text) => text.split('x').map(|side| side.parse().ok()).collect(),
            None => value.as_array()?.iter().map(|side| as_integer(side)?.try_into().ok()).collect(),
        };
        <[usize; 2]>::try_from(sides?).ok().filter(|sides| !sides.contains(&0))
    })
}

fn fp8(fields: &Fields<'_>) -> Result<Settings> {
    one_of(fields, "fmt", &["e4m3"])?;
    let (height, group) = block(fields, "weight_block_size")?.map(<(_, _)>::from).unzip();
    Ok(Settings { block_heights: Vec::from_iter(height), ..Settings::new(Scheme::Fp8, Packing { bits: 8, group }) })
}

fn compressed_tensors(model: &Architecture, fields: &Fields<'_>) -> Result<Settings> {
    const FORMATS: [&str; 7] = [
        "float-quantized",
        "int-quantized",
        "pack-quantized",
        "nvfp4-pack-quantized",
        "naive-quantized",
        "mixed-precision",
        "dense",
    ];
    one_of(fields, "format", &FORMATS)?;
    if let Some(sparsity) = fields.object("sparsity_config")? {
        one_of(&sparsity, "format", &["dense"])?;
    }
    if fields.object("transform_config")?.is_some_and(|transforms| transforms.keys().next().is_some()) {
        return Err(fields.refuse("transform_config", ROTATED));
    }
    let mut settings = Settings { usual: None, packs_head: true, ..Settings::new(Scheme::CompressedTensors, FP8_ROWS) };
    let Some(groups) = fields.object("config_groups")? else { return Ok(settings) };
    for name in groups.keys() {
        let Some(members) = groups.object(name)? else { continue };
        let Some(weights) = members.object("weights")? else { continue };
        one_of(&members, "format", &FORMATS)?;
        let (height, width) = block(&weights, "block_structure")?.map(<(_, _)>::from).unzip();
        settings.block_heights.extend(height);
        let mut packing = Packing {
            bits: bits(&weights, "num_bits", &[4, 8])?.unwrap_or(8),
            group: group(&weights, "group_size", width)?,
        };
        if weights.text("type")? == Some("float") && packing.bits == 4 && packing != NVFP4 {
            return Err(weights.refuse("group_size", "of 4-bit floats only NVFP4 is supported, which has 16"));
        }
        let format = members.text("format")?.or(fields.text("format")?);
        if weights.text("type")? != Some("float") && matches!(format, Some("int-quantized" | "naive-quantized")) {
            if weights.flag("symmetric")? == Some(false) {
                return Err(weights.refuse("symmetric", "zero points are supported only in `pack-quantized`"));
            }
            // Each code has a byte of its own, however few bits it uses.
            packing.bits = 8;
        }
        if weights.flag("symmetric")? == Some(false) {
            settings.promised_parts.push(("weight_zero_point", "symmetric"));
        }
        if weights.get("actorder").is_some_and(|order| order == "group" || order == true) {
            settings.promised_parts.push(("weight_g_idx", "actorder"));
        }
        let targets = members.list("targets", "names of modules", Value::as_str)?.unwrap_or_default();
        match targets.contains(&"Linear") {
            true => settings.usual = Some(packing),
            false => settings.exceptions.push((Modules::listed(model, targets), Some(packing))),
        }
    }
    Ok(settings)
}

fn gptq(model: &Architecture, fields: &Fields<'_>) -> Result<Settings> {
    let format = if fields.get("checkpoint_format").is_some() { "checkpoint_format" } else { "format" };
    one_of(fields, format, &["gptq", "gptq_v2"])?;
    one_of(fields, "pack_dtype", &["int32"])?;
    if fields.flag("is_marlin_format")? == Some(true) {
        return Err(fields.refuse("is_marlin_format", "it is not supported, so use the plain GPTQ checkpoint"));
    }
    let packing = |fields: &Fields<'_>, usual: Packing| -> Result<_> {
        let group = group(fields, "group_size", usual.group)?;
        Ok(Packing { bits: bits(fields, "bits", &[4, 8])?.unwrap_or(usual.bits), group })
    };
    let usual = packing(fields, Packing { bits: 4, group: Some(128) })?;
    let version = if fields.text(format)?.is_some_and(|name| name.eq_ignore_ascii_case("gptq_v2")) { 2 } else { 1 };
    let mut settings = Settings::new(Scheme::Gptq { version }, usual);
    settings.packs_head = fields.flag("lm_head")?.unwrap_or(false);
    if fields.flag("desc_act")? == Some(true) && fields.flag("static_groups")? != Some(true) && usual.group.is_some() {
        settings.promised_parts.push(("g_idx", "desc_act"));
    }
    let Some(dynamic) = fields.object("dynamic")? else { return Ok(settings) };
    for key in dynamic.keys() {
        let (pattern, own) = match (key.strip_prefix("-:"), dynamic.object(key).ok().flatten()) {
            (None, Some(changes)) => (key.trim_start_matches("+:"), Some(packing(&changes, usual)?)),
            (pattern, _) => (pattern.unwrap_or(key), None),
        };
        settings.exceptions.push((Modules::listed(model, [format!("re:{pattern}").as_str()]), own));
    }
    Ok(settings)
}

fn awq(fields: &Fields<'_>) -> Result<Settings> {
    one_of(fields, "version", &["gemm"])?;
    one_of(fields, "format", &["gemm"])?;
    one_of(fields, "checkpoint_format", &["gemm"])?;
    // The other back ends are only kernels, which repack the same tensors as they load.
    if fields.text("backend")? == Some("llm-awq") {
        return Err(fields.refuse("backend", "its layout is not supported, so use a checkpoint from AutoAWQ"));
    }
    let bits = bits(fields, "bits", &[4])?.or(bits(fields, "w_bit", &[4])?).unwrap_or(4);
    let group = group(fields, "group_size", group(fields, "q_group_size", Some(128))?)?;
    Ok(Settings::new(Scheme::Awq, Packing { bits, group }))
}

fn bitsandbytes(fields: &Fields<'_>) -> Result<Settings> {
    const CURE: &str = "of bitsandbytes' schemes only nf4 is supported";
    if fields.flag("load_in_8bit")? == Some(true) {
        return Err(fields.refuse("load_in_8bit", CURE));
    }
    if fields.text("bnb_4bit_quant_type")? != Some("nf4") {
        return Err(fields.refuse("bnb_4bit_quant_type", CURE));
    }
    Ok(Settings::new(Scheme::Bitsandbytes, Packing { bits: 4, group: Some(64) }))
}

fn modelopt(model: &Architecture, fields: &Fields<'_>) -> Result<Settings> {
    let mut settings = Settings { usual: None, packs_head: true, ..Settings::new(Scheme::ModelOpt, FP8_ROWS) };
    if !fields.text(ALGORITHM)?.is_some_and(|name| name.eq_ignore_ascii_case("MIXED_PRECISION")) {
        return Ok(Settings { usual: modelopt_packing(fields)?, ..settings });
    }
    let Some(layers) = fields.object("quantized_layers")? else { return Ok(settings) };
    let mut members: HashMap<_, Vec<_>> = HashMap::new();
    for name in layers.keys() {
        let Some(layer) = layers.object(name)? else { continue };
        members.entry(modelopt_packing(&layer)?).or_default().push(name);
    }
    settings.exceptions =
        members.into_iter().map(|(packing, names)| (Modules::listed(model, names), packing)).collect();
    Ok(settings)
}

/// None where only the KV cache was calibrated.
fn modelopt_packing(fields: &Fields<'_>) -> Result<Option<Packing>> {
    const PACKINGS: [(&str, Packing); 5] = [
        ("NVFP4", NVFP4),
        ("W4A16_NVFP4", NVFP4),
        ("FP8", FP8_ROWS),
        ("FP8_PER_CHANNEL_PER_TOKEN", FP8_ROWS),
        ("FP8_PB_WO", Packing { bits: 8, group: Some(128) }),
    ];
    one_of(fields, ALGORITHM, &PACKINGS.map(|(name, _)| name))?;
    let given = fields.text(ALGORITHM)?.unwrap_or_default();
    Ok(PACKINGS.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(given)).map(|(_, packing)| packing))
}
