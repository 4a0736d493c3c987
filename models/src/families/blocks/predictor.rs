//! A head for multi-token prediction: one more layer of a family's kind, in the model's own checkpoint.

use super::Decoder;
use crate::{Draft, FeedForward, Mixer, Parameter, Projection, Wiring};

/// What a family calls the parts around the layer.
pub struct PredictorNames {
    /// Comes before the others, and before the names in the layer.
    pub prefix: String,
    pub embedding_norm: &'static str,
    pub state_norm: &'static str,
    pub projection: &'static str,
    pub final_norm: &'static str,
}

impl Decoder {
    /// `number` is the one in the names of `parts`.
    pub fn predictor(&self, number: usize, parts: (Mixer, FeedForward), names: PredictorNames) -> Box<Draft> {
        let (hidden, prefix) = (self.hidden_size, &names.prefix);
        let norm = |name| self.norm(&format!("{prefix}{name}"), hidden);
        let mut one_layer = self.clone();
        one_layer.layers = 1;
        let mut model = one_layer.assemble("multi-token prediction", |_| parts.clone());
        model.layers[0].mixer_norm = self.layer_norm(number, "input_layernorm");
        model.layers[0].feed_forward_norm = self.layer_norm(number, "post_attention_layernorm");
        model.final_norm = norm(names.final_norm);
        model.head.weight = Some(Parameter::matrix("lm_head.weight", self.vocabulary, hidden));
        let weight = Parameter::matrix(format!("{prefix}{}.weight", names.projection), hidden, 2 * hidden);
        Box::new(Draft {
            model,
            has_own_embedding: false,
            has_own_head: false,
            token_offsets: None,
            embedding_norm: norm(names.embedding_norm),
            state_norm: norm(names.state_norm),
            projection: Projection { weight, bias: None, scale: 1.0 },
            wiring: Wiring::Fused,
            prefix: Some(names.prefix),
        })
    }
}
