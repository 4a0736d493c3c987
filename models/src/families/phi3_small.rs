//! Phi-3-small: block-sparse attention between dense layers, LayerNorms, GEGLU and biases everywhere.

use super::Family;
use super::blocks::{Bias, Decoder, Defaults, Keys, Multipliers, multiplier};
use crate::json::{Fields, as_integer};
use crate::{Architecture, Attention, Dense, Gate, Norm, NormKind, Parameter, Reach, Result, SparseBlocks};

pub(super) const FAMILY: Family = Family { name: "phi3small", class: "Phi3SmallForCausalLM", read };

const DEFAULTS: Defaults = Defaults {
    vocabulary: 100_352,
    intermediate_size: 14_336,
    kv_heads: Some(8),
    positions: 8192,
    rope_base: 1e6,
    epsilon: 1e-5,
    tied: true,
    activations: &["gegelu"],
    keys: Keys {
        intermediate_size: "ff_intermediate_size",
        rope_base: "rope_embedding_base",
        epsilon: "layer_norm_epsilon",
        ..Keys::USUAL
    },
    ..Defaults::LLAMA
};

fn read(config: &Fields<'_>) -> Result<Architecture> {
    if config.get("ff_dim_multiplier").is_some() {
        return Err(config.refuse("ff_dim_multiplier", "give the size as `ff_intermediate_size` instead"));
    }
    let mut decoder = Decoder::read(config, &DEFAULTS)?;
    decoder.rope.scale_positions(config, "rope_position_scale")?;
    let blocks = Reach::Blocks(blocks(config, decoder.query_heads)?);
    let period = "dense_attention_every_n_layers";
    let period = config.count(period, 0..=1024)?.unwrap_or(if config.is_null(period) { 0 } else { 2 });
    let scale = match config.flag("mup_use_scaling")?.unwrap_or(true) {
        true => multiplier(config, "mup_attn_multiplier", 1.0)? / decoder.head_size as f64,
        false => (decoder.head_size as f64).powf(-0.5),
    };
    let limit = config.number("gegelu_limit", 1e-6..=1e30)?;
    let limit = limit.unwrap_or(if config.is_null("gegelu_limit") { f64::INFINITY } else { 20.0 }) as f32;

    let mut model = decoder.assemble(FAMILY.name, |layer| {
        let reach = if (layer + 1).is_multiple_of(period) { Reach::All } else { blocks };
        let attention = Attention { reach, scale: scale as f32, ..attention(&decoder, layer) };
        (attention.into(), dense(&decoder, layer, limit).into())
    });
    let layer_norm = |name: String| Norm {
        kind: NormKind::Centred,
        bias: Some(Parameter::vector(format!("{name}.bias"), &[decoder.hidden_size])),
        ..decoder.norm(&name, decoder.hidden_size)
    };
    for (index, layer) in model.layers.iter_mut().enumerate() {
        layer.mixer_norm = layer_norm(decoder.name(index, "input_layernorm"));
        layer.feed_forward_norm = layer_norm(decoder.name(index, "post_attention_layernorm"));
    }
    model.final_norm = layer_norm("model.final_layernorm".to_owned());
    model.head.excluded_tokens = dummy_tokens(config, decoder.vocabulary)?;
    let multipliers = Multipliers {
        embedding: multiplier(config, "mup_embedding_multiplier", 10.0)?,
        residual: 1.0,
        logits: multiplier(config, "mup_width_multiplier", 1.0)?.recip(),
    };
    Ok(multipliers.apply(model))
}

/// For each KV head, the fused tensor has its query heads, its key and its value.
fn attention(decoder: &Decoder, layer: usize) -> Attention {
    let (hidden, size) = (decoder.hidden_size, decoder.head_size);
    let queries = decoder.query_heads / decoder.kv_heads * size;
    let group = queries + 2 * size;
    let fused =
        decoder.projection(layer, "self_attn.query_key_value", [decoder.kv_heads * group, hidden], Bias::Present);
    let [query, key, value] = [(0, queries), (queries, size), (queries + size, size)].map(|(first, rows)| {
        fused.select((0..decoder.kv_heads).flat_map(move |kv| kv * group + first..kv * group + first + rows))
    });
    let output = decoder.projection(layer, "self_attn.dense", [hidden, decoder.query_heads * size], Bias::Present);
    Attention { query, key, value, output, ..decoder.attention(layer, Bias::Present, Bias::Present) }
}

/// The gate's rows alternate with the up rows.
fn dense(decoder: &Decoder, layer: usize, limit: f32) -> Dense {
    let size = decoder.intermediate_size;
    let fused = decoder.projection(layer, "mlp.up_proj", [2 * size, decoder.hidden_size], Bias::Present);
    let [gate, up] = [0, 1].map(|first| fused.select((first..2 * size).step_by(2)));
    Dense { activation: Gate::ClampedGelu { limit }, gate, up, ..decoder.gated(layer, "mlp", size, Bias::Present) }
}

fn blocks(config: &Fields<'_>, heads: usize) -> Result<SparseBlocks> {
    let stride = config.count("blocksparse_vert_stride", 1..=1 << 20)?.unwrap_or(8);
    let is_uniform = config.flag("blocksparse_homo_head_pattern")?.unwrap_or(false);
    Ok(SparseBlocks {
        tokens: config.count("blocksparse_block_size", 1..=1 << 20)?.unwrap_or(64),
        local: config.count("blocksparse_num_local_blocks", 1..=1 << 20)?.unwrap_or(16),
        stride,
        head_step: if is_uniform { 0 } else { (stride / heads).max(1) },
    })
}

/// The published configs leave the list to their class, which takes it from the tokenizer.
fn dummy_tokens(config: &Fields<'_>, vocabulary: usize) -> Result<Vec<usize>> {
    let read = |token: &serde_json::Value| usize::try_from(as_integer(token)?).ok().filter(|&token| token < vocabulary);
    let listed = config.list("dummy_token_indices", &format!("token ids below {vocabulary}"), read)?;
    if listed.as_ref().is_some_and(|listed| listed.len() >= vocabulary) {
        return Err(config.refuse("dummy_token_indices", "it must leave a token that the model can choose"));
    }
    let published = [100_256, 100_258, 100_259, 100_260, 100_264, 100_265].into_iter().chain(100_267..=100_351);
    Ok(listed.unwrap_or_else(|| published.filter(|&token| token < vocabulary).collect()))
}
