//! What the roles share: the store and its records, secure channels between roles, and telemetry.

mod backoff;
mod handle;
pub mod monitoring;
pub mod placement;
mod records;
pub mod report;
pub mod rpc;
pub mod security;
pub mod store;
pub mod trace;
mod view;

pub use backoff::Backoff;
pub use handle::{Batch, Cluster, Leadership, Registration};
pub use records::{
    AdapterSpec, Assignment, CoordinatorRecord, Cordon, DEFAULT_POOL, Drafter, Dtype, Encoder, EncoderRecord, Epoch,
    ExpertLayout, ExpertPlacement, Failure, FailureKind, Fp8Cache, LayerExperts, LoadFormat, ModelOptions, ModelSpec,
    ModelState, ModelStatus, ProvenPlacement, Quantization, Record, ReplicaRecord, ReplicaState, Restart, SetAside,
    Speculation, Split, TowerPlacing, WorkerRecord,
};
pub use view::{Link, View, ViewReceiver};
