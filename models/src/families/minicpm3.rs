//! MiniCPM3: MiniCPM with latent attention.

use super::blocks::{Bias, Decoder, Defaults, Keys, Latent, LatentDefaults};
use super::{Family, minicpm};
use crate::json::Fields;
use crate::{Architecture, Result};

pub(super) const FAMILY: Family = Family { name: "minicpm3", class: "MiniCPM3ForCausalLM", read };

const DEFAULTS: Defaults = Defaults {
    vocabulary: 73_448,
    hidden_size: 2560,
    intermediate_size: 6400,
    layers: 62,
    query_heads: 40,
    head_size: Some(32),
    positions: 32_768,
    epsilon: 1e-5,
    keys: Keys::LATENT,
    ..minicpm::DEFAULTS
};

const LATENT: LatentDefaults = LatentDefaults { query_size: 768, latent_size: 256, key_size: 64, value_size: None };

fn read(config: &Fields<'_>) -> Result<Architecture> {
    let decoder = Decoder::read(config, &DEFAULTS)?;
    let latent = Latent::read(config, &decoder, &LATENT)?;
    let bias = Bias::read(config, "mlp_bias")?;
    let model = decoder.assemble(FAMILY.name, |layer| (latent.mixer(&decoder, layer), decoder.dense(layer, bias)));
    Ok(minicpm::multipliers(config, &decoder, [12.0, 1.4, 256.0])?.apply(model))
}
