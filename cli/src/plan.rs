//! `flotilla plan`: what the planner would do with a model on workers that need not exist.

use std::{str::FromStr, sync::Arc};

use anyhow::{bail, ensure};
use flotilla_cluster::Split;
use flotilla_coordinator::planner::{self, Change, Demand, Hardware, Model, Phase, Placement, Shortfall, Worker, size};
use flotilla_models::{Checkpoint, Files};
use serde_json::{Value, json};

use crate::flags::{ModelFlags, values};

const MOST_WORKERS: u32 = 10_000;

#[derive(clap::Args)]
pub struct Args {
    /// HOSTSxWORKERSxMEMORY, such as 2x8x80GiB; separate unlike hosts with commas, and add @SPEED to compare them
    #[arg(long, env = "FLOTILLA_WORKERS", required = true, value_delimiter = ',', value_name = "HOSTS")]
    workers: Vec<Hosts>,

    /// On the CPU, MEMORY is each worker's --memory; on a GPU it is the card's
    #[arg(long, env = "FLOTILLA_PLAN_DEVICE", default_value = "cuda")]
    device: Device,

    /// Print JSON
    #[arg(long, env = "FLOTILLA_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    json: bool,

    #[command(flatten)]
    model: ModelFlags,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Device {
    Cuda,
    Cpu,
}

/// Hosts that are alike.
#[derive(Clone, Debug, PartialEq)]
struct Hosts {
    count: u32,
    workers_each: u32,
    memory: u64,
    speed: f32,
}

impl FromStr for Hosts {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (shape, speed) = text.split_once('@').unwrap_or((text, "1"));
        let count = values::count::<1, MOST_WORKERS>;
        let (count, workers_each, memory) = match shape.split(['x', 'X', '×']).collect::<Vec<_>>()[..] {
            [hosts, workers, memory] => (count(hosts)?, count(workers)?, memory),
            [workers, memory] => (1, count(workers)?, memory),
            [memory] => (1, 1, memory),
            _ => return Err("give HOSTSxWORKERSxMEMORY, such as 2x8x80GiB, or 8x80GiB for one host".into()),
        };
        let speed = speed.trim().parse().ok().filter(|&speed: &f32| speed.is_normal() && speed > 0.0);
        let speed = speed.ok_or("after @, give a speed above 0, such as 2x8x80GiB@1.5")?;
        if memory.trim().parse::<f64>().is_ok() {
            return Err("end with each worker's memory and its unit, such as 2x8x80GiB".into());
        }
        Ok(Self { count, workers_each, memory: values::bytes(memory)? as u64, speed })
    }
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let workers = workers(&args.workers, args.device)?;
    let checkpoint = Checkpoint::fetch(args.model.source(), args.model.revision(), Files::Config).await?;
    let mut spec = args.model.spec(&checkpoint);
    let architecture =
        flotilla_coordinator::drafter::with_draft(checkpoint.architecture()?, &mut spec.options, false).await?;
    let demand = Arc::new(Demand::new(&architecture, &spec.options)?);
    let (least_replicas, most_replicas) = (spec.options.dp.unwrap_or(1), spec.options.dp);
    let model = Model { least_replicas, most_replicas, ..Model::new(spec.name.clone(), demand.clone()) };

    let (placed, shortfall) = settle(model, &workers);
    let replicas: Vec<_> = placed.iter().map(|placed| replica(&demand, placed, &workers)).collect();
    let idle = workers.len() - placed.iter().map(|it| it.placement.workers.len() + it.encoders.len()).sum::<usize>();
    if args.json {
        let replicas: Vec<_> = replicas.iter().map(Replica::json).collect();
        let missing_bytes = shortfall.as_ref().map(|shortfall| shortfall.missing_bytes);
        let report =
            json!({"model": spec.name, "replicas": replicas, "idle_workers": idle, "missing_bytes": missing_bytes});
        crate::announce(format_args!("{report:#}"));
    } else if !replicas.is_empty() {
        let used = workers.len() - idle;
        let plural = if replicas.len() == 1 { "" } else { "s" };
        crate::announce(format_args!("{} replica{plural} on {used} of {} workers", replicas.len(), workers.len()));
        (1..).zip(&replicas).for_each(|(number, replica)| crate::announce(replica.text(number)));
    }
    if let Some(shortfall) = shortfall {
        bail!("{:?} does not fit: {}", spec.name, shortfall.message);
    }
    Ok(())
}

/// The first plan adds the replicas, and the second gives them their encoders.
fn settle(model: Model, workers: &[Worker]) -> (Vec<planner::Replica>, Option<Shortfall>) {
    let (mut replicas, mut shortfall) = (Vec::<planner::Replica>::new(), None);
    for _ in 0..if model.encoders > 0 { 2 } else { 1 } {
        let plan = planner::plan(std::slice::from_ref(&model), workers, &replicas);
        shortfall = plan.shortfalls.into_values().next();
        for change in plan.changes {
            match change {
                Change::Add { model: name, placement } => replicas.push(planner::Replica {
                    id: replicas.len().to_string(),
                    model: name,
                    placement,
                    phase: Phase::Forming,
                    outdated: false,
                    encoders: Vec::new(),
                    wanted_encoders: model.encoders,
                }),
                Change::Staff { replica, encoders } => {
                    replicas.iter_mut().filter(|it| it.id == replica).for_each(|it| it.encoders.clone_from(&encoders));
                }
                _ => {}
            }
        }
    }
    (replicas, shortfall)
}

