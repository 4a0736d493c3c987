//! One function for each family, from `config.json` to an [`Architecture`].

mod decoder;
mod llama;
mod mistral;
mod qwen2;
mod qwen3;
#[cfg(test)]
mod tests;

use crate::json::Fields;
use crate::{Architecture, Result};

type Family = fn(&Fields<'_>) -> Result<Architecture>;

const FAMILIES: [(&str, Family); 4] = [
    (llama::NAME, llama::read),
    (mistral::NAME, mistral::read),
    (qwen2::NAME, qwen2::read),
    (qwen3::NAME, qwen3::read),
];

pub(crate) fn read(config: &Fields<'_>) -> Result<Architecture> {
    let model_type = config.text("model_type")?;
    let Some((_, family)) = FAMILIES.iter().find(|(name, _)| Some(*name) == model_type) else {
        let names = FAMILIES.map(|(name, _)| name).join(", ");
        return Err(config.refuse("model_type", format!("the supported types are {names}")));
    };
    for key in ["quantization_config", "compression_config", "quantization"] {
        if config.get(key).is_some() {
            return Err(config.refuse(key, "quantised checkpoints are not supported, so use the unquantised one"));
        }
    }
    // A classifier or reward model shares its `model_type` with the language model that it was made from.
    let classes = config.list("architectures", "class names", |name| name.as_str())?.unwrap_or_default();
    if classes
        .iter()
        .any(|name| ["Classification", "QuestionAnswering", "RewardModel"].iter().any(|e| name.ends_with(e)))
    {
        return Err(config.refuse("architectures", "only models that generate text (`...ForCausalLM`) are supported"));
    }
    family(config)
}
