//! What operators ask of a worker or a replica, by its id.

use serde::{Deserialize, Serialize};

/// A cordoned worker gives up its shard as soon as its model can do without it, and gets no other.
/// A cordoned replica keeps its workers and finishes its streams, but gets no new requests.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cordon {
    pub id: String,
}

/// Whoever carries it out deletes it: the leader for a replica, and a worker for itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restart {
    pub id: String,
}
