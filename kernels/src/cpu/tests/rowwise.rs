use super::{assert_close, backend, begin, matrix, norm, normalised, on_ranks, random, sigmoid, times};
use crate::cpu::CpuBackend;
use crate::{Backend, Gate, Inspect, Linear, NormKind, Residual, WideNorm};

fn gated(gate: Gate, value: f32, up: f32) -> f32 {
    match gate {
        Gate::Silu => value * sigmoid(value) * up,
        Gate::ClampedGelu { limit } => {
            value.min(limit) * sigmoid(1.702 * value.min(limit)) * (up.clamp(-limit, limit) + 1.0)
        }
    }
}

#[test]
fn an_embedding_and_a_feed_forward_block_equal_the_definition() {
    let (hidden_size, inner) = (21, 35);
    for (kind, gate, post_norm) in [
        (NormKind::Rms, Gate::Silu, None),
        (NormKind::Centred, Gate::ClampedGelu { limit: 1.5 }, None),
        (NormKind::Identity, Gate::Silu, Some(norm(NormKind::Rms, 5, hidden_size))),
    ] {
        let mut cpu = backend();
        let mut linear = |seed, rows, columns| {
            let weight = matrix(&mut cpu, seed, rows, columns);
            Linear::<CpuBackend> { weight, bias: Some(random(seed + 10, rows)), scale: 0.7, adapters: None }
        };
        let (table, gate_up, down) =
            (linear(1, 20, hidden_size), linear(2, 2 * inner, hidden_size), linear(3, hidden_size, inner));
        let apply = |seed, rows, input: &[f32]| -> Vec<f32> {
            times(seed, rows, input).iter().zip(random(seed + 10, rows)).map(|(sum, bias)| 0.7 * sum + bias).collect()
        };
        let norm = norm(kind, 4, hidden_size);
        let [mut hidden, mut normed, mut room, mut both, mut inners] =
            [hidden_size, hidden_size, hidden_size, 2 * inner, inner].map(|width| cpu.activations(width).unwrap());

        begin(&mut cpu, &[117, 99, 120], 0);
        cpu.embed(&table.weight, 100, 3.0, &mut hidden).unwrap();
        cpu.normalise(&hidden, &norm, &mut normed).unwrap();
        cpu.project_gated(&normed, &gate_up, gate, &mut both, &mut inners).unwrap();
        let (after, next) = (post_norm.as_ref().map(|norm| (norm, &mut room)), Some((&norm, &mut normed)));
        let residual = Residual { hidden: &mut hidden, group: None, post_norm: after, next };
        cpu.project_residual(&inners, &down, residual).unwrap();

        let entry = random(1, 18 * hidden_size)[17 * hidden_size..].iter().map(|x| 3.0 * super::STD * x).collect();
        for (row, start) in [entry, vec![0.0; hidden_size], vec![0.0; hidden_size]].iter().enumerate() {
            let both = apply(2, 2 * inner, &normalised(start, &norm));
            let inners: Vec<f32> = (0..inner).map(|i| gated(gate, both[i], both[inner + i])).collect();
            let update = apply(3, hidden_size, &inners);
            let update = post_norm.as_ref().map_or(update.clone(), |norm| normalised(&update, norm));
            let expected: Vec<f32> = update.iter().zip(start).map(|(x, y)| x + y).collect();
            assert_close(hidden.row(row), &expected, 1e-4);
            assert_close(normed.row(row), &normalised(&expected, &norm), 1e-4);
        }
    }
}

#[test]
fn a_wide_norm_over_ranks_that_share_their_keys_equals_one_over_the_whole_and_a_clamp_follows() {
    let (queries, keys, values) = (random(1, 12), random(2, 4), random(3, 4));
    let whole = [norm(NormKind::Rms, 4, 12), norm(NormKind::Rms, 5, 4)];
    let normed = [normalised(&queries, &whole[0]), normalised(&keys, &whole[1])];
    on_ranks(3, |rank, cpu, group| {
        let own = 4 * rank..4 * rank + 4;
        let mut query_norm = norm(NormKind::Rms, 4, 12);
        query_norm.weight = query_norm.weight[own.clone()].to_vec();
        let norms = [
            WideNorm { norm: query_norm, columns: 0..4, share: 1.0 / 12.0 },
            WideNorm { norm: norm(NormKind::Rms, 5, 4), columns: 4..8, share: 1.0 / 4.0 / 3.0 },
        ];
        let mut qkv = cpu.activations(12).unwrap();
        begin(cpu, &[0], 0);
        cpu.write_activations(&mut qkv, &[&queries[own.clone()], &keys, &values].concat()).unwrap();
        cpu.normalise_wide(&mut qkv, &norms, Some(group)).unwrap();
        let expected = [&normed[0][own], &normed[1], &values].concat();
        assert_close(qkv.row(0), &expected, 1e-5);
        cpu.clamp(&mut qkv, 0.5).unwrap();
        assert_close(qkv.row(0), &expected.iter().map(|value| value.clamp(-0.5, 0.5)).collect::<Vec<_>>(), 1e-5);
    });
}
