//! LoRA adapters, which their model's record lists.

use flotilla_proto::internal;
use serde::{Deserialize, Serialize};

use super::ModelOptions;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct AdapterSpec {
    /// What clients give as their `model`.
    pub name: String,
    /// A Hub name or a folder.
    pub source: String,
    /// `None` for a folder.
    pub commit: Option<String>,
    /// Of its files. It is empty until they have been checked, and `commit` may then still be a branch.
    pub digest: String,
    pub rank: u32,
}

impl AdapterSpec {
    pub fn is_pinned(&self) -> bool {
        !self.digest.is_empty()
    }
}

impl From<&AdapterSpec> for internal::Adapter {
    fn from(spec: &AdapterSpec) -> Self {
        let AdapterSpec { name, source, commit, digest, rank } = spec.clone();
        Self { name, source, commit: commit.unwrap_or_default(), digest, rank }
    }
}

impl ModelOptions {
    /// Unless an adapter that the model starts with has a higher one.
    pub const USUAL_LORA_RANK: u32 = 16;

    pub fn adapter_room(&self) -> Option<internal::AdapterRoom> {
        let rank = self.max_lora_rank.unwrap_or(Self::USUAL_LORA_RANK);
        (self.max_loras > 0).then_some(internal::AdapterRoom { slots: self.max_loras, rank })
    }
}
