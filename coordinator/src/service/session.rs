//! The streams of one replica in one epoch, between the gRPC service and the replica's thread.

use std::{
    collections::HashMap,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll},
};

use flotilla_proto::internal::{Finish, GenerateRequest, GenerateUpdate, SupplyRequest, Want};
use futures::Stream;
use tokio::{runtime::Handle, sync::mpsc};
use tonic::Status;

use super::{Limits, mailbox::Mailbox};
use crate::{
    lock,
    scheduler::{Blame, Output, Sequence, SequenceId},
};

pub enum Event {
    Submit(SequenceId, Box<Sequence>),
    Cancel(SequenceId),
    Supply(SupplyRequest),
}

enum News {
    Outputs(Vec<Output>),
    Ask(SequenceId, Want),
    Refusal(SequenceId, Status),
    Lost(String, Option<Blame>),
}

pub struct Session {
    limits: Limits,
    prefix_caching: bool,
    events: mpsc::UnboundedSender<Event>,
    streams: Mutex<Streams>,
}

#[derive(Default)]
struct Streams {
    open: HashMap<SequenceId, Arc<Mailbox>>,
    arrivals: u64,
    /// Why the epoch ended, once it has.
    lost: Option<Status>,
}

/// The replica's end of a session. Dropping it fails every stream.
pub struct Port {
    pub events: mpsc::UnboundedReceiver<Event>,
    news: mpsc::UnboundedSender<News>,
}

impl Port {
    // The fan-out task outlives the port unless its runtime is shutting down, when nobody is left to tell.
    pub fn deliver(&self, outputs: Vec<Output>) {
        if !outputs.is_empty() {
            let _ = self.news.send(News::Outputs(outputs));
        }
    }

    pub fn ask(&self, id: SequenceId, want: Want) {
        let _ = self.news.send(News::Ask(id, want));
    }

    /// Ends the stream of a sequence that the scheduler has let go.
    pub fn refuse(&self, id: SequenceId, status: Status) {
        let _ = self.news.send(News::Refusal(id, status));
    }

    pub fn fail(self, cause: String, blame: Option<Blame>) {
        let _ = self.news.send(News::Lost(cause, blame));
    }
}

impl Session {
    /// Results are fanned out on `runtime`, so that waking hundreds of readers never delays a step.
    pub fn open(limits: Limits, prefix_caching: bool, runtime: &Handle) -> (Arc<Self>, Port) {
        let (event_sender, events) = mpsc::unbounded_channel();
        let (news, news_receiver) = mpsc::unbounded_channel();
        let session = Arc::new(Self { limits, prefix_caching, events: event_sender, streams: Mutex::default() });
        runtime.spawn(session.clone().fan_out(news_receiver));
        (session, Port { events, news })
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// Running and waiting.
    pub fn sequences(&self) -> usize {
        lock(&self.streams).open.len()
    }

    pub fn submit(self: Arc<Self>, request: GenerateRequest) -> Result<Updates, Status> {
        self.limits.check(&request)?;
        let (resumes, priority) = (request.resumed, request.priority);
        let sequence = Box::new(Sequence::new(request, self.prefix_caching, self.limits.media));
        let mailbox = Arc::new(Mailbox::new());

        let mut streams = lock(&self.streams);
        if let Some(status) = &streams.lost {
            return Err(status.clone());
        }
        if streams.open.len() >= self.limits.sequences && !resumes {
            return Err(Status::resource_exhausted(format!(
                "the replica's queue is full, with {} sequences running or waiting; try again shortly",
                streams.open.len()
            )));
        }
        streams.arrivals += 1;
        let id = SequenceId::new(streams.arrivals, resumes).with_priority(priority);
        streams.open.insert(id, mailbox.clone());
        // If the port is gone, the fan-out task is about to fail this stream with the others.
        let _ = self.events.send(Event::Submit(id, sequence));
        drop(streams);
        Ok(Updates { id, mailbox, session: self })
    }

    /// Once the epoch has ended, nobody wants it.
    pub fn supply(&self, request: SupplyRequest) {
        let _ = self.events.send(Event::Supply(request));
    }

    async fn fan_out(self: Arc<Self>, mut news: mpsc::UnboundedReceiver<News>) {
        let (cause, blame) = loop {
            match news.recv().await {
                Some(News::Outputs(outputs)) => self.deliver(outputs),
                Some(News::Ask(id, want)) => lock(&self.streams).open.get(&id).into_iter().for_each(|it| it.ask(want)),
                Some(News::Refusal(id, status)) => {
                    if let Some(mailbox) = lock(&self.streams).open.remove(&id) {
                        mailbox.fail(status);
                    }
                }
                Some(News::Lost(cause, blame)) => break (cause, blame),
                None => break ("it was moved or stopped".to_owned(), None),
            }
        };
        let status = Status::unavailable(format!("the replica was lost: {cause}"));
        let mut streams = lock(&self.streams);
        let (struck, verdict) = match blame {
            Some(Blame::Alone(id)) => {
                (vec![id], Status::internal(format!("this request makes workers fail, even alone: {cause}")))
            }
            Some(Blame::Shared(ids)) => (ids, Status::aborted(status.message())),
            None => (Vec::new(), status.clone()),
        };
        struck.iter().filter_map(|id| streams.open.remove(id)).for_each(|mailbox| mailbox.fail(verdict.clone()));
        streams.open.drain().for_each(|(_, mailbox)| mailbox.fail(status.clone()));
        streams.lost = Some(status);
    }

    fn deliver(&self, outputs: Vec<Output>) {
        let mut streams = lock(&self.streams);
        for output in outputs {
            let (id, finish) = (output.id, output.finish);
            if let Some(mailbox) = streams.open.get(&id) {
                mailbox.deliver(output);
            }
            if finish != Finish::Unspecified {
                streams.open.remove(&id);
            }
        }
    }
}

/// One sequence's updates. Dropping it cancels the sequence.
pub struct Updates {
    id: SequenceId,
    mailbox: Arc<Mailbox>,
    session: Arc<Session>,
}

impl Stream for Updates {
    type Item = Result<GenerateUpdate, Status>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.mailbox.poll(context)
    }
}

