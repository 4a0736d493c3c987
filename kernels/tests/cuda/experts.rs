use flotilla_kernels::{
    Batch, ExpertCounts, ExpertGroups, ExpertShape, ExpertWeights, HeldExpert, Input, Inspect, Norm, Residual, Routing,
    Scoring, Span,
};

use crate::schemes::{Scheme, Weights, with_blocks};
use crate::support::{
    ANY_PAGES, CAPACITY, Results, assert_all_close, cpu, each_cuda, finish, linear, matrix, norm, prompt, random,
};

/// Unsorted pairs, each width of tile, and experts with several tiles.
const BATCHES: [usize; 8] = [1, 2, 5, 33, 64, 150, 421, 1024];
const SHARED_SIZE: usize = 40;
pub const SOFTMAX: Routing = Routing {
    experts: 60,
    chosen: 4,
    scoring: Scoring::Softmax,
    groups: None,
    renormalise: true,
    scale: 1.0,
    weigh_input: false,
    shared_gate: false,
};

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub hidden: usize,
    pub inner: usize,
    pub routing: Routing,
    pub biased: bool,
    pub shared: bool,
    /// The experts' matrices take them in turn.
    pub schemes: &'static [Scheme],
}

/// Each row is plus or minus one power of two, so its norm is exact and both back ends choose the same experts.
fn exactly_normalisable(tokens: usize, width: usize) -> Vec<f32> {
    let signs = random(tokens as u64, tokens * width, 1.0).into_iter().enumerate();
    signs.map(|(index, sign)| 0.5f32.powi(2 + (index / width % 3) as i32).copysign(sign)).collect()
}

/// A quarter of the experts are elsewhere, and a quarter have copies elsewhere.
fn partly_held(experts: usize) -> Vec<Option<HeldExpert>> {
    let copies = |expert: usize| if expert % 4 == 2 { 3 } else { 1 };
    let held = |expert| HeldExpert { slot: experts - expert, copy: copies(expert) - 1, copies: copies(expert) };
    (0..experts).map(|expert| (expert % 4 != 1).then(|| held(expert))).collect()
}

