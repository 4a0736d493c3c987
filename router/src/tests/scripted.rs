//! A coordinator that generates a request's forced tokens, then `x`, unless it is cued to do otherwise.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use flotilla_proto::internal::{
    Finish, GenerateRequest, GenerateUpdate, Logprobs, Pulse, ReplicaPulse, Supplied, SupplyRequest, WatchRequest,
    coordinator_server::Coordinator,
};
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use tonic::{Request, Response, Status};

pub const CACHED_TOKENS: u32 = 1;

pub enum Cue {
    Refuse(Status),
    /// Sends these, and then stays open in silence.
    Send(Vec<Result<GenerateUpdate, Status>>),
    /// Sends so many updates of its usual answer, and then this status.
    Break(usize, Status),
    /// Sends tokens without end.
    Flood,
}

#[derive(Clone, Default)]
pub struct Scripted(Arc<Mutex<Record>>);

#[derive(Default)]
struct Record {
    cues: VecDeque<Cue>,
    replicas: Vec<ReplicaPulse>,
    is_silent: bool,
    calls: Vec<GenerateRequest>,
    streams: Vec<Weak<()>>,
}

impl Scripted {
    /// Each applies to one call, in order.
    pub fn cue(&self, cue: Cue) {
        self.0.lock().unwrap().cues.push_back(cue);
    }

    pub fn forget_cues(&self) {
        self.0.lock().unwrap().cues.clear();
    }

    pub fn report(&self, replicas: impl IntoIterator<Item = ReplicaPulse>) {
        self.0.lock().unwrap().replicas = replicas.into_iter().collect();
    }

    /// Sends no more pulses, and keeps its connections open.
    pub fn fall_silent(&self) {
        self.0.lock().unwrap().is_silent = true;
    }

    pub fn calls(&self) -> Vec<GenerateRequest> {
        self.0.lock().unwrap().calls.clone()
    }

    pub fn open_streams(&self) -> usize {
        self.0.lock().unwrap().streams.iter().map(Weak::strong_count).sum()
    }
}

/// The alternatives are the bytes from 0xE0 on, which are not whole characters.
fn scores(token: u32, alternatives: u32) -> Logprobs {
    let top_logprobs = (1..=alternatives).map(|rank| -(rank as f32) / 4.0).collect();
    Logprobs { logprob: -(token as f32), top_tokens: (0xE0..0xE0 + alternatives).collect(), top_logprobs }
}

pub fn update(tokens: &[u32], alternatives: Option<u32>) -> GenerateUpdate {
    let logprobs = tokens.iter().filter_map(|&token| Some(scores(token, alternatives?))).collect();
    GenerateUpdate { tokens: tokens.to_vec(), logprobs, cached_tokens: CACHED_TOKENS, ..GenerateUpdate::default() }
}

fn answer(call: &GenerateRequest) -> Vec<Result<GenerateUpdate, Status>> {
    let sampling = call.sampling.as_ref().unwrap();
    let prompt_scores = call.prompt[1..].iter().filter_map(|&token| Some(scores(token, sampling.prompt_logprobs?)));
    let mut updates = vec![GenerateUpdate::default()];
    updates.extend(prompt_scores.map(|scores| GenerateUpdate { prompt_logprobs: vec![scores], ..update(&[], None) }));
    let mut finish = Finish::Length;
    for position in call.generated.len()..call.max_tokens as usize {
        let token = sampling.forced_tokens.get(position).copied().unwrap_or(b'x'.into());
        updates.push(update(&[token], sampling.logprobs));
        if sampling.stop_tokens.contains(&token) {
            finish = Finish::StopToken;
            break;
        }
    }
    updates.last_mut().unwrap().set_finish(finish);
    updates.into_iter().map(Ok).collect()
}

#[tonic::async_trait]
impl Coordinator for Scripted {
    type GenerateStream = BoxStream<'static, Result<GenerateUpdate, Status>>;
    type WatchStream = BoxStream<'static, Result<Pulse, Status>>;

    async fn supply(&self, _: Request<SupplyRequest>) -> Result<Response<Supplied>, Status> {
        Ok(Response::new(Supplied {}))
    }

    async fn watch(&self, _: Request<WatchRequest>) -> Result<Response<Self::WatchStream>, Status> {
        let pulses = stream::repeat(self.clone()).filter_map(async |coordinator| {
            tokio::time::sleep(Duration::from_millis(20)).await;
            let record = coordinator.0.lock().unwrap();
            (!record.is_silent).then(|| Ok(Pulse { instance: 1, replicas: record.replicas.clone() }))
        });
        Ok(Response::new(pulses.boxed()))
    }

    async fn generate(&self, call: Request<GenerateRequest>) -> Result<Response<Self::GenerateStream>, Status> {
        let (call, mut record, alive) = (call.into_inner(), self.0.lock().unwrap(), Arc::new(()));
        let updates = match record.cues.pop_front() {
            None => stream::iter(answer(&call)).boxed(),
            Some(Cue::Refuse(status)) => return Err(status),
            Some(Cue::Send(updates)) => stream::iter(updates).chain(stream::pending()).boxed(),
            Some(Cue::Break(updates, status)) => {
                stream::iter(answer(&call)).take(updates).chain(stream::iter([Err(status)])).boxed()
            }
            Some(Cue::Flood) => stream::repeat(Ok(update(&[b'x'.into(); 16], Some(20)))).boxed(),
        };
        record.calls.push(call);
        record.streams.push(Arc::downgrade(&alive));
        let paced = updates.then(move |update| {
            let _alive = &alive;
            async {
                tokio::task::yield_now().await;
                update
            }
        });
        Ok(Response::new(paced.boxed()))
    }
}
