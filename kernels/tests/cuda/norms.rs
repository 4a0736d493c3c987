use flotilla_kernels::{Inspect, Norm, NormKind, Residual, WideNorm};

use crate::support::{CAPACITY, Results, assert_all_close, cpu, each_cuda, linear, norm, prompt, random};

const HIDDEN: usize = 203;
const INNER: usize = 328;

/// Each kind of norm before a block and after one, and then the norms across heads and the clamp.
fn normalise<B: Inspect>(backend: &mut B) -> Results {
    let (down, up) = (linear(backend, 1, [HIDDEN, INNER], true), linear(backend, 2, [INNER, HIDDEN], false));
    let [mut state, mut room, mut out] = [HIDDEN, HIDDEN, INNER].map(|width| backend.activations(width).unwrap());
    let mut normed = backend.normed(HIDDEN).unwrap();
    let wide = [(4, 0..192, 0.5 / 192.0), (5, 192..256, 2.0 / 64.0)].map(|(seed, columns, share)| WideNorm {
        norm: norm(backend, seed, columns.len()),
        columns,
        share,
    });
    let mut results = Results::new();
    for (tokens, kind) in [3, 600]
        .into_iter()
        .flat_map(|tokens| [NormKind::Rms, NormKind::Centred, NormKind::Identity].map(|kind| (tokens, kind)))
    {
        let bias = (kind == NormKind::Centred).then(|| backend.vector(&random(6, HIDDEN, 1.0)).unwrap());
        let (next, post) = (Norm { kind, bias, ..norm(backend, 3, HIDDEN) }, norm(backend, 7, HIDDEN));
        let offset: Vec<_> =
            random(8, tokens * HIDDEN, 1.0).into_iter().map(|x| (x * 16.0).round() / 16.0 + 1.0).collect();
        backend.write_activations(&mut state, &offset).unwrap();
        backend.begin(&prompt(tokens)).unwrap();
        for post_norm in [None, Some((&post, &mut room))] {
            let name = format!("{kind:?} of {tokens} tokens, post-norm {}", post_norm.is_some());
            backend.write_activations(&mut out, &random(9, tokens * INNER, 1.0)).unwrap();
            let residual = Residual { hidden: &mut state, group: None, post_norm, next: Some((&next, &mut normed)) };
            backend.project_residual(&out, &down, residual).unwrap();
            backend.project(&normed, &up, &mut out).unwrap();
            results.push((name, INNER, backend.read_activations(&out, tokens).unwrap()));
        }
        backend.write_activations(&mut out, &random(10, tokens * INNER, 2.0)).unwrap();
        backend.normalise_wide(&mut out, &wide, None).unwrap();
        backend.clamp(&mut out, 1.5).unwrap();
        results.push((
            format!("wide norms of {tokens} tokens"),
            INNER,
            backend.read_activations(&out, tokens).unwrap(),
        ));
    }
    results
}

#[test]
#[ignore = "needs a GPU"]
fn norms_match_the_cpu() {
    let expected = normalise(&mut cpu(CAPACITY));
    each_cuda(|backend, dtype, path| assert_all_close(&normalise(backend), &expected, dtype, path));
}
