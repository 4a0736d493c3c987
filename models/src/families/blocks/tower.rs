//! The parts that vision towers are put together from.

use super::{Bias, stored_dtype};
use crate::architecture::Unused;
use crate::json::Fields;
use crate::{
    Activation, Architecture, Mlp, Norm, NormKind, Parameter, PatchRope, Projection, Result, RowRun, Tensor,
    TowerAttention, Vision,
};

/// Far above any published tower.
pub const WIDEST: usize = 1 << 15;
pub const DEEPEST: usize = 256;

pub fn linear(name: &str, [outputs, inputs]: [usize; 2], bias: Bias) -> Projection {
    convolution(name, &[outputs, inputs], bias)
}

/// A kernel that covers exactly one patch, so that it is a matrix with a row for each index of its first axis.
pub fn convolution(name: &str, shape: &[usize], bias: Bias) -> Projection {
    Projection {
        weight: rows_of(&format!("{name}.weight"), shape, shape[1..].iter().product()),
        bias: (bias == Bias::Present).then(|| Parameter::vector(format!("{name}.bias"), &shape[..1])),
        scale: 1.0,
    }
}

/// A tensor of any shape as rows of this width.
pub fn rows_of(name: &str, shape: &[usize], width: usize) -> Parameter {
    let run = RowRun { first: 0, rows: shape.iter().product::<usize>() / width, row_stride: width };
    Parameter::view(Tensor::new(name, shape), run, width, 1)
}

pub fn norm(name: &str, kind: NormKind, size: usize, epsilon: f32) -> Norm {
    let vector = |part: &str| Parameter::vector(format!("{name}.{part}"), &[size]);
    let bias = (kind == NormKind::Centred).then(|| vector("bias"));
    Norm { kind, size, weight: Some(vector("weight")), offset: 0.0, bias, epsilon }
}

impl TowerAttention {
    /// `attn.qkv` and `attn.proj`.
    pub(crate) fn fused(block: &str, width: usize, bias: Bias) -> Self {
        let qkv = linear(&format!("{block}.attn.qkv"), [3 * width, width], bias);
        let [query, key, value] = [0, 1, 2].map(|part| qkv.select(part * width..(part + 1) * width));
        let output = linear(&format!("{block}.attn.proj"), [width, width], bias);
        Self { query, key, value, output, is_windowed: false }
    }

    /// `self_attn.q_proj` and its like.
    pub(crate) fn separate(block: &str, width: usize, bias: Bias) -> Self {
        let [query, key, value, output] =
            ["q", "k", "v", "o"].map(|part| linear(&format!("{block}.self_attn.{part}_proj"), [width, width], bias));
        Self { query, key, value, output, is_windowed: false }
    }
}

impl Mlp {
    /// The names are those of up and down under `{block}.mlp`, then the gate's if there is one.
    pub(crate) fn named(block: &str, names: &[&str], sizes: [usize; 2], activation: Activation, bias: Bias) -> Self {
        let [width, inner] = sizes;
        let part = |name: &str, shape| linear(&format!("{block}.mlp.{name}"), shape, bias);
        let gate = names.get(2).map(|name| part(name, [inner, width]));
        Self { gate, up: part(names[0], [inner, width]), down: part(names[1], [width, inner]), activation }
    }
}

pub fn activation(config: &Fields<'_>, default: Activation) -> Result<Activation> {
    match config.text("hidden_act")? {
        None => Ok(default),
        Some("gelu" | "gelu_python") => Ok(Activation::Gelu),
        Some("gelu_pytorch_tanh" | "gelu_new" | "gelu_fast") => Ok(Activation::GeluTanh),
        Some("quick_gelu") => Ok(Activation::QuickGelu),
        Some("silu" | "swish") => Ok(Activation::Silu),
        Some(_) => Err(config.refuse("hidden_act", "a tower takes gelu, gelu_pytorch_tanh, quick_gelu or silu")),
    }
}

