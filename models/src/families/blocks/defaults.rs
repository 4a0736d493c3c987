//! What a family calls its sizes, and what its reference code assumes for a key that the config leaves out.

pub struct Defaults {
    pub vocabulary: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub layers: usize,
    pub query_heads: usize,
    /// None for as many as there are query heads.
    pub kv_heads: Option<usize>,
    /// None for the hidden size over the query heads.
    pub head_size: Option<usize>,
    pub positions: usize,
    pub rope_base: f64,
    /// The share of a head that rope turns. None where that is all of it, whatever the config says.
    pub rope_share: Option<f64>,
    /// Added to the stored weights of norms.
    pub norm_offset: f32,
    pub epsilon: f64,
    pub tied: bool,
    /// The values of `hidden_act` that name the family's activation.
    pub activations: &'static [&'static str],
    pub keys: Keys,
}

/// The keys that not all families agree on.
pub struct Keys {
    pub intermediate_size: &'static str,
    /// Of the part of a head that rope turns.
    pub head_size: &'static str,
    pub rope_base: &'static str,
    pub epsilon: &'static str,
}

impl Keys {
    pub const USUAL: Self = Self {
        intermediate_size: "intermediate_size",
        head_size: "head_dim",
        rope_base: "rope_theta",
        epsilon: "rms_norm_eps",
    };
    pub const LATENT: Self = Self { head_size: "qk_rope_head_dim", ..Self::USUAL };
}

impl Defaults {
    pub const LLAMA: Self = Self {
        vocabulary: 32_000,
        hidden_size: 4096,
        intermediate_size: 11_008,
        layers: 32,
        query_heads: 32,
        kv_heads: None,
        head_size: None,
        positions: 2048,
        rope_base: 1e4,
        rope_share: None,
        norm_offset: 0.0,
        epsilon: 1e-6,
        tied: false,
        activations: &["silu", "swish"],
        keys: Keys::USUAL,
    };
}
