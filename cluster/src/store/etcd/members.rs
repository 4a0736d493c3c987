//! Connections to etcd's members. Calls go to one of them until it fails, and then to the next.

use std::{
    error::Error,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::timeout;
use tonic::{
    Code, Request, Status,
    metadata::MetadataValue,
    transport::{self, Channel},
};

use super::Endpoint;
use crate::store::StoreError;

pub struct Members {
    members: Vec<Member>,
    current: AtomicUsize,
}

struct Member {
    endpoint: Endpoint,
    channel: Mutex<Option<Channel>>,
}

/// Without this header, a member that is cut off from the others goes quiet instead of failing.
pub fn needing_leader<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("hasleader", MetadataValue::from_static("true"));
    request
}

impl Members {
    pub fn new(endpoints: &[Endpoint]) -> Self {
        let member = |endpoint: &Endpoint| Member { endpoint: endpoint.clone(), channel: Mutex::new(None) };
        Self { members: endpoints.iter().map(member).collect(), current: AtomicUsize::new(0) }
    }

    /// For a call that is safe to repeat. It also returns which member answered.
    pub async fn ask_any<T, F: Future<Output = Result<T, Status>>>(
        &self,
        deadline: Duration,
        call: impl Fn(Channel) -> F,
    ) -> Result<(usize, T), StoreError> {
        let (first, mut failures) = (self.current.load(Relaxed), Vec::new());
        for member in (first..self.members.len()).chain(0..first) {
            match self.ask(member, deadline, &call).await {
                Err(StoreError::Unavailable(failure)) => failures.push(failure),
                outcome => return outcome.map(|answer| (member, answer)),
            }
        }
        Err(StoreError::Unavailable(failures.join(" or ")))
    }

    pub async fn ask_current<T, F: Future<Output = Result<T, Status>>>(
        &self,
        deadline: Duration,
        call: impl FnOnce(Channel) -> F,
    ) -> Result<T, StoreError> {
        self.ask(self.current.load(Relaxed), deadline, call).await
    }

    pub async fn ask<T, F: Future<Output = Result<T, Status>>>(
        &self,
        member: usize,
        deadline: Duration,
        call: impl FnOnce(Channel) -> F,
    ) -> Result<T, StoreError> {
        let channel = self.members.get(member).ok_or_else(|| StoreError::Unavailable("no address".into()))?.channel();
        let silence = |_| Err(Status::unavailable(format!("no answer within {deadline:?}")));
        timeout(deadline, call(channel)).await.unwrap_or_else(silence).map_err(|status| self.failed(member, &status))
    }

    pub fn failed(&self, index: usize, status: &Status) -> StoreError {
        use Code::*;
        if let InvalidArgument | NotFound | FailedPrecondition | OutOfRange | ResourceExhausted | PermissionDenied
        | Unauthenticated = status.code()
        {
            return StoreError::Refused(status.message().to_owned());
        }
        let member = &self.members[index];
        // A connection whose packets vanish would otherwise be kept for as long as TCP retries.
        *member.slot() = None;
        let _ = self.current.compare_exchange(index, (index + 1) % self.members.len(), Relaxed, Relaxed);
        let root = std::iter::successors(status.source(), |&error| error.source()).last();
        let cause = root.map_or_else(|| status.message().to_owned(), ToString::to_string);
        StoreError::Unavailable(format!("{} ({cause})", member.endpoint))
    }
}

impl Member {
    fn channel(&self) -> Channel {
        let connect = || transport::Endpoint::from(self.endpoint.0.clone()).tcp_nodelay(true).connect_lazy();
        self.slot().get_or_insert_with(connect).clone()
    }

    fn slot(&self) -> MutexGuard<'_, Option<Channel>> {
        self.channel.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
