//! A GGUF file's tensors: their types, and the names that Hugging Face checkpoints have for them.

use std::ops::Range;

use crate::{Dtype, Packing};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GgufTensor {
    pub name: String,
    pub shape: Vec<usize>,
    pub kind: GgufType,
    /// Its place in [`crate::Checkpoint::weight_files`].
    pub file: usize,
    pub bytes: Range<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GgufType {
    Plain(Dtype),
    Blocks(GgufBlock),
}

/// A run of a row's weights, with its scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(non_camel_case_types)]
pub enum GgufBlock {
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q4_K,
    Q5_K,
    Q6_K,
}

/// By number. A dash is a type that was withdrawn.
const TYPE_NAMES: &str = "F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS \
    IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 - - - TQ1_0 TQ2_0 - - - MXFP4 NVFP4";

impl GgufType {
    /// Or else what is wrong with it.
    pub(super) fn numbered(number: u32) -> Result<Self, String> {
        let name = TYPE_NAMES.split(' ').nth(number as usize).filter(|&name| name != "-");
        Ok(match name {
            Some("F32") => Self::Plain(Dtype::F32),
            Some("F16") => Self::Plain(Dtype::F16),
            Some("BF16") => Self::Plain(Dtype::Bf16),
            Some("Q4_0") => Self::Blocks(GgufBlock::Q4_0),
            Some("Q4_1") => Self::Blocks(GgufBlock::Q4_1),
            Some("Q5_0") => Self::Blocks(GgufBlock::Q5_0),
            Some("Q5_1") => Self::Blocks(GgufBlock::Q5_1),
            Some("Q8_0") => Self::Blocks(GgufBlock::Q8_0),
            Some("Q4_K") => Self::Blocks(GgufBlock::Q4_K),
            Some("Q5_K") => Self::Blocks(GgufBlock::Q5_K),
            Some("Q6_K") => Self::Blocks(GgufBlock::Q6_K),
            _ => {
                return Err(format!(
                    "is {}, which is not supported; use a Q8_0, Q6_K, Q5_K_M or Q4_K_M file",
                    name.map_or_else(|| format!("of type {number}"), str::to_owned)
                ));
            }
        })
    }

    /// None if a row of so many is not made of whole blocks.
    pub(super) fn row_bytes(self, columns: usize) -> Option<usize> {
        match self {
            Self::Plain(dtype) => Some(columns * dtype.bytes()),
            Self::Blocks(block) => {
                columns.is_multiple_of(block.values()).then(|| columns / block.values() * block.bytes())
            }
        }
    }
}

impl GgufBlock {
    pub fn values(self) -> usize {
        if matches!(self, Self::Q4_K | Self::Q5_K | Self::Q6_K) { 256 } else { 32 }
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::Q4_0 => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q8_0 => 34,
            Self::Q4_K => 144,
            Self::Q5_K => 176,
            Self::Q6_K => 210,
        }
    }

    /// The weights that share a scale.
    pub fn group(self) -> usize {
        if self == Self::Q6_K { 16 } else { 32 }
    }

    /// As it is held once it has been loaded.
    pub fn packing(self) -> Packing {
        let bits = match self {
            Self::Q4_0 | Self::Q4_1 | Self::Q4_K => 4,
            Self::Q5_0 | Self::Q5_1 | Self::Q5_K | Self::Q6_K => 6,
            Self::Q8_0 => 8,
        };
        Packing { bits, group: Some(self.group()) }
    }
}

const MODULES: [(&str, &str); 11] = [
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];

/// What a family calls its block of experts, and each one's gate, up and down.
pub(super) struct ExpertNames(pub &'static str, pub [&'static str; 3]);

impl GgufTensor {
    /// Under its Hugging Face name, or one for each expert of a stack. An unknown name stays, for the loader to refuse.
    pub(super) fn renamed(self, ExpertNames(block, parts): &ExpertNames) -> Vec<Self> {
        let name = match self.name.split('.').collect::<Vec<_>>()[..] {
            ["token_embd", role] => format!("model.embed_tokens.{role}"),
            ["output_norm", role] => format!("model.norm.{role}"),
            ["output", role] => format!("lm_head.{role}"),
            ["blk", layer, "ffn_gate_inp", role] => format!("model.layers.{layer}.{block}.gate.{role}"),
            ["blk", layer, module, role] => {
                let stack = ["ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"].iter().position(|&name| name == module);
                if let (Some(part), &[experts @ ..=4096, rows, columns]) = (stack, &self.shape[..]) {
                    let size = (self.bytes.end - self.bytes.start) / experts as u64;
                    let expert = |expert| Self {
                        name: format!("model.layers.{layer}.{block}.experts.{expert}.{}.{role}", parts[part]),
                        shape: vec![rows, columns],
                        bytes: self.bytes.start + expert * size..self.bytes.start + (expert + 1) * size,
                        ..self
                    };
                    return (0..experts as u64).map(expert).collect();
                }
                let own = MODULES.iter().find(|names| names.0 == module);
                own.map_or_else(|| self.name.clone(), |(_, own)| format!("model.layers.{layer}.{own}.{role}"))
            }
            _ => self.name.clone(),
        };
        vec![Self { name, ..self }]
    }
}
