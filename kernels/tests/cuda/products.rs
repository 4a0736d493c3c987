use flotilla_kernels::cuda::{Handover, StreamPlan};
use flotilla_kernels::{Batch, Choice, Dtype, Gate, Inspect, Output, Residual};

use crate::schemes::{Scheme, stacked};
use crate::support::{CAPACITY, Results, assert_all_close, cpu, cuda, each_cuda, linear_of, norm, prompt, random};

#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub hidden: usize,
    pub inner: usize,
    pub biased: bool,
    pub schemes: &'static [Scheme],
}

/// Every projection, fed by the norm in each of the ways that a model feeds it.
pub fn project<B: Inspect>(
    backend: &mut B,
    Sizes { hidden, inner, biased, schemes }: Sizes,
    batches: &[usize],
) -> Results {
    let sizes = [(1, [hidden, inner]), (2, [inner, hidden]), (3, [2 * inner, hidden]), (4, [inner, hidden])];
    let [down, up, gated, head] =
        sizes.map(|(seed, size)| linear_of(stacked(backend, schemes, seed, size), backend, seed, size[0], biased));
    let norm = norm(backend, 5, hidden);
    let [mut state, mut input, mut out, mut scratch] =
        [hidden, inner, inner, 2 * inner].map(|width| backend.activations(width).unwrap());
    let (mut normed, mut logits) = (backend.normed(hidden).unwrap(), backend.logits(inner).unwrap());
    let mut results = Results::new();
    for &tokens in batches {
        let mut keep = |name: &str, width, values: flotilla_kernels::Result<Vec<f32>>| {
            results.push((format!("{name} of {tokens} tokens"), width, values.unwrap()));
        };
        let output = |row| Output { row, choice: Choice::Forced(0), slot: None, logprobs: None, tentative: None };
        let outputs: Vec<_> = (0..tokens).rev().step_by(2).take(CAPACITY.sequences).map(output).collect();
        let wanted = outputs.len() / 8..outputs.len();
        backend.write_activations(&mut state, &random(tokens as u64, tokens * hidden, 2.0)).unwrap();
        backend.write_activations(&mut input, &random(!tokens as u64, tokens * inner, 1.0)).unwrap();
        backend.begin(&Batch { outputs, ..prompt(tokens) }).unwrap();

        backend.normalise(&state, &norm, &mut normed).unwrap();
        backend.project(&normed, &up, &mut out).unwrap();
        keep("a projection after a norm", inner, backend.read_activations(&out, tokens));
        let residual = Residual { hidden: &mut state, group: None, post_norm: None, next: Some((&norm, &mut normed)) };
        backend.project_residual(&input, &down, residual).unwrap();
        backend.project_gated(&normed, &gated, Gate::Silu, &mut scratch, &mut out).unwrap();
        keep("the gate", inner, backend.read_activations(&out, tokens));
        backend.project_gated(&normed, &gated, Gate::ClampedGelu { limit: 1.5 }, &mut scratch, &mut out).unwrap();
        keep("the clamped gate", inner, backend.read_activations(&out, tokens));
        backend.project(&normed, &up, &mut out).unwrap();
        keep("a projection after a residual", inner, backend.read_activations(&out, tokens));
        backend
            .project_residual(&input, &down, Residual { hidden: &mut state, group: None, post_norm: None, next: None })
            .unwrap();
        keep("the residual", hidden, backend.read_activations(&state, tokens));
        backend.project_logits(&state, wanted.clone(), &norm, &head, &mut normed, &mut logits).unwrap();
        keep("the logits", inner, backend.read_logits(&logits, wanted.len()));
    }
    results
}

#[test]
#[ignore = "needs a GPU"]
fn projections_match_the_cpu() {
    let batches = [1, 3, 8, 9, 31, 33, 64, 100, 128, 129, 256, 300, 1000];
    let cases = [(64, 128, false), (200, 333, false), (203, 72, true), (1096, 2600, true), (328, 9000, false)].map(
        |(hidden, inner, biased)| {
            let sizes = Sizes { hidden, inner, biased, schemes: &[Scheme::Plain] };
            (sizes, project(&mut cpu(CAPACITY), sizes, &batches))
        },
    );
    each_cuda(|backend, dtype, path| {
        for (sizes, expected) in &cases {
            assert_all_close(&project(backend, *sizes, &batches), expected, dtype, &format!("{sizes:?}, {path}"));
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn every_division_of_a_streamed_product_matches_the_cpu() {
    let (sizes, batches) = (Sizes { hidden: 520, inner: 840, biased: true, schemes: &[Scheme::Plain] }, [1, 27, 61]);
    let expected = project(&mut cpu(CAPACITY), sizes, &batches);
    let mut backend = cuda(Dtype::Bf16, CAPACITY, true);
    for tile_tokens in [8, 16, 32, 64] {
        for (tile_rows, split) in [(64, 1), (64, 3), (64, 8), (128, 1), (128, 2), (128, 5)] {
            let plan =
                StreamPlan { tile_tokens, tile_rows, split, ring_kib: 48, window_kib: 32, handover: Handover::Start };
            backend.tuning().plans = [(520, 840), (840, 520), (1680, 520)].map(|shape| (shape, plan)).into();
            assert_all_close(&project(&mut backend, sizes, &batches), &expected, Dtype::Bf16, &format!("{plan:?}"));
        }
    }
}
