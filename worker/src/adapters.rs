//! Reads adapters while steps go on, and keeps this rank's slices of the latest ones on the host.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use flotilla_kernels::{Dtype, LowRank};
use flotilla_models::{self as models, AdapterTargets, Checkpoint, UpdateSlice};
use flotilla_proto::internal::Adapter;

use crate::loader::MatrixCut;
use crate::lock;

/// Adapters that take turns need not be read again while their slices fit this.
const KEPT_BYTES: usize = 2 << 30;

/// It outlives epochs, so that a resumed answer finds its adapter even if the files have been replaced since.
pub struct Shelf {
    targets: AdapterTargets,
    /// Of each projection that adapters may change.
    cuts: Vec<MatrixCut>,
    highest_rank: usize,
    /// The one that was used last comes first.
    kept: Mutex<VecDeque<Arc<Sliced>>>,
}

pub struct Sliced {
    digest: String,
    /// For each cut, each part's.
    updates: Vec<Vec<Option<Update>>>,
}

struct Update {
    rank: usize,
    down: Vec<f32>,
    up: Vec<f32>,
}

pub type Reading = JoinHandle<Result<Arc<Sliced>, String>>;

impl Shelf {
    pub fn new(targets: AdapterTargets, cuts: Vec<MatrixCut>, highest_rank: usize) -> Arc<Self> {
        Arc::new(Self { targets, cuts, highest_rank, kept: Mutex::default() })
    }

    pub fn start_reading(self: Arc<Self>, adapter: Adapter) -> std::io::Result<Reading> {
        std::thread::Builder::new().name("adapter".into()).spawn(move || {
            let kept = lock(&self.kept).iter().find(|sliced| sliced.digest == adapter.digest).cloned();
            kept.map_or_else(|| self.read(&adapter).map(Arc::new), Ok).inspect(|sliced| self.keep(sliced))
        })
    }

    fn read(&self, Adapter { name, source, commit, digest, .. }: &Adapter) -> Result<Sliced, String> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let files =
            runtime.map_err(|error| error.to_string())?.block_on(Checkpoint::fetch_adapter(source, Some(commit)));
        let adapter = files.and_then(|files| files.adapter(&self.targets)).map_err(|error| error.to_string())?;
        if adapter.digest != *digest {
            return Err(format!("the files in {source} are not those that were added; add the adapter again"));
        }
        if adapter.rank() > self.highest_rank {
            return Err(format!("its rank is {}; raise --max-lora-rank from {}", adapter.rank(), self.highest_rank));
        }
        let slice = |MatrixCut { parts, columns }: &MatrixCut| {
            let slices = parts.iter().map(|(parameter, rows)| adapter.slice(parameter, rows.clone(), columns.clone()));
            slices.map(|slice| slice.map(Update::from)).collect()
        };
        let updates = self.cuts.iter().map(slice).collect();
        tracing::info!(adapter = name, "read an adapter");
        Ok(Sliced { digest: adapter.digest, updates })
    }

    fn keep(&self, sliced: &Arc<Sliced>) {
        let (mut kept, mut bytes) = (lock(&self.kept), 0);
        kept.retain(|other| other.digest != sliced.digest);
        kept.push_front(Arc::clone(sliced));
        kept.retain(|sliced| {
            bytes += sliced.bytes();
            bytes <= KEPT_BYTES
        });
    }
}

impl Sliced {
    /// Those of one projection; None beyond the last.
    pub fn updates(&self, projection: usize) -> Option<Vec<Option<LowRank<'_>>>> {
        Some(self.updates.get(projection)?.iter().map(|update| update.as_ref().map(Update::lend)).collect())
    }

    fn bytes(&self) -> usize {
        let updates = self.updates.iter().flatten().flatten();
        updates.map(|update| (update.down.len() + update.up.len()) * size_of::<f32>()).sum()
    }
}

impl Update {
    fn lend(&self) -> LowRank<'_> {
        LowRank { rank: self.rank, down: &self.down, up: &self.up }
    }
}

impl From<UpdateSlice> for Update {
    fn from(UpdateSlice { rank, scale, down, up }: UpdateSlice) -> Self {
        let widen = |(dtype, bytes): (models::Dtype, Vec<u8>), scale: f32| {
            let dtype = match dtype {
                models::Dtype::Bf16 => Dtype::Bf16,
                models::Dtype::F16 => Dtype::F16,
                models::Dtype::F32 => Dtype::F32,
            };
            dtype.widen(&bytes).map(|value| value * scale).collect()
        };
        Self { rank, down: widen(down, scale), up: widen(up, 1.0) }
    }
}
