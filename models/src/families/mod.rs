//! One function for each family, from `config.json` to an [`Architecture`].

mod blocks;
mod deepseek_v2;
mod deepseek_v3;
mod dots1;
mod dots_vision;
pub(crate) mod eagle;
mod ernie4_5_moe;
mod granite;
mod granite_moe;
mod llama;
mod llama4;
mod llama4_vision;
mod minicpm;
mod minicpm3;
mod mistral;
mod mixtral;
mod mllama;
mod mllama_vision;
mod olmo;
mod olmo2;
mod olmoe;
mod phi3_small;
mod qwen;
mod qwen2;
mod qwen2_5_vl;
mod qwen2_moe;
mod qwen2_vl;
mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_moe;
mod qwen3_vl;
#[cfg(test)]
mod tests;

use crate::json::Fields;
use crate::{Architecture, Result};

struct Family {
    /// Its `model_type`.
    name: &'static str,
    /// In `architectures`, which tells the family where `model_type` is missing.
    class: &'static str,
    read: fn(&Fields<'_>) -> Result<Architecture>,
}

const FAMILIES: &[Family] = &[
    deepseek_v2::FAMILY,
    deepseek_v3::FAMILY,
    dots1::FAMILY,
    dots_vision::OCR,
    dots_vision::VLM,
    ernie4_5_moe::FAMILY,
    granite::FAMILY,
    granite_moe::FAMILY,
    llama::FAMILY,
    llama4_vision::FAMILY,
    llama4::FAMILY,
    minicpm::FAMILY,
    minicpm3::FAMILY,
    mistral::FAMILY,
    mixtral::FAMILY,
    mllama::FAMILY,
    olmo::FAMILY,
    olmo2::FAMILY,
    olmoe::FAMILY,
    phi3_small::FAMILY,
    qwen::FAMILY,
    qwen2::FAMILY,
    qwen2_5_vl::FAMILY,
    qwen2_moe::FAMILY,
    qwen2_vl::FAMILY,
    qwen3::FAMILY,
    qwen3_5::FAMILY,
    qwen3_5_moe::FAMILY,
    qwen3_vl::HYBRID,
    qwen3_vl::SPARSE_HYBRID,
    qwen3_moe::FAMILY,
    qwen3_vl::DENSE,
    qwen3_vl::SPARSE,
];

pub(crate) fn read(config: &Fields<'_>) -> Result<Architecture> {
    let classes = config.list("architectures", "class names", |name| name.as_str())?.unwrap_or_default();
    let model_type = config.text("model_type")?.filter(|name| !name.is_empty());
    let is_named = |family: &&Family| model_type.map_or(classes.contains(&family.class), |name| name == family.name);
    let Some(family) = FAMILIES.iter().find(is_named) else {
        let names: Vec<_> = FAMILIES.iter().map(|family| family.name).collect();
        return Err(config.refuse("model_type", format!("the supported types are {}", names.join(", "))));
    };
    // A classifier or reward model shares its `model_type` with the language model that it was made from.
    if classes
        .iter()
        .any(|name| ["Classification", "QuestionAnswering", "RewardModel"].iter().any(|e| name.ends_with(e)))
    {
        return Err(config.refuse("architectures", "only models that generate text (`...ForCausalLM`) are supported"));
    }
    (family.read)(config)
}
