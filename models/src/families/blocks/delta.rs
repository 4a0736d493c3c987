//! The gated delta net, as Qwen3.5 names it.

use super::{Bias, Decoder};
use crate::json::Fields;
use crate::{DeltaNet, Mixer, Norm, Parameter, Result};

pub struct Delta {
    key_heads: usize,
    value_heads: usize,
    key_size: usize,
    value_size: usize,
    taps: usize,
}

impl Delta {
    pub fn read(config: &Fields<'_>) -> Result<Self> {
        let key_heads = config.count("linear_num_key_heads", 1..=1024)?.unwrap_or(16);
        let value_heads = config.count("linear_num_value_heads", 1..=1024)?.unwrap_or(32);
        if !value_heads.is_multiple_of(key_heads) {
            let cure = format!("{key_heads} key heads do not divide the {value_heads} of `linear_num_value_heads`");
            return Err(config.refuse("linear_num_key_heads", cure));
        }
        if config.text("output_gate_type")?.is_some_and(|name| !["silu", "swish"].contains(&name)) {
            return Err(config.refuse("output_gate_type", "the only supported gate is \"silu\""));
        }
        Ok(Self {
            key_heads,
            value_heads,
            key_size: config.count("linear_key_head_dim", 1..=1024)?.unwrap_or(128),
            value_size: config.count("linear_value_head_dim", 1..=1024)?.unwrap_or(128),
            taps: config.count("linear_conv_kernel_dim", 1..=64)?.unwrap_or(4),
        })
    }

    pub fn mixer(&self, decoder: &Decoder, layer: usize) -> Mixer {
        let Self { key_heads, value_heads, key_size, value_size, taps } = *self;
        let (hidden, keys, values) = (decoder.hidden_size, key_heads * key_size, value_heads * value_size);
        let channels = 2 * keys + values;
        let projection = |name, shape| decoder.projection(layer, &format!("linear_attn.{name}"), shape, Bias::Absent);
        let full_name = |name| decoder.name(layer, &format!("linear_attn.{name}"));
        let qkv = projection("in_proj_qkv", [channels, hidden]);
        Mixer::Delta(Box::new(DeltaNet {
            key_heads,
            value_heads,
            key_size,
            value_size,
            taps,
            query: qkv.select(0..keys),
            key: qkv.select(keys..2 * keys),
            value: qkv.select(2 * keys..channels),
            gate: projection("in_proj_z", [values, hidden]),
            strength: projection("in_proj_b", [value_heads, hidden]),
            step: projection("in_proj_a", [value_heads, hidden]),
            step_bias: Parameter::vector(full_name("dt_bias"), &[value_heads]),
            log_rate: Parameter::vector(full_name("A_log"), &[value_heads]),
            convolution: Parameter::vector(full_name("conv1d.weight"), &[channels, 1, taps]),
            // Unlike the model's other norms, it is stored as it is used.
            norm: Norm { offset: 0.0, ..decoder.norm(&full_name("norm"), value_size) },
            output: projection("out_proj", [hidden, values]),
        }))
    }
}