pub fn run<B: Inspect>(
    backend: &mut B,
    Case { hidden, inner, routing, biased, shared, schemes }: Case,
) -> (Results, ExpertCounts) {
    let count = routing.experts;
    let shape = ExpertShape {
        hidden_size: hidden,
        intermediate_size: inner,
        slots: count + 1,
        sources: 1,
        packed: !matches!(schemes, [Scheme::Plain]),
        routing,
    };
    let mut experts = backend.experts(shape).unwrap();
    for expert in 0..count {
        let all = [(0, inner, hidden), (1, inner, hidden), (2, hidden, inner)].map(|(part, rows, columns)| {
            let seed = 3 * expert + part;
            Weights::new(schemes[seed % schemes.len()], seed as u64, expert as u64, rows, columns)
        });
        with_blocks(&all, |blocks| {
            let weights = ExpertWeights { gate: blocks[0], up: blocks[1], down: blocks[2] };
            backend.load_expert(&mut experts, count - expert, weights).unwrap();
        });
    }
    let (weight, bias) =
        (matrix(backend, 9001, count + usize::from(routing.shared_gate), hidden), random(9002, count, 0.05));
    let mut router = backend.router(&experts, weight, biased.then_some(&bias)).unwrap();
    let (down, probe) =
        (linear(backend, 9003, [hidden, SHARED_SIZE], false), linear(backend, 9004, [64, hidden], false));
    let norm = Norm { epsilon: 1e-12, ..norm(backend, 9005, hidden) };
    let widths = [hidden, SHARED_SIZE, SHARED_SIZE, 64];
    let [mut state, mut zeros, mut gated, mut probed] = widths.map(|width| backend.activations(width).unwrap());
    backend.write_activations(&mut zeros, &vec![0.0; CAPACITY.tokens * SHARED_SIZE]).unwrap();
    backend.write_activations(&mut gated, &random(9006, CAPACITY.tokens * SHARED_SIZE, 0.5)).unwrap();
    let mut normed = backend.normed(hidden).unwrap();

    let whole: Vec<_> =
        (0..count).map(|expert| Some(HeldExpert { slot: count - expert, copy: 0, copies: 1 })).collect();
    let decoding = || Span::new(Input::Tokens(&[0]), 0, &ANY_PAGES);
    let padded = Batch { spans: (0..11).map(|_| decoding()).collect(), graph_size: Some(16), ..Batch::default() };
    let batches: Vec<_> = BATCHES.into_iter().map(prompt).chain([padded]).collect();
    let mut results = Results::new();
    for (placement, held) in [("whole", whole), ("partial", partly_held(count))] {
        backend.place_experts(&mut router, &held).unwrap();
        for batch in &batches {
            let tokens = batch.spans.iter().map(Span::tokens).sum();
            let mut values = exactly_normalisable(tokens, hidden);
            values.resize(batch.graph_size.unwrap_or(tokens) * hidden, f32::NAN);
            backend.write_activations(&mut state, &values).unwrap();
            backend.begin(batch).unwrap();
            // Adding nothing leaves the norm as attention's last projection does.
            let residual =
                Residual { hidden: &mut state, group: None, post_norm: None, next: Some((&norm, &mut normed)) };
            backend.project_residual(&zeros, &down, residual).unwrap();
            backend.run_experts(&mut experts, &mut router, &normed, None).unwrap();
            let residual =
                Residual { hidden: &mut state, group: None, post_norm: None, next: Some((&norm, &mut normed)) };
            backend.add_experts(&mut experts, shared.then_some((&gated, &down)), residual).unwrap();
            backend.project(&normed, &probe, &mut probed).unwrap();
            finish(backend);
            for (name, width, buffer) in [("the sum", hidden, &state), ("the next norm", 64, &probed)] {
                let name = format!("{name} of {tokens} tokens, {placement} placement");
                results.push((name, width, backend.read_activations(buffer, tokens).unwrap()));
            }
        }
    }
    (results, backend.expert_counts(&router).unwrap())
}

pub fn check(case: Case) {
    let (expected, counts) = run(&mut cpu(CAPACITY), case);
    each_cuda(|backend, dtype, path| {
        let (actual, actual_counts) = run(backend, case);
        assert_eq!(actual_counts, counts, "{case:?}, {path}");
        assert_all_close(&actual, &expected, dtype, &format!("{case:?}, {path}"));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn softmax_routing_matches_the_cpu() {
    check(Case { hidden: 328, inner: 200, routing: SOFTMAX, biased: false, shared: false, schemes: &[Scheme::Plain] });
}

#[test]
#[ignore = "needs a GPU"]
fn a_few_large_experts_and_a_gated_shared_one_match_the_cpu() {
    let routing = Routing { experts: 5, chosen: 2, renormalise: false, shared_gate: true, ..SOFTMAX };
    check(Case { hidden: 2120, inner: 459, routing, biased: false, shared: true, schemes: &[Scheme::Plain] });
}

#[test]
#[ignore = "needs a GPU"]
fn grouped_routing_matches_the_cpu() {
    let groups = |count, kept, judged_by| Some(ExpertGroups { count, kept, judged_by });
    let routing = Routing { experts: 160, chosen: 6, groups: groups(8, 3, 1), scale: 2.5, ..SOFTMAX };
    check(Case { hidden: 64, inner: 32, routing, biased: false, shared: true, schemes: &[Scheme::Plain] });
    let routing = Routing { experts: 256, chosen: 8, scoring: Scoring::Sigmoid, groups: groups(8, 4, 2), ..routing };
    check(Case { hidden: 64, inner: 32, routing, biased: true, shared: true, schemes: &[Scheme::Plain] });
}

#[test]
#[ignore = "needs a GPU"]
fn weighted_inputs_match_the_cpu() {
    let routing =
        Routing { experts: 16, chosen: 1, scoring: Scoring::Sigmoid, renormalise: false, weigh_input: true, ..SOFTMAX };
    check(Case { hidden: 203, inner: 72, routing, biased: false, shared: true, schemes: &[Scheme::Plain] });
}
