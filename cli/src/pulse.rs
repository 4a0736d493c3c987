//! Asks a coordinator for what changes too often to be kept in the store.

use std::time::Duration;

use flotilla_cluster::rpc;
use flotilla_proto::internal::{Pulse, WatchRequest};
use tokio::time::timeout;

const DEADLINE: Duration = Duration::from_secs(1);

/// `None` if the coordinator at this address does not answer.
pub async fn take(address: &str) -> Option<Pulse> {
    let first = async {
        let pulses = rpc::coordinator_client(address).ok()?.watch(WatchRequest::default()).await;
        pulses.inspect_err(|status| rpc::warn_if_refused(address, status)).ok()?.into_inner().message().await.ok()?
    };
    timeout(DEADLINE, first).await.ok()?
}
