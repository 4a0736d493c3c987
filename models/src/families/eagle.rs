//! EAGLE drafts, built like Llama or Qwen2, and EAGLE-3 drafts, which read three of the target's layers.

use super::blocks::{Bias, Decoder, Defaults, layer_numbers};
use super::qwen2;
use crate::architecture::Unused;
use crate::json::Fields;
use crate::{Architecture, Draft, Mixer, Norm, NormKind, Parameter, Projection, Result, Tensor, Wiring};

/// Published drafts have one layer, or seldom two. The first releases' configs are otherwise a whole model's.
const MOST_LAYERS: usize = 4;
const TAPS: &str = "eagle_aux_hidden_state_layer_ids";

pub(crate) fn read(outer: &Fields<'_>, target: &Architecture) -> Result<Draft> {
    // The `speculators` library nests the layer's config.
    let config = &outer.object("transformer_layer_config")?.unwrap_or_else(|| outer.clone());
    let (defaults, [qkv_bias, output_bias]) = match config.text("model_type")? {
        Some("llama") => (&Defaults::LLAMA, [Bias::read(config, "attention_bias")?; 2]),
        Some("qwen2") => (&qwen2::DEFAULTS, [Bias::when(config.flag("qkv_bias")?.unwrap_or(true)), Bias::Absent]),
        _ => return Err(config.refuse("model_type", "a draft must be an EAGLE or EAGLE-3 of type llama or qwen2")),
    };
    let mut decoder = Decoder::read(config, defaults)?;
    let classes = outer.list("architectures", "class names", |name| name.as_str())?.unwrap_or_default();
    let head_rows = outer.count("draft_vocab_size", 1..=decoder.vocabulary)?;
    let is_third = head_rows.is_some() || classes.iter().any(|name| name.to_lowercase().contains("eagle3"));
    check_fit(config, &decoder, target, if is_third { 1 } else { MOST_LAYERS })?;

    decoder.body = "";
    let (hidden, mlp_bias) = (decoder.hidden_size, Bias::read(config, "mlp_bias")?);
    let mut model = decoder.assemble(if is_third { "EAGLE-3" } else { "EAGLE" }, |layer| {
        (decoder.attention(layer, qkv_bias, output_bias).into(), decoder.dense(layer, mlp_bias))
    });
    model.vocabulary = head_rows.unwrap_or(decoder.vocabulary);
    model.head.weight = Some(Parameter::matrix("lm_head.weight", model.vocabulary, hidden));
    model.unused.retain(|unused| *unused != Unused::Ending("lm_head.weight"));
    let no_norm = Norm { kind: NormKind::Identity, ..decoder.weightless_norm(hidden) };
    let input_norm = std::mem::replace(&mut model.layers[0].mixer_norm, no_norm.clone());
    let projection = |states: usize| Projection {
        weight: Parameter::matrix("fc.weight", hidden, states * hidden),
        bias: None,
        scale: 1.0,
    };
    let mut draft = Draft {
        model,
        has_own_embedding: !is_third,
        has_own_head: is_third,
        token_offsets: None,
        embedding_norm: no_norm.clone(),
        state_norm: no_norm.clone(),
        projection: projection(2),
        wiring: Wiring::Fused,
        prefix: None,
    };
    if !is_third {
        draft.model.final_norm = no_norm;
        draft.model.ignore(&["layers.0.input_layernorm.", "norm."]);
        return Ok(draft);
    }

    if let Mixer::Attention(attention) = &mut draft.model.layers[0].mixer {
        for Projection { weight, .. } in [&mut attention.query, &mut attention.key, &mut attention.value] {
            *weight = Parameter::matrix(weight.tensor.name.clone(), weight.rows(), 2 * hidden);
        }
    }
    let (layers, rows) = (taps(outer, target.layers.len())?, draft.model.vocabulary);
    let is_reduced = rows < decoder.vocabulary;
    draft.model.ignore(if is_reduced { &["t2d"] } else { &["t2d", "d2t"] });
    Ok(Draft {
        token_offsets: is_reduced.then(|| Tensor::new("d2t", &[rows])),
        embedding_norm: input_norm,
        state_norm: decoder.layer_norm(0, "hidden_norm"),
        projection: projection(layers.len()),
        wiring: Wiring::Tapped { layers, adds_to_normed: outer.flag("norm_before_residual")?.unwrap_or(false) },
        ..draft
    })
}

fn check_fit(config: &Fields<'_>, decoder: &Decoder, target: &Architecture, most_layers: usize) -> Result<()> {
    if decoder.layers > most_layers {
        let cure = format!("such a draft has at most {most_layers}; name an EAGLE or EAGLE-3 draft, not a whole model");
        return Err(config.refuse("num_hidden_layers", cure));
    }
    let sizes = [
        ("hidden_size", decoder.hidden_size, target.hidden_size),
        ("vocab_size", decoder.vocabulary, target.vocabulary),
    ];
    match sizes.into_iter().find(|(_, own, wanted)| own != wanted) {
        Some((key, _, wanted)) => {
            Err(config.refuse(key, format!("the model has {wanted}; name a draft that was made for this model")))
        }
        None => Ok(()),
    }
}

fn taps(config: &Fields<'_>, layers: usize) -> Result<Vec<usize>> {
    // Under `eagle_config` they are the layers whose outputs are read.
    let outputs = config.object("eagle_config")?.map(|nested| layer_numbers(&nested, TAPS)).transpose()?.flatten();
    let after = outputs.map(|outputs| outputs.into_iter().map(|layer| layer + 1).collect());
    let taps = layer_numbers(config, TAPS)?.or(after).unwrap_or_else(|| vec![2, layers / 2, layers.saturating_sub(3)]);
    if !(1..=8).contains(&taps.len()) || taps.iter().any(|&layer| layer >= layers) {
        let cure = format!("the draft would read the inputs of layers {taps:?}, and the model has {layers} layers");
        return Err(config.refuse(TAPS, cure));
    }
    Ok(taps)
}
