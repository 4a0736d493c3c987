use flotilla_kernels::Codes::{Fp4, Fp8, Int4, Int6, Int8, Nf4};
use flotilla_kernels::cuda::{Handover, PackedPlan};
use flotilla_kernels::{
    Batch, Choice, Dtype, Gate, Groups, Input, Inspect, LatentShape, Linear, Norm, NormKind, Output, Quantisation,
    Residual, Routing, Sheets, Span, Update, noise,
};

use crate::experts::{self, Case, SOFTMAX};
use crate::products::{Sizes, project};
use crate::schemes::Scheme::{self, Coded, Plain, Rounded, Scattered};
use crate::schemes::{Weights, even, stacked, with_blocks};
use crate::support::{
    ANY_PAGES, CAPACITY, Results, assert_all_close, assert_close_after, cpu, cuda, each_cuda, norm, prompt, random,
    sheet,
};

const BATCHES: [usize; 8] = [1, 7, 9, 31, 64, 65, 129, 300];
const FP8_ROWS: Scheme = Coded(Fp8, Groups::Whole, false);
const FP8_BLOCKS: Scheme = Coded(Fp8, even(128), false);

/// Rows from both sides of a table's start and end.
fn look_up<B: Inspect>(backend: &mut B, schemes: &[Scheme]) -> Results {
    let (table, mut hidden) = (stacked(backend, schemes, 7, [150, 333]), backend.activations(333).unwrap());
    let tokens: Vec<u32> = (0..160).rev().collect();
    backend.write_activations(&mut hidden, &vec![f32::NAN; 160 * 333]).unwrap();
    backend
        .begin(&Batch { spans: vec![Span::new(Input::Tokens(&tokens), 0, &ANY_PAGES)], ..Batch::default() })
        .unwrap();
    backend.embed(&table, 4, 1.5, &mut hidden).unwrap();
    vec![("the embedding".into(), 333, backend.read_activations(&hidden, 160).unwrap())]
}

