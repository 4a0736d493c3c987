//! A checkpoint's scales for an FP8 cache.

use std::collections::{BTreeMap, HashMap};

use flotilla_kernels::CacheScales;
use flotilla_models::Projection;

use super::store::{Entry, Store, problem};
use crate::error::Result;

/// After the name of the attention module, as each quantiser spells them.
const OF_KEYS: [&str; 5] = ["k_scale", "k_proj.k_scale", "attn.k_scale", "k_proj.output_scale", "kv_scale"];
const OF_VALUES: [&str; 5] = ["v_scale", "v_proj.v_scale", "attn.v_scale", "v_proj.output_scale", "kv_scale"];

/// By the name of their tensor. Of a scale for each head, the largest serves all.
#[derive(Clone, Default)]
pub struct StoredScales(HashMap<String, f32>);

impl StoredScales {
    pub fn take(store: &Store, entries: &mut BTreeMap<String, Entry>) -> Result<Self> {
        let is_scale = |name: &str| {
            OF_KEYS.iter().chain(&OF_VALUES).any(|ending| name.strip_suffix(ending).is_some_and(|it| it.ends_with('.')))
        };
        let mut scales = HashMap::new();
        for (name, entry) in entries.extract_if(.., |name, _| is_scale(name)) {
            let refusal =
                || problem(store.path(&entry), format!("tensor {name:?} is {}, and so no scale", entry.dtype));
            let largest = entry.plain_dtype().ok_or_else(refusal)?.widen(&store.all(&entry)?).fold(0.0, f32::max);
            // A quantiser that did not calibrate the cache leaves 0 or -1.
            if largest.is_normal() {
                scales.insert(name, largest);
            }
        }
        Ok(Self(scales))
    }

    /// Of the layer whose keys this projection makes.
    pub fn of(&self, key: &Projection) -> CacheScales {
        let module = key.weight.tensor.name.rsplitn(3, '.').last().unwrap_or_default();
        let [key, value] = [OF_KEYS, OF_VALUES].map(|endings| {
            endings.iter().find_map(|ending| self.0.get(&format!("{module}.{ending}"))).copied().unwrap_or(1.0)
        });
        CacheScales { key, value }
    }
}
