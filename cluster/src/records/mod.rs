//! What the store holds, as JSON that an operator can read.

mod adapters;
mod experts;
mod members;
mod models;
mod orders;
mod replicas;
mod speculation;

use serde::{Serialize, de::DeserializeOwned};

pub use adapters::AdapterSpec;
pub use experts::{ExpertLayout, ExpertPlacement, LayerExperts, ProvenPlacement, Split};
pub use members::{CoordinatorRecord, SetAside, WorkerRecord};
pub use models::{
    DEFAULT_POOL, Dtype, Fp8Cache, LoadFormat, ModelOptions, ModelSpec, ModelState, ModelStatus, Quantization,
    TowerPlacing,
};
pub use orders::{Cordon, Restart};
pub use replicas::{Assignment, Encoder, EncoderRecord, Epoch, Failure, FailureKind, ReplicaRecord, ReplicaState};
pub use speculation::{Drafter, Speculation};

/// A value kept at `/flotilla/<cluster>/v1/<KIND>/<name>`.
pub trait Record: Serialize + DeserializeOwned + Sync {
    const KIND: &'static str;

    fn name(&self) -> &str;
}

macro_rules! records {
    ($($record:ty => $kind:literal / $field:ident,)*) => {$(
        impl Record for $record {
            const KIND: &'static str = $kind;

            fn name(&self) -> &str {
                &self.$field
            }
        }
    )*};
}

records! {
    ModelSpec => "models" / name,
    ModelStatus => "model-status" / name,
    WorkerRecord => "workers" / id,
    SetAside => "set-aside" / worker,
    CoordinatorRecord => "coordinators" / id,
    Assignment => "assignments" / id,
    ReplicaRecord => "replicas" / id,
    ExpertPlacement => "expert-placements" / id,
    Cordon => "cordons" / id,
    Restart => "restarts" / id,
}
