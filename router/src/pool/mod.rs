//! The replicas of one checkpoint, and the sequences that wait for a place on one.

mod replica;

use std::{
    pin::pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::{
    sync::{Mutex as Line, Notify},
    time::{Instant, sleep},
};

use self::replica::Slot;
pub use self::replica::{Load, Replica, Seat};
use crate::{
    balance::{Balancer, Prefixes},
    error::{ApiError, ApiResult, ErrorKind},
    metrics::ModelMetrics,
};

/// What a sequence needs of a replica.
pub struct Demand<'a> {
    pub prefixes: &'a Prefixes,
    /// Its prompt and its longest answer.
    pub context: usize,
    pub kind: Kind,
    pub has_media: bool,
    /// Replicas that have refused it for a full queue, by [`Seat::replica_key`].
    pub full: &'a [u64],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    New,
    /// It has this many tokens to compute before it goes on.
    Resume(usize),
}

pub struct Pool {
    pub metrics: Arc<ModelMetrics>,
    /// How long a sequence is held while no replica serves.
    pub patience: Duration,
    model: String,
    state: Mutex<State>,
    /// Wakes the head of each line.
    changed: Notify,
    /// These locks are fair, so each is a queue that a cancelled request simply leaves.
    resume_line: Line<()>,
    new_line: Line<()>,
}

struct State {
    slots: Vec<Slot>,
    balancer: Balancer,
    resumes: Waiters,
    new_work: Waiters,
    most_held_new: usize,
    outlook: Outlook,
}

/// The sequences of one kind.
#[derive(Clone, Copy)]
struct Waiters {
    held: usize,
    /// When some replica was last known to take them.
    served_at: Instant,
}

/// What to expect if no replica is usable, and why none is.
#[derive(Clone)]
pub enum Outlook {
    Wait(String),
    GiveUp(ApiError),
}

/// A sequence's place in a line, until it is dropped.
struct Held<'a>(&'a Pool, Kind);

impl Pool {
    pub fn new(model: &str, patience: Duration, metrics: Arc<ModelMetrics>) -> Arc<Self> {
        let waiters = Waiters { held: 0, served_at: Instant::now() };
        let state = State {
            slots: Vec::new(),
            balancer: Balancer::default(),
            resumes: waiters,
            new_work: waiters,
            most_held_new: 0,
            outlook: Outlook::Wait(String::new()),
        };
        let (state, changed, resume_line, new_line) = (Mutex::new(state), Notify::new(), Line::new(()), Line::new(()));
        Arc::new(Self { metrics, patience, model: model.to_owned(), state, changed, resume_line, new_line })
    }

    /// `replicas` are all those that serve now.
    pub fn update(&self, replicas: Vec<Replica>, outlook: Outlook, most_held_new: usize) {
        let mut state = self.state();
        let state = &mut *state;
        state.note_served();
        let mut known = std::mem::take(&mut state.slots);
        for replica in replicas {
            let slot = known.iter().position(|slot| slot.holds(&replica)).map(|index| known.swap_remove(index));
            state.slots.push(Slot::updated(slot, replica));
        }
        if !known.is_empty() {
            state.balancer.retain(|key| state.slots.iter().any(|slot| slot.candidate().replica == key));
        }
        (state.outlook, state.most_held_new) = (outlook, most_held_new);
        self.changed.notify_waiters();
    }

    /// Fails whatever is held, now or later.
    pub fn close(&self, error: ApiError) {
        self.update(Vec::new(), Outlook::GiveUp(error), 0);
    }

    /// The sequences on a replica that takes new work, on average, or why there is no such replica.
    pub fn mean_load(&self) -> ApiResult<usize> {
        let state = self.state();
        let total: usize = state.taking(Kind::New).map(|slot| slot.candidate().load).sum();
        total.checked_div(state.taking(Kind::New).count()).ok_or_else(|| self.outage(&state))
    }

    pub fn add_to(&self, load: &mut Load) {
        let state = self.state();
        load.waiting += (state.resumes.held + state.new_work.held) as f64;
        state.slots.iter().for_each(|slot| slot.add_to(load));
    }

    /// Waits for a place. Resumes go first, and each kind in order of arrival. It fails once the patience has passed,
    /// counted from `since` or from the start of the outage if that is later.
    pub async fn seat(self: &Arc<Self>, demand: &Demand<'_>, since: Instant) -> ApiResult<Seat> {
        let _held = {
            let mut state = self.state();
            if state.waiters(demand.kind).held == 0
                && let Some(seat) = self.try_seat(&mut state, demand)?
            {
                return Ok(seat);
            }
            self.hold(&mut state, demand.kind)?
        };
        tokio::select! {
            biased;
            seat = self.queue(demand) => seat,
            error = self.lose_patience(demand.kind, since) => Err(error),
        }
    }

