use flotilla_kernels::{Backend, Batch, Choice, Dtype, Input, Inspect, Output, Slot, Span, StoredBlock, WeightBlock};
use half::bf16;

use crate::support::{ANY_PAGES, CAPACITY, assert_close, cpu, cuda, finish, linear, norm, random};

const WIDTH: usize = 203;

/// Looks tokens up in a table of a stored slice and random rows, which holds ids 10 to 49.
fn embed<B: Inspect>(backend: &mut B) -> Vec<f32> {
    let stored: Vec<_> = random(1, 25 * 300, 1.0).into_iter().map(bf16::from_f32).collect();
    let bytes = &bytemuck::cast_slice(&stored)[14..];
    let blocks = [
        WeightBlock::Stored(StoredBlock { dtype: Dtype::Bf16, bytes, rows: 25, row_stride: 300 }),
        WeightBlock::Random { rows: 15, seed: 9, std: 0.02, first_index: 1 << 33, row_stride: 999 },
    ];
    let table = backend.matrix(WIDTH, &blocks).unwrap();
    let (mut hidden, logits) = (backend.activations(WIDTH).unwrap(), backend.logits(64).unwrap());
    let span = |input| Span::new(input, 0, &ANY_PAGES);

    let outputs =
        vec![Output { row: 0, choice: Choice::Forced(41), slot: Some(Slot(7)), logprobs: None, tentative: None }];
    backend.begin(&Batch { spans: vec![span(Input::Tokens(&[0]))], outputs, ..Batch::default() }).unwrap();
    backend.sample(&logits, 0..1).unwrap();
    finish(backend);

    let spans = vec![span(Input::LastChosen(Slot(7))), span(Input::Tokens(&[9, 10, 34, 35, 49, 50, 41]))];
    backend.write_activations(&mut hidden, &[f32::NAN; 8 * WIDTH]).unwrap();
    backend.begin(&Batch { spans, ..Batch::default() }).unwrap();
    backend.embed(&table, 10, 12.0, &mut hidden).unwrap();
    backend.read_activations(&hidden, 8).unwrap()
}

#[test]
#[ignore = "needs a GPU"]
fn embedding_matches_the_cpu() {
    let expected = embed(&mut cpu(CAPACITY));
    for dtype in [Dtype::Bf16, Dtype::F16] {
        // The CPU may keep random weights in bfloat16.
        assert_close(&embed(&mut cuda(dtype, CAPACITY, false)), &expected, WIDTH, Dtype::Bf16, "embedding");
    }
}

/// The logits of some rows, one of them twice, in two slices.
fn logits_of_picked_rows<B: Inspect>(backend: &mut B, narrowed: bool) -> Vec<f32> {
    let (norm, head) = (norm(backend, 1, WIDTH), linear(backend, 2, [64, WIDTH], false));
    let (mut hidden, mut normed) = (backend.activations(WIDTH).unwrap(), backend.normed(WIDTH).unwrap());
    let (mut logits, mut all) = (backend.logits(64).unwrap(), Vec::new());
    backend.write_activations(&mut hidden, &random(3, 100 * WIDTH, 1.0)).unwrap();
    let output = |row| Output { row, choice: Choice::Forced(0), slot: None, logprobs: None, tentative: None };
    backend.begin(&Batch { outputs: [1, 1, 0, 99, 2].map(output).into(), ..crate::support::prompt(100) }).unwrap();
    if narrowed {
        backend.keep_output_rows(&mut hidden, &mut normed).unwrap();
    }
    for outputs in [0..3, 3..5] {
        backend.project_logits(&hidden, outputs.clone(), &norm, &head, &mut normed, &mut logits).unwrap();
        all.extend(backend.read_logits(&logits, outputs.len()).unwrap());
    }
    all
}

#[test]
#[ignore = "needs a GPU"]
fn keeping_only_the_outputs_rows_changes_no_logit() {
    let expected = logits_of_picked_rows(&mut cpu(CAPACITY), false);
    assert_eq!(logits_of_picked_rows(&mut cpu(CAPACITY), true), expected);
    let actual = logits_of_picked_rows(&mut cuda(Dtype::Bf16, CAPACITY, true), true);
    assert_close(&actual, &expected, 64, Dtype::Bf16, "narrowed");
}

#[test]
#[ignore = "needs a GPU"]
fn gathered_logits_are_cut_to_the_vocabulary_and_timed() {
    let backend = &mut cuda(Dtype::Bf16, CAPACITY, false);
    let (invitation, _) = backend.invite().unwrap();
    let mut group = backend.host(invitation, 1).unwrap();
    let [mut part, mut scratch, mut whole] = [1003, 1003, 990].map(|width| backend.logits(width).unwrap());
    let values = random(1, 3 * 1003, 1.0);
    backend.write_logits(&mut part, &values).unwrap();
    backend.gather_logits(&mut group, 3, &part, &mut scratch, &mut whole).unwrap();
    let expected: Vec<f32> = values.chunks(1003).flat_map(|row| row[..990].to_vec()).collect();
    assert_eq!(backend.read_logits(&whole, 3).unwrap(), expected);

    let time = backend.take_exchange_time().unwrap();
    assert!(!time.collective.is_zero() && time.pipeline.is_zero(), "{time:?}");
    assert!(backend.take_exchange_time().unwrap().collective.is_zero());
}