fn workers(kinds: &[Hosts], device: Device) -> anyhow::Result<Vec<Worker>> {
    let total: u64 = kinds.iter().map(|kind| u64::from(kind.count) * u64::from(kind.workers_each)).sum();
    ensure!(total <= MOST_WORKERS.into(), "--workers describes {total} workers; give at most {MOST_WORKERS}");
    let mut workers = Vec::new();
    for (number, kind) in (1..).zip(kinds.iter().flat_map(|kind| (0..kind.count).map(move |_| kind))) {
        for index in 0..kind.workers_each {
            let id = format!("host{number}-{index}");
            let worker = match device {
                Device::Cuda => Worker::new(id, Hardware::Cuda, kind.memory),
                Device::Cpu => Worker { memory_cap: Some(kind.memory), ..Worker::new(id, Hardware::Cpu, u64::MAX) },
            };
            workers.push(Worker { host: format!("host{number}"), speed: kind.speed, ..worker });
        }
    }
    Ok(workers)
}

struct Replica<'a> {
    placement: &'a Placement,
    /// Of each rank, for each stage.
    weight_bytes: Vec<u64>,
    kv_tokens: u64,
    encoders: &'a [String],
    tower_bytes: u64,
}

fn replica<'a>(demand: &Demand, placed: &'a planner::Replica, workers: &[Worker]) -> Replica<'a> {
    let planner::Replica { placement, encoders, .. } = placed;
    let (weight_bytes, tower_bytes) = (vec![0; placement.layout.stages.len()], demand.tower_bytes(workers[0].hardware));
    let mut replica = Replica { placement, weight_bytes, kv_tokens: u64::MAX, encoders, tower_bytes };
    for (rank, id) in placement.workers.iter().enumerate() {
        let (stage, worker) = (rank / placement.layout.width(), workers.iter().find(|worker| worker.id == *id));
        if let Some(usage) = worker.and_then(|worker| demand.usage(&placement.layout, stage, worker)) {
            replica.weight_bytes[stage] = usage.weight_bytes;
            replica.kv_tokens = replica.kv_tokens.min(usage.kv_tokens);
        }
    }
    replica
}

impl Replica<'_> {
    fn stages(&self) -> impl Iterator<Item = ((&std::ops::Range<usize>, &[String]), &u64)> {
        let Placement { layout, workers } = self.placement;
        layout.stages.iter().zip(workers.chunks(layout.width())).zip(&self.weight_bytes)
    }

    fn text(&self, number: usize) -> String {
        let (layout, tokens) = (&self.placement.layout, self.kv_tokens);
        let Split { tp, ep, attention_groups } = layout.split;
        let mut text = format!("\nreplica {number}: tp={tp} pp={}", layout.pp());
        text.extend((ep > 1).then(|| format!(" ep={ep}")));
        text += &format!(", room for {tokens} tokens of KV");
        text.extend((attention_groups > 1).then(|| format!(" in each of {attention_groups} attention groups")));
        for ((layers, workers), &bytes) in self.stages() {
            let layers = format!("{}-{}", layers.start, layers.end - 1);
            text += &format!("\n  layers {layers:<7} {:>10} a worker  {}", size(bytes), workers.join(" "));
        }
        if !self.encoders.is_empty() {
            text +=
                &format!("\n  {:<14} {:>10} a worker  {}", "encoders", size(self.tower_bytes), self.encoders.join(" "));
        }
        text
    }

    fn json(&self) -> Value {
        let stages = self.stages().map(|((layers, workers), bytes)| {
            json!({"layers": [layers.start, layers.end], "workers": workers, "weight_bytes": bytes})
        });
        let Placement { layout, workers } = self.placement;
        let stages: Vec<_> = stages.collect();
        let Split { tp, ep, attention_groups } = layout.split;
        json!({
            "tp": tp, "pp": layout.pp(), "ep": ep, "attention_groups": attention_groups, "workers": workers,
            "kv_tokens": self.kv_tokens, "stages": stages, "encoders": self.encoders
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_are_read_as_people_write_them() {
        let hosts = |count, workers_each, speed| Ok(Hosts { count, workers_each, memory: 80 << 30, speed });
        assert_eq!("2x8x80GiB".parse(), hosts(2, 8, 1.0));
        assert_eq!(" 8 × 80 gib @ 1.5".parse(), hosts(1, 8, 1.5));
        assert_eq!("80GiB".parse(), hosts(1, 1, 1.0));
        for (text, words) in
            [("2x8", "its unit"), ("0x1GiB", "from 1"), ("1x1x1x1GiB", "HOSTS"), ("1GiB@0", "speed"), ("", "size")]
        {
            assert!(text.parse::<Hosts>().unwrap_err().contains(words), "{text}");
        }
        let too_many = workers(&["200x200x1GiB".parse().unwrap()], Device::Cpu).unwrap_err();
        assert!(too_many.to_string().contains("40000 workers"));
    }
}
