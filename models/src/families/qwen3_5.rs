//! Qwen3.5's text model: gated delta nets, and every few layers gated attention that turns a part of each head.

use super::Family;
use super::blocks::{Bias, Decoder, Defaults, Delta, PredictorNames, layers_of_kind};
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
    hybrid(config, decoder, family, |decoder, layer| decoder.dense(layer, Bias::Absent))
}

pub(super) fn hybrid(
    config: &Fields<'_>,
    decoder: &Decoder,
    family: &'static str,
    feed_forward: impl Fn(&Decoder, usize) -> FeedForward,
) -> Result<Architecture> {
    let interval = config.count("full_attention_interval", 1..=1024)?.unwrap_or(4);
    let recurs = layers_of_kind(config, decoder.layers, "linear_attention", |layer| (layer + 1) % interval != 0)?;
    let (delta, bias) = (Delta::read(config)?, Bias::read(config, "attention_bias")?);
    let is_gated = config.flag("attn_output_gate")?.unwrap_or(true);
    let attention = |decoder: &Decoder, layer| match is_gated {
        true => decoder.gated_attention(layer, bias).into(),
        false => decoder.normed_attention(layer, NormSpan::EachHead, bias).into(),
    };
    let mut model = decoder.assemble(family, |layer| {
        let mixer = if recurs[layer] { delta.mixer(decoder, layer) } else { attention(decoder, layer) };
        (mixer, feed_forward(decoder, layer))
    });
    model.ignore(&["mtp."]);
    if let layers @ 1.. = config.count("mtp_num_hidden_layers", 0..=64)?.unwrap_or(0) {
        let mut own = decoder.clone();
        own.body = "mtp.";
        let names = PredictorNames {
            prefix: own.body.to_owned(),
            embedding_norm: "pre_fc_norm_embedding",
            state_norm: "pre_fc_norm_hidden",
            projection: "fc",
            final_norm: "norm",
        };
        let mut predictor = own.predictor(0, (attention(&own, 0), feed_forward(&own, 0)), names);
        predictor.has_own_embedding = config.flag("mtp_use_dedicated_embeddings")?.unwrap_or(false);
        (1..layers).for_each(|layer| predictor.model.ignore(&[&own.name(layer, "")]));
        model.predictor = Some(predictor);
    }
    Ok(model)
}
