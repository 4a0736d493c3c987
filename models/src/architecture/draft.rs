//! A small model that guesses its target's next tokens from the target's hidden states.

use super::{Architecture, Norm, Parameter, Projection, Tensor};
use crate::{Error, Result};

/// Its row `i` reads token `i + 1` and a state: what the target made of token `i`, or else its own row `i - 1`.
#[derive(Clone, Debug, PartialEq)]
pub struct Draft {
    /// Its layers, its rope and the norm before its head. The tables are the target's unless it has its own.
    pub model: Architecture,
    pub has_own_embedding: bool,
    pub has_own_head: bool,
    /// A row of its head stands for the target's token whose id is the row's number plus its offset.
    pub token_offsets: Option<Tensor>,
    /// The normed embedding and the normed state lie side by side, in this order.
    pub embedding_norm: Norm,
    pub state_norm: Norm,
    pub projection: Projection,
    pub wiring: Wiring,
    /// What its tensors' names start with, where they lie in the target's checkpoint.
    pub(crate) prefix: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wiring {
    /// A state is a hidden state after the final norm. The projection makes the first layer's input of the pair.
    Fused,
    /// The projection makes the target's state of the inputs of these of its layers; the draft's own is its hidden
    /// state before the final norm. Attention reads the pair, and adds to the state or to the normed state.
    Tapped { layers: Vec<usize>, adds_to_normed: bool },
}

impl Architecture {
    /// With the head for multi-token prediction that its checkpoint holds as its draft.
    pub fn predicting(mut self) -> Result<Self> {
        let draft = self.predictor.take().ok_or_else(|| {
            Error::Layout(format!(
                "--speculative mtp cannot work: this {} checkpoint has no head for multi-token prediction; name an \
                 EAGLE draft that was made for it, or give ngram",
                self.family
            ))
        })?;
        self.with_draft(*draft)
    }

    pub(crate) fn with_draft(self, draft: Draft) -> Result<Self> {
        if !self.hidden_size.is_multiple_of(8) {
            let size = self.hidden_size;
            return Err(Error::Layout(format!("a draft needs a hidden size that 8 divides, not {size}; give ngram")));
        }
        Ok(Self { draft: Some(Box::new(draft)), ..self })
    }

    /// The layers whose inputs its draft reads.
    pub fn taps(&self) -> &[usize] {
        match self.draft.as_ref().map(|draft| &draft.wiring) {
            Some(Wiring::Tapped { layers, .. }) => layers,
            _ => &[],
        }
    }
}

impl Draft {
    /// Its name for a stored tensor. None for one that is not its own, or that it has no use for.
    pub fn own_name(&self, stored: &str) -> Option<String> {
        let name = match &self.prefix {
            Some(prefix) => stored.starts_with(prefix).then(|| stored.to_owned())?,
            None => stored.strip_prefix("model.").unwrap_or(stored).replace("midlayer.", "layers.0."),
        };
        (!self.model.is_ignorable(&name)).then_some(name)
    }

    /// Follows a checkpoint in what configs do not say: which tables and biases it has, and how it stores experts.
    #[must_use]
    pub fn stored_as(mut self, holds: impl Fn(&Tensor) -> bool) -> Self {
        if self.prefix.is_none() {
            self.has_own_embedding = holds(&self.model.embedding.tensor);
            self.has_own_head = self.token_offsets.is_some() || holds(&self.model.head_weight().tensor);
            let bias = Parameter::vector("fc.bias", &[self.model.hidden_size]);
            self.projection.bias = holds(&bias.tensor).then_some(bias);
        }
        Self { model: self.model.stored_as(holds), ..self }
    }

    /// All that hold weights. The projection, which tells a draft from any other model, comes first.
    pub fn tensors(&self) -> Vec<Tensor> {
        let is_borrowed = |tensor: &Tensor| {
            (!self.has_own_embedding && *tensor == self.model.embedding.tensor)
                || (!self.has_own_head && *tensor == self.model.head_weight().tensor)
        };
        let joint = self.projection.parameters().chain(self.embedding_norm.parameters());
        let joint = joint.chain(self.state_norm.parameters()).map(|parameter| parameter.tensor.clone());
        joint.chain(self.model.tensors().into_iter().filter(|tensor| !is_borrowed(tensor))).collect()
    }
}
