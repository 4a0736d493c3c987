//! Qwen2.5-VL: Qwen2-VL with RMS norms, a gated MLP and windows in its tower, and a video's positions in seconds.

use super::blocks::tower::{DEEPEST, WIDEST, activation, expect_size, norm};
use super::blocks::{Bias, Grid, GridDefaults, layer_numbers};
use super::{Family, qwen2_vl};
use crate::json::Fields;
use crate::{
    Activation, Architecture, Block, Cutting, Mlp, NormKind, Result, TowerAttention, TowerStep, VideoStyle, Vision,
};

pub(super) const FAMILY: Family = Family { name: "qwen2_5_vl", class: "Qwen2_5_VLForConditionalGeneration", read };

const TOWER: GridDefaults = GridDefaults { width: ("hidden_size", 3584), ..qwen2_vl::TOWER };

fn read(config: &Fields<'_>) -> Result<Architecture> {
    let text = qwen2_vl::text(config, FAMILY.name)?;
    text.with_tower(config, &qwen2_vl::NAMING, |tower, hidden_size| vision(config, tower, hidden_size))
}

fn vision(config: &Fields<'_>, tower: &Fields<'_>, hidden_size: usize) -> Result<Vision> {
    let grid = Grid::read(config, tower, hidden_size, &TOWER)?;
    expect_size(tower, "out_hidden_size", hidden_size, "the text model's hidden size")?;
    let sizes = [grid.width, tower.count("intermediate_size", 1..=4 * WIDEST)?.unwrap_or(3420)];
    let activation = activation(tower, Activation::Silu)?;
    let full = layer_numbers(tower, "fullatt_block_indexes")?.unwrap_or_else(|| vec![7, 15, 23, 31]);
    let block = |index| {
        let name = format!("visual.blocks.{index}");
        let norm = |part: &str| norm(&format!("{name}.{part}"), NormKind::Rms, grid.width, 1e-6);
        let attention = TowerAttention::fused(&name, grid.width, Bias::Present);
        TowerStep::from(Block {
            attention_norm: norm("norm1"),
            attention: TowerAttention { is_windowed: !full.contains(&index), ..attention },
            mlp_norm: norm("norm2"),
            mlp: Mlp::named(&name, &["up_proj", "down_proj", "gate_proj"], sizes, activation, Bias::Present),
            gates: None,
        })
    };
    let blocks = (0..tower.count("depth", 1..=DEEPEST)?.unwrap_or(32)).map(block);
    let steps = blocks.chain([qwen2_vl::merger(&grid, "visual.merger", NormKind::Rms)]).collect();

    let cell = grid.patch_size * grid.merge_size;
    let window = tower.count("window_size", cell..=1 << 20)?.unwrap_or(112).max(cell) / cell;
    let rate = tower.number("tokens_per_second", 0.0..=1e3)?.unwrap_or(4.0) as f32;
    let video = VideoStyle::Run { positions_per_second: Some(rate) };
    let vision = grid.assemble(grid.patches("visual.patch_embed.proj", Bias::Absent), steps, Some(video));
    Ok(Vision { cutting: Cutting::Grid { window: Some(window) }, ..vision })
}
