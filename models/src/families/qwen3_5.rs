//! Qwen3.5's text model: gated delta nets, and every few layers gated attention that turns a part of each head.

use super::Family;
use super::blocks::{Bias, Decoder, Defaults, Delta, layers_of_kind};
use crate::json::Fields;
use crate::{Architecture, FeedForward, NormSpan, Result};

pub(super) const FAMILY: Family = Family { name: "qwen3_5_text", class: "Qwen3_5ForCausalLM", read };

pub(super) const DEFAULTS: Defaults = Defaults {
    vocabulary: 248_320,
    intermediate_size: 12_288,
    query_heads: 16,
    kv_heads: Some(4),
    head_size: Some(256),
    positions: 32_768,
    rope_share: Some(0.25),
    norm_offset: 1.0,
    ..Defaults::LLAMA
};

fn read(config: &Fields<'_>) -> Result<Architecture> {
    assemble(config, &Decoder::read(config, &DEFAULTS)?, FAMILY.name).map(without_tower)
}

/// A text model that was taken out of one with a tower is saved under the names that it had there.
pub(super) fn without_tower(mut model: Architecture) -> Architecture {
    model.aliases = &[("model.language_model.", "model.")];
    model.ignore(&["model.visual."]);
    model
}

pub(super) fn assemble(config: &Fields<'_>, decoder: &Decoder, family: &'static str) -> Result<Architecture> {
    hybrid(config, decoder, family, |layer| decoder.dense(layer, Bias::Absent))
}

pub(super) fn hybrid(
    config: &Fields<'_>,
    decoder: &Decoder,
    family: &'static str,
    feed_forward: impl Fn(usize) -> FeedForward,
) -> Result<Architecture> {
    let interval = config.count("full_attention_interval", 1..=1024)?.unwrap_or(4);
    let recurs = layers_of_kind(config, decoder.layers, "linear_attention", |layer| (layer + 1) % interval != 0)?;
    let (delta, bias) = (Delta::read(config)?, Bias::read(config, "attention_bias")?);
    let is_gated = config.flag("attn_output_gate")?.unwrap_or(true);
    let mut model = decoder.assemble(family, |layer| {
        let mixer = match (recurs[layer], is_gated) {
            (true, _) => delta.mixer(decoder, layer),
            (false, true) => decoder.gated_attention(layer, bias).into(),
            (false, false) => decoder.normed_attention(layer, NormSpan::EachHead, bias).into(),
        };
        (mixer, feed_forward(layer))
    });
    // The head for multi-token prediction.
    model.ignore(&["mtp."]);
    Ok(model)
}
