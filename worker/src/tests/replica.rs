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

pub async fn start_workers(count: usize) -> Vec<String> {
    let mut addresses = Vec::new();
    for _ in 0..count {
        addresses.push(start_worker().await);
    }
    addresses
}

pub async fn start_worker_with(options: Options) -> String {
    let (listener, address) = listen().await;
    tokio::spawn(crate::serve(listener, Options { threads: Some(1), ..options }, std::future::pending()));
    address
}

/// Of a stage.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub tensor_ranks: u32,
    pub attention_groups: u32,
    pub expert_ranks: u32,
}

impl Layout {
    fn dense(tensor_ranks: usize) -> Self {
        Self { tensor_ranks: tensor_ranks as u32, attention_groups: 1, expert_ranks: 1 }
    }

    fn width(self) -> usize {
        (self.tensor_ranks * self.attention_groups) as usize
    }

    /// `index` counts the ranks of all stages.
    pub fn placement(self, index: usize, stages: usize) -> Placement {
        let Self { tensor_ranks, attention_groups, expert_ranks } = self;
        let [stage, place, stages] = [index / self.width(), index % self.width(), stages].map(|number| number as u32);
        Placement {
            stage,
            stages,
            tensor_rank: place % tensor_ranks,
            tensor_ranks,
            first_layer: stage * LAYERS / stages,
            end_layer: (stage + 1) * LAYERS / stages,
            attention_group: place / tensor_ranks,
            attention_groups,
            expert_ranks,
        }
    }
}

