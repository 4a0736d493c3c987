//! The store of a cluster of processes: etcd, through the API of its version 3.4.

mod access;
mod endpoint;
mod members;
mod wire {
    tonic::include_proto!("etcdserverpb");
}

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use futures::{StreamExt, stream};
use tokio::time::timeout;
use tonic::{Code, Status, Streaming};

use super::{Change, Changes, Condition, Entry, Keys, LeaseId, Listing, Revision, Store, StoreError, Write};
pub use access::{EtcdAccess, EtcdUser};
pub use endpoint::Endpoint;
use members::{Channel, Members, needing_leader};
use wire::{compare, kv_client::KvClient, lease_client::LeaseClient, operation, watch_client::WatchClient};

const CALL_DEADLINE: Duration = Duration::from_secs(3);
/// Short enough to try another member before the lease ends.
const RENEWAL_DEADLINE: Duration = Duration::from_secs(1);
/// After this much silence, a watch checks that its member still answers.
const QUIET_TIME: Duration = Duration::from_secs(1);
const MAX_REPLY_BYTES: usize = 1 << 30;

pub struct EtcdStore {
    members: Arc<Members>,
}

impl EtcdStore {
    /// Connects on first use.
    pub fn new(endpoints: &[Endpoint], access: EtcdAccess) -> Self {
        Self { members: Arc::new(Members::new(endpoints, access)) }
    }
}

#[async_trait]
impl Store for EtcdStore {
    async fn read(&self, keys: Keys<'_>) -> Result<Listing, StoreError> {
        let (_, reply) = self.members.ask_any(CALL_DEADLINE, |channel| read(channel, keys.into())).await?;
        Ok(Listing { revision: revision(reply.header), entries: reply.entries.into_iter().filter_map(entry).collect() })
    }

    async fn commit(&self, conditions: Vec<Condition>, writes: Vec<Write>) -> Result<Option<Revision>, StoreError> {
        let request = &wire::TxnRequest {
            conditions: conditions.into_iter().map(Into::into).collect(),
            operations: writes.into_iter().map(Into::into).collect(),
        };
        let call = |channel| async move { KvClient::new(channel).txn(needing_leader(request.clone())).await };
        let reply = self.members.ask_current(CALL_DEADLINE, call).await?.into_inner();
        if !reply.succeeded {
            return Err(StoreError::Conflict);
        }
        let changed = reply.outcomes.iter().any(|outcome| outcome.deleted.is_none_or(|deleted| deleted.count > 0));
        Ok(changed.then(|| revision(reply.header)))
    }

    async fn watch(&self, prefix: &str, after: Revision) -> Result<Changes, StoreError> {
        let open = |channel| async move {
            let wire::RangeRequest { key, range_end } = Keys::Under(prefix).into();
            // Starting at `after`, and not past it, turns a compaction that could hide a deletion into an error.
            let create = wire::watch_request::Create { key, range_end, start_revision: after.0.max(1) as i64 };
            let requests = stream::iter([wire::WatchRequest { create: Some(create) }]).chain(stream::pending());
            WatchClient::new(channel).max_decoding_message_size(MAX_REPLY_BYTES).watch(needing_leader(requests)).await
        };
        let (member, replies) = self.members.ask_any(CALL_DEADLINE, open).await?;
        let (members, prefix, replies) = (self.members.clone(), prefix.to_owned(), replies.into_inner());
        let watch = Watch { members, member, prefix, after, replies };
        Ok(stream::try_unfold(watch, async |mut watch| Ok(Some((watch.next().await?, watch)))).boxed())
    }

    async fn grant(&self, life: Duration) -> Result<LeaseId, StoreError> {
        let request = wire::GrantRequest { seconds: life.as_secs() as i64 };
        let call = |channel| async move { LeaseClient::new(channel).lease_grant(needing_leader(request)).await };
        Ok(LeaseId(self.members.ask_any(CALL_DEADLINE, call).await?.1.into_inner().id))
    }

