//! How a model's replicas guess tokens ahead.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Speculation {
    /// `None` turns it off.
    pub drafter: Option<Drafter>,
    /// The most draft tokens that a step verifies for a sequence.
    pub tokens: u32,
    /// Drafts keep that length even where they are a loss.
    pub is_fixed: bool,
    /// How many of a sequence's last tokens n-gram lookup matches.
    pub shortest_match: u32,
    pub longest_match: u32,
}

impl Default for Speculation {
    fn default() -> Self {
        Self { drafter: None, tokens: 3, is_fixed: false, shortest_match: 2, longest_match: 8 }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Drafter {
    Ngram,
    /// The checkpoint's own head for multi-token prediction.
    Mtp,
    /// An EAGLE or EAGLE-3 checkpoint, named as a model is.
    Checkpoint {
        source: String,
        commit: Option<String>,
    },
}