    async fn queue(self: &Arc<Self>, demand: &Demand<'_>) -> ApiResult<Seat> {
        let _head = if demand.kind == Kind::New { &self.new_line } else { &self.resume_line }.lock().await;
        loop {
            let changed = pin!(self.changed.notified());
            if let Some(seat) = self.try_seat(&mut self.state(), demand)? {
                return Ok(seat);
            }
            changed.await;
        }
    }

    async fn lose_patience(&self, kind: Kind, since: Instant) -> ApiError {
        loop {
            let left = {
                let mut state = self.state();
                state.note_served();
                let left = self.patience.saturating_sub(since.max(state.waiters(kind).served_at).elapsed());
                if left.is_zero() && state.taking(kind).next().is_none() {
                    let mut error = self.outage(&state);
                    error.message += &format!(". The request waited {:?} (--resume-timeout)", self.patience);
                    return error;
                }
                left
            };
            sleep(left.max(Duration::from_millis(50))).await;
        }
    }

    fn try_seat(self: &Arc<Self>, state: &mut State, demand: &Demand) -> ApiResult<Option<Seat>> {
        let Some(longest) = state.taking(demand.kind).map(Slot::context_length).max() else {
            return if let Outlook::GiveUp(error) = &state.outlook { Err(error.clone()) } else { Ok(None) };
        };
        if demand.kind == Kind::New && state.resumes.held > 0 {
            return Ok(None);
        }
        let mut slots: Vec<_> = state.slots.iter().filter(|slot| slot.takes(demand.kind)).collect();
        slots.retain(|slot| slot.context_length() >= demand.context.min(longest));
        slots.retain(|slot| !demand.full.contains(&slot.candidate().replica));
        if slots.is_empty() {
            return Err(ErrorKind::Overloaded.because(format!(
                "the queue of every replica of `{}` is full (--max-waiting-requests). Try again shortly",
                self.model
            )));
        }
        if demand.has_media && slots.iter().any(|slot| slot.has_encoder()) {
            slots.retain(|slot| slot.has_encoder());
        }
        // A resume on a retiring replica would keep it from stopping.
        if slots.iter().any(|slot| slot.takes(Kind::New)) {
            slots.retain(|slot| slot.takes(Kind::New));
        }
        slots.retain(|slot| slot.has_room_for(demand.kind));
        let candidates: Vec<_> = slots.iter().map(|slot| slot.candidate()).collect();
        Ok(state.balancer.choose(demand.prefixes, &candidates).map(|index| slots[index].seat(self, demand.kind)))
    }

    fn hold(&self, state: &mut State, kind: Kind) -> ApiResult<Held<'_>> {
        if kind == Kind::New && state.new_work.held >= state.most_held_new {
            return Err(ErrorKind::Overloaded.because(format!(
                "{} sequences are already waiting for a replica of `{}` (--max-waiting-requests). Try again shortly",
                state.new_work.held, self.model
            )));
        }
        state.waiters(kind).held += 1;
        self.metrics.held_sequences.inc();
        Ok(Held(self, kind))
    }

    fn outage(&self, state: &State) -> ApiError {
        match &state.outlook {
            Outlook::Wait(cause) => {
                let cause = state.slots.iter().find_map(Slot::failure).unwrap_or(cause);
                ErrorKind::Unavailable.because(format!("no replica of `{}` is ready: {cause}", self.model))
            }
            Outlook::GiveUp(error) => error.clone(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn taking(&self, kind: Kind) -> impl Iterator<Item = &Slot> {
        self.slots.iter().filter(move |slot| slot.takes(kind))
    }

    /// Call it before anything that may start an outage.
    fn note_served(&mut self) {
        for kind in [Kind::New, Kind::Resume(0)] {
            if self.taking(kind).next().is_some() {
                self.waiters(kind).served_at = Instant::now();
            }
        }
    }

    fn waiters(&mut self, kind: Kind) -> &mut Waiters {
        if kind == Kind::New { &mut self.new_work } else { &mut self.resumes }
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        let Self(pool, kind) = *self;
        pool.state().waiters(kind).held -= 1;
        pool.metrics.held_sequences.dec();
        if kind != Kind::New {
            pool.changed.notify_waiters();
        }
    }
}
