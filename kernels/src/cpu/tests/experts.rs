use super::{assert_close, backend, begin, block, matrix, on_ranks, random, sigmoid, times};
use crate::cpu::CpuBackend;
use crate::cpu::group::Group;
use crate::cpu::routing::{Pick, pick};
use crate::{
    Backend, Batch, Exchange, ExpertCounts, ExpertGroups, ExpertShape, ExpertWeights, HeldExpert, Inspect, Linear,
    Residual, Routing, Scoring,
};

const HIDDEN: usize = 21;
const INNER: usize = 19;
const EXPERTS: usize = 12;
const PLAIN: Routing = Routing {
    experts: EXPERTS,
    chosen: 3,
    scoring: Scoring::Softmax,
    groups: None,
    renormalise: false,
    scale: 1.0,
    weigh_input: false,
    shared_gate: false,
};
const ROUTER_SEED: u64 = 1;
const SHARED_SEED: u64 = 2;

fn seeds(expert: usize) -> [u64; 3] {
    [100, 200, 300].map(|first| first + expert as u64)
}

fn bias() -> Vec<f32> {
    random(3, EXPERTS).iter().map(|value| 0.05 * value).collect()
}

fn descending(merits: &[f32]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..merits.len()).collect();
    order.sort_by(|&one, &other| merits[other].total_cmp(&merits[one]));
    order
}

fn choices(routing: Routing, token: &[f32]) -> Vec<(usize, f32)> {
    let logits = times(ROUTER_SEED, EXPERTS, token);
    let scores: Vec<f32> = match routing.scoring {
        Scoring::Softmax => logits.iter().map(|x| x.exp() / logits.iter().map(|x| x.exp()).sum::<f32>()).collect(),
        Scoring::Sigmoid => logits.iter().map(|&x| sigmoid(x)).collect(),
    };
    let mut merits: Vec<f32> = scores.iter().zip(bias()).map(|(score, bias)| score + bias).collect();
    if let Some(ExpertGroups { count, kept, judged_by }) = routing.groups {
        let size = EXPERTS / count;
        let worth = |group: &[f32]| descending(group)[..judged_by].iter().map(|&at| group[at]).sum();
        for &group in &descending(&merits.chunks(size).map(worth).collect::<Vec<_>>())[kept..] {
            merits[group * size..][..size].fill(f32::NEG_INFINITY);
        }
    }
    let chosen = &descending(&merits)[..routing.chosen];
    let total = if routing.renormalise { chosen.iter().map(|&expert| scores[expert]).sum() } else { 1.0 };
    chosen.iter().map(|&expert| (expert, routing.scale * scores[expert] / total)).collect()
}

/// The shared expert is one projection of the token.
fn by_definition(routing: Routing, token: &[f32]) -> Vec<f32> {
    let gate = if routing.shared_gate { sigmoid(times(ROUTER_SEED, EXPERTS + 1, token)[EXPERTS]) } else { 1.0 };
    let mut sums: Vec<f32> = times(SHARED_SEED, HIDDEN, token).iter().map(|value| 0.5 * gate * value).collect();
    for (expert, weight) in choices(routing, token) {
        let (before, after) = if routing.weigh_input { (weight, 1.0) } else { (1.0, weight) };
        let (input, [gate, up, down]) = (token.iter().map(|value| before * value).collect::<Vec<_>>(), seeds(expert));
        let (gates, ups) = (times(gate, INNER, &input), times(up, INNER, &input));
        let inner: Vec<f32> = gates.iter().zip(ups).map(|(&gate, up)| gate * sigmoid(gate) * up).collect();
        sums.iter_mut().zip(times(down, HIDDEN, &inner)).for_each(|(sum, value)| *sum += after * value);
    }
    sums
}

/// Runs one layer on the current batch, and returns what it adds to the hidden state. `copy` says which of how many
/// copies of an expert this rank holds.
fn run(
    cpu: &mut CpuBackend,
    routing: Routing,
    copy: impl Fn(usize) -> Option<(usize, usize)>,
    tokens: &[f32],
    exchange: Option<(&mut Group, &[usize])>,
) -> (Vec<f32>, ExpertCounts) {
    let sources = exchange.as_ref().map_or(1, |(_, rows)| rows.len());
    let shape = ExpertShape {
        hidden_size: HIDDEN,
        intermediate_size: INNER,
        slots: EXPERTS + 2,
        sources,
        packed: false,
        routing,
    };
    let mut experts = cpu.experts(shape).unwrap();
    let hold = |expert| {
        let ((copy, copies), slot, [gate, up, down]) = (copy(expert)?, EXPERTS - expert, seeds(expert));
        let (gate, up, down) = (block(gate, INNER, HIDDEN), block(up, INNER, HIDDEN), block(down, HIDDEN, INNER));
        cpu.load_expert(&mut experts, slot, ExpertWeights { gate, up, down }).unwrap();
        Some(HeldExpert { slot, copy, copies })
    };
    let held: Vec<_> = (0..EXPERTS).map(hold).collect();
    let weight = matrix(cpu, ROUTER_SEED, EXPERTS + usize::from(routing.shared_gate), HIDDEN);
    let mut router = cpu.router(&experts, weight, Some(&bias())).unwrap();
    cpu.place_experts(&mut router, &held).unwrap();
    let shared = Linear { weight: matrix(cpu, SHARED_SEED, HIDDEN, HIDDEN), bias: None, scale: 0.5, adapters: None };

    let [mut input, mut hidden] = [HIDDEN; 2].map(|width| cpu.activations(width).unwrap());
    cpu.write_activations(&mut input, tokens).unwrap();
    cpu.run_experts(&mut experts, &mut router, &input, exchange.map(|(group, rows)| Exchange { group, rows })).unwrap();
    let residual = Residual { hidden: &mut hidden, group: None, post_norm: None, next: None };
    cpu.add_experts(&mut experts, Some((&input, &shared)), residual).unwrap();
    (cpu.read_activations(&hidden, tokens.len() / HIDDEN).unwrap(), cpu.expert_counts(&router).unwrap())
}

