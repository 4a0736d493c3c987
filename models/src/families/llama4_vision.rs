//! Llama 4 with its tower, which takes each tile by itself.

use super::blocks::tower::{
    DEEPEST, Naming, WIDEST, expect_size, linear, norm, patch_rope, rows_of, tile_and_patch, token, width_and_heads,
};
use super::blocks::{Bias, pairs_to_halves};
use super::{Family, llama4};
use crate::json::Fields;
use crate::{
    Activation, Architecture, Block, Cutting, Mlp, NormKind, Readout, ReadoutPart, Result, Share, Table, TableIndex,
    Tower, TowerAttention, TowerStep, Vision, VisionTokens,
};

pub(super) const FAMILY: Family = Family { name: "llama4", class: "Llama4ForConditionalGeneration", read };

pub(super) const NAMING: Naming = Naming {
    tower: &["vision_model.", "multi_modal_projector."],
    aliases: &[
        ("model.language_model.", "language_model.model."),
        ("lm_head.", "language_model.lm_head."),
        ("model.vision_model.", "vision_model."),
        ("model.multi_modal_projector.", "multi_modal_projector."),
    ],
};

fn read(config: &Fields<'_>) -> Result<Architecture> {
    let text =
        config.object("text_config")?.ok_or_else(|| config.refuse("text_config", "it must describe the text model"))?;
    let text = llama4::read_under(&text, FAMILY.name, "language_model.")?;
    text.with_tower(config, &NAMING, |tower, hidden_size| vision(config, tower, hidden_size))
}

fn vision(config: &Fields<'_>, tower: &Fields<'_>, hidden_size: usize) -> Result<Vision> {
    let [width, heads] = width_and_heads(tower, ("hidden_size", 768), ("num_attention_heads", 16))?;
    let merge_size = tower.number("pixel_shuffle_ratio", 0.125..=1.0)?.unwrap_or(0.5).recip().round() as usize;
    let [tile, patch_size] = tile_and_patch(tower, merge_size)?;
    let inner = width * merge_size.pow(2);
    expect_size(tower, "intermediate_size", inner, "the width after the pixel shuffle")?;
    let adapted = tower.count("projector_input_dim", 1..=WIDEST)?.unwrap_or(4096);
    for key in ["projector_output_dim", "vision_output_dim"] {
        expect_size(tower, key, adapted, "like `projector_input_dim`")?;
    }
    let norm = |name: &str| norm(&format!("vision_model.{name}"), NormKind::Centred, width, 1e-5);
    let table = |name, shape: &[usize], index| {
        TowerStep::Add(Table { rows: rows_of(name, shape, width), index, share: Share::All })
    };

    let mut steps = vec![
        table("vision_model.class_embedding", &[width], TableIndex::Class),
        table("vision_model.positional_embedding_vlm", &[(tile / patch_size).pow(2) + 1, width], TableIndex::Place),
        TowerStep::Normalise(norm("layernorm_pre")),
    ];
    for index in 0..tower.count("num_hidden_layers", 1..=DEEPEST)?.unwrap_or(34) {
        let name = format!("vision_model.model.layers.{index}");
        let attention = TowerAttention::separate(&name, width, Bias::Present);
        let [query, key] = [&attention.query, &attention.key].map(|part| pairs_to_halves(part, 0, width / heads));
        steps.push(TowerStep::from(Block {
            attention_norm: norm(&format!("model.layers.{index}.input_layernorm")),
            attention: TowerAttention { query, key, ..attention },
            mlp_norm: norm(&format!("model.layers.{index}.post_attention_layernorm")),
            mlp: Mlp::named(&name, &["fc1", "fc2"], [width, inner], Activation::Gelu, Bias::Present),
            gates: None,
        }));
    }
    let project = |name, shape| ReadoutPart::Project(linear(name, shape, Bias::Absent));
    let chain = vec![
        ReadoutPart::Normalise(norm("layernorm_post")),
        ReadoutPart::Merge,
        project("vision_model.vision_adapter.mlp.fc1", [adapted, inner]),
        ReadoutPart::Activate(Activation::Gelu),
        project("vision_model.vision_adapter.mlp.fc2", [adapted, adapted]),
        ReadoutPart::Activate(Activation::Gelu),
        project("multi_modal_projector.linear_1", [hidden_size, adapted]),
    ];
    steps.push(TowerStep::Read(Readout { part: 0, chain }));

    let patches = linear("vision_model.patch_embedding.linear", [width, 3 * patch_size.pow(2)], Bias::Absent);
    Ok(Vision {
        tokens: VisionTokens {
            image: token(config, "image")?.unwrap_or(200_092),
            video: None,
            start: token(config, "boi")?.or(Some(200_080)),
            end: token(config, "eoi")?.or(Some(200_081)),
        },
        patch_size,
        merge_size,
        temporal_patch_size: 1,
        cutting: Cutting::Tiles { size: tile },
        video: None,
        rounds_pixels: true,
        hidden_size,
        deepstack_layers: 0,
        tower: Tower { width, heads, patches, rope: Some(patch_rope(tower)?), steps, kept_width: 0 },
        prefixes: &[],
    })
}
