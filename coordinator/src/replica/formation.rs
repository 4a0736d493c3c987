//! The three rounds that turn workers into a replica.

use std::time::Duration;

use flotilla_cluster::LoadFormat;
use flotilla_proto::internal::{Allocate, BUILD, Join, Load, Loaded, PAGE_TOKENS, Placement, command, report};

use super::{
    Assignment,
    links::{Failure, Heard, Links, Rank, TICK},
};
use crate::scheduler;

/// Loading may read hundreds of gigabytes from a slow disk; the other rounds compile kernels and warm up.
const LOAD_DEADLINE: Duration = Duration::from_secs(3600);
const JOIN_DEADLINE: Duration = Duration::from_secs(300);
const ALLOCATE_DEADLINE: Duration = Duration::from_secs(600);

pub async fn form(links: &mut Links, assignment: &Assignment) -> Result<scheduler::Config, Failure> {
    let options = &assignment.spec.options;
    let width = assignment.layout.tp as usize;

    for rank in links.ranks() {
        links.send(rank, command::Kind::Load(load(assignment, rank)));
    }
    let tickets: Vec<Loaded> = gather(links, "load its weights", LOAD_DEADLINE, |report| match report {
        report::Kind::Loaded(loaded) => Some(loaded),
        _ => None,
    })
    .await?;

    for rank @ Rank(index) in links.ranks() {
        let upstream = index.checked_sub(width).map(|upstream| tickets[upstream].downstream_ticket.clone());
        let tensor_ticket = tickets[index - index % width].tensor_ticket.clone();
        links.send(rank, command::Kind::Join(Join { tensor_ticket, upstream_ticket: upstream.unwrap_or_default() }));
    }
    let capacities = gather(links, "join the other ranks", JOIN_DEADLINE, |report| match report {
        report::Kind::Joined(joined) => Some(joined.page_capacity),
        _ => None,
    })
    .await?;

    let (tightest, capacity) = links.ranks().zip(capacities).min_by_key(|&(_, pages)| pages).unwrap_or((Rank(0), 0));
    let pages = options.kv_pages.unwrap_or(capacity);
    if pages == 0 {
        let cause = format!(
            "its weights leave no room for even {PAGE_TOKENS} tokens of KV; raise --gpu-memory-utilization, lower \
             --max-num-batched-tokens, or spread the model over more devices"
        );
        return Err(Failure { rank: tightest, cause });
    }
    links.broadcast(command::Kind::Allocate(Allocate { pages }));
    let graphs = gather(links, "allocate its KV pages and warm up", ALLOCATE_DEADLINE, |report| match report {
        report::Kind::Ready(ready) => Some(ready.graph_sizes),
        _ => None,
    })
    .await?;

    let usable = |size: &u32| options.cuda_graphs && graphs.iter().all(|sizes| sizes.contains(size));
    Ok(scheduler::Config {
        stages: assignment.layout.stages.len(),
        pages,
        max_sequences: options.max_num_seqs,
        max_step_tokens: assignment.max_step_tokens() as usize,
        graph_sizes: graphs.first().into_iter().flatten().copied().filter(usable).collect(),
    })
}

fn load(assignment: &Assignment, Rank(index): Rank) -> Load {
    let Assignment { spec, layout, .. } = assignment;
    let stage = index / layout.tp as usize;
    Load {
        build: BUILD.to_owned(),
        model: spec.source.clone(),
        commit: spec.commit.clone().unwrap_or_default(),
        dtype: spec.options.dtype.as_str().to_owned(),
        dummy_weights: spec.options.load_format == LoadFormat::Dummy,
        placement: Some(Placement {
            stage: stage as u32,
            stages: layout.pp(),
            tensor_rank: index as u32 % layout.tp,
            tensor_ranks: layout.tp,
            first_layer: layout.stages[stage].start as u32,
            end_layer: layout.stages[stage].end as u32,
        }),
        max_model_len: layout.max_model_len,
        max_sequences: spec.options.max_num_seqs,
        max_step_tokens: assignment.max_step_tokens(),
        memory_utilization: spec.options.gpu_memory_utilization,
    }
}

/// One answer from every rank, in the order of the ranks.
async fn gather<T>(
    links: &mut Links,
    task: &str,
    deadline: Duration,
    extract: impl Fn(report::Kind) -> Option<T>,
) -> Result<Vec<T>, Failure> {
    let mut answers: Vec<Option<T>> = links.ranks().map(|_| None).collect();
    let mut waited = Duration::ZERO;
    while let Some(missing) = answers.iter().position(Option::is_none) {
        if waited >= deadline {
            return Err(Failure { rank: Rank(missing), cause: format!("it did not {task} within {deadline:?}") });
        }
        match links.next().await? {
            Heard::Tick => waited += TICK,
            Heard::Report(rank, report) => {
                let wrong = || Failure { rank, cause: format!("it answered out of turn when asked to {task}") };
                answers[rank.0] = Some(extract(report).ok_or_else(wrong)?);
            }
        }
    }
    Ok(answers.into_iter().flatten().collect())
}
