//! A checkpoint's tensors, checked against its architecture.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use flotilla_kernels::Dtype;
use flotilla_models::{self as models, Architecture, Checkpoint, GgufTensor, GgufType, Scheme, Tensor};

use super::cache_scales::StoredScales;
use super::packed::{self, PackedTensor, Parts};
use super::store::{Entry, Store, problem};
use crate::error::Result;

pub struct TensorFiles {
    pub(super) store: Store,
    tensors: Arc<HashMap<String, Stored>>,
    pub(super) cache_scales: StoredScales,
}

pub enum Stored {
    Plain(Dtype, Entry),
    Packed(Box<dyn PackedTensor>),
}

impl TensorFiles {
    /// Checks the whole checkpoint, so that every rank gives the same verdict before any of them reads a weight.
    pub fn open(checkpoint: &Checkpoint, architecture: &mut Architecture) -> Result<Self> {
        let (store, gguf) = (Store::open(&checkpoint.weight_files()?)?, checkpoint.gguf_tensors()?);
        let found = match &gguf {
            Some(tensors) => tensors.iter().map(|tensor| (tensor.name.clone(), gguf_entry(tensor))).collect(),
            None => store.safetensors()?,
        };
        let entries = by_own_names(&store, found, architecture)?;
        if let Some((part, key)) = architecture.quantisation.as_ref().and_then(|it| packed::missing_part(&entries, it))
        {
            let message = format!("no matrix has a `{part}`, which `{key}` calls for; download or quantise it again");
            return Err(problem(checkpoint.folder(), message));
        }
        *architecture = architecture.clone().stored_as(|tensor| {
            entries.get(&tensor.name).is_some_and(|entry| entry.shape == tensor.shape)
                || (tensor.shape.len() == 2 && packed::is_packed(&entries, &tensor.name))
        });
        Self::of_entries(checkpoint, (store, entries, gguf), architecture.tensors(), architecture)
    }

    /// `entries` must be exactly what the tensors in `all` need.
    pub(super) fn of_entries(
        checkpoint: &Checkpoint,
        (store, mut entries, gguf): (Store, BTreeMap<String, Entry>, Option<Vec<GgufTensor>>),
        all: Vec<Tensor>,
        architecture: &mut Architecture,
    ) -> Result<Self> {
        let gguf: HashMap<_, _> = gguf.into_iter().flatten().map(|tensor| (tensor.name, tensor.kind)).collect();
        let (mut tensors, quantisation) = (HashMap::new(), architecture.quantisation.as_ref());
        for wanted in all {
            let mut parts = Parts::new(&store, &mut entries, &wanted, quantisation);
            let stored = match (gguf.get(&wanted.name), parts.unpacker()?) {
                (_, Some(packed)) => Stored::Packed(packed),
                (Some(&GgufType::Blocks(block)), _) => {
                    Stored::Packed(packed::gguf(block, take(checkpoint, &store, &mut entries, &wanted)?))
                }
                _ => plain(&store, take(checkpoint, &store, &mut entries, &wanted)?, &wanted)?,
            };
            tensors.insert(wanted.name, stored);
        }
        let cache_scales = StoredScales::take(&store, &mut entries)?;
        for (name, entry) in &entries {
            if quantisation.is_none() || !packed::is_idle(&store, architecture, name, entry)? {
                let (family, config) = (architecture.family, checkpoint.config_name());
                let message = format!("tensor {name:?} has no place in the {family} model that {config} describes");
                return Err(problem(store.path(entry), message));
            }
        }
        if let Some(quantisation) = architecture.quantisation.as_mut().filter(|it| it.scheme != Scheme::AtLoad) {
            let packed = tensors.iter().filter_map(|(name, stored)| match stored {
                Stored::Packed(packed) => Some((name.clone(), packed.packing())),
                Stored::Plain(..) => None,
            });
            quantisation.packings = packed.filter(|&(_, packing)| packed::stays_packed(packing)).collect();
        }
        Ok(Self { store, tensors: tensors.into(), cache_scales })
    }

    pub fn unmapped(&self) -> Self {
        Self {
            store: self.store.unmapped(),
            tensors: Arc::clone(&self.tensors),
            cache_scales: self.cache_scales.clone(),
        }
    }

    /// Of the values that are not packed.
    pub fn main_dtype(&self) -> Option<Dtype> {
        let values = |wanted: &Dtype| {
            let values = self.tensors.values().map(|tensor| match tensor {
                Stored::Plain(dtype, entry) if dtype == wanted => entry.elements(),
                _ => 0,
            });
            values.sum::<usize>()
        };
        [Dtype::Bf16, Dtype::F16, Dtype::F32].into_iter().max_by_key(values)
    }

    /// `tensor` is one of the architecture's.
    pub(super) fn stored(&self, tensor: &Tensor) -> &Stored {
        &self.tensors[&tensor.name]
    }
}

fn gguf_entry(tensor: &GgufTensor) -> Entry {
    let dtype = match tensor.kind {
        GgufType::Plain(models::Dtype::Bf16) => safetensors::Dtype::BF16,
        GgufType::Plain(models::Dtype::F16) => safetensors::Dtype::F16,
        GgufType::Plain(models::Dtype::F32) => safetensors::Dtype::F32,
        GgufType::Blocks(_) => safetensors::Dtype::U8,
    };
    let bytes = tensor.bytes.start as usize..tensor.bytes.end as usize;
    Entry { file: tensor.file, bytes, dtype, shape: tensor.shape.clone() }
}

fn by_own_names(store: &Store, found: Vec<(String, Entry)>, model: &Architecture) -> Result<BTreeMap<String, Entry>> {
    let mut entries = BTreeMap::new();
    let renamed = found.into_iter().map(|(name, entry)| (model.own_name(&name), entry));
    for (name, entry) in renamed.filter(|(name, _)| !model.is_ignorable(name)) {
        let path = store.path(&entry);
        if let Some(other) = entries.insert(name.clone(), entry) {
            return Err(problem(path, format!("tensor {name:?} is also in {}", store.path(&other).display())));
        }
    }
    Ok(entries)
}

pub(super) fn take(
    checkpoint: &Checkpoint,
    store: &Store,
    entries: &mut BTreeMap<String, Entry>,
    wanted: &Tensor,
) -> Result<Entry> {
    let (Tensor { name, shape }, config) = (wanted, checkpoint.config_name());
    let lack = || problem(checkpoint.folder(), format!("the weights lack tensor {name:?}, which {config} calls for"));
    let entry = entries.remove(name).ok_or_else(lack)?;
    if entry.shape != *shape {
        let message = format!("tensor {name:?} has shape {:?}, but {config} implies {shape:?}", entry.shape);
        return Err(problem(store.path(&entry), message));
    }
    Ok(entry)
}

fn plain(store: &Store, entry: Entry, wanted: &Tensor) -> Result<Stored> {
    let cure = "use a checkpoint in bfloat16, float16 or float32, or in a supported quantisation";
    let refusal = || problem(store.path(&entry), format!("tensor {:?} is {}; {cure}", wanted.name, entry.dtype));
    Ok(Stored::Plain(entry.plain_dtype().ok_or_else(refusal)?, entry))
}
