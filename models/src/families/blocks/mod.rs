//! The parts that families are put together from, with their usual config keys and tensor names.

mod attention;
mod decoder;
mod defaults;
mod delta;
mod experts;
mod grid;
mod grouped;
mod latent;
mod multipliers;
mod predictor;
pub(super) mod tower;

pub(super) use attention::{interleave_rope, layer_reaches, layers_of_kind, pairs_to_halves, sliding_window};
pub(super) use decoder::{Bias, Decoder, stored_dtype};
pub(super) use defaults::{Defaults, Keys};
pub(super) use delta::Delta;
pub(super) use experts::{expert_size, layer_numbers, softmax_routing};
pub(super) use grid::{Grid, GridDefaults};
pub(super) use grouped::{GroupedDefaults, GroupedExperts};
pub(super) use latent::{Latent, LatentDefaults};
pub(super) use multipliers::{Multipliers, multiplier};
pub(super) use predictor::PredictorNames;
