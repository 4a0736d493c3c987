//! What the roles share: the store and its records, channels between roles, and the monitoring routes.

mod backoff;
mod handle;
pub mod monitoring;
mod records;
pub mod rpc;
pub mod store;
mod view;

pub use backoff::Backoff;
pub use handle::{Batch, Cluster, Leadership, Registration};
pub use records::{
    Assignment, CoordinatorRecord, Cordon, DEFAULT_POOL, Dtype, Epoch, ExpertLayout, ExpertPlacement, Failure,
    FailureKind, LayerExperts, LoadFormat, ModelOptions, ModelSpec, ModelState, ModelStatus, ProvenPlacement, Record,
    ReplicaRecord, ReplicaState, Restart, SetAside, Split, WorkerRecord,
};
pub use view::{Link, View, ViewReceiver};
