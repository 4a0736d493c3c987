use flotilla_kernels::{AdapterShape, AdapterSlot, Batch, Gate, Input, Inspect, Linear, LowRank, Residual, Span};

use crate::support::{ANY_PAGES, CAPACITY, Results, assert_all_close, cpu, each_cuda, finish, linear, norm, random};

const SLOTS: usize = 4;

/// The slots' ranks differ, each lacks some part, and the last is never filled.
fn adapted<B: Inspect>(backend: &mut B, seed: u64, columns: usize, parts: &[usize]) -> Linear<B> {
    let mut adapters = backend.adapters(AdapterShape { slots: SLOTS, rank: 40, columns, parts: parts.into() }).unwrap();
    for (slot, rank) in [(1, 40), (0, 40), (1, 3), (2, 16)] {
        let matrices = |(part, rows): (usize, &usize)| {
            let seed = seed * 100 + (slot * 10 + part) as u64;
            [
                random(seed, rank * columns, (columns as f32).sqrt().recip()),
                random(!seed, rows * rank, 0.5 / (rank as f32).sqrt()),
            ]
        };
        let matrices: Vec<_> = parts.iter().enumerate().map(matrices).collect();
        let updates: Vec<_> = (1..)
            .zip(&matrices)
            .map(|(part, [down, up])| (part != slot).then_some(LowRank { rank, down, up }))
            .collect();
        backend.load_adapter(&mut adapters, AdapterSlot(slot as u32), &updates).unwrap();
    }
    Linear { adapters: Some(adapters), ..linear(backend, seed, [parts.iter().sum(), columns], seed == 1) }
}

/// Each block starts from given values, except that the first leaves its norm to the projection after it.
fn block<B: Inspect>(backend: &mut B, [hidden, inner]: [usize; 2]) -> Results {
    let (down, stacked) = (adapted(backend, 1, inner, &[hidden]), adapted(backend, 2, hidden, &[100, 1, 27, 600]));
    let (gated, next) = (adapted(backend, 3, hidden, &[inner, inner]), norm(backend, 4, hidden));
    let widths = [inner, hidden, 728, 2 * inner, inner];
    let [mut input, mut state, mut projected, mut scratch, mut joined] =
        widths.map(|width| backend.activations(width).unwrap());
    let (mut normed, mut results) = (backend.normed(hidden).unwrap(), Vec::new());
    for (counts, graph_size) in [(&[1; 23][..], Some(32)), (&[1, 1, 17, 200, 33, 5], None)] {
        let span = |(index, &count): (usize, &usize)| Span {
            adapter: (index % 5 < SLOTS).then_some(AdapterSlot(index as u32 % 5)),
            ..Span::new(Input::Tokens(&[0; 200][..count]), 0, &ANY_PAGES)
        };
        let (spans, rows): (_, usize) = (counts.iter().enumerate().map(span).collect(), counts.iter().sum());
        backend.write_activations(&mut input, &random(5, 300 * inner, 1.0)).unwrap();
        backend.write_activations(&mut state, &random(6, 300 * hidden, 1.0)).unwrap();
        backend.begin(&Batch { spans, graph_size, adapted: true, ..Batch::default() }).unwrap();
        let residual = Residual { hidden: &mut state, group: None, post_norm: None, next: Some((&next, &mut normed)) };
        backend.project_residual(&input, &down, residual).unwrap();
        backend.project(&normed, &stacked, &mut projected).unwrap();
        backend.project_gated(&normed, &gated, Gate::ClampedGelu { limit: 1.5 }, &mut scratch, &mut joined).unwrap();
        finish(backend);
        for (name, width, buffer) in
            [("residual", hidden, &state), ("projection", 728, &projected), ("gate", inner, &joined)]
        {
            results.push((
                format!("the {name} of {rows} rows"),
                width,
                backend.read_activations(buffer, rows).unwrap(),
            ));
        }
    }
    results
}

#[test]
#[ignore = "needs a GPU"]
fn adapters_match_the_cpu() {
    let sizes = [[1096, 2120], [203, 77]];
    let expected = sizes.map(|size| block(&mut cpu(CAPACITY), size));
    each_cuda(|backend, dtype, case| {
        for (size, expected) in sizes.into_iter().zip(&expected) {
            assert_all_close(&block(backend, size), expected, dtype, &format!("{size:?}, {case}"));
        }
    });
}
