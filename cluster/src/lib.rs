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
    Assignment, CoordinatorRecord, Cordon, DEFAULT_POOL, Dtype, Epoch, Failure, FailureKind, LoadFormat, ModelOptions,
    ModelSpec, ModelState, ModelStatus, Record, ReplicaRecord, ReplicaState, Restart, SetAside, WorkerRecord,
};
pub use view::{Link, View, ViewReceiver};
