//! Holds a sequence's news until its reader wants it, so that the scheduler never waits for a reader.

use std::{
    sync::Mutex,
    task::{Context, Poll, Waker},
};

use flotilla_proto::internal::{Finish, GenerateUpdate, Want};
use tonic::Status;

use crate::{lock, scheduler::Output};

pub struct Mailbox(Mutex<State>);

struct State {
    /// Everything since the last read, as one update.
    unread: Option<GenerateUpdate>,
    failure: Option<Status>,
    closed: bool,
    reader: Option<Waker>,
}

impl Mailbox {
    /// The first update is empty, and says that the sequence is queued.
    pub fn new() -> Self {
        Self(Mutex::new(State { unread: Some(GenerateUpdate::default()), failure: None, closed: false, reader: None }))
    }

    pub fn deliver(&self, output: Output) {
        self.change(|state| {
            state.closed = output.finish != Finish::Unspecified;
            output.append_to(state.unread.get_or_insert_default());
        });
    }

    pub fn ask(&self, want: Want) {
        self.change(|state| state.unread.get_or_insert_default().wanted.push(want));
    }

    /// The reader gets what was delivered first, then `status`.
    pub fn fail(&self, status: Status) {
        self.change(|state| {
            state.failure = Some(status);
            state.closed = true;
        });
    }

    pub fn poll(&self, context: &Context<'_>) -> Poll<Option<Result<GenerateUpdate, Status>>> {
        let mut state = lock(&self.0);
        if let Some(update) = state.unread.take() {
            Poll::Ready(Some(Ok(update)))
        } else if state.closed {
            Poll::Ready(state.failure.take().map(Err))
        } else {
            state.reader = Some(context.waker().clone());
            Poll::Pending
        }
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.0);
        change(&mut state);
        let reader = state.reader.take();
        drop(state);
        if let Some(reader) = reader {
            reader.wake();
        }
    }
}
