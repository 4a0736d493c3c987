//! Connections to etcd's members. Calls go to one of them until it fails, and then to the next.

use std::{
    error::Error,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tonic::{Code, Request, Status, metadata::MetadataValue, service::interceptor::InterceptedService, transport};

use super::{
    Endpoint,
    access::{EtcdAccess, Session, Token, needs_login, within},
};
use crate::store::StoreError;

/// To one member, as this process's user.
pub type Channel = InterceptedService<transport::Channel, Token>;

pub struct Members {
    access: EtcdAccess,
    members: Vec<Member>,
    current: AtomicUsize,
}

struct Member {
    endpoint: Endpoint,
    channel: Mutex<Option<transport::Channel>>,
    session: Session,
}

/// Without this header, a member that is cut off from the others goes quiet instead of failing.
pub fn needing_leader<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("hasleader", MetadataValue::from_static("true"));
    request
}

impl Members {
    pub fn new(endpoints: &[Endpoint], access: EtcdAccess) -> Self {
        let member = |endpoint: &Endpoint| Member {
            endpoint: endpoint.clone(),
            channel: Mutex::new(None),
            session: Session::default(),
        };
        Self { access, members: endpoints.iter().map(member).collect(), current: AtomicUsize::new(0) }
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
        call: impl Fn(Channel) -> F,
    ) -> Result<T, StoreError> {
        self.ask(self.current.load(Relaxed), deadline, call).await
    }

    pub async fn ask<T, F: Future<Output = Result<T, Status>>>(
        &self,
        index: usize,
        deadline: Duration,
        call: impl Fn(Channel) -> F,
    ) -> Result<T, StoreError> {
        let member = self.members.get(index).ok_or_else(|| StoreError::Unavailable("no address".into()))?;
        let channel = member.slot().get_or_insert_with(|| self.access.channel(&member.endpoint)).clone();
        let failed = |status| self.failed(index, &status);
        let mut rejected = None;
        loop {
            let token = match &self.access.user {
                Some(user) => member.session.token(user, channel.clone(), rejected.as_ref()).await.map_err(failed)?,
                None => Token::default(),
            };
            match within(deadline, call(Channel::new(channel.clone(), token.clone()))).await {
                // etcd did nothing with such a call, so even a write may be repeated.
                Err(status) if token.is_outdated(&status) && self.access.user.is_some() && rejected.is_none() => {
                    rejected = Some(token);
                }
                outcome => return outcome.map_err(failed),
            }
        }
    }

    pub fn failed(&self, index: usize, status: &Status) -> StoreError {
        use Code::*;
        if let InvalidArgument | NotFound | FailedPrecondition | OutOfRange | ResourceExhausted | PermissionDenied
        | Unauthenticated = status.code()
        {
            let advice = match status.code() {
                PermissionDenied => "; its user needs to read and write the keys that start with /flotilla/",
                _ if needs_login(status) || status.message().contains("authentication failed") => {
                    "; check --etcd-user and --etcd-password"
                }
                _ => "",
            };
            return StoreError::Refused(format!("{}{advice}", status.message()));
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
    fn slot(&self) -> MutexGuard<'_, Option<transport::Channel>> {
        self.channel.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
