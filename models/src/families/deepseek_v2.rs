//! DeepSeek-V2, V2-Lite and V2.5: latent attention, and softmax routing with shared experts.

use super::Family;
use super::blocks::{Decoder, Defaults, GroupedDefaults, GroupedExperts, Keys, Latent, LatentDefaults};
use crate::json::Fields;
use crate::{Architecture, Result, Scoring};

pub(super) const FAMILY: Family = Family { name: "deepseek_v2", class: "DeepseekV2ForCausalLM", read };

pub(super) const DEFAULTS: Defaults =
    Defaults { vocabulary: 102_400, head_size: Some(64), keys: Keys::LATENT, ..Defaults::LLAMA };

pub(super) const LATENT: LatentDefaults =
    LatentDefaults { query_size: 1536, latent_size: 512, key_size: 128, value_size: Some(128) };

const EXPERTS: GroupedDefaults = GroupedDefaults {
    dense_layers: 0,
    experts: 64,
    chosen: 0,
    shared: 2,
    size: 1407,
    scoring: Scoring::Softmax,
    method: "greedy",
    groups: 1,
    kept_groups: 1,
    renormalise: false,
    scale: 1.0,
};

fn read(config: &Fields<'_>) -> Result<Architecture> {
    if config.flag("mlp_bias")?.unwrap_or(false) {
        return Err(config.refuse("mlp_bias", "biases on shared experts are not supported"));
    }
    if config.flag("use_mla")? == Some(false) {
        return Err(config.refuse("use_mla", "this family is supported only with latent attention"));
    }
    let decoder = Decoder::read(config, &DEFAULTS)?;
    let mut latent = Latent::read(config, &decoder, &LATENT)?;
    latent.interleaved = true;
    let mut experts = GroupedExperts::read(config, &EXPERTS)?;
    // The authors' code either renormalises several weights or scales them, never both.
    let routing = &mut experts.routing;
    routing.renormalise &= routing.chosen > 1;
    if routing.renormalise {
        routing.scale = 1.0;
    }
    Ok(decoder.assemble(FAMILY.name, |layer| (latent.mixer(&decoder, layer), experts.feed_forward(&decoder, layer))))
}