impl Drop for Updates {
    fn drop(&mut self) {
        if lock(&self.session.streams).open.remove(&self.id).is_some() {
            let _ = self.session.events.send(Event::Cancel(self.id));
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::StreamExt;
    use tonic::Code;

    use super::*;
    use crate::scheduler::tests::request;

    fn open(sequences: usize) -> (Arc<Session>, Port) {
        let limits = Limits { vocabulary: 1000, context_length: 64, sequences, ..Limits::default() };
        Session::open(limits, true, &Handle::current())
    }

    fn token(id: SequenceId, token: u32) -> Output {
        let finish = Finish::Unspecified;
        Output {
            id,
            token: Some(token),
            logprobs: None,
            prompt_logprobs: Vec::new(),
            row_sum: Vec::new(),
            cached_tokens: 16,
            finish,
        }
    }

    #[tokio::test]
    async fn a_slow_reader_gets_one_update_with_every_token_and_then_the_failure() {
        let (session, port) = open(2);
        let mut slow = session.clone().submit(request(vec![1], 9)).unwrap();
        let mut prompt = session.clone().submit(request(vec![1], 9)).unwrap();
        (1..=3).for_each(|value| port.deliver(vec![token(slow.id, value)]));
        port.fail("worker-0 died".into(), None);
        while prompt.next().await.is_some() {}

        let update = slow.next().await.unwrap().unwrap();
        assert_eq!((update.tokens, update.cached_tokens), (vec![1, 2, 3], 16));
        let status = slow.next().await.unwrap().unwrap_err();
        assert_eq!((status.code(), status.message()), (Code::Unavailable, "the replica was lost: worker-0 died"));
        assert!(slow.next().await.is_none());
        assert_eq!(session.submit(request(vec![1], 9)).err().unwrap().code(), Code::Unavailable);
    }

    #[tokio::test]
    async fn a_full_queue_refuses_new_work_until_a_stream_is_dropped() {
        let (session, mut port) = open(1);
        let first = session.clone().submit(request(vec![1], 9)).unwrap();
        assert_eq!(session.clone().submit(request(vec![1], 9)).err().unwrap().code(), Code::ResourceExhausted);
        let first_id = first.id;
        drop(first);
        assert!(matches!(port.events.recv().await, Some(Event::Submit(id, _)) if id == first_id));
        assert!(matches!(port.events.recv().await, Some(Event::Cancel(id)) if id == first_id));
        let _second = session.clone().submit(request(vec![1], 9)).unwrap();
        let resumed = GenerateRequest { resumed: true, ..request(vec![1], 9) };
        assert!(session.submit(resumed).is_ok());
    }
}
