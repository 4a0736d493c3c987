//! The constant factors of models trained under maximal update parametrisation.

use crate::json::Fields;
use crate::{Architecture, FeedForward, Result};

pub struct Multipliers {
    pub embedding: f64,
    /// Of all that a layer adds to the hidden state.
    pub residual: f64,
    pub logits: f64,
}

pub fn multiplier(config: &Fields<'_>, key: &str, default: f64) -> Result<f64> {
    Ok(config.number(key, 1e-6..=1e6)?.unwrap_or(default))
}

impl Multipliers {
    pub fn apply(&self, mut model: Architecture) -> Architecture {
        let residual = self.residual as f32;
        model.embedding_scale = self.embedding as f32;
        model.head.scale = self.logits as f32;
        for layer in &mut model.layers {
            layer.mixer.output_mut().scale = residual;
            match &mut layer.feed_forward {
                FeedForward::Dense(dense) => dense.down.scale = residual,
                FeedForward::Experts(experts) => {
                    experts.routing.scale *= residual;
                    experts.shared.iter_mut().for_each(|shared| shared.down.scale = residual);
                }
            }
        }
        model
    }
}