fn check(routing: Routing, tokens: &[f32], (actual, counts): &(Vec<f32>, ExpertCounts)) {
    let expected: Vec<f32> = tokens.chunks(HIDDEN).flat_map(|token| by_definition(routing, token)).collect();
    assert_close(actual, &expected, 2e-4);
    let mut chosen = vec![0; EXPERTS];
    tokens.chunks(HIDDEN).flat_map(|token| choices(routing, token)).for_each(|(expert, _)| chosen[expert] += 1);
    assert_eq!((&counts.tokens, counts.steps), (&chosen, 1));
}

#[test]
fn every_kind_of_routing_equals_the_definition() {
    let groups = |judged_by| Some(ExpertGroups { count: 4, kept: 2, judged_by });
    for routing in [
        PLAIN,
        Routing { renormalise: true, shared_gate: true, ..PLAIN },
        Routing { groups: groups(1), scale: 2.5, ..PLAIN },
        Routing { scoring: Scoring::Sigmoid, groups: groups(2), renormalise: true, scale: 2.5, ..PLAIN },
        Routing { scoring: Scoring::Sigmoid, chosen: 1, weigh_input: true, ..PLAIN },
    ] {
        for rows in [1, 90] {
            let (mut cpu, tokens) = (backend(), random(7, rows * HIDDEN));
            begin(&mut cpu, &vec![0; rows], 0);
            let result = run(&mut cpu, routing, |_| Some((0, 1)), &tokens, None);
            check(routing, &tokens, &result);
            assert_eq!(result.1.used, result.1.tokens.iter().filter(|&&tokens| tokens > 0).count() as u64);
        }
    }
}

#[test]
fn tokens_travel_to_one_copy_of_each_expert_and_a_rank_without_any_takes_part() {
    let rows = [40, 1, 7];
    on_ranks(3, |rank, cpu, group| {
        let tokens = if rank == 1 { Vec::new() } else { random(10 + rank as u64, rows[rank] * HIDDEN) };
        match rank {
            1 => cpu.begin(&Batch { graph_size: Some(1), ..Batch::default() }).unwrap(),
            _ => begin(cpu, &vec![0; rows[rank]], 0),
        }
        let copy = |expert: usize| match expert {
            0..4 => Some((rank, 3)),
            _ => (expert % 3 == rank).then_some((0, 1)),
        };
        check(PLAIN, &tokens, &run(cpu, PLAIN, copy, &tokens, Some((group, &rows))));
    });
}

#[test]
fn a_token_of_nans_harms_no_other() {
    let (mut cpu, mut tokens) = (backend(), random(7, 5 * HIDDEN));
    tokens[0] = f32::NAN;
    begin(&mut cpu, &[0; 5], 0);
    let (actual, counts) = run(&mut cpu, PLAIN, |_| Some((0, 1)), &tokens, None);
    let expected: Vec<f32> = tokens.chunks(HIDDEN).skip(1).flat_map(|token| by_definition(PLAIN, token)).collect();
    assert_close(&actual[HIDDEN..], &expected, 2e-4);
    assert_eq!(counts.tokens.iter().sum::<u64>(), 15);
}

#[test]
fn ties_go_to_the_lowest_number_and_a_nan_comes_last() {
    let (routing, mut picks) = (Routing { experts: 5, chosen: 4, scoring: Scoring::Sigmoid, ..PLAIN }, [Pick::NONE; 4]);
    pick(&routing, &[0.0; 5], &mut [f32::NAN, 1.0, f32::NAN, 2.0, 1.0], &mut picks);
    assert_eq!(picks.map(|pick| pick.expert), [3, 1, 4, 0]);
}

#[test]
fn routing_that_cannot_fill_a_tokens_choices_is_refused() {
    for (count, kept) in [(6, 1), (5, 2), (0, 0), (2, 3)] {
        let routing = Routing { groups: Some(ExpertGroups { count, kept, judged_by: 1 }), ..PLAIN };
        let shape =
            ExpertShape { hidden_size: HIDDEN, intermediate_size: INNER, slots: 1, sources: 1, packed: false, routing };
        assert!(backend().experts(shape).is_err(), "{routing:?}");
    }
}
