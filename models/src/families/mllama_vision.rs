//! Llama 3.2 Vision's tower: plain blocks and then gated ones over all tiles, with some states on the way kept.

use super::blocks::tower::{
    DEEPEST, WIDEST, activation, convolution, expect_size, linear, norm, rows_of, tile_and_patch, token,
    width_and_heads,
};
use super::blocks::{Bias, layer_numbers};
use crate::json::{Fields, as_integer};
use crate::{
    Activation, Block, Cutting, Mlp, NormKind, Parameter, Readout, ReadoutPart, Result, Share, Table, TableIndex,
    Tower, TowerAttention, TowerStep, Vision, VisionTokens,
};

pub(super) fn read(config: &Fields<'_>, tower: &Fields<'_>, hidden_size: usize) -> Result<Vision> {
    let heads_key = if tower.get("num_attention_heads").is_some() { "num_attention_heads" } else { "attention_heads" };
    let [width, heads] = width_and_heads(tower, ("hidden_size", 1280), (heads_key, 16))?;
    let [tile, patch_size] = tile_and_patch(tower, 1)?;
    let most = tower.count("max_num_tiles", 1..=16)?.unwrap_or(4);
    let arrangements = arrangements(tower, most)?;
    let depth = tower.count("num_hidden_layers", 1..=DEEPEST)?.unwrap_or(32);
    let kept = layer_numbers(tower, "intermediate_layers_indices")?.unwrap_or_else(|| vec![3, 7, 15, 23, 30]);
    if kept.len() > DEEPEST || kept.iter().any(|&block| block >= depth) {
        return Err(tower.refuse("intermediate_layers_indices", format!("it must list blocks below {depth}")));
    }
    let kept_width = width * (1 + kept.len());
    expect_size(tower, "vision_output_dim", kept_width, "the width of the last state and the intermediate ones")?;

    let sizes = [width, tower.count("intermediate_size", 1..=4 * WIDEST)?.unwrap_or(5120)];
    let (activation, epsilon) = (activation(tower, Activation::Gelu)?, tower.number("norm_eps", 0.0..=1.0)?);
    let gate = |name: String| Parameter::vector(name, &[1]);
    let block = |name: String, is_gated: bool| {
        let norm = |part| norm(&format!("{name}.{part}"), NormKind::Centred, width, epsilon.unwrap_or(1e-5) as f32);
        TowerStep::from(Block {
            attention_norm: norm("input_layernorm"),
            attention: TowerAttention::separate(&name, width, Bias::Absent),
            mlp_norm: norm("post_attention_layernorm"),
            mlp: Mlp::named(&name, &["fc1", "fc2"], sizes, activation, Bias::Present),
            gates: is_gated.then(|| ["attn", "ffn"].map(|part| gate(format!("{name}.gate_{part}")))),
        })
    };
    let normalise = |name| TowerStep::Normalise(norm(name, NormKind::Centred, width, 1e-5));
    let add = |name: &str, shape: &[usize], index, share| {
        TowerStep::Add(Table { rows: rows_of(&format!("vision_model.{name}"), shape, width), index, share })
    };
    let (ids, places) = (arrangements.len() + 1, (tile / patch_size).pow(2) + 1);
    let by_tile = |name: &str, with_class| {
        let share = Share::Gate(gate(format!("vision_model.{name}.gate")));
        add(&format!("{name}.embedding.weight"), &[ids, most * width], TableIndex::Tile { with_class }, share)
    };
    let balance = gate("vision_model.gated_positional_embedding.gate".into());
    let (tiled, plain) = (Share::Gate(balance.clone()), Share::Rest(balance));

    let mut steps = vec![
        by_tile("pre_tile_positional_embedding", false),
        add("class_embedding", &[width], TableIndex::Class, Share::All),
        add("gated_positional_embedding.embedding", &[places, width], TableIndex::Place, plain),
        add(
            "gated_positional_embedding.tile_embedding.weight",
            &[ids, most * places * width],
            TableIndex::TilePlace,
            tiled,
        ),
        normalise("vision_model.layernorm_pre"),
        TowerStep::Pad,
    ];
    for index in 0..depth {
        steps.push(block(format!("vision_model.transformer.layers.{index}"), false));
        let columns = (0..kept.len()).filter(|&column| kept[column] == index);
        steps.extend(columns.map(|column| TowerStep::Keep { first: width + column, step: kept.len() }));
    }
    steps.extend([normalise("vision_model.layernorm_post"), by_tile("post_tile_positional_embedding", true)]);
    let global = 0..tower.count("num_global_layers", 0..=DEEPEST)?.unwrap_or(8);
    steps.extend(global.map(|index| block(format!("vision_model.global_transformer.layers.{index}"), true)));
    let projector = linear("multi_modal_projector", [hidden_size, kept_width], Bias::Present);
    let readout = Readout { part: 0, chain: vec![ReadoutPart::Project(projector)] };
    steps.extend([TowerStep::Keep { first: 0, step: 1 }, TowerStep::Read(readout)]);

    let patches = convolution("vision_model.patch_embedding", &[width, 3, patch_size, patch_size], Bias::Absent);
    Ok(Vision {
        tokens: VisionTokens { image: token(config, "image")?.unwrap_or(128_256), video: None, start: None, end: None },
        patch_size,
        merge_size: 1,
        temporal_patch_size: 1,
        cutting: Cutting::Canvas { size: tile, most, arrangements },
        video: None,
        rounds_pixels: false,
        hidden_size,
        deepstack_layers: 0,
        tower: Tower { width, heads, patches, rope: None, steps, kept_width },
        prefixes: &[],
    })
}

fn arrangements(tower: &Fields<'_>, most: usize) -> Result<Vec<[usize; 2]>> {
    let side = |value| usize::try_from(as_integer(value)?).ok().filter(|side| (1..=most).contains(side));
    let listed =
        tower.list("supported_aspect_ratios", &format!("pairs of sides with at most {most} tiles"), |pair| {
            let [rows, columns] = pair.as_array()?.as_slice() else { return None };
            Some([side(rows)?, side(columns)?]).filter(|[rows, columns]| rows * columns <= most)
        })?;
    let all = || (1..=most).flat_map(|rows| (1..=most / rows).map(move |columns| [rows, columns])).collect();
    Ok(listed.unwrap_or_else(all))
}
