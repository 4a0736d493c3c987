//! Qwen2-VL: Qwen2 with rope over time, height and width, behind a tower that takes frames of any size.

use super::blocks::tower::{DEEPEST, Naming, activation, expect_size, norm, text_config};
use super::blocks::{Bias, Decoder, Defaults, Grid, GridDefaults};
use super::{Family, qwen2};
use crate::json::Fields;
use crate::rope::Sections;
use crate::{
    Activation, Architecture, Block, Mlp, NormKind, Readout, ReadoutPart, Result, TowerAttention, TowerStep,
    VideoStyle, Vision,
};

pub(super) const FAMILY: Family = Family { name: "qwen2_vl", class: "Qwen2VLForConditionalGeneration", read };

const DEFAULTS: Defaults = Defaults {
    vocabulary: 152_064,
    hidden_size: 8192,
    intermediate_size: 29_568,
    layers: 80,
    query_heads: 64,
    kv_heads: Some(8),
    rope_base: 1e6,
    epsilon: 1e-5,
    ..qwen2::DEFAULTS
};

pub(super) const TOWER: GridDefaults = GridDefaults {
    width: ("embed_dim", 1280),
    heads: ("num_heads", 16),
    patch_size: 14,
    temporal_patch_size: 2,
    tokens: [151_655, 151_656, 151_652, 151_653],
};

pub(super) const NAMING: Naming =
    Naming { tower: &["visual."], aliases: &[("model.language_model.", "model."), ("model.visual.", "visual.")] };

fn read(config: &Fields<'_>) -> Result<Architecture> {
    text(config, FAMILY.name)?.with_tower(config, &NAMING, |tower, hidden_size| vision(config, tower, hidden_size))
}

pub(super) fn text(config: &Fields<'_>, family: &'static str) -> Result<Architecture> {
    let text = text_config(config)?;
    let mut decoder = Decoder::read(&text, &DEFAULTS)?;
    decoder.rope.share_out(&text, Sections::Consecutive([16, 24, 24]))?;
    qwen2::assemble(&text, &decoder, family)
}

fn vision(config: &Fields<'_>, tower: &Fields<'_>, hidden_size: usize) -> Result<Vision> {
    let grid = Grid::read(config, tower, hidden_size, &TOWER)?;
    expect_size(tower, "hidden_size", hidden_size, "the text model's hidden size")?;
    let inner = (grid.width as f64 * tower.number("mlp_ratio", 0.125..=64.0)?.unwrap_or(4.0)) as usize;
    let activation = activation(tower, Activation::QuickGelu)?;
    let block = |index| {
        let name = format!("visual.blocks.{index}");
        let norm = |part: &str| norm(&format!("{name}.{part}"), NormKind::Centred, grid.width, 1e-6);
        TowerStep::from(Block {
            attention_norm: norm("norm1"),
            attention: TowerAttention::fused(&name, grid.width, Bias::Present),
            mlp_norm: norm("norm2"),
            mlp: Mlp::named(&name, &["fc1", "fc2"], [grid.width, inner], activation, Bias::Present),
            gates: None,
        })
    };
    let blocks = (0..tower.count("depth", 1..=DEEPEST)?.unwrap_or(32)).map(block);
    let steps = blocks.chain([merger(&grid, "visual.merger", NormKind::Centred)]).collect();
    let video = VideoStyle::Run { positions_per_second: None };
    Ok(grid.assemble(grid.patches("visual.patch_embed.proj", Bias::Absent), steps, Some(video)))
}

pub(super) fn merger(grid: &Grid, name: &str, kind: NormKind) -> TowerStep {
    let start = [ReadoutPart::Normalise(norm(&format!("{name}.ln_q"), kind, grid.width, 1e-6)), ReadoutPart::Merge];
    TowerStep::Read(Readout {
        part: 0,
        chain: start.into_iter().chain(grid.merger(name, ["mlp.0", "mlp.2"])).collect(),
    })
}
