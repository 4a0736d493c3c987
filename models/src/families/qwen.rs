//! The first Qwen: Qwen2 under other names, with one tensor for queries, keys and values.

use super::blocks::{Bias, Decoder, Defaults, Keys};
use super::{Family, qwen2};
use crate::json::Fields;
use crate::rope::MAX_POSITIONS;
use crate::{Architecture, Attention, Dense, Gate, Result};

pub(super) const FAMILY: Family = Family { name: "qwen", class: "QWenLMHeadModel", read };

const DEFAULTS: Defaults = Defaults {
    kv_heads: None,
    head_size: Some(128),
    positions: 8192,
    keys: Keys { head_size: "kv_channels", rope_base: "rotary_emb_base", epsilon: "layer_norm_epsilon", ..Keys::USUAL },
    ..qwen2::DEFAULTS
};

fn read(config: &Fields<'_>) -> Result<Architecture> {
    if let Some(tower) = ["visual", "audio"].into_iter().find(|tower| config.get(tower).is_some()) {
        return Err(config.refuse(tower, "of the first Qwen, only the text models are supported"));
    }
    if config.number("rotary_pct", 0.0..=1.0)?.is_some_and(|share| share != 1.0) {
        return Err(config.refuse("rotary_pct", "rope turns whole heads, so it must be 1"));
    }
    let mut decoder = Decoder::read(config, &DEFAULTS)?;
    (decoder.body, decoder.layer_list) = ("transformer.", "h");
    let (hidden, width) = (decoder.hidden_size, decoder.query_heads * decoder.head_size);
    if decoder.kv_heads != decoder.query_heads {
        return Err(config.refuse("num_key_value_heads", "this family has one for each query head"));
    }
    // The key counts the gate's values and the up values together.
    let size = config.count("intermediate_size", 2..=1 << 20)?.unwrap_or(decoder.intermediate_size) / 2;
    let bias = Bias::when(!config.flag("no_bias")?.unwrap_or(true));
    let is_scaled = config.flag("scale_attn_weights")?.unwrap_or(true);

    let mut model = decoder.assemble(FAMILY.name, |layer| {
        let fused = decoder.projection(layer, "attn.c_attn", [3 * width, hidden], Bias::Present);
        let [query, key, value] = [0, width, 2 * width].map(|first| fused.select(first..first + width));
        let output = decoder.projection(layer, "attn.c_proj", [hidden, width], bias);
        let usual = decoder.attention(layer, bias, bias);
        let attention =
            Attention { query, key, value, output, scale: if is_scaled { usual.scale } else { 1.0 }, ..usual };
        let dense = Dense {
            intermediate_size: size,
            activation: Gate::Silu,
            gate: decoder.projection(layer, "mlp.w2", [size, hidden], bias),
            up: decoder.projection(layer, "mlp.w1", [size, hidden], bias),
            down: decoder.projection(layer, "mlp.c_proj", [hidden, size], bias),
        };
        (attention.into(), dense.into())
    });
    for (index, layer) in model.layers.iter_mut().enumerate() {
        (layer.mixer_norm, layer.feed_forward_norm) =
            (decoder.layer_norm(index, "ln_1"), decoder.layer_norm(index, "ln_2"));
    }
    model.embedding.tensor.name = "transformer.wte.weight".to_owned();
    model.final_norm = decoder.norm("transformer.ln_f", hidden);
    // Past `seq_length` these two change rope and the scores with each sequence's length, so the context ends there.
    if config.flag("use_dynamic_ntk")?.unwrap_or(true) || config.flag("use_logn_attn")?.unwrap_or(true) {
        model.context_length = config.count("seq_length", 1..=MAX_POSITIONS)?.unwrap_or(model.context_length);
    }
    Ok(model)
}
