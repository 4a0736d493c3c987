//! Faults mixed at random, several at a time, under constant load.
//!
//! `FLOTILLA_CHAOS_SECONDS` sets how long it goes on, and `FLOTILLA_CHAOS_SEED` the faults and their timing.

use std::collections::BTreeMap;
use std::env;
use std::time::{Duration, Instant};

use flotilla_tests::{Cluster, Network, StepProxy, Wave, under_load};
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

use super::{STEP_TIMEOUT, serve_watchfully};

/// No fault ends these, so that a leak would show.
const LONG_LIVED: [&str; 3] = ["router-1", "coordinator-1", "worker-1"];
const WORKERS: usize = 4;
/// Room for one wave. A pool is touched page by page, and one this small has stopped growing after the warm-up.
const KV_PAGES: usize = 480;
const WARM_UP_WAVES: usize = 3;
const MIB: f64 = (1 << 20) as f64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    KillWorker,
    DrainWorker,
    FreezeWorker,
    StickWorker,
    AddWorker,
    KillCoordinator,
    DrainCoordinator,
    FreezeCoordinator,
    StopEtcd,
    WipeEtcd,
    IsolateWorker,
    CutWorkers,
}

impl Fault {
    /// The last two need a [`Network`].
    const ALL: [Self; 12] = [
        Self::KillWorker,
        Self::DrainWorker,
        Self::FreezeWorker,
        Self::StickWorker,
        Self::AddWorker,
        Self::KillCoordinator,
        Self::DrainCoordinator,
        Self::FreezeCoordinator,
        Self::StopEtcd,
        Self::WipeEtcd,
        Self::IsolateWorker,
        Self::CutWorkers,
    ];
}

struct Chaos {
    cluster: Cluster,
    network: Option<Network>,
    proxy: StepProxy,
    random: StdRng,
    /// Faults are dealt like cards, so that even a short run meets most kinds.
    deck: Vec<Fault>,
    /// The nodes that this round's faults have taken.
    taken: Vec<String>,
}

impl Chaos {
    async fn start(mut network: Option<Network>, seed: u64) -> Self {
        let mut cluster = match &network {
            Some(network) => Cluster::on(network.hub.clone()).await,
            None => Cluster::new().await,
        };
        // The last is the extra one, which runs only during `AddWorker`.
        let mut proxy = None;
        for number in 1..=WORKERS + 1 {
            match &mut network {
                _ if number == WORKERS => proxy = Some(cluster.add_worker_behind_proxy().await.1),
                Some(network) => drop(cluster.add_worker_on(network.add_host().await, "").await),
                None => drop(cluster.add_worker("").await),
            }
        }
        cluster.terminate(&worker(WORKERS + 1)).await;
        let layout = if seed.is_multiple_of(2) { "--tp 2 --pp 1" } else { "--tp 1 --pp 2" };
        serve_watchfully(&mut cluster, &format!("{layout} --kv-pages {KV_PAGES}")).await;
        cluster.add_coordinator(STEP_TIMEOUT).await;
        cluster.await_replicas(2).await;
        let random = StdRng::seed_from_u64(seed);
        Self { cluster, network, proxy: proxy.unwrap(), random, deck: Vec::new(), taken: Vec::new() }
    }

    fn deal(&mut self) -> Fault {
        if self.deck.is_empty() {
            self.deck = Fault::ALL[..Fault::ALL.len() - if self.network.is_some() { 0 } else { 2 }].to_vec();
            self.deck.shuffle(&mut self.random);
        }
        self.deck.pop().unwrap()
    }

    /// One of `names` that no other fault of this round has taken.
    fn take(&mut self, names: impl IntoIterator<Item = String>) -> Option<String> {
        let free: Vec<String> = names.into_iter().filter(|name| !self.taken.contains(name)).collect();
        let name = free.choose(&mut self.random)?.clone();
        self.taken.push(name.clone());
        Some(name)
    }

    fn victim_of(&mut self, fault: Fault) -> Option<String> {
        let coordinator = |number| format!("coordinator-{number}");
        match fault {
            Fault::KillWorker | Fault::DrainWorker => self.take((2..=WORKERS).map(worker)),
            Fault::FreezeWorker => self.take((1..=WORKERS).map(worker)),
            Fault::StickWorker => self.take([worker(WORKERS)]),
            Fault::AddWorker => self.take([worker(WORKERS + 1)]),
            Fault::IsolateWorker | Fault::CutWorkers => self.take((1..WORKERS).map(worker)),
            Fault::KillCoordinator | Fault::DrainCoordinator => self.take([coordinator(2)]),
            Fault::FreezeCoordinator => self.take([1, 2].map(coordinator)),
            Fault::StopEtcd | Fault::WipeEtcd => self.take(["etcd".to_owned()]),
        }
    }

