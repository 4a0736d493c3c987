//! What the roles share: the store and its records, channels between roles, and the monitoring routes.

mod backoff;
pub mod monitoring;
mod records;
pub mod rpc;
pub mod store;
mod view;

pub use backoff::Backoff;
pub use records::{
    Dtype, Epoch, LoadFormat, ModelOptions, ModelSpec, Record, ReplicaRecord, ReplicaState, WorkerRecord,
};
pub use view::{Cluster, View, ViewReceiver};
