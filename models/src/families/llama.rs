//! Llama 1 to 3, and models built like them, such as SmolLM2 and TinyLlama.

use super::Family;
use super::blocks::{Bias, Decoder, Defaults};
use crate::json::Fields;
use crate::{Architecture, Result};

pub(super) const FAMILY: Family = Family { name: "llama", class: "LlamaForCausalLM", read };

fn read(config: &Fields<'_>) -> Result<Architecture> {
    let decoder = Decoder::read(config, &Defaults::LLAMA)?;
    let attention_bias = Bias::read(config, "attention_bias")?;
    let mlp_bias = Bias::read(config, "mlp_bias")?;
    Ok(decoder.assemble(FAMILY.name, |layer| {
        (decoder.attention(layer, attention_bias, attention_bias).into(), decoder.dense(layer, mlp_bias))
    }))
}
