//! Llama 4's text model: chunked layers with rope, full ones without, and experts whose input is weighted.

use super::Family;
use super::blocks::{Bias, Decoder, Defaults, Keys, interleave_rope, layer_numbers, layer_reaches, softmax_routing};
use crate::architecture::ExpertStorage;
use crate::json::{Fields, as_integer};
use crate::rope::MAX_POSITIONS;
use crate::{
    Architecture, Attention, Experts, FeedForward, NormSpan, QkNorms, Reach, Result, Routing, Scoring, Sharpening,
};

pub(super) const FAMILY: Family = Family { name: "llama4_text", class: "Llama4ForCausalLM", read };

const DEFAULTS: Defaults = Defaults {
    vocabulary: 202_048,
    hidden_size: 5120,
    intermediate_size: 16_384,
    layers: 48,
    query_heads: 40,
    kv_heads: Some(8),
    head_size: Some(128),
    positions: 131_072,
    rope_base: 5e5,
    epsilon: 1e-5,
    keys: Keys { intermediate_size: "intermediate_size_mlp", ..Keys::USUAL },
    ..Defaults::LLAMA
};

fn read(config: &Fields<'_>) -> Result<Architecture> {
    read_under(config, FAMILY.name, "")
}

pub(super) fn read_under(config: &Fields<'_>, family: &'static str, root: &'static str) -> Result<Architecture> {
    let mut decoder = Decoder::read(config, &DEFAULTS)?;
    decoder.root = root;
    let (attention, feed_forward) = (attention(config, &decoder)?, feed_forward(config, &decoder)?);
    Ok(decoder.assemble(family, |layer| (attention(layer).into(), feed_forward(layer))))
}

fn attention(config: &Fields<'_>, decoder: &Decoder) -> Result<impl Fn(usize) -> Attention> {
    let bias = Bias::read(config, "attention_bias")?;
    let with_rope = layers_with_rope(config, decoder.layers)?;
    let chunk = config.count("attention_chunk_size", 1..=MAX_POSITIONS)?.unwrap_or(8192);
    let chunk = if config.is_null("attention_chunk_size") { Reach::All } else { Reach::Chunk(chunk) };
    let reaches = layer_reaches(config, decoder.layers, ("chunked_attention", chunk), |layer| with_rope[layer])?;

    let is_normed = config.flag("use_qk_norm")?.unwrap_or(true);
    // The norm follows rope. Ours comes first, which is the same as long as rope only turns.
    if is_normed && decoder.rope.magnitude(MAX_POSITIONS) != 1.0 {
        return Err(
            config.refuse("use_qk_norm", "it cannot be combined with a rope scaling that has an attention factor")
        );
    }
    let norm = decoder.weightless_norm(decoder.head_size);
    let norms = is_normed.then(|| QkNorms { span: NormSpan::EachHead, query: norm.clone(), key: norm });

    // The first published configs have 4 for true.
    let is_set = |value: &serde_json::Value| value.as_bool().or(as_integer(value).map(|number| number != 0));
    let is_tuned = config.typed("attn_temperature_tuning", "true or false", is_set)?.unwrap_or(true);
    let sharpening = is_tuned.then_some(Sharpening {
        period: config.count("floor_scale", 1..=MAX_POSITIONS)?.unwrap_or(8192),
        strength: config.number("attn_scale", 0.0..=1e3)?.unwrap_or(0.1) as f32,
    });
    Ok(move |layer: usize| {
        let attention = Attention { reach: reaches[layer], ..decoder.attention(layer, bias, bias) };
        match with_rope[layer] {
            true => interleave_rope(Attention { qk_norms: norms.clone(), ..attention }),
            false => Attention { uses_rope: false, sharpening, ..attention },
        }
    })
}

/// Despite its name, `no_rope_layers` has 1 for a layer with rope.
fn layers_with_rope(config: &Fields<'_>, layers: usize) -> Result<Vec<bool>> {
    let interval = config.count("no_rope_layer_interval", 1..=1024)?.unwrap_or(4);
    let listed = config.list("no_rope_layers", "0 or 1", |has_rope| as_integer(has_rope).map(|flag| flag != 0))?;
    match listed.filter(|listed| !listed.is_empty()) {
        None => Ok((1..=layers).map(|number| !number.is_multiple_of(interval)).collect()),
        Some(listed) if listed.len() >= layers => Ok(listed),
        Some(_) => Err(config.refuse("no_rope_layers", format!("it needs an entry for each of the {layers} layers"))),
    }
}

fn feed_forward(config: &Fields<'_>, decoder: &Decoder) -> Result<impl Fn(usize) -> FeedForward> {
    let step = config.count("interleave_moe_layer_step", 0..=1024)?.unwrap_or(1);
    let every_step = || (0..decoder.layers).filter(|layer| (layer + 1).is_multiple_of(step)).collect();
    let sparse = layer_numbers(config, "moe_layers")?.unwrap_or_else(every_step);
    // Llama Guard 4 has no experts, and says so with counts of 0.
    let routing = (!sparse.is_empty())
        .then(|| softmax_routing(config, (&["num_local_experts"], 16), (&["num_experts_per_tok"], 1)));
    let routing = routing.transpose()?.map(|plain| Routing {
        scoring: Scoring::Sigmoid,
        renormalise: false,
        weigh_input: true,
        ..plain
    });
    let size = config.count("intermediate_size", 1..=1 << 20)?.unwrap_or(8192);
    Ok(move |layer: usize| match routing.filter(|_| sparse.contains(&layer)) {
        None => decoder.gated(layer, "feed_forward", decoder.intermediate_size, Bias::Absent).into(),
        Some(routing) => FeedForward::from(Experts {
            router: decoder.router(layer, "feed_forward.router", routing.experts),
            shared: Some(decoder.gated(layer, "feed_forward.shared_expert", size, Bias::Absent)),
            storage: ExpertStorage::fused(&decoder.name(layer, "feed_forward.experts"), true),
            ..decoder.experts(layer, "feed_forward", routing, size)
        }),
    })
}
