//! Runs the replicas that are assigned to this coordinator, and keeps their records in the store.

use std::{
    collections::BTreeMap,
    io,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use flotilla_cluster::{Assignment, Batch, Cluster, CoordinatorRecord, Link, ReplicaRecord, View, ViewReceiver};
use futures::future::join_all;
use tokio::{runtime, sync::oneshot, time::sleep};

use crate::{
    metrics::CoordinatorMetrics,
    replica::Replica,
    service::{Service, Station},
    ticks::{self, TICK},
};

/// How long a retiring replica's streams have to end.
const RETIREMENT_DEADLINE: Duration = Duration::from_secs(600);

pub struct Reconciler<'a> {
    own: &'a CoordinatorRecord,
    service: &'a Service,
    metrics: &'a CoordinatorMetrics,
    step_timeout: Option<Duration>,
    replicas: BTreeMap<String, Running>,
}

struct Running {
    station: Arc<Station>,
    /// Dropping it ends the replica's thread.
    thread: Option<oneshot::Sender<()>>,
    retiring_since: Option<Instant>,
}

impl<'a> Reconciler<'a> {
    pub fn new(
        own: &'a CoordinatorRecord,
        service: &'a Service,
        metrics: &'a CoordinatorMetrics,
        step_timeout: Option<Duration>,
    ) -> Self {
        Self { own, service, metrics, step_timeout, replicas: BTreeMap::new() }
    }

    /// While the store is away the view stays as it was, and so do the replicas.
    pub async fn run(mut self, mut view: ViewReceiver) {
        let mut ticks = ticks::start();
        view.mark_changed();
        loop {
            tokio::select! {
                Ok(()) = view.changed() => self.follow(&view.borrow_and_update()),
                _ = ticks.tick() => {}
            }
            self.tend();
        }
    }

    fn follow(&mut self, view: &View) {
        self.metrics.follow(view);
        let is_own = |assignment: &&Assignment| assignment.coordinator.is_same_process(self.own);
        self.replicas.retain(|id, Running { station, .. }| {
            let wanted = view.assignments.get(id).filter(is_own);
            if wanted.is_none() {
                tracing::info!(replica = %id, "the replica is no longer assigned here");
                self.service.route(id, None);
                self.metrics.forget(&station.assignment);
            }
            wanted.is_some_and(|assignment| assignment.revision == station.assignment.revision)
        });
        for assignment in view.assignments.values().filter(is_own).filter(|it| is_well_formed(it)) {
            let running = self.replicas.entry(assignment.id.clone()).or_insert_with(|| {
                let station = Arc::new(Station::new(assignment.clone(), self.service.changes().clone()));
                self.service.route(&assignment.id, Some(station.clone()));
                Running { station, thread: None, retiring_since: None }
            });
            running.station.experts.iter().for_each(|desk| desk.follow(view));
            running.station.encoders.follow(&assignment.encoders);
            running.station.take_new_work(!assignment.retiring && !view.cordons.contains_key(&assignment.id));
            if assignment.retiring {
                running.retiring_since.get_or_insert_with(Instant::now);
            }
        }
    }

    /// Stops the replicas that have retired, and starts any other that has no thread.
    fn tend(&mut self) {
        for Running { station, thread, retiring_since } in self.replicas.values_mut() {
            if retiring_since.is_some_and(|since| station.sequences() == 0 || since.elapsed() >= RETIREMENT_DEADLINE) {
                station.stop();
                *thread = None;
            } else if thread.as_ref().is_none_or(oneshot::Sender::is_closed) {
                let replica = Replica {
                    station: station.clone(),
                    step_timeout: self.step_timeout,
                    metrics: self.metrics.of(&station.assignment),
                    service_runtime: runtime::Handle::current(),
                };
                let log = |error: &_| tracing::error!(replica = %station.assignment.id, "cannot start: {error}");
                *thread = spawn(replica).inspect_err(log).ok();
            }
        }
    }
}

/// An operator can write anything to the store.
pub fn is_well_formed(assignment: &Assignment) -> bool {
    let width = assignment.split().width();
    !assignment.workers.is_empty()
        && Some(assignment.workers.len()) == width.checked_mul(assignment.stages.len())
        && assignment.experts.as_ref().is_none_or(|layout| layout.suits(width))
}

/// A replica and its connections have a thread to themselves, so that no amount of client traffic delays a step.
fn spawn(replica: Replica) -> io::Result<oneshot::Sender<()>> {
    let (handle, dropped) = oneshot::channel::<()>();
    thread::Builder::new().name("replica".into()).spawn(move || {
        let until_dropped = async {
            tokio::select! {
                biased;
                _ = dropped => {}
                () = replica.run() => {}
            }
        };
        match runtime::Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => runtime.block_on(until_dropped),
            Err(error) => tracing::error!("cannot start a replica's runtime: {error}"),
        }
    })?;
    Ok(handle)
}

/// Writes each replica's record whenever the store's differs, so an outage or a wipe needs no special care.
pub async fn publish(cluster: &Cluster, service: &Service) {
    let (mut view, mut changes) = (cluster.view(), service.changes().subscribe());
    loop {
        let batches: Vec<_> = {
            let view = view.borrow_and_update();
            service.stations().iter().filter_map(|station| correction(&view, &station.record())).collect()
        };
        let outcomes = join_all(batches.into_iter().map(|batch| cluster.commit(batch))).await;
        if let Some(&written) = outcomes.iter().flatten().max() {
            // Until the view has caught up, it cannot say what is still to be written.
            let _ = ticks::unless_silent(async { view.wait_for(|view| view.revision >= written).await.is_ok() }).await;
        } else if let Some(Err(error)) = outcomes.first() {
            tracing::debug!("cannot write a replica's record: {error}");
            sleep(TICK).await;
        } else {
            tokio::select! {
                Ok(()) = view.changed() => {}
                _ = changes.changed() => {}
            }
        }
    }
}

/// It holds only while the assignment does, so a coordinator that wakes up displaced overwrites nothing.
fn correction(view: &View, record: &ReplicaRecord) -> Option<Batch> {
    let is_assigned = view.assignments.get(&record.id).is_some_and(|it| it.revision == record.epoch.revision);
    (view.link != Link::Lost && is_assigned && view.replicas.get(&record.id) != Some(record)).then(|| {
        let mut batch = Batch::default();
        batch.require::<Assignment>(&record.id, view.revision_of::<Assignment>(&record.id));
        batch.put(record);
        batch
    })
}
