//! Keeps the catalog in step with the store, which says what should be served, and the coordinators, which say what is.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use flotilla_cluster::{
    Epoch, Link::Connecting, ModelSpec, ModelState, ModelStatus, ReplicaRecord, ReplicaState, View, ViewReceiver,
};
use flotilla_proto::internal::{Accepts, Phase, ReplicaPulse};
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use super::{
    Catalog, Entry, Version,
    loader::{Loader, Origin},
};
use crate::{
    error::{ApiError, ErrorKind},
    link::{Link, News},
    media::Policy,
    metrics::RouterMetrics,
    pool::{Outlook, Pool, Replica},
};

const STOPPING: &str = "the server is stopping";

/// What outlives one edition of the catalog.
struct Follower<'a> {
    models: HashMap<String, KnownModel>,
    /// By address.
    links: HashMap<String, Link>,
    changed: Arc<Notify>,
    metrics: &'a RouterMetrics,
    patience: Duration,
}

struct KnownModel {
    created: i64,
    versions: HashMap<Origin, (Loader, Arc<Pool>)>,
}

/// A replica, and the pulse that it came in.
type Report<'a> = (&'a ReplicaPulse, &'a News);

/// Runs until the view ends. `patience` is how long a sequence may wait for a replica. Once `abandoned` is cancelled,
/// every request fails, open or new.
pub async fn follow(
    mut view: ViewReceiver,
    catalog: &watch::Sender<Catalog>,
    metrics: &RouterMetrics,
    patience: Duration,
    abandoned: &CancellationToken,
) {
    let changed = Arc::new(Notify::new());
    let mut follower =
        Follower { models: HashMap::new(), links: HashMap::new(), changed: changed.clone(), metrics, patience };
    loop {
        // Under the lock, so that a request which finds its pool closed sees the catalog that replaces it.
        catalog.send_modify(|catalog| *catalog = follower.catalog(&view.borrow_and_update()));
        tokio::select! {
            outcome = view.changed() => if outcome.is_err() { return },
            () = changed.notified() => {}
            () = abandoned.cancelled() => break,
        }
    }
    catalog.send_replace(Catalog { closed: Some(STOPPING), ..Catalog::default() });
    follower.models.values().for_each(|known| known.close(&ErrorKind::Unavailable.because(STOPPING)));
    // Without its links every call ends, and finds no pool to resume in.
    drop(follower);
    std::future::pending().await
}

pub fn unix_time() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs() as i64)
}

impl KnownModel {
    fn close(&self, error: &ApiError) {
        self.versions.values().for_each(|(_, pool)| pool.close(error.clone()));
    }
}