    async fn inflict(&mut self, fault: Fault, victim: &str) {
        let signal = |signal| self.cluster.node(victim).process.signal(signal);
        match fault {
            Fault::KillWorker | Fault::KillCoordinator => signal(libc::SIGKILL),
            Fault::DrainWorker | Fault::DrainCoordinator => signal(libc::SIGTERM),
            Fault::FreezeWorker | Fault::FreezeCoordinator => signal(libc::SIGSTOP),
            Fault::StickWorker => self.proxy.swallow_steps(true),
            Fault::AddWorker => self.cluster.revive(victim).await,
            Fault::StopEtcd => self.cluster.etcd.kill().await,
            Fault::WipeEtcd => self.cluster.etcd.wipe().await,
            Fault::IsolateWorker => self.network.as_ref().unwrap().isolate(&self.cluster.node(victim).host).await,
            Fault::CutWorkers => {
                for other in (1..WORKERS).map(worker).filter(|other| other != victim) {
                    let [one, other] = [victim, &other].map(|name| &self.cluster.node(name).host);
                    self.network.as_ref().unwrap().cut(one, other).await;
                }
            }
        }
    }

    async fn mend(&mut self, fault: Fault, victim: &str) {
        match fault {
            Fault::KillWorker | Fault::KillCoordinator => self.cluster.revive(victim).await,
            // As Kubernetes does when the grace period is over.
            Fault::DrainWorker | Fault::DrainCoordinator => {
                self.cluster.node(victim).process.signal(libc::SIGKILL);
                self.cluster.revive(victim).await;
            }
            Fault::FreezeWorker | Fault::FreezeCoordinator => self.cluster.node(victim).process.signal(libc::SIGCONT),
            Fault::StickWorker => self.proxy.swallow_steps(false),
            Fault::AddWorker => self.cluster.node(victim).process.signal(libc::SIGKILL),
            Fault::StopEtcd | Fault::WipeEtcd => self.cluster.etcd.start().await,
            Fault::IsolateWorker | Fault::CutWorkers => self.network.as_ref().unwrap().heal().await,
        }
    }

    async fn wait_up_to(&mut self, milliseconds: u64) {
        tokio::time::sleep(Duration::from_millis(self.random.random_range(0..milliseconds))).await;
    }

    /// Lets up to three faults overlap, and mends them. The next round does not wait for the cluster to recover.
    async fn round(&mut self, start: Instant) -> Vec<Fault> {
        let mut faults = Vec::new();
        for _ in 0..self.random.random_range(1..=3) {
            let fault = self.deal();
            if let Some(victim) = self.victim_of(fault) {
                self.wait_up_to(500).await;
                println!("{:7.1?} {fault:?} {victim}", start.elapsed());
                self.inflict(fault, &victim).await;
                faults.push((fault, victim));
            }
        }
        // Some are over before a heartbeat or a step's deadline is missed, and some are not.
        self.wait_up_to(8000).await;
        faults.shuffle(&mut self.random);
        for (fault, victim) in &faults {
            self.mend(*fault, victim).await;
            self.wait_up_to(500).await;
        }
        self.taken.clear();
        faults.into_iter().map(|(fault, _)| fault).collect()
    }

    fn memory(&self) -> [f64; 3] {
        LONG_LIVED.map(|name| self.cluster.node(name).process.resident_bytes() as f64 / MIB)
    }
}

fn worker(number: usize) -> String {
    format!("worker-{number}")
}

fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |value| value.parse().unwrap_or_else(|_| panic!("{name} is {value:?}")))
}

/// The most that a process held in the last third may exceed that of the first only by an allocator's slack.
fn assert_flat(samples: &[[f64; 3]]) {
    let third = samples.len().div_ceil(3);
    for (index, name) in LONG_LIVED.iter().enumerate() {
        let peak = |samples: &[[f64; 3]]| samples.iter().map(|sample| sample[index]).fold(0.0, f64::max);
        let (first, last) = (peak(&samples[..third]), peak(&samples[samples.len() - third..]));
        let report = format!("{name} held at most {first:.1} MiB in the first third, and {last:.1} MiB in the last");
        println!("{report}");
        assert!(last <= 1.1 * first + 8.0, "{report}");
    }
}

pub(super) async fn run(network: Option<Network>) {
    let duration = Duration::from_secs(setting("FLOTILLA_CHAOS_SECONDS", 60));
    // By default the two chaos tests differ in layout.
    let seed = setting("FLOTILLA_CHAOS_SEED", 1 + u64::from(network.is_some()));
    println!("FLOTILLA_CHAOS_SEED={seed}");
    let mut chaos = Chaos::start(network, seed).await;
    for _ in 0..WARM_UP_WAVES {
        Wave::start(&chaos.cluster).await.finish().await;
    }

    let (start, mut samples, mut counts, mut resumes) = (Instant::now(), vec![chaos.memory()], BTreeMap::new(), 0);
    while start.elapsed() < duration {
        let (faults, resumed) = under_load(chaos.cluster.api(), chaos.round(start)).await;
        faults.into_iter().for_each(|fault| *counts.entry(fault).or_insert(0) += 1);
        resumes += resumed;
        samples.push(chaos.memory());
    }
    println!("{} rounds in {:.0?}, with {resumes} resumes: {counts:?}", samples.len() - 1, start.elapsed());
    assert!(resumes > 0);

    chaos.cluster.await_replicas(2).await;
    chaos.cluster.assert_answers_of("llama").await;
    assert_flat(&samples);
}

#[tokio::test]
async fn without_partitions() {
    run(None).await;
}
