use flotilla_kernels::{Batch, DeltaShape, DeltaWeights, Dtype, Input, Inspect, Norm, NormKind, Span, StateId, noise};

use crate::sequences::{DRAFTS, SEQUENCES, grow, length_of};
use crate::support::{ANY_PAGES, CAPACITY, assert_close_after, cpu, cuda, finish, random};

/// In a chunk: of the queries, keys, values and state, of two triangles and what each multiplies, and two of the result.
const ROUNDINGS: u8 = 10;

/// From 0.5 to 1.25. The norm's weights and the gates multiply an element's rounding error but not the row's size, which
/// the tolerance goes by, so normal values would put a few elements past it.
fn factors(seed: u64, count: usize) -> Vec<f32> {
    (0..count as u32).map(|index| 0.5 + (noise::key(seed, index, 0) % 4) as f32 / 4.0).collect()
}

fn projection(shape: DeltaShape, seed: u64, rows: usize) -> Vec<f32> {
    let mut values = random(seed, rows * shape.input_width(), 1.0);
    for (row, values) in (0..).zip(values.chunks_mut(shape.input_width())) {
        values[shape.channels()..][..shape.output_width()].copy_from_slice(&factors(row, shape.output_width()));
    }
    values
}

/// Each step's output, and then that of one more token on a copy of a state, and of a new sequence in a used one.
fn recur<B: Inspect>(backend: &mut B, shape: DeltaShape) -> Vec<Vec<f32>> {
    backend.expect_drafts(DRAFTS);
    let delta = backend.delta(shape).unwrap();
    // From heads that forget within a token to heads that remember hundreds.
    let rates = (0..shape.value_heads).map(|head| [0.003, 0.1, 9.0][head % 3]);
    let decay: Vec<f32> = rates.chain(random(5, shape.value_heads, 1.0)).collect();
    let weights = DeltaWeights {
        convolution: backend.vector(&random(6, shape.taps * shape.channels(), 0.5)).unwrap(),
        decay: backend.exact_vector(&decay).unwrap(),
        norm: Norm {
            kind: NormKind::Rms,
            weight: backend.vector(&factors(7, shape.value_size)).unwrap(),
            bias: None,
            epsilon: 0.01,
        },
    };
    let mut pool = backend.state_pool(&delta, SEQUENCES + 1).unwrap();
    let widths = [shape.input_width(), shape.output_width()];
    let inputs = |step, positions: &[usize]| vec![projection(shape, step, positions.len())];
    let mut outputs = grow(backend, widths, inputs, |backend, [projected, out]| {
        backend.recur(&delta, &weights, projected, &mut pool, out)
    });

    let [mut projected, mut out] = widths.map(|width| backend.activations(width).unwrap());
    backend.write_activations(&mut projected, &projection(shape, 99, 7)).unwrap();
    let span = |tokens, position, state| Span {
        state: StateId(state),
        ..Span::new(Input::Tokens(tokens), position, &ANY_PAGES)
    };
    let spans = vec![span(&[0], length_of(2), SEQUENCES as u32), span(&[0], 0, 0), span(&[0; 5], 0, 1)];
    backend.begin(&Batch { spans, ..Batch::default() }).unwrap();
    backend.copy_state(&mut pool, StateId(4), StateId(SEQUENCES as u32)).unwrap();
    backend.recur(&delta, &weights, &mut projected, &mut pool, &mut out).unwrap();
    finish(backend);
    outputs.push(backend.read_activations(&out, 7).unwrap());
    outputs
}

fn check([key_heads, value_heads, key_size, value_size, taps]: [usize; 5], dtype: Dtype) {
    let shape = DeltaShape { key_heads, value_heads, key_size, value_size, taps };
    let expected = recur(&mut cpu(CAPACITY), shape);
    for hopper_paths in [true, false] {
        let actual = recur(&mut cuda(dtype, CAPACITY, hopper_paths), shape);
        for (step, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
            let case = format!("step {step}, {shape:?}, {dtype:?}, Hopper's paths {hopper_paths}");
            assert_close_after(ROUNDINGS, actual, expected, shape.output_width(), dtype, &case);
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_delta_net_matches_the_cpu() {
    check([4, 8, 128, 128, 4], Dtype::Bf16);
}

#[test]
#[ignore = "needs a GPU"]
fn unusual_delta_nets_match_the_cpu() {
    check([3, 9, 32, 64, 3], Dtype::F16);
    check([15, 15, 64, 16, 4], Dtype::Bf16);
}
