//! A layer of experts, from the router to the next norm, on tokens that differ.

use flotilla_kernels::cuda::{CudaBackend as Cuda, Tuning};
use flotilla_kernels::{
    Backend, Batch, Capacity, Dtype, ExpertShape, ExpertWeights, HeldExpert, Input, Norm, NormKind, PageId,
    Quantisation, Residual, Result, Routing, Scoring, Span,
};

use crate::floor_seconds;
use crate::stack::{median_seconds, random, random_block, wait};

const TOKENS: [usize; 11] = [1, 2, 4, 8, 32, 128, 256, 512, 1024, 2048, 8192];
const CAPACITY: Capacity = Capacity { tokens: 8192, sequences: 1, context: 8192, vocabulary: 0 };
/// Enough that no weights are found in the cache.
const LAYERS: usize = 6;
/// Those of qwen3-30b-a3b.
const SHAPE: ExpertShape = ExpertShape {
    hidden_size: 2048,
    intermediate_size: 768,
    slots: LAYERS * 128,
    sources: 1,
    packed: false,
    routing: Routing {
        experts: 128,
        chosen: 8,
        scoring: Scoring::Softmax,
        groups: None,
        renormalise: true,
        scale: 1.0,
        weigh_input: false,
        shared_gate: false,
    },
};

pub fn report(sweeping: bool, packed: Option<Quantisation>) -> Result<()> {
    let ExpertShape { hidden_size, intermediate_size: inner, routing, .. } = SHAPE;
    let backend = &mut Cuda::new(0, Dtype::Bf16, CAPACITY)?;
    let mut experts = backend.experts(ExpertShape { packed: packed.is_some(), ..SHAPE })?;
    for slot in 0..SHAPE.slots {
        let [gate, up] = [0, 1].map(|part| random_block(3 * slot as u64 + part, (inner, hidden_size)));
        let down = random_block(3 * slot as u64 + 2, (hidden_size, inner));
        let weights = ExpertWeights { gate, up, down };
        backend.load_expert(&mut experts, slot, packed.map_or(weights, |to| weights.quantised(to)))?;
    }
    let mut routers = Vec::new();
    for layer in 0..LAYERS {
        let weight = random(backend, !(layer as u64), (routing.experts, hidden_size))?.weight;
        let held = |expert| Some(HeldExpert { slot: layer * routing.experts + expert, copy: 0, copies: 1 });
        routers.push(backend.router(&experts, weight, None)?);
        backend.place_experts(&mut routers[layer], &(0..routing.experts).map(held).collect::<Vec<_>>())?;
    }
    let table = random(backend, 1 << 40, (CAPACITY.tokens, hidden_size))?.weight;
    let norm =
        Norm { kind: NormKind::Rms, weight: backend.vector(&vec![1.0; hidden_size])?, bias: None, epsilon: 1e-6 };
    let (mut hidden, mut normed) = (backend.activations(hidden_size)?, backend.normed(hidden_size)?);
    let (ids, pages): (Vec<u32>, _) = ((0..CAPACITY.tokens as u32).collect(), [PageId(0); 512]);

    println!("\nThe experts of qwen3-30b-a3b: microseconds (floor)\n| Tokens | Distinct experts | Layer |");
    let (bytes, time) = packed.map_or((1.0, 1.0), crate::packed::shares);
    let usual = Tuning::default().expert_tile_room;
    for tokens in TOKENS {
        let spans = vec![Span::new(Input::Tokens(&ids[..tokens]), 0, &pages)];
        let batch = Batch { spans, ..Batch::default() };
        print!("| {tokens} |");
        for room in [usual].into_iter().chain([0.5, 1.5, 6.0, 100.0].into_iter().filter(|_| sweeping)) {
            backend.tuning().expert_tile_room = room;
            backend.begin(&batch)?;
            backend.embed(&table, 0, 50.0, &mut hidden)?;
            backend.normalise(&hidden, &norm, &mut normed)?;
            let mut layers = |backend: &mut Cuda| {
                routers.iter_mut().try_for_each(|router| {
                    backend.run_experts(&mut experts, router, &normed, None)?;
                    let next = Some((&norm, &mut normed));
                    backend.add_experts(
                        &mut experts,
                        None,
                        Residual { hidden: &mut hidden, group: None, post_norm: None, next },
                    )
                })
            };
            layers(backend)?;
            let graph = backend.capture(layers)?;
            wait(backend)?;
            let before = backend.expert_counts(&routers[0])?;
            let seconds = median_seconds(backend, &batch, |backend| backend.replay(&graph))? / LAYERS as f64;
            let after = backend.expert_counts(&routers[0])?;
            let distinct = (after.used - before.used) as f64 / (after.steps - before.steps) as f64;
            let size = (3 * hidden_size * inner) as f64;
            let floor = floor_seconds(distinct * size * bytes, (tokens * routing.chosen) as f64 * size * time);
            if room == usual {
                print!(" {distinct:.0} | {:.1} ({:.1}) |", seconds * 1e6, floor * 1e6);
            } else {
                print!(" room {room}: {:.1} |", seconds * 1e6);
            }
        }
        println!();
    }
    Ok(())
}
