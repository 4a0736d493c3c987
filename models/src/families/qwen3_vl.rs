//! Qwen3-VL and Qwen3.5, dense and with experts. Their tower has learnt positions, and in Qwen3-VL it also feeds the
//! first text layers from its middle (deepstack).

use super::blocks::tower::{DEEPEST, Naming, WIDEST, activation, expect_size, norm, text_config};
use super::blocks::{Bias, Decoder, Defaults, Grid, GridDefaults, layer_numbers};
use super::{Family, qwen2_moe, qwen2_vl, qwen3, qwen3_5, qwen3_5_moe, qwen3_moe};
use crate::json::Fields;
use crate::rope::Sections;
use crate::{
    Activation, Architecture, Block, Mlp, NormKind, Parameter, Readout, ReadoutPart, Result, Routing, Share, Table,
    TableIndex, TowerAttention, TowerStep, VideoStyle, Vision,
};

pub(super) const DENSE: Family = Family { name: "qwen3_vl", class: "Qwen3VLForConditionalGeneration", read: dense };
pub(super) const SPARSE: Family =
    Family { name: "qwen3_vl_moe", class: "Qwen3VLMoeForConditionalGeneration", read: sparse };
pub(super) const HYBRID: Family = Family { name: "qwen3_5", class: "Qwen3_5ForConditionalGeneration", read: hybrid };
pub(super) const SPARSE_HYBRID: Family =
    Family { name: "qwen3_5_moe", class: "Qwen3_5MoeForConditionalGeneration", read: sparse_hybrid };

const TEXT: &str = "model.language_model.";
const NAMING: Naming = Naming {
    tower: &["model.visual."],
    aliases: &[("visual.", "model.visual."), ("language_model.model.", TEXT), ("language_model.lm_head.", "lm_head.")],
};
const SECTIONS: Sections = Sections::Interleaved([24, 20, 20]);
const HYBRID_SECTIONS: Sections = Sections::Interleaved([11, 11, 10]);
const TOWER: GridDefaults = GridDefaults { width: ("hidden_size", 1152), patch_size: 16, ..qwen2_vl::TOWER };
const HYBRID_TOWER: GridDefaults = GridDefaults { tokens: [248_056, 248_057, 248_053, 248_054], ..TOWER };

fn dense(config: &Fields<'_>) -> Result<Architecture> {
    let (text, decoder) =
        decoder(config, &Defaults { positions: 128_000, rope_base: 5e5, ..qwen3::DEFAULTS }, SECTIONS)?;
    with_deepstack(config, qwen3::assemble(&text, &decoder, DENSE.name)?)
}

fn sparse(config: &Fields<'_>) -> Result<Architecture> {
    let defaults = Defaults { positions: 128_000, rope_base: 5e5, ..qwen2_moe::DEFAULTS };
    let (text, decoder) = decoder(config, &defaults, SECTIONS)?;
    // The reference code does not read `norm_topk_prob`.
    let routing = Routing { renormalise: true, ..qwen2_moe::routing(&text, 60, 4)? };
    with_deepstack(config, qwen3_moe::assemble(&text, &decoder, SPARSE.name, routing)?)
}

fn hybrid(config: &Fields<'_>) -> Result<Architecture> {
    let (text, decoder) = decoder(config, &qwen3_5::DEFAULTS, HYBRID_SECTIONS)?;
    without_deepstack(config, qwen3_5::assemble(&text, &decoder, HYBRID.name)?)
}

fn sparse_hybrid(config: &Fields<'_>) -> Result<Architecture> {
    let (text, decoder) = decoder(config, &qwen3_5_moe::DEFAULTS, HYBRID_SECTIONS)?;
    without_deepstack(config, qwen3_5_moe::assemble(&text, &decoder, SPARSE_HYBRID.name)?)
}

fn decoder<'a>(config: &Fields<'a>, defaults: &Defaults, sections: Sections) -> Result<(Fields<'a>, Decoder)> {
    let text = text_config(config)?;
    let mut decoder = Decoder::read(&text, defaults)?;
    decoder.body = TEXT;
    decoder.rope.share_out(&text, sections)?;
    Ok((text, decoder))
}

fn with_deepstack(config: &Fields<'_>, text: Architecture) -> Result<Architecture> {
    text.with_tower(config, &NAMING, |tower, hidden_size| {
        let taps = layer_numbers(tower, "deepstack_visual_indexes")?.unwrap_or_else(|| vec![8, 16, 24]);
        vision(&Grid::read(config, tower, hidden_size, &TOWER)?, tower, hidden_size, &taps)
    })
}

fn without_deepstack(config: &Fields<'_>, text: Architecture) -> Result<Architecture> {
    text.with_tower(config, &NAMING, |tower, hidden_size| {
        vision(&Grid::read(config, tower, hidden_size, &HYBRID_TOWER)?, tower, hidden_size, &[])
    })
}

fn vision(grid: &Grid, tower: &Fields<'_>, hidden_size: usize, taps: &[usize]) -> Result<Vision> {
    expect_size(tower, "out_hidden_size", hidden_size, "the text model's hidden size")?;
    let depth = tower.count("depth", 1..=DEEPEST)?.unwrap_or(27);
    if !taps.is_sorted_by(|a, b| a < b) || taps.last().is_some_and(|&last| last >= depth) {
        return Err(tower.refuse("deepstack_visual_indexes", format!("it must list ascending blocks below {depth}")));
    }
    let sizes = [grid.width, tower.count("intermediate_size", 1..=4 * WIDEST)?.unwrap_or(4304)];
    let activation = activation(tower, Activation::GeluTanh)?;
    let layer_norm = |name: String, size| norm(&name, NormKind::Centred, size, 1e-6);
    let merger = |part, name: &str| {
        let normalise = |size| ReadoutPart::Normalise(layer_norm(format!("{name}.norm"), size));
        let start = match part {
            0 => [normalise(grid.width), ReadoutPart::Merge],
            _ => [ReadoutPart::Merge, normalise(grid.merged_width())],
        };
        let chain = start.into_iter().chain(grid.merger(name, ["linear_fc1", "linear_fc2"])).collect();
        TowerStep::Read(Readout { part, chain })
    };

    let places = tower.count("num_position_embeddings", 1..=1 << 20)?.unwrap_or(2304);
    let rows = Parameter::matrix("model.visual.pos_embed.weight", places, grid.width);
    let index = TableIndex::Stretched { side: places.isqrt() };
    let mut steps = vec![TowerStep::Add(Table { rows, index, share: Share::All })];
    for index in 0..depth {
        let name = format!("model.visual.blocks.{index}");
        steps.push(TowerStep::from(Block {
            attention_norm: layer_norm(format!("{name}.norm1"), grid.width),
            attention: TowerAttention::fused(&name, grid.width, Bias::Present),
            mlp_norm: layer_norm(format!("{name}.norm2"), grid.width),
            mlp: Mlp::named(&name, &["linear_fc1", "linear_fc2"], sizes, activation, Bias::Present),
            gates: None,
        }));
        let tap = taps.iter().position(|&tap| tap == index);
        steps.extend(tap.map(|tap| merger(tap + 1, &format!("model.visual.deepstack_merger_list.{tap}"))));
    }
    steps.push(merger(0, "model.visual.merger"));
    let patches = grid.patches("model.visual.patch_embed.proj", Bias::Present);
    Ok(grid.assemble(patches, steps, Some(VideoStyle::Timestamped)))
}