    async fn renew(&self, LeaseId(id): LeaseId) -> Result<bool, StoreError> {
        let call = |channel| async move {
            let request = needing_leader(stream::iter([wire::LeaseRequest { id }]));
            let mut replies = LeaseClient::new(channel).lease_keep_alive(request).await?.into_inner();
            let reply = replies.message().await?.ok_or_else(|| Status::unavailable("it did not answer a renewal"))?;
            // Reading to the end closes the stream without a reset, too many of which end a connection.
            replies.message().await?;
            Ok(reply.seconds > 0)
        };
        Ok(self.members.ask_any(RENEWAL_DEADLINE, call).await?.1)
    }

    async fn revoke(&self, LeaseId(id): LeaseId) -> Result<(), StoreError> {
        let call = |channel| async move {
            match LeaseClient::new(channel).lease_revoke(needing_leader(wire::LeaseRequest { id })).await {
                Err(status) if status.code() != Code::NotFound => Err(status),
                _ => Ok(()),
            }
        };
        self.members.ask_any(RENEWAL_DEADLINE, call).await.map(drop)
    }
}

struct Watch {
    members: Arc<Members>,
    member: usize,
    prefix: String,
    after: Revision,
    replies: Streaming<wire::WatchReply>,
}

impl Watch {
    async fn next(&mut self) -> Result<Vec<Change>, StoreError> {
        loop {
            let Ok(reply) = timeout(QUIET_TIME, self.replies.message()).await else {
                let probe = |channel| read(channel, Keys::One(&self.prefix).into());
                self.members.ask(self.member, CALL_DEADLINE, probe).await?;
                continue;
            };
            let reply = reply.and_then(|reply| reply.ok_or_else(|| Status::unavailable("it ended a watch")));
            let reply = reply.map_err(|status| self.members.failed(self.member, &status))?;
            if reply.compact_revision != 0 {
                return Err(StoreError::Compacted);
            } else if reply.canceled {
                return Err(StoreError::Refused(reply.cancel_reason));
            }
            let changes = reply.events.into_iter().filter_map(change).filter(|change| change.revision() > self.after);
            let changes: Vec<_> = changes.collect();
            if !changes.is_empty() {
                return Ok(changes);
            }
        }
    }
}

async fn read(channel: Channel, request: wire::RangeRequest) -> Result<wire::RangeReply, Status> {
    let mut client = KvClient::new(channel).max_decoding_message_size(MAX_REPLY_BYTES);
    Ok(client.range(needing_leader(request)).await?.into_inner())
}

fn revision(header: Option<wire::Header>) -> Revision {
    Revision(header.unwrap_or_default().revision as u64)
}

/// A key that is not text is none of ours.
fn entry(wire::KeyValue { key, mod_revision, value, lease }: wire::KeyValue) -> Option<Entry> {
    let (revision, lease) = (Revision(mod_revision as u64), (lease != 0).then_some(LeaseId(lease)));
    Some(Entry { key: String::from_utf8(key).ok()?, value, revision, lease })
}

fn change(event: wire::Event) -> Option<Change> {
    let entry = entry(event.entry?)?;
    Some(if event.deleted { Change::Delete { key: entry.key, revision: entry.revision } } else { Change::Put(entry) })
}

impl From<Keys<'_>> for wire::RangeRequest {
    fn from(keys: Keys<'_>) -> Self {
        match keys {
            Keys::One(key) => Self { key: key.into(), range_end: Vec::new() },
            // No text has the byte 0xFF.
            Keys::Under(prefix) => Self { key: prefix.into(), range_end: [prefix.as_bytes(), &[0xFF]].concat() },
        }
    }
}

impl From<Condition> for wire::Compare {
    fn from(condition: Condition) -> Self {
        let (key, target, expected) = match condition {
            Condition::WrittenAt(key, revision) => {
                let revision = revision.unwrap_or_default().0 as i64;
                (key, compare::Target::ModRevision, compare::Expected::ModRevision(revision))
            }
            Condition::Holds(key, value) => (key, compare::Target::Value, compare::Expected::Value(value)),
        };
        Self { key: key.into(), target: target.into(), expected: Some(expected) }
    }
}

impl From<Write> for wire::Operation {
    fn from(write: Write) -> Self {
        let kind = match write {
            Write::Put { key, value, lease } => {
                operation::Kind::Put(wire::Put { key: key.into(), value, lease: lease.map_or(0, |lease| lease.0) })
            }
            Write::Delete { key } => operation::Kind::Delete(Keys::One(&key).into()),
        };
        Self { kind: Some(kind) }
    }
}