/// For one worker that holds the whole model.
pub fn load(folder: &Path) -> Load {
    Load {
        build: BUILD.into(),
        model: folder.display().to_string(),
        dtype: "auto".into(),
        placement: Some(Layout::dense(1).placement(0, 1)),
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
    uses: Vec<LayerUse>,
}

impl Stream {
    pub async fn open(address: &str, revision: u64) -> Self {
        let (commands, queue) = unbounded_channel();
        let reports = rpc::worker_client(address).unwrap().control(UnboundedReceiverStream::new(queue)).await;
        Self {
            epoch: Epoch { revision, attempt: 0 },
            commands,
            reports: reports.unwrap().into_inner(),
            uses: Vec::new(),
        }
    }

    pub fn send(&self, kind: command::Kind) {
        self.commands.send(Command { epoch: Some(self.epoch), kind: Some(kind) }).unwrap();
    }

    pub async fn answer(&mut self) -> report::Kind {
        loop {
            match self.report().await {
                report::Kind::ExpertUse(used) => self.uses.extend(used.layers),
                answer => return answer,
            }
        }
    }

    /// Waits until the reports on this layer's experts cover exactly this many steps.
    pub async fn use_of_layer(&mut self, layer: u32, steps: u64) -> &[LayerUse] {
        loop {
            self.uses.retain(|used| used.layer == layer);
            if self.uses.iter().map(|used| used.steps).sum::<u64>() == steps {
                return &self.uses;
            }
            match self.report().await {
                report::Kind::ExpertUse(used) => self.uses.extend(used.layers),
                other => panic!("{other:?}"),
            }
        }
    }

    /// The next one that is not a heartbeat.
    async fn report(&mut self) -> report::Kind {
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
    /// By stage, then by attention group, then by tensor rank.
    pub streams: Vec<Stream>,
    pub stages: usize,
    pub layout: Layout,
    pub graph_sizes: Vec<u32>,
    steps: u64,
}

impl Replica {
    pub async fn start(load: &Load, stages: usize, tensor_ranks: usize) -> Self {
        Self::form(&start_workers(stages * tensor_ranks).await, 1, load, stages).await
    }

    pub async fn form(addresses: &[String], revision: u64, load: &Load, stages: usize) -> Self {
        Self::form_as(addresses, revision, load, stages, Layout::dense(addresses.len() / stages)).await
    }

    /// On as many of the workers as it needs.
    pub async fn form_as(addresses: &[String], revision: u64, load: &Load, stages: usize, layout: Layout) -> Self {
        let (width, tensor_ranks) = (layout.width(), layout.tensor_ranks as usize);
        let (mut streams, mut tickets, mut graph_sizes) = (Vec::new(), Vec::new(), Vec::new());
        for (index, address) in addresses[..stages * width].iter().enumerate() {
            let mut stream = Stream::open(address, revision).await;
            stream.send(command::Kind::Load(Box::new(Load {
                placement: Some(layout.placement(index, stages)),
                ..load.clone()
            })));
            match stream.answer().await {
                report::Kind::Loaded(loaded) => tickets.push(loaded),
                other => panic!("{other:?}"),
            }
            streams.push(stream);
        }
        for (index, stream) in streams.iter().enumerate() {
            let tensor_ticket = tickets[index - index % tensor_ranks].tensor_ticket.clone();
            let exchange_ticket = tickets[index - index % width + index % tensor_ranks].exchange_ticket.clone();
            let upstream_ticket =
                index.checked_sub(width).map_or(Vec::new(), |up| tickets[up].downstream_ticket.clone());
            stream.send(command::Kind::Join(Join { tensor_ticket, exchange_ticket, upstream_ticket }));
        }
        for stream in &mut streams {
            let answer = stream.answer().await;
            assert!(matches!(answer, report::Kind::Joined(joined) if joined.page_capacity >= PAGES), "{answer:?}");
        }
        streams
            .iter()
            .for_each(|stream| stream.send(command::Kind::Allocate(Allocate { pages: PAGES, ..Allocate::default() })));
        for stream in &mut streams {
            match stream.answer().await {
                report::Kind::Ready(ready) => graph_sizes = ready.graph_sizes,
                other => panic!("{other:?}"),
            }
        }
        Self { streams, stages, layout, graph_sizes, steps: 0 }
    }

    pub fn broadcast(&self, command: &command::Kind) {
        self.streams.iter().for_each(|stream| stream.send(command.clone()));
    }

    pub async fn prepare(&mut self, number: u64, layers: Vec<LayerPlacement>) {
        self.broadcast(&command::Kind::PrepareExperts(PrepareExperts { number, layers }));
        for stream in &mut self.streams {
            assert_eq!(stream.answer().await, report::Kind::ExpertsPrepared(ExpertsPrepared { number }));
        }
    }

    pub fn submit(&mut self, batch: Batch, graph_size: u32) {
        self.submit_groups(vec![batch], graph_size);
    }

    pub fn submit_groups(&mut self, batches: Vec<Batch>, graph_size: u32) {
        self.steps += 1;
        self.broadcast(&command::Kind::Step(Step { number: self.steps, batches, graph_size, ..Step::default() }));
    }

    /// The first stage's ranks hold the pixels.
    pub async fn encode(&mut self, encode: Vec<Media>) {
        self.steps += 1;
        let batches = vec![Batch::default(); self.layout.attention_groups as usize];
        self.broadcast(&command::Kind::Step(Step { number: self.steps, batches, encode, ..Step::default() }));
        self.groups_done().await;
    }

    pub async fn done(&mut self) -> StepDone {
        self.groups_done().await.remove(0)
    }

    pub async fn groups_done(&mut self) -> Vec<StepDone> {
        let last_stage = self.streams.iter_mut().skip((self.stages - 1) * self.layout.width());
        let mut reports = Vec::new();
        for (group, stream) in (0..).zip(last_stage.step_by(self.layout.tensor_ranks as usize)) {
            match stream.answer().await {
                report::Kind::StepDone(done) if done.attention_group == group => reports.push(done),
                other => panic!("{other:?}"),
            }
        }
        reports
    }

    pub async fn run(&mut self, batch: Batch) -> StepDone {
        self.run_groups(vec![batch]).await.remove(0)
    }

    pub async fn run_groups(&mut self, batches: Vec<Batch>) -> Vec<StepDone> {
        self.submit_groups(batches, 0);
        let reports = self.groups_done().await;
        assert!(reports.iter().all(|done| done.number == self.steps));
        reports
    }
}
