//! A draft's tensors, in a checkpoint of its own or among its target's.

use std::collections::BTreeMap;
use std::sync::Arc;

use flotilla_models::{Checkpoint, Draft, StageRank, Tensor};

use super::files::{TensorFiles, take};
use super::store::{Entry, Store, problem};
use super::{Loader, Weights, packed};
use crate::error::Result;

impl Loader<'_> {
    /// Also has the draft follow what the checkpoint holds, and returns the target's token for each row of its head.
    /// Those are none where the rows are the tokens.
    pub fn open_draft(checkpoint: &Checkpoint, draft: &mut Draft, rank: StageRank) -> Result<(Self, Vec<u32>)> {
        if checkpoint.gguf_tensors()?.is_some() {
            return Err(problem(checkpoint.folder(), "a draft cannot be read from GGUF; give --speculative ngram"));
        }
        let store = Store::open(&checkpoint.weight_files()?)?;
        let named = store.safetensors()?.into_iter().filter_map(|(name, entry)| Some((draft.own_name(&name)?, entry)));
        let mut entries: BTreeMap<_, _> = named.collect();
        *draft = draft.clone().stored_as(|tensor| {
            entries.get(&tensor.name).is_some_and(|entry| entry.shape == tensor.shape)
                || (tensor.shape.len() == 2 && packed::is_packed(&entries, &tensor.name))
        });
        let tokens = match &draft.token_offsets {
            Some(offsets) => {
                let entry = take(checkpoint, &store, &mut entries, offsets)?;
                head_tokens(&store, &entry, offsets, draft.model.input_vocabulary())?
            }
            None => Vec::new(),
        };
        let wanted = draft.tensors();
        let files = TensorFiles::of_entries(checkpoint, (store, entries, None), wanted, &mut draft.model)?;
        Ok((Self::new(Arc::new(Weights::new(Some(files), draft.model.quantisation.as_ref())), rank), tokens))
    }
}

fn head_tokens(store: &Store, entry: &Entry, Tensor { name, .. }: &Tensor, vocabulary: usize) -> Result<Vec<u32>> {
    let bytes = store.all(entry)?;
    let offsets: Vec<i64> = match entry.dtype {
        safetensors::Dtype::I64 => bytes.as_chunks().0.iter().map(|&it| i64::from_le_bytes(it)).collect(),
        safetensors::Dtype::I32 => bytes.as_chunks().0.iter().map(|&it| i32::from_le_bytes(it).into()).collect(),
        other => return Err(problem(store.path(entry), format!("tensor {name:?} is {other}, and must hold integers"))),
    };
    let token = |(row, offset): (i64, i64)| {
        let token = u32::try_from(offset.saturating_add(row)).ok().filter(|&token| (token as usize) < vocabulary);
        let message = || format!("tensor {name:?} moves row {row} by {offset}, out of the vocabulary of {vocabulary}");
        token.ok_or_else(|| problem(store.path(entry), message()))
    };
    (0..).zip(offsets).map(token).collect()
}
