//! A replica that is serving, and this router's share of its load.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use flotilla_proto::internal::coordinator_client::CoordinatorClient;
use tonic::transport::Channel;

#[derive(Clone)]
pub struct Replica {
    pub id: String,
    pub coordinator: CoordinatorClient<Channel>,
    pub load: Load,
}

/// The sequences that this router has open on a replica.
#[derive(Clone, Default)]
pub struct Load(Arc<AtomicUsize>);

/// One sequence of a [`Load`], until it is dropped.
pub struct Occupancy(Load);

impl Load {
    pub fn sequences(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub fn occupy(&self) -> Occupancy {
        self.0.fetch_add(1, Relaxed);
        Occupancy(self.clone())
    }
}

impl Drop for Occupancy {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
    }
}
