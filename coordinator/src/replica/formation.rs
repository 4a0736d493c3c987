//! The three rounds that turn workers into a replica.

use std::{
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use flotilla_cluster::{Assignment, FailureKind, LayerExperts, LoadFormat, ModelOptions, TowerPlacing, WorkerRecord};
use flotilla_proto::internal::{Allocate, BUILD, Join, Load, Loaded, PAGE_TOKENS, Placement, Tower, command, report};

use super::{
    breakdown::{Breakdown, Rank},
    links::{Heard, Links},
    pools::Pools,
};
use crate::{
    experts::{self, Desk},
    media::LibraryConfig,
    scheduler,
    service::Station,
    ticks::TICK,
};

/// Loading may read hundreds of gigabytes from a slow disk; the other rounds compile kernels and warm up.
pub const LOAD_DEADLINE: Duration = Duration::from_secs(3600);
const JOIN_DEADLINE: Duration = Duration::from_secs(300);
const ALLOCATE_DEADLINE: Duration = Duration::from_secs(600);
/// Joining, or beginning to load, gets this many steps' deadlines, from the shortest up to `JOIN_DEADLINE`.
const JOIN_STEPS: u32 = 3;
const SHORTEST_DEADLINE: Duration = Duration::from_secs(10);

/// Without `--media-cache-memory`.
const MEDIA_CACHE_BYTES: u64 = 1 << 30;
/// For a model in which no layer keeps KV, and whose pages therefore cost nothing.
const MOST_EMPTY_PAGES: u32 = 1 << 20;

pub struct Formed {
    pub config: scheduler::Config,
    /// For each rank: whether it needs the features of pictures.
    pub keeps_features: Vec<bool>,
}

struct Round {
    task: &'static str,
    /// How long it may go without progress, unless a rank is reading its weights.
    deadline: Duration,
}

pub async fn form(
    links: &mut Links,
    Station { assignment, experts, .. }: &Station,
    step_deadline: Duration,
) -> Result<Formed, Breakdown> {
    let options = &assignment.model.options;
    let (width, tp) = (assignment.split().width(), assignment.tp as usize);
    let placement = experts.as_ref().filter(|desk| desk.layout.ep > 1).map(Desk::begin_epoch).unwrap_or_default();
    let deadline = step_deadline.saturating_mul(JOIN_STEPS).clamp(SHORTEST_DEADLINE, JOIN_DEADLINE);

    for rank in links.ranks() {
        links.send(rank, command::Kind::Load(Box::new(load(assignment, rank, &placement))));
    }
    let round = Round { task: "load its weights", deadline };
    let tickets: Vec<Loaded> = gather(links, round, |report| match report {
        report::Kind::Loaded(loaded) => Some(loaded),
        _ => None,
    })
    .await?;

    for rank @ Rank(index) in links.ranks() {
        let upstream = index.checked_sub(width).map(|upstream| tickets[upstream].downstream_ticket.clone());
        let tensor_ticket = tickets[index - index % tp].tensor_ticket.clone();
        let exchange_ticket = tickets[index - index % width + index % tp].exchange_ticket.clone();
        let join = Join { tensor_ticket, upstream_ticket: upstream.unwrap_or_default(), exchange_ticket };
        links.send(rank, command::Kind::Join(join));
    }
    let round = Round { task: "join the other ranks", deadline };
    let offers = gather(links, round, |report| match report {
        report::Kind::Joined(joined) => Some(joined),
        _ => None,
    })
    .await?;

    let rooms: Vec<_> = offers.iter().map(|joined| joined.room.unwrap_or_default()).collect();
    let pools = Pools::new(&rooms, options, assignment.workers.iter().any(WorkerRecord::is_cpu));
    if pools.slots < options.max_num_seqs {
        tracing::warn!("there is memory for the recurrent states of only {} sequences at once", pools.slots);
    }
    let capacities = offers.iter().zip(&rooms).map(|(joined, room)| {
        pools.pages_left(room).map_or(joined.page_capacity, |left| left.min(joined.page_capacity.into()) as u32)
    });
    let (tightest, capacity) = links.ranks().zip(capacities).min_by_key(|&(_, pages)| pages).unwrap_or((Rank(0), 0));
    let pages = options.kv_pages.unwrap_or(if capacity == u32::MAX { MOST_EMPTY_PAGES } else { capacity });
    if pages == 0 {
        let cause = format!(
            "its weights leave no room for even {PAGE_TOKENS} tokens of KV; raise --gpu-memory-utilization, lower \
             --max-num-batched-tokens, or spread the model over more devices"
        );
        return Err(Breakdown::new(FailureKind::Load, tightest, cause));
    }
    links.broadcast(command::Kind::Allocate(Allocate {
        pages,
        states: pools.states(),
        cross_pages: pools.cross_pages,
    }));
    let round = Round { task: "allocate its KV pages and warm up", deadline: ALLOCATE_DEADLINE };
    let graphs = gather(links, round, |report| match report {
        report::Kind::Ready(ready) => Some(ready.graph_sizes),
        _ => None,
    })
    .await?;

    let usable = |size: &u32| options.cuda_graphs && graphs.iter().all(|sizes| sizes.contains(size));
    let config = scheduler::Config {
        stages: assignment.stages.len(),
        pages,
        max_sequences: pools.slots,
        max_step_tokens: assignment.max_step_tokens as usize,
        graph_sizes: graphs.first().into_iter().flatten().copied().filter(usable).collect(),
        saved_states: pools.saved_states,
        drafts: options.speculation.drafter.as_ref().map(|_| {
            let (longest, is_fixed) = (options.speculation.tokens as usize, options.speculation.is_fixed);
            let rows = flotilla_proto::internal::sampled_rows(options.max_num_seqs as usize, longest);
            scheduler::DraftConfig { longest, is_fixed, rows }
        }),
        cross_pages: pools.cross_pages,
        library: LibraryConfig {
            budget: options.media_cache_bytes.unwrap_or(MEDIA_CACHE_BYTES),
            feature_row_bytes: rooms.iter().map(|room| room.feature_row_bytes).max().unwrap_or(0),
            has_encoders: options.encoders > 0,
            first_id: RandomState::new().hash_one(0) >> 1,
        },
    };
    Ok(Formed { config, keeps_features: rooms.iter().map(|room| room.feature_row_bytes > 0).collect() })
}

fn tower(options: &ModelOptions) -> Tower {
    match options.tower {
        _ if options.language_only => Tower::None,
        _ if options.encoders > 0 => Tower::Elsewhere,
        TowerPlacing::Split => Tower::Split,
        TowerPlacing::Whole => Tower::Whole,
    }
}

/// It leaves out all that an encoder has no use for, so that it keeps its weights whatever becomes of the replica.
pub fn encoder_load(assignment: &Assignment) -> Load {
    let end_layer = assignment.stages.last().map_or(0, |layers| layers.end as u32);
    let alone = Placement { stages: 1, tensor_ranks: 1, attention_groups: 1, expert_ranks: 1, ..Placement::default() };
    Load {
        tower: Tower::Alone.into(),
        placement: Some(Placement { end_layer, ..alone }),
        max_sequences: 1,
        max_step_tokens: 1,
        speculation: None,
        redundant_experts: 0,
        adapter_room: None,
        ..load(assignment, Rank(0), &[])
    }
}

fn load(assignment: &Assignment, Rank(index): Rank, placement: &[LayerExperts]) -> Load {
    let spec = &assignment.model;
    let split = assignment.split();
    let stage = index / split.width();
    let own_layers = placement.iter().filter(|it| assignment.stages[stage].contains(&it.layer));
    Load {
        build: BUILD.to_owned(),
        model: spec.source.clone(),
        commit: spec.commit.clone().unwrap_or_default(),
        dtype: spec.options.dtype.as_str().to_owned(),
        quantization: spec.options.quantization.map_or("", |to| to.as_str()).to_owned(),
        fp8_cache: spec.options.fp8_cache.is_some(),
        cache_scales: (spec.options.fp8_cache.iter().flat_map(|cache| cache.scales.clone()))
            .map(|scales| flotilla_proto::internal::LayerScales { scales })
            .collect(),
        dummy_weights: spec.options.load_format == LoadFormat::Dummy,
        placement: Some(Placement {
            stage: stage as u32,
            stages: assignment.pp(),
            tensor_rank: index as u32 % assignment.tp,
            tensor_ranks: assignment.tp,
            first_layer: assignment.stages[stage].start as u32,
            end_layer: assignment.stages[stage].end as u32,
            attention_group: (index % split.width()) as u32 / split.tp,
            attention_groups: split.attention_groups,
            expert_ranks: split.ep,
        }),
        max_model_len: assignment.max_model_len,
        max_sequences: spec.options.max_num_seqs,
        max_step_tokens: assignment.max_step_tokens,
        memory_utilization: spec.options.gpu_memory_utilization,
        redundant_experts: spec.options.redundant_experts,
        experts: own_layers.map(experts::to_wire).collect(),
        tower: tower(&spec.options).into(),
        pixel_room: assignment.pixel_room,
        adapter_room: spec.options.adapter_room(),
        speculation: crate::drafter::to_wire(&spec.options),
    }
}

/// One answer from every rank, in the order of the ranks.
async fn gather<T>(
    links: &mut Links,
    Round { task, deadline }: Round,
    extract: impl Fn(report::Kind) -> Option<T>,
) -> Result<Vec<T>, Breakdown> {
    let mut answers: Vec<Option<T>> = links.ranks().map(|_| None).collect();
    let (mut waited, mut progress) = (Duration::ZERO, links.progress());
    while let Some(missing) = answers.iter().position(Option::is_none) {
        let deadline = if links.is_loading() { LOAD_DEADLINE } else { deadline };
        if waited >= deadline {
            let others = links.ranks().filter(|rank| answers[rank.0].is_none()).collect();
            let cause = format!("it did not {task} within {deadline:?}");
            return Err(Breakdown { kind: FailureKind::Stuck, rank: Rank(missing), others, cause });
        }
        match links.next().await.map_err(outside_a_step)? {
            Heard::Tick if progress == links.progress() => waited += TICK,
            Heard::Tick => (waited, progress) = (Duration::ZERO, links.progress()),
            Heard::Report(rank, report) => {
                let wrong = || format!("it answered out of turn when asked to {task}");
                let answer = extract(report).ok_or_else(|| Breakdown::new(FailureKind::Crash, rank, wrong()))?;
                answers[rank.0] = Some(answer);
            }
        }
    }
    Ok(answers.into_iter().flatten().collect())
}

/// Before the first step, a worker's own fault means that it cannot hold this model.
fn outside_a_step(breakdown: Breakdown) -> Breakdown {
    match breakdown.kind {
        FailureKind::Crash => Breakdown { kind: FailureKind::Load, ..breakdown },
        _ => breakdown,
    }
}
