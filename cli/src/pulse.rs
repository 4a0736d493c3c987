//! Asks a coordinator for what changes too often to be kept in the store.

use std::time::Duration;

use flotilla_cluster::rpc;
use flotilla_proto::internal::{Pulse, WatchRequest};
use tokio::time::timeout;

const DEADLINE: Duration = Duration::from_secs(1);

/// `None` if the coordinator at this address does not answer.
pub async fn take(address: &str) -> Option<Pulse> {
    let first = async {
        let mut pulses = rpc::coordinator_client(address).ok()?.watch(WatchRequest::default()).await.ok()?.into_inner();
        pulses.message().await.ok()?
    };
    timeout(DEADLINE, first).await.ok()?
}
