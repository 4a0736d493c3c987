//! OLMo: Llama with LayerNorms that have no parameters, and clipped queries, keys and values.

use super::Family;
use super::blocks::{Bias, Decoder, Defaults};
use crate::json::Fields;
use crate::{Architecture, Attention, Norm, NormKind, Result};

pub(super) const FAMILY: Family = Family { name: "olmo", class: "OlmoForCausalLM", read };

pub(super) const DEFAULTS: Defaults = Defaults { vocabulary: 50_304, epsilon: 1e-5, ..Defaults::LLAMA };

fn read(config: &Fields<'_>) -> Result<Architecture> {
    if config.get("d_model").is_some() {
        return Err(
            config.refuse("d_model", "this is OLMo's training format; use the checkpoint whose name ends in `-hf`")
        );
    }
    let decoder = Decoder::read(config, &DEFAULTS)?;
    let (bias, clip) = (Bias::read(config, "attention_bias")?, clip(config)?);
    let mut model = decoder.assemble(FAMILY.name, |layer| {
        (Attention { clip, ..decoder.attention(layer, bias, bias) }.into(), decoder.dense(layer, Bias::Absent))
    });
    let norm = Norm { kind: NormKind::Centred, epsilon: 1e-5, ..decoder.weightless_norm(decoder.hidden_size) };
    for layer in &mut model.layers {
        (layer.mixer_norm, layer.feed_forward_norm) = (norm.clone(), norm.clone());
    }
    Ok(Architecture { final_norm: norm, ..model })
}

pub(super) fn clip(config: &Fields<'_>) -> Result<Option<f32>> {
    Ok(config.number("clip_qkv", 1e-6..=1e30)?.map(|limit| limit as f32))
}
