//! dots.llm1: Qwen3's attention with DeepSeek-V3's experts.

use super::blocks::{Bias, Decoder, Defaults, GroupedDefaults, GroupedExperts, layer_reaches, sliding_window};
use super::{Family, deepseek_v3, qwen2};
use crate::json::Fields;
use crate::{Architecture, Attention, NormSpan, Result};

pub(super) const FAMILY: Family = Family { name: "dots1", class: "Dots1ForCausalLM", read };

const DEFAULTS: Defaults = Defaults {
    vocabulary: 152_064,
    hidden_size: 4608,
    intermediate_size: 10_944,
    layers: 62,
    kv_heads: Some(32),
    ..Defaults::LLAMA
};

const EXPERTS: GroupedDefaults = GroupedDefaults {
    dense_layers: 0,
    experts: 0,
    chosen: 0,
    shared: 0,
    size: 1408,
    groups: 1,
    kept_groups: 1,
    renormalise: false,
    scale: 1.0,
    ..deepseek_v3::EXPERTS
};

fn read(config: &Fields<'_>) -> Result<Architecture> {
    let decoder = Decoder::read(config, &DEFAULTS)?;
    let bias = Bias::read(config, "attention_bias")?;
    let (window, full_layers) = (sliding_window(config, 4096)?, qwen2::max_window_layers(config, 62)?);
    let reaches = layer_reaches(config, decoder.layers, ("sliding_attention", window), |layer| layer >= full_layers)?;
    let experts = GroupedExperts::read(config, &EXPERTS)?;
    Ok(decoder.assemble(FAMILY.name, |layer| {
        let attention =
            Attention { reach: reaches[layer], ..decoder.normed_attention(layer, NormSpan::EachHead, bias) };
        (attention.into(), experts.feed_forward(&decoder, layer))
    }))
}
