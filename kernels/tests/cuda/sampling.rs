use flotilla_kernels::{
    Backend, Batch, Capacity, Choice, Dtype, Filters, Input, Inspect, Output, Penalties, Sampled, Slot, Span, noise,
};

use crate::support::{ANY_PAGES, CAPACITY, cpu, cuda, finish, random};

const ROWS: usize = 150;

/// Cycles of different lengths, so that the rows cover the options in many combinations.
fn output<'a>(row: usize, step: u32, width: usize, biases: &'a [(u32, f32)], banned: &'a [u32]) -> Output<'a> {
    let plain = row.is_multiple_of(4);
    let filters = Filters {
        min_p: [0.0, 0.0, 0.05][row % 3],
        top_k: [0, 1, 50, 0, 1500, 7, 1 << 20][row % 7],
        top_p: [1.0, 0.9, 1.0, 0.3, 1e-4, 0.95, 1.0, 0.5, 1.0, 0.8, 1.0][row % 11],
    };
    let choice = Choice::Sample {
        vocabulary_size: width - row % 2 * 5,
        biases: if row % 8 == 1 { biases } else { &[] },
        banned: if row % 16 < 3 && !plain { banned } else { &[] },
        penalties: (row % 6 == 3 || row % 16 == 1).then_some(Penalties {
            repetition: 1.3,
            presence: 0.4,
            frequency: 0.7,
        }),
        temperature: [1.0, 0.0, 0.6, 1e-4, 1.7][row % 5],
        filters: if plain { Filters::NONE } else { filters },
        noise_key: noise::key(7, row as u32, step),
    };
    Output {
        row,
        choice: if row % 37 == 5 { Choice::Forced(row as u32 % 11) } else { choice },
        slot: Some(Slot(row as u32)),
        logprobs: [None, None, Some(0), None, Some(20), None, Some(5), None, None][row % 9],
        tentative: (row % 12 == 3).then_some(&[12, 2, 12]),
    }
}

/// The same logits three times over, so that each step's choice is penalised in the next.
fn sample<B: Inspect>(backend: &mut B, width: usize) -> Vec<Sampled> {
    // Being bfloat16 values, they hold many ties.
    let mut values = random(3, ROWS * width, 3.0);
    for row in values.chunks_mut(width).skip(100).step_by(3) {
        (row[1], row[12]) = (f32::NEG_INFINITY, 30.0);
    }
    let mut logits = backend.logits(width).unwrap();
    let prompt: Vec<u32> = (0..width as u32).step_by(3).take(4000).collect();
    (0..ROWS as u32).for_each(|slot| backend.reset_counts(Slot(slot), &prompt, &[4, 4, 6, 12]).unwrap());
    let (biases, banned) = ([(2, 9.0), (4, 14.0), (6, -3.0), (12, 5.0)], [12, 0]);
    let mut results = Vec::new();
    for step in 0..3 {
        backend.write_logits(&mut logits, &values).unwrap();
        let spans = vec![Span::new(Input::Tokens(&[0; ROWS]), 0, &ANY_PAGES)];
        let outputs = (0..ROWS).map(|row| output(row, step, width, &biases, &banned)).collect();
        backend.begin(&Batch { spans, outputs, ..Batch::default() }).unwrap();
        let allow = |backend: &mut B, rows: std::ops::Range<usize>| {
            for row in rows.filter(|row| step != 1 && row % 13 < 2) {
                // Some are shorter than the vocabulary, and some leave fewer tokens than top-k asks for.
                let words = if row % 3 == 0 { 1 } else { width.div_ceil(32) };
                let mask: Vec<_> = (0..words).map(|word| noise::key(row as u64, word as u32, step) as u32).collect();
                backend.allow(row, &mask).unwrap();
            }
        };
        allow(backend, 0..100);
        backend.sample(&logits, 0..100).unwrap();
        allow(backend, 100..ROWS);
        backend.write_logits(&mut logits, &values[100 * width..]).unwrap();
        backend.sample(&logits, 100..ROWS).unwrap();
        results.extend(finish(backend));
        (0..ROWS as u32).step_by(5).for_each(|slot| backend.add_counts(Slot(slot), &[12, 2, 2]).unwrap());
    }
    results
}

#[test]
#[ignore = "needs a GPU"]
fn sampling_matches_the_cpu() {
    for vocabulary in [37, 1031, 50_257] {
        let capacity = Capacity { vocabulary, ..CAPACITY };
        let (actual, expected) =
            (sample(&mut cuda(Dtype::Bf16, capacity, false), vocabulary), sample(&mut cpu(capacity), vocabulary));
        assert_eq!(actual.len(), expected.len());
        for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
            let case = format!(
                "row {} of step {} over {vocabulary}: {actual:?}, not {expected:?}",
                index % ROWS,
                index / ROWS
            );
            assert!(actual.token == expected.token && actual.top.len() == expected.top.len(), "{case}");
            let near = |a: f32, e: f32| a == e || (a - e).abs() < 1e-4;
            assert!(near(actual.logprob, expected.logprob), "{case}");
            assert!(actual.top.iter().zip(&expected.top).all(|(a, e)| a.0 == e.0 && near(a.1, e.1)), "{case}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_row_of_nans_gives_a_valid_token() {
    let backend = &mut cuda(Dtype::Bf16, Capacity { vocabulary: 999, ..CAPACITY }, false);
    let mut logits = backend.logits(999).unwrap();
    backend.write_logits(&mut logits, &[f32::NAN; 5 * 999]).unwrap();
    let spans = vec![Span::new(Input::Tokens(&[0; 5]), 0, &ANY_PAGES)];
    let outputs = (0..5).map(|row| output(row, 0, 999, &[], &[])).collect();
    backend.begin(&Batch { spans, outputs, ..Batch::default() }).unwrap();
    backend.sample(&logits, 0..5).unwrap();
    assert_eq!(finish(backend).iter().map(|sampled| sampled.token).collect::<Vec<_>>(), [0; 5]);
}
