//! Llama 3.2 Vision: Llama 3 with gated cross-attention layers between its own.

use super::blocks::{Bias, Decoder, Defaults, layer_numbers};
use super::{Family, llama4_vision, mllama_vision};
use crate::json::Fields;
use crate::{Architecture, Attention, NormSpan, Parameter, QkNorms, Reach, Result};

pub(super) const FAMILY: Family = Family { name: "mllama", class: "MllamaForConditionalGeneration", read };

const DEFAULTS: Defaults = Defaults {
    vocabulary: 128_256,
    intermediate_size: 14_336,
    layers: 40,
    kv_heads: Some(8),
    positions: 131_072,
    rope_base: 5e5,
    epsilon: 1e-5,
    ..Defaults::LLAMA
};
/// The picture's token is among these, which have an embedding and no logit.
const INPUT_ONLY_TOKENS: usize = 8;

fn read(config: &Fields<'_>) -> Result<Architecture> {
    let text =
        config.object("text_config")?.ok_or_else(|| config.refuse("text_config", "it must describe the text model"))?;
    let mut decoder = Decoder::read(&text, &DEFAULTS)?;
    decoder.root = "language_model.";
    let crossing = layer_numbers(&text, "cross_attention_layers")?.unwrap_or_else(|| (3..40).step_by(5).collect());
    let mut model = decoder.assemble(FAMILY.name, |layer| {
        let own = decoder.attention(layer, Bias::Absent, Bias::Absent);
        let attention = if crossing.contains(&layer) { cross_attention(&decoder, layer, own) } else { own };
        (attention.into(), decoder.dense(layer, Bias::Absent))
    });
    for (index, layer) in model.layers.iter_mut().enumerate().filter(|(index, _)| crossing.contains(index)) {
        let gate = |name| Parameter::vector(decoder.name(index, name), &[1]);
        layer.gates = Some(["cross_attn_attn_gate", "cross_attn_mlp_gate"].map(gate));
    }
    let (name, rows) = (model.embedding.tensor.name.clone(), model.vocabulary + INPUT_ONLY_TOKENS);
    model.embedding = Parameter::matrix(name, rows, model.hidden_size);
    model.with_tower(config, &llama4_vision::NAMING, |tower, hidden_size| {
        mllama_vision::read(config, tower, hidden_size)
    })
}

fn cross_attention(decoder: &Decoder, layer: usize, own: Attention) -> Attention {
    let parts = [("q", &own.query), ("k", &own.key), ("v", &own.value), ("o", &own.output)];
    let [query, key, value, output] = parts.map(|(name, like)| {
        let shape = [like.weight.rows(), like.weight.columns];
        decoder.projection(layer, &format!("cross_attn.{name}_proj"), shape, Bias::Absent)
    });
    let norm = |name| decoder.norm(&decoder.name(layer, name), decoder.head_size);
    let norms = QkNorms { span: NormSpan::EachHead, query: norm("cross_attn.q_norm"), key: norm("cross_attn.k_norm") };
    Attention { reach: Reach::Cross, query, key, value, output, qk_norms: Some(norms), uses_rope: false, ..own }
}
