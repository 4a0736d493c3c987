//! Grouped-query attention, its norms and its windows.

use super::{Bias, Decoder};
use crate::json::Fields;
use crate::{Attention, NormSpan, Projection, QkNorms, Reach, Result};

impl Decoder {
    /// Attention over the whole sequence, without norms.
    pub fn attention(&self, layer: usize, qkv_bias: Bias, output_bias: Bias) -> Attention {
        let (queries, keys) = (self.query_heads * self.head_size, self.kv_heads * self.head_size);
        Attention {
            query_heads: self.query_heads,
            kv_heads: self.kv_heads,
            head_size: self.head_size,
            scale: (self.head_size as f64).powf(-0.5) as f32,
            reach: Reach::All,
            query: self.projection(layer, "self_attn.q_proj", [queries, self.hidden_size], qkv_bias),
            key: self.projection(layer, "self_attn.k_proj", [keys, self.hidden_size], qkv_bias),
            value: self.projection(layer, "self_attn.v_proj", [keys, self.hidden_size], qkv_bias),
            gate: None,
            output: self.projection(layer, "self_attn.o_proj", [self.hidden_size, queries], output_bias),
            qk_norms: None,
            clip: None,
            uses_rope: true,
            cache: crate::CacheType::Wide,
            sharpening: None,
        }
    }

    /// With `q_norm` and `k_norm`.
    pub fn normed_attention(&self, layer: usize, span: NormSpan, bias: Bias) -> Attention {
        let norm = |name, heads| {
            let heads = if span == NormSpan::AllHeads { heads } else { 1 };
            self.norm(&self.name(layer, name), heads * self.head_size)
        };
        let (query, key) = (norm("self_attn.q_norm", self.query_heads), norm("self_attn.k_norm", self.kv_heads));
        Attention { qk_norms: Some(QkNorms { span, query, key }), ..self.attention(layer, bias, bias) }
    }

    /// With norms of each head, and a `q_proj` that has each head's query and then its gate.
    pub fn gated_attention(&self, layer: usize, bias: Bias) -> Attention {
        let (size, outputs) = (self.head_size, 2 * self.query_heads * self.head_size);
        let both = self.projection(layer, "self_attn.q_proj", [outputs, self.hidden_size], bias);
        let [query, gate] = [0, 1].map(|half| both.select((0..outputs).filter(move |row| row / size % 2 == half)));
        Attention { query, gate: Some(gate), ..self.normed_attention(layer, NormSpan::EachHead, bias) }
    }
}

/// For a checkpoint whose rope turns neighbours. Scores do not depend on the order within a head.
pub fn interleave_rope(attention: Attention) -> Attention {
    let halved = |projection| pairs_to_halves(projection, 0, attention.head_size);
    Attention { query: halved(&attention.query), key: halved(&attention.key), ..attention }
}

/// Each head has `plain` outputs and then `turned` ones, whose even members are moved before the odd ones.
pub fn pairs_to_halves(projection: &Projection, plain: usize, turned: usize) -> Projection {
    let end = plain + turned;
    let head = (0..plain).chain((plain..end).step_by(2)).chain((plain + 1..end).step_by(2));
    let starts = (0..projection.weight.rows()).step_by(end);
    projection.select(starts.flat_map(|start| head.clone().map(move |output| start + output)))
}

/// `sliding_window`: `default` when absent, and no window when null or 0.
pub fn sliding_window(config: &Fields<'_>, default: usize) -> Result<Reach> {
    let window = config.count("sliding_window", 0..=i32::MAX as usize)?.unwrap_or(default);
    Ok(if window == 0 || config.is_null("sliding_window") { Reach::All } else { Reach::Window(window) })
}

/// Gives the `local` reach to the layers that `layer_types` calls `kind`, or without that key to the `usual` ones.
pub fn layer_reaches(
    config: &Fields<'_>,
    layers: usize,
    (kind, local): (&str, Reach),
    usual: impl Fn(usize) -> bool,
) -> Result<Vec<Reach>> {
    let is_local = layers_of_kind(config, layers, kind, usual)?;
    let is_listed = config.get("layer_types").is_some();
    if is_listed && kind == "sliding_attention" && local == Reach::All && is_local.contains(&true) {
        return Err(config.refuse("layer_types", "it has sliding layers, but the sliding window is off"));
    }
    Ok(is_local.into_iter().map(|is_local| if is_local { local } else { Reach::All }).collect())
}

/// For each layer, whether `layer_types` calls it `kind`, or without that key whether it is a `usual` one.
pub fn layers_of_kind(
    config: &Fields<'_>,
    layers: usize,
    kind: &str,
    usual: impl Fn(usize) -> bool,
) -> Result<Vec<bool>> {
    let listed = config.list("layer_types", &format!("\"full_attention\" or {kind:?}"), |name| {
        ["full_attention", kind].iter().position(|known| name == known).map(|index| index == 1)
    })?;
    match listed {
        None => Ok((0..layers).map(usual).collect()),
        Some(listed) if listed.len() == layers => Ok(listed),
        Some(listed) => {
            let cure = format!("it has {} entries, but `num_hidden_layers` is {layers}", listed.len());
            Err(config.refuse("layer_types", cure))
        }
    }
}
