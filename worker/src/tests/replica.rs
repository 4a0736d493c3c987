//! The coordinator's side of the protocol.

use std::path::Path;
use std::time::Duration;

use flotilla_cluster::rpc;
use flotilla_proto::internal::*;
use tokio::net::TcpListener;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;

use super::checkpoint::{LAYERS, VOCABULARY};
use crate::{Device, Options};

pub const PAGES: u32 = 16;

pub async fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

/// Returns its address. It ends with the test's runtime.
pub async fn start_worker() -> String {
    start_worker_with(Options::new(Device::Cpu)).await
}

pub async fn start_worker_with(options: Options) -> String {
    let (listener, address) = listen().await;
    tokio::spawn(crate::serve(listener, Options { threads: Some(1), ..options }, std::future::pending()));
    address
}

/// For one worker that holds the whole model.
pub fn load(folder: &Path) -> Load {
    Load {
        build: BUILD.into(),
        model: folder.display().to_string(),
        dtype: "auto".into(),
        placement: Some(Placement { stages: 1, tensor_ranks: 1, end_layer: LAYERS, ..Placement::default() }),
        max_model_len: 64,
        max_sequences: 4,
        max_step_tokens: 48,
        memory_utilization: 0.9,
        ..Load::default()
    }
}

pub fn greedy() -> Sampling {
    Sampling { top_p: 1.0, repetition_penalty: 1.0, vocabulary_size: VOCABULARY, ..Sampling::default() }
}

/// With three pages that belong to the slot.
pub fn admission(slot: u32, prompt: &[u32], sampling: Sampling) -> Admission {
    let pages = (3 * slot..3 * slot + 3).rev().collect();
    Admission { slot, prompt: prompt.into(), pages, sampling: Some(sampling), ..Admission::default() }
}

/// `runs` holds slots and counts.
pub fn batch(admitted: Vec<Admission>, runs: &[(u32, u32)]) -> Batch {
    let (run_slots, run_counts) = runs.iter().copied().unzip();
    Batch { admitted, run_slots, run_counts, ..Batch::default() }
}

pub struct Stream {
    pub epoch: Epoch,
    commands: UnboundedSender<Command>,
    pub reports: Streaming<Report>,
}

impl Stream {
    pub async fn open(address: &str, revision: u64) -> Self {
        let (commands, queue) = unbounded_channel();
        let reports = rpc::worker_client(address).unwrap().control(UnboundedReceiverStream::new(queue)).await;
        Self { epoch: Epoch { revision, attempt: 0 }, commands, reports: reports.unwrap().into_inner() }
    }

    pub fn send(&self, kind: command::Kind) {
        self.commands.send(Command { epoch: Some(self.epoch), kind: Some(kind) }).unwrap();
    }

    /// The next report that is not a heartbeat.
    pub async fn answer(&mut self) -> report::Kind {
        let answer = async {
            loop {
                let report = self.reports.message().await.unwrap().unwrap();
                if !matches!(report.kind, Some(report::Kind::Heartbeat(_) | report::Kind::Effort(_))) {
                    assert_eq!(report.epoch, Some(self.epoch));
                    return report.kind.unwrap();
                }
            }
        };
        tokio::time::timeout(Duration::from_secs(60), answer).await.unwrap()
    }

    pub async fn expect_fault(&mut self, words: &str) -> FaultKind {
        match self.answer().await {
            report::Kind::Fault(fault) if fault.message.contains(words) => fault.kind(),
            answer => panic!("{answer:?} lacks {words:?}"),
        }
    }
}

/// A prompt of three tokens in slot 0.
pub fn first_step() -> Batch {
    batch(vec![admission(0, &[1, 2, 3], greedy())], &[(0, 3)])
}

pub struct Replica {
    /// By stage, then by tensor rank.
    pub streams: Vec<Stream>,
    pub stages: usize,
    pub graph_sizes: Vec<u32>,
    steps: u64,
}

impl Replica {
    pub async fn start(load: &Load, stages: usize, tensor_ranks: usize) -> Self {
        let mut addresses = Vec::new();
        for _ in 0..stages * tensor_ranks {
            addresses.push(start_worker().await);
        }
        Self::form(&addresses, 1, load, stages).await
    }

    pub async fn form(addresses: &[String], revision: u64, load: &Load, stages: usize) -> Self {
        let width = addresses.len() / stages;
        let (mut streams, mut tickets, mut graph_sizes) = (Vec::new(), Vec::new(), Vec::new());
        for (index, address) in addresses.iter().enumerate() {
            let [stage, stages, tensor_rank, tensor_ranks] =
                [index / width, stages, index % width, width].map(|n| n as u32);
            let (first_layer, end_layer) = (stage * LAYERS / stages, (stage + 1) * LAYERS / stages);
            let placement = Some(Placement { stage, stages, tensor_rank, tensor_ranks, first_layer, end_layer });
            let mut stream = Stream::open(address, revision).await;
            stream.send(command::Kind::Load(Load { placement, ..load.clone() }));
            match stream.answer().await {
                report::Kind::Loaded(loaded) => tickets.push(loaded),
                other => panic!("{other:?}"),
            }
            streams.push(stream);
        }
        for (index, stream) in streams.iter().enumerate() {
            let tensor_ticket = tickets[index - index % width].tensor_ticket.clone();
            let upstream_ticket =
                index.checked_sub(width).map_or(Vec::new(), |up| tickets[up].downstream_ticket.clone());
            stream.send(command::Kind::Join(Join { tensor_ticket, upstream_ticket }));
        }
        for stream in &mut streams {
            let answer = stream.answer().await;
            assert!(matches!(answer, report::Kind::Joined(joined) if joined.page_capacity >= PAGES), "{answer:?}");
        }
        streams.iter().for_each(|stream| stream.send(command::Kind::Allocate(Allocate { pages: PAGES })));
        for stream in &mut streams {
            match stream.answer().await {
                report::Kind::Ready(ready) => graph_sizes = ready.graph_sizes,
                other => panic!("{other:?}"),
            }
        }
        Self { streams, stages, graph_sizes, steps: 0 }
    }

    pub fn submit(&mut self, batch: Batch, graph_size: u32) {
        self.steps += 1;
        let step = Step { number: self.steps, batches: vec![batch], graph_size };
        self.streams.iter().for_each(|stream| stream.send(command::Kind::Step(step.clone())));
    }

    pub async fn done(&mut self) -> StepDone {
        let reporter = self.streams.len() - self.streams.len() / self.stages;
        match self.streams[reporter].answer().await {
            report::Kind::StepDone(done) => done,
            other => panic!("{other:?}"),
        }
    }

    pub async fn run(&mut self, batch: Batch) -> StepDone {
        self.submit(batch, 0);
        let done = self.done().await;
        assert_eq!(done.number, self.steps);
        done
    }
}