/// A tower's width and heads. Each pair is a key and its default.
pub fn width_and_heads(config: &Fields<'_>, width: (&str, usize), heads: (&str, usize)) -> Result<[usize; 2]> {
    for key in ["in_channels", "in_chans", "num_channels"] {
        config.count(key, 3..=3)?;
    }
    let size = config.count(width.0, 8..=WIDEST)?.unwrap_or(width.1);
    let count = config.count(heads.0, 1..=1024)?.unwrap_or(heads.1);
    if !size.is_multiple_of(4 * count) || !size.is_multiple_of(8) {
        let cure = format!("`{}` is {size}, and must be a multiple of 8 and of 4 times the {count} heads", width.0);
        return Err(config.refuse(heads.0, cure));
    }
    Ok([size, count])
}

/// A tile's side and a patch's. A tile holds whole squares of `merge` patches a side.
pub fn tile_and_patch(config: &Fields<'_>, merge: usize) -> Result<[usize; 2]> {
    let patch = config.count("patch_size", 1..=64)?.unwrap_or(14);
    let tile = config.count("image_size", 1..=4096)?.unwrap_or(448);
    if !tile.is_multiple_of(patch * merge) || tile / patch > 128 {
        let cure = format!("a tile's side must be a multiple of {} pixels, and at most 128 patches", patch * merge);
        return Err(config.refuse("image_size", cure));
    }
    Ok([tile, patch])
}

pub fn patch_rope(config: &Fields<'_>) -> Result<PatchRope> {
    let base = |place: &Fields<'_>| place.number("rope_theta", 2.0..=1e30);
    let nested = config.object("rope_parameters")?.as_ref().map(base).transpose()?.flatten();
    Ok(PatchRope { base: nested.or(base(config)?).unwrap_or(1e4) })
}

/// Refuses a size that the rest of the config contradicts.
pub fn expect_size(config: &Fields<'_>, key: &str, size: usize, what: &str) -> Result<()> {
    match config.count(key, 1..=1 << 24)? {
        Some(given) if given != size => Err(config.refuse(key, format!("it must be {size}, {what}"))),
        _ => Ok(()),
    }
}

/// `{name}_token_id` or `{name}_token_index`.
pub fn token(config: &Fields<'_>, name: &str) -> Result<Option<u32>> {
    let read = |ending: &str| config.count(&format!("{name}_token_{ending}"), 0..=1 << 22);
    Ok(read("id")?.or(read("index")?).map(|token| token as u32))
}

/// The text model's keys, which older configs have at the top.
pub fn text_config<'a>(config: &Fields<'a>) -> Result<Fields<'a>> {
    Ok(config.object("text_config")?.unwrap_or_else(|| config.clone()))
}

/// The names of a vision-language family's tensors.
pub struct Naming {
    /// What those of the tower start with.
    pub tower: &'static [&'static str],
    /// The other starts that tools give to names, each with the one that it stands for.
    pub aliases: &'static [(&'static str, &'static str)],
}

impl Architecture {
    /// Adds what `config` says around this text model. Without `vision_config` it serves text alone.
    pub(crate) fn with_tower(
        mut self,
        config: &Fields<'_>,
        naming: &Naming,
        read: impl FnOnce(&Fields<'_>, usize) -> Result<Vision>,
    ) -> Result<Self> {
        self.dtype = self.dtype.or(stored_dtype(config)?);
        self.aliases = naming.aliases;
        if config.flag("tie_word_embeddings")? == Some(true) && self.head.weight.take().is_some() {
            self.unused.push(Unused::Ending("lm_head.weight"));
        }
        if self.head_weight().rows() != self.vocabulary {
            return Err(config.refuse("tie_word_embeddings", "this family's embedding has more rows than its head"));
        }
        let Some(tower) = config.object("vision_config")? else {
            self.ignore(naming.tower);
            return Ok(self);
        };
        let vision = Vision { prefixes: naming.tower, ..read(&tower, self.hidden_size)? };
        if vision.deepstack_layers > self.layers.len() {
            let cure = format!("it has more entries than the text model's {} layers", self.layers.len());
            return Err(tower.refuse("deepstack_visual_indexes", cure));
        }
        Ok(Self { vision: Some(vision), ..self })
    }
}
