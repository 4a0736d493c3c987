//! OLMo 2: norms after each block in place of before, and across all heads of queries and keys.

use super::blocks::{Bias, Decoder};
use super::{Family, olmo};
use crate::json::Fields;
use crate::{Architecture, Norm, NormKind, NormSpan, Result};

pub(super) const FAMILY: Family = Family { name: "olmo2", class: "Olmo2ForCausalLM", read };

fn read(config: &Fields<'_>) -> Result<Architecture> {
    let decoder = Decoder::read(config, &olmo::DEFAULTS)?;
    let bias = Bias::read(config, "attention_bias")?;
    let mut model = decoder.assemble(FAMILY.name, |layer| {
        (decoder.normed_attention(layer, NormSpan::AllHeads, bias).into(), decoder.dense(layer, Bias::Absent))
    });
    let none = Norm { kind: NormKind::Identity, ..decoder.weightless_norm(decoder.hidden_size) };
    for (index, layer) in model.layers.iter_mut().enumerate() {
        (layer.mixer_norm, layer.feed_forward_norm) = (none.clone(), none.clone());
        layer.mixer_post_norm = Some(decoder.layer_norm(index, "post_attention_layernorm"));
        layer.feed_forward_post_norm = Some(decoder.layer_norm(index, "post_feedforward_layernorm"));
    }
    Ok(model)
}