fn check(stacks: &[&'static [Scheme]]) {
    fn run<B: Inspect>(backend: &mut B, schemes: &'static [Scheme]) -> Results {
        let mut results = look_up(backend, schemes);
        for (hidden, inner, biased) in [(203, 333, true), (328, 1088, false)] {
            results.extend(project(backend, Sizes { hidden, inner, biased, schemes }, &BATCHES));
        }
        results
    }
    let expected: Vec<_> = stacks.iter().map(|schemes| run(&mut cpu(CAPACITY), schemes)).collect();
    each_cuda(|backend, dtype, path| {
        for (schemes, expected) in stacks.iter().zip(&expected) {
            // A weight's scale is rounded, and then the weight.
            for ((name, width, actual), (_, _, expected)) in run(backend, schemes).iter().zip(expected) {
                assert_close_after(6, actual, expected, *width, dtype, &format!("{name}, {schemes:?}, {path}"));
            }
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn fp8_matches_the_cpu() {
    const INSIDE_A_BLOCK: Scheme = Coded(Fp8, Groups::Even { columns: 128, skipped: 96 }, false);
    check(&[&[FP8_ROWS; 2], &[FP8_BLOCKS], &[INSIDE_A_BLOCK], &[Rounded(Quantisation::Fp8); 2]]);
}

#[test]
#[ignore = "needs a GPU"]
fn int4_matches_the_cpu() {
    check(&[
        &[const { Coded(Int4, even(32), true) }; 2],
        &[Coded(Int4, Groups::Whole, true)],
        &[Rounded(Quantisation::Int4); 2],
        &[Scattered(Int4, 50)],
    ]);
}

#[test]
#[ignore = "needs a GPU"]
fn six_bit_integers_match_the_cpu() {
    check(&[&[const { Coded(Int6, even(16), false) }; 2], &[const { Coded(Int6, even(32), true) }]]);
}

#[test]
#[ignore = "needs a GPU"]
fn eight_bit_integers_match_the_cpu() {
    check(&[&[const { Coded(Int8, even(32), false) }], &[Coded(Int8, Groups::Whole, false)]]);
}

#[test]
#[ignore = "needs a GPU"]
fn tables_of_levels_match_the_cpu() {
    check(&[&[const { Coded(Nf4, even(64), false) }; 2], &[const { Coded(Fp4, even(16), false) }]]);
}

#[test]
#[ignore = "needs a GPU"]
fn stacks_of_several_formats_match_the_cpu() {
    check(&[&[Scattered(Int4, 40), FP8_BLOCKS, Plain, Rounded(Quantisation::Int4)]]);

    // These parts would meet inside one thread's outputs.
    fn project_odd<B: Inspect>(backend: &mut B) -> Results {
        let all = [(FP8_BLOCKS, 3), (Plain, 18), (Scattered(Int4, 40), 9)]
            .map(|(it, rows)| Weights::new(it, 1, 2, rows, 200));
        let weight = with_blocks(&all, |blocks| backend.matrix(200, blocks).unwrap());
        let [mut input, mut hidden] = [200, 30].map(|width| backend.activations(width).unwrap());
        backend.write_activations(&mut input, &random(3, 5 * 200, 1.0)).unwrap();
        backend.begin(&prompt(5)).unwrap();
        let residual = Residual { hidden: &mut hidden, group: None, post_norm: None, next: None };
        backend.project_residual(&input, &Linear { weight, bias: None, scale: 1.0, adapters: None }, residual).unwrap();
        vec![("odd parts".into(), 30, backend.read_activations(&hidden, 5).unwrap())]
    }
    let actual = project_odd(&mut cuda(Dtype::Bf16, CAPACITY, true));
    assert_all_close(&actual, &project_odd(&mut cpu(CAPACITY)), Dtype::Bf16, "a stack");
}

#[test]
#[ignore = "needs a GPU"]
fn every_division_matches_the_cpu() {
    let sizes = Sizes { hidden: 520, inner: 1344, biased: true, schemes: &[Rounded(Quantisation::Int4)] };
    let (batches, shapes) = ([1, 27, 61], [(520, 1344), (1344, 520), (2688, 520)]);
    let expected = project(&mut cpu(CAPACITY), sizes, &batches);
    let mut backend = cuda(Dtype::Bf16, CAPACITY, true);
    for (tile_tokens, split) in [(8, 1), (8, 8), (16, 3), (32, 5), (64, 2), (128, 7)] {
        let (ring_kib, window_kib, handover) = (48, 16, Handover::Start);
        let plan = PackedPlan { tile_tokens, split, ring_kib, window_kib, handover, fp8_input: false };
        backend.tuning().packed.plans = shapes.map(|shape| (shape, plan)).into();
        assert_all_close(&project(&mut backend, sizes, &batches), &expected, Dtype::Bf16, &format!("{plan:?}"));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_sheet_may_have_more_rows_than_a_step() {
    fn run<B: Sheets>(backend: &mut B) -> Results {
        let rows = 2 * CAPACITY.tokens + 5;
        let (from, mut out) = (sheet(backend, 1, [rows, 150]), backend.sheet(rows, 76).unwrap());
        let linear = Linear {
            weight: stacked(backend, &[FP8_ROWS, Scattered(Int4, 40)], 2, [76, 150]),
            bias: None,
            scale: 1.0,
            adapters: None,
        };
        backend.project_sheet(&from, &linear, Update::Replace, &mut out).unwrap();
        backend.project_sheet(&from, &linear, Update::Add, &mut out).unwrap();
        vec![crate::sheets::read(backend, "the sheet", &out)]
    }
    assert_all_close(&run(&mut cuda(Dtype::Bf16, CAPACITY, true)), &run(&mut cpu(CAPACITY)), Dtype::Bf16, "a tower");
}

/// Each ending, on inputs that lose nothing in FP8: its levels, with the largest in every row.
fn project_exact_inputs<B: Inspect>(
    backend: &mut B,
    scheme: Scheme,
    [rows, columns]: [usize; 2],
    batches: &[usize],
) -> Results {
    let linear =
        Linear { weight: stacked(backend, &[scheme], 1, [rows, columns]), bias: None, scale: 0.75, adapters: None };
    let identity = Norm { kind: NormKind::Identity, ..norm(backend, 2, columns) };
    let [mut input, mut out, mut gated] = [columns, rows, rows / 2].map(|width| backend.activations(width).unwrap());
    let (mut normed, mut logits) = (backend.normed(columns).unwrap(), backend.logits(rows).unwrap());
    let mut results = Results::new();
    for &tokens in batches {
        let value = |index: usize| {
            let code = if index % columns == index / columns % columns {
                0x7E
            } else {
                (noise::key(3, 0, index as u32) as u8) & 0xF7
            };
            Fp8.level(code) / (64 << (index / columns % 3)) as f32
        };
        backend.write_activations(&mut input, &(0..tokens * columns).map(value).collect::<Vec<_>>()).unwrap();
        let output = |row| Output { row, choice: Choice::Forced(0), slot: None, logprobs: None, tentative: None };
        let outputs = tokens.min(CAPACITY.sequences);
        backend.begin(&Batch { outputs: (0..outputs).map(output).collect(), ..prompt(tokens) }).unwrap();
        backend.normalise(&input, &identity, &mut normed).unwrap();
        backend.project_gated(&normed, &linear, Gate::Silu, &mut out, &mut gated).unwrap();
        backend.project(&normed, &linear, &mut out).unwrap();
        let residual = Residual { hidden: &mut out, group: None, post_norm: None, next: None };
        backend.project_residual(&input, &linear, residual).unwrap();
        backend.project_logits(&input, 0..outputs, &identity, &linear, &mut normed, &mut logits).unwrap();
        results.extend([
            (format!("the gate of {tokens} tokens"), rows / 2, backend.read_activations(&gated, tokens).unwrap()),
            (format!("the residual of {tokens} tokens"), rows, backend.read_activations(&out, tokens).unwrap()),
            (format!("the logits of {tokens} tokens"), rows, backend.read_logits(&logits, outputs).unwrap()),
        ]);
    }
    results
}

#[test]
#[ignore = "needs a GPU"]
fn inputs_that_fp8_holds_lose_nothing_on_its_tensor_cores() {
    for scheme in [FP8_ROWS, FP8_BLOCKS] {
        for (size, batches) in [([384, 2900], &[65, 129, 1000][..]), ([12_800, 200], &[250, 300])] {
            let expected = project_exact_inputs(&mut cpu(CAPACITY), scheme, size, batches);
            let actual = project_exact_inputs(&mut cuda(Dtype::Bf16, CAPACITY, true), scheme, size, batches);
            assert_all_close(&actual, &expected, Dtype::Bf16, &format!("{scheme:?}, {size:?}"));
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_timed_sizes_match_the_cpu() {
    for (to, batches) in [(Quantisation::Int4, &[1, 32][..]), (Quantisation::Fp8, &[1, 32, 256])] {
        for size in [[28_672, 4096], [4096, 14_336]] {
            let expected = project_exact_inputs(&mut cpu(CAPACITY), Rounded(to), size, batches);
            let actual = project_exact_inputs(&mut cuda(Dtype::Bf16, CAPACITY, true), Rounded(to), size, batches);
            assert_all_close(&actual, &expected, Dtype::Bf16, &format!("{to:?}, {size:?}"));
        }
    }
}

/// Rounding to three bits of fraction is off by 2.7% on average. A result passes through up to three such inputs, and
/// a gate doubles the error of its own.
fn assert_within_fp8_rounding(actual: &Results, expected: &Results, case: &str) {
    for ((name, _, actual), (_, _, expected)) in actual.iter().zip(expected) {
        let error: f32 = actual.iter().zip(expected).map(|(a, e)| (a - e) * (a - e)).sum();
        let share = (error / expected.iter().map(|e| e * e).sum::<f32>()).sqrt();
        assert!(share < 0.06, "{name}, {case}: off by {share}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn other_inputs_are_off_by_no_more_than_their_rounding_to_fp8() {
    for (schemes, dtype) in [(&[FP8_ROWS], Dtype::Bf16), (&[FP8_BLOCKS], Dtype::F16)] {
        let mut backend = cuda(dtype, CAPACITY, true);
        backend.tuning().packed.least_fp8_weights = 0;
        let sizes = Sizes { hidden: 203, inner: 333, biased: true, schemes };
        let expected = project(&mut cpu(CAPACITY), sizes, &[100, 300]);
        assert_within_fp8_rounding(&project(&mut backend, sizes, &[100, 300]), &expected, &format!("{schemes:?}"));

        let routing = Routing { experts: 7, chosen: 2, ..SOFTMAX };
        let case = Case { hidden: 328, inner: 200, routing, biased: false, shared: false, schemes };
        let (expected, actual) = (experts::run(&mut cpu(CAPACITY), case).0, experts::run(&mut backend, case).0);
        assert_within_fp8_rounding(&actual, &expected, &format!("experts in {schemes:?}"));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn experts_match_the_cpu() {
    let schemes = &[Rounded(Quantisation::Int4)];
    experts::check(Case { hidden: 328, inner: 200, routing: SOFTMAX, biased: false, shared: true, schemes });
    let routing = Routing { experts: 16, chosen: 1, renormalise: false, weigh_input: true, ..SOFTMAX };
    experts::check(Case { hidden: 1096, inner: 72, routing, biased: false, shared: false, schemes: &[FP8_BLOCKS] });
}

#[test]
#[ignore = "needs a GPU"]
fn experts_of_several_formats_match_the_cpu() {
    // Taken in turn, so that some gates are like their up matrices and some are not.
    const SCATTERED: Scheme = Scattered(Int4, 50);
    let schemes = &[SCATTERED, SCATTERED, FP8_ROWS, FP8_ROWS, const { Coded(Int4, even(32), true) }, Plain, FP8_BLOCKS];
    let routing = Routing { experts: 14, chosen: 2, ..SOFTMAX };
    experts::check(Case { hidden: 203, inner: 136, routing, biased: false, shared: false, schemes });
}

#[test]
#[ignore = "needs a GPU"]
fn a_latent_expansion_matches_the_cpu() {
    let shape = LatentShape {
        heads: 5,
        latent_size: 200,
        rope_size: 8,
        key_size: 16,
        value_size: 24,
        scale: 0.2,
        cache: flotilla_kernels::CacheFormat::Wide,
    };
    crate::latent::check_expansion(shape, &[FP8_BLOCKS, Scattered(Int4, 40)], Dtype::Bf16);
}
