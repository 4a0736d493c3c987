//! The projections of a model that an adapter may change.

use std::collections::HashMap;

use crate::{Architecture, Checkpoint, FeedForward, Layer, Mixer, Projection, Result};

/// A model, as its adapters see it.
pub struct AdapterTargets {
    model: Architecture,
    /// By the name of their tensor.
    shapes: HashMap<String, Vec<usize>>,
    /// A GGUF file stores rows in another order than the model that an adapter was trained on.
    pub(super) is_converted: bool,
}

impl Checkpoint {
    pub fn adapter_targets(&self) -> Result<AdapterTargets> {
        let model = self.architecture()?;
        let tensors = model.layers.iter().flat_map(adaptable).map(|projection| projection.weight.tensor.clone());
        let shapes = tensors.map(|tensor| (tensor.name, tensor.shape)).collect();
        Ok(AdapterTargets { model, shapes, is_converted: self.gguf_file.is_some() })
    }
}

impl AdapterTargets {
    /// The name and the shape of a module's weight, or why it cannot be adapted.
    pub(super) fn find(&self, module: &str) -> Result<(String, &[usize]), String> {
        let name = self.model.own_name(&format!("{module}.weight"));
        if let Some(shape) = self.shapes.get(&name) {
            return Ok((name, shape));
        }
        let model = &self.model;
        let mut tower = model.vision.iter().flat_map(|vision| vision.tower.parameters());
        let part = if name == model.embedding.tensor.name {
            "the embedding"
        } else if name == model.head_weight().tensor.name || module.ends_with("lm_head") {
            "the head"
        } else if tower.any(|parameter| parameter.tensor.name == name) {
            "the vision tower"
        } else if model.experts().is_some() && module.contains("expert") {
            "a routed or shared expert"
        } else if model.tensors().iter().any(|tensor| tensor.name == name) {
            "a router, a latent's expansion, cross-attention's keys and values, or anything but a projection"
        } else {
            return Err(format!("this {} model has no such module; use the adapter's own base model", model.family));
        };
        Err(format!("adapting {part} is not supported; train without it, or merge the adapter into its model"))
    }
}

fn adaptable(layer: &Layer) -> Vec<&Projection> {
    let mut projections = match &layer.mixer {
        Mixer::Attention(it) if layer.is_cross() => vec![&it.query, &it.output],
        Mixer::Attention(it) => [&it.query, &it.key, &it.value, &it.output].into_iter().chain(&it.gate).collect(),
        Mixer::Latent(it) => {
            let compression = it.query_compression.as_ref().map(|compression| &compression.down);
            [&it.query, &it.compress, &it.output].into_iter().chain(compression).collect()
        }
        Mixer::Delta(it) => vec![&it.query, &it.key, &it.value, &it.gate, &it.strength, &it.step, &it.output],
    };
    if let FeedForward::Dense(dense) = &layer.feed_forward {
        projections.extend([&dense.gate, &dense.up, &dense.down]);
    }
    projections
}