impl Follower<'_> {
    fn catalog(&mut self, view: &View) -> Catalog {
        if view.link == Connecting {
            return Catalog::default();
        }
        self.link_coordinators(view);
        for (name, known) in self.models.extract_if(|name, _| !view.models.contains_key(name)) {
            let removed = ErrorKind::UnknownModel.because(format!("The model `{name}` has been removed")).at("model");
            known.close(&removed);
            self.metrics.forget_model(&name);
        }
        let news: Vec<_> = self.links.values().filter_map(Link::news).collect();
        let reports = latest_reports(&news);
        let entries = view.models.values().map(|spec| Arc::new(self.entry(spec, view, &reports))).collect();
        Catalog { entries, news, closed: None }
    }

    fn link_coordinators(&mut self, view: &View) {
        let registered = view.coordinators.values().map(|coordinator| &coordinator.address);
        let addresses: HashSet<_> =
            view.replicas.values().map(|replica| &replica.coordinator).chain(registered).collect();
        // One whose lease has run out may be serving still.
        let is_serving = |link: &Link| link.news().is_some_and(|news| !news.replicas.is_empty());
        self.links.retain(|address, link| addresses.contains(address) || is_serving(link));
        for address in addresses {
            if !self.links.contains_key(address) {
                self.links.insert(address.clone(), Link::open(address, self.changed.clone()));
            }
        }
    }

    fn entry(&mut self, spec: &ModelSpec, view: &View, reports: &[Report]) -> Entry {
        let name = &spec.name;
        let status = view.model_status.get(name).filter(|status| status.generation == spec.generation);
        let records: Vec<_> = view.replicas.values().filter(|record| record.model == *name).collect();
        let reports: Vec<_> = reports.iter().filter(|(pulse, _)| pulse.model == *name).collect();

        let assigned = view.assignments.values().map(|assignment| &assignment.model).filter(|it| it.name == *name);
        let proven = view.model_status.get(name).and_then(|status| status.proven.as_ref());
        let fallback = proven.filter(|_| status.is_some_and(|status| status.state == ModelState::Failed));
        let mut origins: Vec<_> = [spec].into_iter().chain(fallback).chain(assigned).map(Origin::from).collect();
        origins.extend(reports.iter().map(|(pulse, _)| Origin::from(*pulse)));
        let mut seen = HashSet::new();
        origins.retain(|origin| seen.insert(origin.clone()));

        let known = self.models.entry(name.clone());
        let known = known.or_insert_with(|| KnownModel { created: unix_time(), versions: HashMap::new() });
        for (origin, (_, pool)) in known.versions.extract_if(|origin, _| !seen.contains(origin)) {
            let message =
                format!("`{name}` no longer runs {origin}, on which this answer began. Send the request again");
            pool.close(ErrorKind::Unavailable.because(message));
        }
        let version = |origin: Origin| {
            let (loader, pool) = known.versions.entry(origin.clone()).or_insert_with(|| {
                let pool = Pool::new(name, self.patience, self.metrics.of_model(name));
                (Loader::start(name, origin.clone(), self.changed.clone()), pool)
            });
            let records: Vec<_> = records.iter().copied().filter(|&record| Origin::from(record) == origin).collect();
            let own = reports.iter().filter(|(pulse, _)| Origin::from(*pulse) == origin);
            let replicas: Vec<_> = own.filter_map(|&&report| serving(report)).collect();
            let reported = replicas.iter().map(|replica| replica.context_length).min();
            let recorded = records.iter().map(|record| record.context_length).filter(|&length| length > 0).min();
            let outlook = outlook(name, status, &records, proven.is_some_and(|proven| Origin::from(proven) == origin));
            let is_hopeless = matches!(outlook, Outlook::GiveUp(_));
            let capacity = spec.options.max_waiting_requests as usize + spec.options.max_num_seqs as usize;
            pool.update(replicas, outlook, capacity);
            let context = reported.or(recorded).or(spec.options.max_model_len);
            let assignments = view.assignments.values().filter(|it| it.model.name == *name && !it.retiring);
            let assignments = assignments.filter(|it| Origin::from(&it.model) == origin);
            let pixel_room = assignments.filter_map(|it| it.pixel_room).min();
            let (metadata, policy) = (loader.metadata(), Policy::new(&spec.options, pixel_room));
            Version { name: name.clone(), metadata, pool: pool.clone(), context, is_hopeless, policy }
        };
        let versions = origins.into_iter().map(version).collect();
        Entry {
            names: [name].into_iter().chain(&spec.aliases).cloned().collect(),
            adapters: spec.adapters.iter().filter(|adapter| adapter.is_pinned()).cloned().collect(),
            created: known.created,
            parsers: spec.into(),
            versions,
        }
    }
}

/// Each replica once, from the coordinator that has its highest epoch.
fn latest_reports(news: &[Arc<News>]) -> Vec<Report<'_>> {
    let mut reports: Vec<_> =
        news.iter().flat_map(|news| news.replicas.iter().map(move |pulse| (pulse, &**news))).collect();
    reports.sort_by(|(a, _), (b, _)| a.id.cmp(&b.id).then(epoch(b).cmp(&epoch(a))));
    reports.dedup_by(|(a, _), (b, _)| a.id == b.id);
    reports
}

fn epoch(pulse: &ReplicaPulse) -> Epoch {
    let epoch = pulse.epoch.unwrap_or_default();
    Epoch { revision: epoch.revision, attempt: epoch.attempt }
}

fn serving((pulse, news): Report) -> Option<Replica> {
    (pulse.accepts() != Accepts::Nothing).then(|| Replica {
        id: pulse.id.clone(),
        epoch: epoch(pulse),
        takes_new_work: pulse.accepts() == Accepts::All,
        context_length: pulse.context_length,
        sequences: pulse.sequences as usize,
        waiting: pulse.waiting as usize,
        kv_pages: pulse.kv_pages,
        kv_pages_used: pulse.kv_pages_used,
        has_encoder: pulse.encoders.iter().any(|encoder| encoder.phase() == Phase::Serving),
        reported_at: news.at,
        connection: news.connection.clone(),
    })
}

fn outlook(name: &str, status: Option<&ModelStatus>, records: &[&ReplicaRecord], has_served: bool) -> Outlook {
    let error = status.and_then(|status| status.error.as_deref());
    if status.is_some_and(|status| status.state == ModelState::Failed) && !has_served {
        let cause = error.unwrap_or("see `flotilla status`");
        return Outlook::GiveUp(ErrorKind::Unavailable.because(format!("`{name}` failed to load: {cause}")));
    }
    let failure = records.iter().find_map(|record| Some(record.failure.as_ref()?.cause.as_str()));
    let any = |state| records.iter().any(|record| record.state == state);
    let state = if any(ReplicaState::Serving) {
        "its coordinator does not answer"
    } else if any(ReplicaState::Draining) {
        "its replicas are cordoned or stopping"
    } else {
        "its workers are starting"
    };
    Outlook::Wait(failure.or(error).unwrap_or(state).to_owned())
}
