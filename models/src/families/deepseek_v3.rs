//! DeepSeek-V3 and R1: DeepSeek-V2 with sigmoid routing and a correction bias.

use super::blocks::{Decoder, Defaults, GroupedDefaults, GroupedExperts, Latent, PredictorNames};
use super::{Family, deepseek_v2};
use crate::architecture::Unused;
use crate::json::Fields;
use crate::{Architecture, Result, Scoring};

pub(super) const FAMILY: Family = Family { name: "deepseek_v3", class: "DeepseekV3ForCausalLM", read };

const DEFAULTS: Defaults = Defaults {
    vocabulary: 129_280,
    hidden_size: 7168,
    intermediate_size: 18_432,
    layers: 61,
    query_heads: 128,
    positions: 4096,
    ..deepseek_v2::DEFAULTS
};

pub(super) const EXPERTS: GroupedDefaults = GroupedDefaults {
    dense_layers: 3,
    experts: 256,
    chosen: 8,
    shared: 1,
    size: 2048,
    scoring: Scoring::Sigmoid,
    method: "noaux_tc",
    groups: 8,
    kept_groups: 4,
    renormalise: true,
    scale: 2.5,
};

fn read(config: &Fields<'_>) -> Result<Architecture> {
    let decoder = Decoder::read(config, &DEFAULTS)?;
    let mut latent = Latent::read(config, &decoder, &deepseek_v2::LATENT)?;
    latent.interleaved = config.flag("rope_interleave")?.unwrap_or(true);
    let experts = GroupedExperts::read(config, &EXPERTS)?;
    let parts = |layer| (latent.mixer(&decoder, layer), experts.feed_forward(&decoder, layer));
    let mut model = decoder.assemble(FAMILY.name, parts);
    // The layers for multi-token prediction are numbered after the model's own.
    let extra =
        config.count("num_nextn_predict_layers", 0..=64)?.or(config.count("num_mtp_layers", 0..=64)?).unwrap_or(1);
    model.unused.extend((0..extra).map(|extra| Unused::Starting(decoder.name(decoder.layers + extra, ""))));
    if extra > 0 {
        let names = PredictorNames {
            prefix: decoder.name(decoder.layers, ""),
            embedding_norm: "enorm",
            state_norm: "hnorm",
            projection: "eh_proj",
            final_norm: "shared_head.norm",
        };
        let mut predictor = decoder.predictor(decoder.layers, parts(decoder.layers), names);
        // These are copies of the model's tables.
        for table in ["embed_tokens.", "shared_head.head."] {
            predictor.model.ignore(&[&decoder.name(decoder.layers, table)]);
        }
        model.predictor = Some(predictor);
    }
    Ok(model)
}
