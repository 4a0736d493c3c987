//! A worker that computes nothing and answers at once, so that what is measured is the router and the coordinator.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::time::Duration;

use flotilla_proto::internal::worker_server::{Worker, WorkerServer};
use flotilla_proto::internal::{
    Command, Content, EncodeRequest, FetchRequest, Fetched, Heartbeat, Joined, Loaded, Phase, Ready, Report,
    StashRequest, Stashed, Step, StepDone, command, report,
};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tokio::sync::{mpsc, watch};
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
const PAGES: u32 = 1 << 17;

/// A replica of one stage. A real worker registers it, with `--advertise` set to its address.
#[derive(Clone)]
pub struct InstantWorker {
    pub address: SocketAddr,
    /// Every sequence cycles through these.
    tokens: Vec<u32>,
    step_time: Duration,
    is_paused: watch::Sender<bool>,
}

impl InstantWorker {
    /// With a `step_time` above zero it sleeps in each step, as a device would.
    pub fn start(address: IpAddr, tokens: Vec<u32>, step_time: Duration) -> Self {
        let listener = TcpListener::bind((address, 0)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let worker =
            Self { address: listener.local_addr().unwrap(), tokens, step_time, is_paused: watch::Sender::new(false) };
        let service = WorkerServer::new(worker.clone());
        // Among thousands of clients' tasks it would miss its heartbeats.
        std::thread::spawn(move || {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                let incoming = TcpIncoming::from(tokio::net::TcpListener::from_std(listener).unwrap());
                Server::builder().serve_with_incoming(service, incoming.with_nodelay(Some(true))).await
            })
        });
        worker
    }

    /// While it is paused it finishes no step, so that streams pile up.
    pub fn pause(&self, is_paused: bool) {
        self.is_paused.send_replace(is_paused);
    }

    async fn obey(self, mut commands: Streaming<Command>, reports: mpsc::UnboundedSender<Report>) -> Option<()> {
        let (mut epoch, mut last_finished_step, mut uncomputed) = (None, 0, HashMap::new());
        let (mut beats, mut is_paused) = (tokio::time::interval(HEARTBEAT_INTERVAL), self.is_paused.subscribe());
        loop {
            let kind = tokio::select! {
                _ = beats.tick() => {
                    let phase = Phase::Serving.into();
                    report::Kind::Heartbeat(Heartbeat { last_finished_step, phase, ..Heartbeat::default() })
                }
                command = async {
                    is_paused.wait_for(|is_paused| !is_paused).await.ok()?;
                    commands.message().await.ok()?
                } => {
                    let command = command?;
                    epoch = command.epoch;
                    match command.kind? {
                        command::Kind::LoadAdapter(_) => unreachable!("the model has no adapters"),
                        command::Kind::PrepareExperts(_) | command::Kind::SwitchExperts(_) => unreachable!("the model is dense"),
                        command::Kind::Forget(_) | command::Kind::LearnGrammar(_) | command::Kind::ForgetGrammar(_) => continue,
                        command::Kind::Load(_) => report::Kind::Loaded(Loaded::default()),
                        command::Kind::Join(_) => report::Kind::Joined(Joined { page_capacity: PAGES, room: None }),
                        command::Kind::Allocate(_) => report::Kind::Ready(Ready::default()),
                        command::Kind::Step(step) => {
                            if !self.step_time.is_zero() {
                                tokio::time::sleep(self.step_time).await;
                            }
                            last_finished_step = step.number;
                            report::Kind::StepDone(self.run(step, &mut uncomputed))
                        }
                    }
                }
            };
            reports.send(Report { epoch, kind: Some(kind) }).ok()?;
        }
    }

    /// `uncomputed` holds, for each slot, the tokens to run before it samples.
    fn run(&self, step: Step, uncomputed: &mut HashMap<u32, u32>) -> StepDone {
        let mut done = StepDone { number: step.number, ..StepDone::default() };
        for batch in step.batches {
            for admission in batch.admitted {
                let tokens = (admission.prompt.len() + admission.generated.len()) as u32;
                uncomputed.insert(admission.slot, tokens - admission.cached_tokens);
            }
            for (slot, count) in batch.run_slots.into_iter().zip(batch.run_counts) {
                let left = uncomputed.get_mut(&slot).unwrap();
                *left -= count;
                if *left == 0 {
                    *left = 1;
                    done.slots.push(slot);
                    done.tokens.push(self.tokens[step.number as usize % self.tokens.len()]);
                }
            }
        }
        done
    }
}

#[tonic::async_trait]
impl Worker for InstantWorker {
    type ControlStream = BoxStream<'static, Result<Report, Status>>;

    async fn control(&self, request: Request<Streaming<Command>>) -> Result<Response<Self::ControlStream>, Status> {
        let (sender, mut reports) = mpsc::unbounded_channel();
        tokio::spawn(self.clone().obey(request.into_inner(), sender));
        Ok(Response::new(stream::poll_fn(move |context| reports.poll_recv(context)).map(Ok).boxed()))
    }

    async fn stash(&self, _: Request<StashRequest>) -> Result<Response<Stashed>, Status> {
        Ok(Response::new(Stashed {}))
    }

    async fn encode(&self, _: Request<EncodeRequest>) -> Result<Response<Content>, Status> {
        Err(Status::unimplemented("it has no tower"))
    }

    async fn fetch(&self, _: Request<FetchRequest>) -> Result<Response<Fetched>, Status> {
        Ok(Response::new(Fetched {}))
    }
}
