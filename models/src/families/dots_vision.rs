//! dots.ocr and dots.vlm: one tower, before Qwen2 or DeepSeek-V3. Positions in the text are plain.

use super::blocks::tower::{DEEPEST, Naming, WIDEST, convolution, expect_size, norm};
use super::blocks::{Bias, Decoder, Grid, GridDefaults};
use super::{Family, deepseek_v3, qwen2, qwen2_vl};
use crate::json::Fields;
use crate::{Activation, Architecture, Block, Mlp, NormKind, Result, TowerAttention, TowerStep, Vision, VisionTokens};

pub(super) const OCR: Family = Family { name: "dots_ocr", class: "DotsOCRForCausalLM", read: ocr };
pub(super) const VLM: Family = Family { name: "dots_vlm", class: "DotsVLMForCausalLM", read: vlm };

const NAMING: Naming = Naming { tower: &["vision_tower."], aliases: &[] };
const TOWER: GridDefaults = GridDefaults {
    width: ("embed_dim", 1536),
    heads: ("num_attention_heads", 12),
    patch_size: 14,
    temporal_patch_size: 1,
    tokens: [151_665, 151_656, 0, 0],
};
const VLM_TOWER: GridDefaults = GridDefaults { tokens: [128_815, 128_836, 0, 0], ..TOWER };

fn ocr(config: &Fields<'_>) -> Result<Architecture> {
    let text = qwen2::assemble(config, &Decoder::read(config, &qwen2::DEFAULTS)?, OCR.name)?;
    text.with_tower(config, &NAMING, |tower, hidden_size| vision(config, tower, hidden_size, &TOWER))
}

fn vlm(config: &Fields<'_>) -> Result<Architecture> {
    let text = Architecture { family: VLM.name, ..(deepseek_v3::FAMILY.read)(config)? };
    text.with_tower(config, &NAMING, |tower, hidden_size| vision(config, tower, hidden_size, &VLM_TOWER))
}

fn vision(config: &Fields<'_>, tower: &Fields<'_>, hidden_size: usize, defaults: &GridDefaults) -> Result<Vision> {
    let mut grid = Grid::read(config, tower, hidden_size, defaults)?;
    grid.tokens = VisionTokens { video: None, start: None, end: None, ..grid.tokens };
    expect_size(tower, "hidden_size", hidden_size, "the text model's hidden size")?;
    expect_size(tower, "temporal_patch_size", 1, "as this tower takes single pictures")?;
    if tower.flag("is_causal")? == Some(true) {
        return Err(tower.refuse("is_causal", "a tower's patches must all see each other"));
    }
    let sizes = [grid.width, tower.count("intermediate_size", 1..=4 * WIDEST)?.unwrap_or(4224)];
    let (bias, epsilon) = (Bias::read(tower, "use_bias")?, tower.number("rms_norm_eps", 0.0..=1.0)?.unwrap_or(1e-5));
    let norm = |name: &str| norm(&format!("vision_tower.{name}"), NormKind::Rms, grid.width, epsilon as f32);

    let mut steps = vec![TowerStep::Normalise(norm("patch_embed.patchifier.norm"))];
    for index in 0..tower.count("num_hidden_layers", 1..=DEEPEST)?.unwrap_or(42) {
        let name = format!("vision_tower.blocks.{index}");
        steps.push(TowerStep::from(Block {
            attention_norm: norm(&format!("blocks.{index}.norm1")),
            attention: TowerAttention::fused(&name, grid.width, bias),
            mlp_norm: norm(&format!("blocks.{index}.norm2")),
            mlp: Mlp::named(&name, &["fc3", "fc2", "fc1"], sizes, Activation::Silu, bias),
            gates: None,
        }));
    }
    steps.extend(tower.flag("post_norm")?.unwrap_or(true).then(|| TowerStep::Normalise(norm("post_trunk_norm"))));
    steps.push(qwen2_vl::merger(&grid, "vision_tower.merger", NormKind::Centred));
    let kernel = [grid.width, 3, grid.patch_size, grid.patch_size];
    let patches = convolution("vision_tower.patch_embed.patchifier.proj", &kernel, Bias::Present);
    Ok(grid.assemble(patches, steps, None))
}
