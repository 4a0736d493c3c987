//! What the rest of the coordinator knows of a replica that runs on its own thread.

use std::sync::{Arc, Mutex};

use flotilla_cluster::{Assignment, Epoch, Failure, ReplicaRecord, ReplicaState};
use flotilla_proto::internal::{Accepts, GenerateRequest, Heartbeat, ReplicaPulse};
use tokio::sync::watch;

use super::Session;
use crate::{encoders::Encoders, experts::Desk, lock, metrics::Load};

/// One replica under one revision of its assignment.
pub struct Station {
    pub assignment: Assignment,
    pub experts: Option<Desk>,
    pub encoders: Encoders,
    state: Mutex<State>,
    changes: watch::Sender<()>,
}

struct State {
    record: ReplicaRecord,
    /// Present while it serves.
    session: Option<Arc<Session>>,
    ranks: Vec<Heartbeat>,
    takes_new_work: bool,
    load: Load,
}

impl Station {
    pub fn new(assignment: Assignment, changes: watch::Sender<()>) -> Self {
        let record = ReplicaRecord {
            id: assignment.id.clone(),
            model: assignment.model.name.clone(),
            source: assignment.model.source.clone(),
            commit: assignment.model.commit.clone(),
            epoch: Epoch { revision: assignment.revision, attempt: 0 },
            tp: assignment.tp,
            pp: assignment.pp(),
            workers: assignment.workers.iter().map(|worker| worker.id.clone()).collect(),
            coordinator: assignment.coordinator.address.clone(),
            reason: assignment.reason.clone(),
            ..ReplicaRecord::default()
        };
        let state =
            Mutex::new(State { record, session: None, ranks: Vec::new(), takes_new_work: true, load: Load::default() });
        Self { experts: Desk::new(&assignment), encoders: Encoders::new(changes.clone()), assignment, state, changes }
    }

    pub fn begin_epoch(&self) -> Epoch {
        let mut epoch = Epoch::default();
        self.change(|State { record, session, .. }| {
            record.epoch.attempt += 1;
            epoch = record.epoch;
            *session = None;
            // A replica that is only trying a lost worker again stays failed until it gets somewhere.
            if record.failure.is_none() {
                record.state = ReplicaState::Forming;
            }
        });
        epoch
    }

    /// Called only while every rank is being heard.
    pub fn hear(&self, ranks: Vec<Heartbeat>) {
        let mut state = lock(&self.state);
        state.ranks = ranks;
        if state.record.state == ReplicaState::Failed {
            state.record.state = ReplicaState::Forming;
            self.changes.send_replace(());
        }
    }

    pub fn serve(&self, session: Arc<Session>, load: Load) {
        self.change(|state| {
            if let Some(failure) = state.record.failure.take() {
                state.record.reason = failure.cause;
            }
            state.record.state = ReplicaState::Serving;
            state.record.context_length = session.limits().context_length as u32;
            (state.session, state.load) = (Some(session), load);
        });
    }

    pub fn fail(&self, failure: Failure) {
        self.change(|state| {
            (state.record.state, state.record.failure) = (ReplicaState::Failed, Some(failure));
            (state.session, state.ranks) = (None, Vec::new());
        });
    }

    pub fn stop(&self) {
        self.change(|state| {
            (state.record.state, state.session, state.ranks) = (ReplicaState::Stopped, None, Vec::new());
        });
    }

    pub fn take_new_work(&self, takes: bool) {
        if std::mem::replace(&mut lock(&self.state).takes_new_work, takes) != takes {
            self.changes.send_replace(());
        }
    }

    pub fn session_for(&self, request: &GenerateRequest) -> Option<Arc<Session>> {
        let state = lock(&self.state);
        state.session.clone().filter(|_| state.takes_new_work || request.resumed)
    }

    pub fn session(&self) -> Option<Arc<Session>> {
        lock(&self.state).session.clone()
    }

    pub fn sequences(&self) -> usize {
        lock(&self.state).session.as_ref().map_or(0, |session| session.sequences())
    }

    pub fn record(&self) -> ReplicaRecord {
        let (encoders, state) = (self.encoders.records(), lock(&self.state));
        let mut record = ReplicaRecord { encoders, ..state.record.clone() };
        if record.state == ReplicaState::Serving && !state.takes_new_work {
            record.state = ReplicaState::Draining;
        }
        record
    }

    pub fn pulse(&self, expert_counts: bool) -> ReplicaPulse {
        let experts = self.experts.as_ref().map(|desk| desk.pulse(expert_counts));
        let (encoders, options) = (self.encoders.heartbeats(), &self.assignment.model.options);
        let State { record, session, ranks, takes_new_work, load } = &*lock(&self.state);
        let accepts = match session {
            None => Accepts::Nothing,
            Some(_) if *takes_new_work => Accepts::All,
            Some(_) => Accepts::Resumes,
        };
        let count = |count: usize| u32::try_from(count).unwrap_or(u32::MAX);
        ReplicaPulse {
            id: record.id.clone(),
            model: record.model.clone(),
            source: record.source.clone(),
            commit: record.commit.clone().unwrap_or_default(),
            epoch: Some(record.epoch.into()),
            accepts: accepts.into(),
            context_length: record.context_length,
            sequences: session.as_ref().map_or(0, |session| count(session.sequences())),
            capacity: session.as_ref().map_or(0, |session| count(session.limits().sequences)),
            max_running: session.as_ref().map_or_else(
                || options.max_num_seqs.saturating_mul(self.assignment.split().attention_groups),
                |session| count(session.limits().sequences).saturating_sub(options.max_waiting_requests),
            ),
            experts,
            ranks: ranks.clone(),
            encoders,
            waiting: load.waiting.get() as u32,
            kv_pages: load.pages.get() as u32,
            kv_pages_used: load.pages_used.get() as u32,
            generated_tokens: load.generated_tokens.get(),
        }
    }

    /// Nothing follows a stop, whatever the replica's thread was about to say.
    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        if state.record.state != ReplicaState::Stopped {
            change(&mut state);
            self.changes.send_replace(());
        }
    }
}
