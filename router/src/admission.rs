//! Takes a request from the bytes that a client sent to a running generation, on whichever version can answer.

use std::{sync::Arc, time::Duration};

use flotilla_proto::internal::Adapter;
use tokio::time::{Instant, sleep};

use crate::{
    account::Account,
    catalog::Metadata,
    error::ApiResult,
    generation::{Generation, Identity},
    media::{Parts, Planned, Target},
    pool::Pool,
    request::{Input, Request, ValidRequest},
    service::Service,
    waiting::Reservation,
};

/// How often a request that has not started looks at the catalog again.
const REVIEW_INTERVAL: Duration = Duration::from_millis(100);

/// Gives the request, and whatever else its protocol wants to know.
type Reader<T> = dyn Fn(&Service) -> ApiResult<(Request, T)> + Send + Sync;

/// A request as it was sent. It is kept until it starts, since another version would tokenise it differently.
pub struct Arrival<T> {
    service: Arc<Service>,
    account: Account,
    read: Arc<Reader<T>>,
    body: Arc<Reservation>,
    at: Instant,
}

/// A request that is ready for the replicas of one version.
pub struct Prepared {
    identity: Identity,
    request: ValidRequest,
    pool: Arc<Pool>,
}

/// A request whose version has been chosen.
struct Draft {
    identity: Identity,
    request: Request,
    target: Target,
    adapter: Option<Adapter>,
    pool: Arc<Pool>,
}

enum Preparation {
    Done(Box<Prepared>),
    /// Its pictures must be fetched and sized first.
    Illustrated(Box<Draft>, Parts),
    /// The tokenizer of the model with this name is not here yet.
    Early(String),
}

impl<T: Send + 'static> Arrival<T> {
    pub fn new(
        service: &Arc<Service>,
        account: Account,
        body: Reservation,
        read: impl Fn(&Service) -> ApiResult<(Request, T)> + Send + Sync + 'static,
    ) -> Self {
        Self { service: service.clone(), account, read: Arc::new(read), body: Arc::new(body), at: Instant::now() }
    }

    /// Checks and tokenises the request.
    pub async fn prepare(&self) -> ApiResult<(Box<Prepared>, T)> {
        self.prepare_once_loaded().await.inspect_err(|error| self.account.failed(error))
    }

    async fn prepare_once_loaded(&self) -> ApiResult<(Box<Prepared>, T)> {
        loop {
            let (read, account, may_wait) = (self.read.clone(), self.account.clone(), self.may_wait());
            let job = self.service.work_on(self.body.clone(), move |service| {
                let (request, extra) = read(service)?;
                Ok((prepare(service, &account, request, may_wait)?, extra))
            });
            match job.await? {
                (Preparation::Done(prepared), extra) => return Ok((prepared, extra)),
                (Preparation::Illustrated(draft, parts), extra) => {
                    return Ok((self.illustrate(draft, parts).await?, extra));
                }
                (Preparation::Early(model), _) => {
                    while self.may_wait()
                        && matches!(self.service.entry(Some(&model))?.version().metadata, Metadata::Loading)
                    {
                        sleep(REVIEW_INTERVAL).await;
                    }
                }
            }
        }
    }

    /// Decoding comes last, so that a request which is refused for any other reason costs none.
    async fn illustrate(&self, draft: Box<Draft>, parts: Parts) -> ApiResult<Box<Prepared>> {
        let service = &self.service;
        let (planned, _fetched) = service.darkroom.plan(parts, &draft.target, &service.waiting_room).await?;
        let mut prepared = service.work_on(self.body.clone(), move |service| draft.finish(&planned, service)).await?;
        prepared.request.identify_media().await?;
        Ok(prepared)
    }

    /// Resolves once replicas have queued every choice, which during an outage may take the whole resume timeout.
    pub async fn start(self, prepared: Box<Prepared>) -> ApiResult<Generation> {
        self.start_on_any_version(prepared).await.inspect_err(|error| self.account.failed(error))
    }

    async fn start_on_any_version(&self, mut prepared: Box<Prepared>) -> ApiResult<Generation> {
        loop {
            let Prepared { identity, request, pool } = *prepared;
            let (model, patience) = (identity.model.clone(), self.service.limits.stalled_reader_timeout);
            let reservation = self.service.waiting_room.reserve(request.waiting_bytes())?;
            let superseded = async {
                sleep(REVIEW_INTERVAL).await;
                while !self.is_superseded(&model, &pool) {
                    sleep(REVIEW_INTERVAL).await;
                }
            };
            let start = Generation::start(&pool, &self.account, identity, request, reservation, self.at, patience);
            let outcome = tokio::select! {
                biased;
                outcome = start => Some(outcome),
                () = superseded => None,
            };
            match outcome.filter(|outcome| outcome.is_ok() || !self.is_superseded(&model, &pool)) {
                Some(outcome) => return outcome,
                None => prepared = self.prepare().await?.0,
            }
        }
    }

    fn may_wait(&self) -> bool {
        self.at.elapsed() < self.service.limits.resume_timeout
    }

    /// Whether the pool cannot answer, and new requests now go to another.
    fn is_superseded(&self, model: &str, pool: &Arc<Pool>) -> bool {
        self.may_wait()
            && pool.mean_load().is_err()
            && self.service.entry(Some(model)).is_ok_and(|entry| !Arc::ptr_eq(&entry.version().pool, pool))
    }
}

fn prepare(service: &Service, account: &Account, mut request: Request, may_wait: bool) -> ApiResult<Preparation> {
    let entry = service.entry(request.model.as_deref())?;
    let version = entry.version();
    account.is_for(entry.name(), &version.pool.metrics, &request);
    if may_wait && matches!(version.metadata, Metadata::Loading) {
        return Ok(Preparation::Early(entry.name().to_owned()));
    }
    if let Input::Chat(chat) = &mut request.input {
        chat.wishes.parsers = entry.parsers;
    }
    let prefix = match request.input {
        _ if let Some(prefix) = request.options.id_prefix => prefix,
        _ if request.options.embedding.is_some() => "embd",
        Input::Chat(_) => "chatcmpl",
        _ => "cmpl",
    };
    let identity =
        Identity::new(prefix, account.id(), request.model.clone().unwrap_or_else(|| entry.name().to_owned()));
    let target = version.target()?;
    let parts = request.input.take_parts(&target, &service.limits.media)?;
    let adapter = entry.adapter(&identity.model).map(Adapter::from);
    let draft = Draft { identity, request, target, adapter, pool: version.pool.clone() };
    Ok(match parts.is_empty() {
        true => Preparation::Done(draft.finish(&[], service)?),
        false => Preparation::Illustrated(Box::new(draft), parts),
    })
}

impl Draft {
    fn finish(self, planned: &[Arc<Planned>], service: &Service) -> ApiResult<Box<Prepared>> {
        let Self { identity, request, target, adapter, pool } = self;
        let request =
            ValidRequest::new(request, planned, target.model, target.context, &service.limits)?.with_adapter(adapter);
        Ok(Box::new(Prepared { identity, request, pool }))
    }
}
