use super::{CONTEXT, assert_close, backend, begin, dot, matrix, norm, normalised, random, times};
use crate::cpu::CpuBackend;
use crate::{
    AttentionShape, Backend, Expansion, Inspect, LatentInputs, LatentShape, Norm, NormKind, Reach, RopeShape,
    Sharpening, SparseBlocks,
};

const CUTS: [usize; 9] = [0, 1, 3, 16, 17, 22, 91, 95, CONTEXT];

pub fn rope_table(size: usize) -> Vec<f32> {
    random(2, CONTEXT * size / 2).iter().flat_map(|angle| [angle.cos(), angle.sin()]).collect()
}

fn turned(values: &[f32], table: &[f32], token: usize) -> Vec<f32> {
    turned_at(values, table, |_| token)
}

/// `place` gives each pair its position.
pub fn turned_at(values: &[f32], table: &[f32], place: impl Fn(usize) -> usize) -> Vec<f32> {
    let half = values.len() / 2;
    let element = |i: usize| {
        let pair = &table[place(i % half) * values.len() + i % half * 2..];
        values[i] * pair[0] + if i < half { -values[i + half] } else { values[i - half] } * pair[1]
    };
    (0..values.len()).map(element).collect()
}

pub fn attended(query: &[f32], scale: f32, keys_and_values: &[(Vec<f32>, Vec<f32>)]) -> Vec<f32> {
    let weights: Vec<f32> = keys_and_values.iter().map(|(key, _)| (scale * dot(query, key)).exp()).collect();
    let mean = |i: usize| {
        let values: Vec<f32> = keys_and_values.iter().map(|(_, value)| value[i]).collect();
        dot(&weights, &values) / weights.iter().sum::<f32>()
    };
    (0..keys_and_values[0].1.len()).map(mean).collect()
}

fn sees(reach: Reach, head: usize, token: usize, other: usize) -> bool {
    match reach {
        Reach::All | Reach::Cross => true,
        Reach::Window(window) => token - other < window,
        Reach::Chunk(chunk) => token / chunk == other / chunk,
        Reach::Blocks(SparseBlocks { tokens, local, stride, head_step, first_head }) => {
            let (own, block) = (token / tokens, other / tokens);
            own - block < local || (block + (first_head + head) * head_step + 1).is_multiple_of(stride)
        }
    }
}

fn by_definition(shape: AttentionShape, qkv: &[f32], rope: Option<&[f32]>, norms: &[Norm<CpuBackend>]) -> Vec<f32> {
    let AttentionShape { query_heads, kv_heads, head_size, scale, reach, sharpening, .. } = shape;
    let head =
        |token: usize, head: usize| &qkv[(token * (query_heads + 2 * kv_heads) + head) * head_size..][..head_size];
    let ready = |token: usize, index: usize, norm| {
        let values = normalised(head(token, index), norm);
        rope.map_or(values.clone(), |table| turned(&values, table, token))
    };
    let mut out = Vec::new();
    for (token, index) in (0..CONTEXT).flat_map(|token| (0..query_heads).map(move |index| (token, index))) {
        let key_head = query_heads + index * kv_heads / query_heads;
        let seen: Vec<_> = (0..=token)
            .filter(|&other| sees(reach, index, token, other))
            .map(|other| (ready(other, key_head, &norms[1]), head(other, key_head + kv_heads).to_vec()))
            .collect();
        let sharper = sharpening.map_or(1.0, |Sharpening { period, strength }| {
            1.0 + strength * (1.0 + ((token + 1) as f32 / period as f32).floor()).ln()
        });
        out.extend(attended(&ready(token, index, &norms[0]), scale * sharper, &seen));
    }
    out
}

#[test]
fn attention_in_any_chunks_equals_the_definition_and_ignores_stale_pages() {
    let blocks = Reach::Blocks(SparseBlocks { tokens: 6, local: 2, stride: 4, head_step: 3, first_head: 5 });
    let sharper = Some(Sharpening { period: 7, strength: 0.3 });
    for (query_heads, kv_heads, head_size, reach, sharpening) in [
        (1, 1, 8, Reach::All, None),
        (14, 2, 40, Reach::All, sharper),
        (6, 2, 64, Reach::Window(24), None),
        (4, 2, 16, Reach::Chunk(20), None),
        (6, 2, 16, blocks, None),
    ] {
        let shape =
            AttentionShape { scale: 0.1, reach, sharpening, ..AttentionShape::plain(query_heads, kv_heads, head_size) };
        let (width, out_width) = ((query_heads + 2 * kv_heads) * head_size, query_heads * head_size);
        let values = random(1, CONTEXT * width);
        let rope = sharpening.is_none().then(|| rope_table(head_size));
        let norms = [3, 4].map(|seed| norm(NormKind::Rms, seed, head_size));

        let mut cpu = backend();
        let (mut qkv, mut out) = (cpu.activations(width).unwrap(), cpu.activations(out_width).unwrap());
        let attention = cpu.attention(shape).unwrap();
        let angles = rope.as_ref().map(|table| cpu.rope(RopeShape::single_axis(head_size), table).unwrap());
        let mut pool = cpu.kv_pool(&attention, 6).unwrap();
        let mut run = |position: usize, rows: &[f32]| {
            begin(&mut cpu, &vec![0; rows.len() / width], position);
            cpu.write_activations(&mut qkv, rows).unwrap();
            cpu.attend(&attention, angles.as_ref(), Some((&norms[0], &norms[1])), &mut qkv, &mut pool, &mut out)
                .unwrap();
            cpu.read_activations(&out, rows.len() / width).unwrap()
        };
        run(0, &vec![f32::NAN; values.len()]);
        let actual: Vec<f32> =
            CUTS.windows(2).flat_map(|cut| run(cut[0], &values[cut[0] * width..cut[1] * width])).collect();
        assert_close(&actual, &by_definition(shape, &values, rope.as_deref(), &norms), 1e-4);
    }
}

#[test]
fn latent_attention_equals_attention_on_expanded_keys_and_values() {
    for (heads, latent_size, rope_size, key_size, value_size) in [(1, 16, 2, 16, 32), (7, 21, 6, 11, 19)] {
        let shape = LatentShape {
            heads,
            latent_size,
            rope_size,
            key_size,
            value_size,
            scale: 0.05,
            cache: crate::CacheFormat::Wide,
        };
        let (query_size, token_size) = (key_size + rope_size, latent_size + rope_size);
        let (queries, tokens) = (random(1, CONTEXT * heads * query_size), random(3, CONTEXT * token_size));
        let (rope, rows) = (rope_table(rope_size), heads * (key_size + value_size));
        let mut cpu = backend();
        let weight = matrix(&mut cpu, 5, rows, latent_size);
        let expansion = Expansion { norm: norm(NormKind::Rms, 4, latent_size), weight };

        let expand = |(token, values): (usize, &[f32])| {
            let (latent, key) = values.split_at(latent_size);
            (times(5, rows, &normalised(latent, &expansion.norm)), turned(key, &rope, token))
        };
        let expanded: Vec<_> = tokens.chunks(token_size).enumerate().map(expand).collect();
        let mut expected = Vec::new();
        for (index, query) in queries.chunks(query_size).enumerate() {
            let (token, head) = (index / heads, index % heads);
            let seen = expanded[..=token].iter().map(|(all, rope_key)| {
                let (key, value) = all[head * (key_size + value_size)..].split_at(key_size);
                ([key, rope_key].concat(), value[..value_size].to_vec())
            });
            let query = [&query[..key_size], &turned(&query[key_size..], &rope, token)].concat();
            expected.extend(attended(&query, shape.scale, &seen.collect::<Vec<_>>()));
        }

        let attention = cpu.latent_attention(shape).unwrap();
        let rope = cpu.rope(RopeShape::single_axis(rope_size), &rope).unwrap();
        assert_eq!(cpu.page_bytes(&attention), 16 * 4 * token_size);
        let mut pool = cpu.kv_pool(&attention, 6).unwrap();
        let [mut query_rows, mut compressed, mut out] =
            [heads * query_size, token_size, heads * value_size].map(|width| cpu.activations(width).unwrap());
        let mut run = |start: usize, end: usize, tokens: &[f32]| {
            begin(&mut cpu, &vec![0; end - start], start);
            cpu.write_activations(&mut query_rows, &queries[start * heads * query_size..]).unwrap();
            cpu.write_activations(&mut compressed, &tokens[start * token_size..]).unwrap();
            let inputs = LatentInputs { queries: &mut query_rows, compressed: &compressed };
            cpu.attend_latent(&attention, &rope, &expansion, inputs, &mut pool, &mut out).unwrap();
            cpu.read_activations(&out, end - start).unwrap()
        };
        run(0, CONTEXT, &vec![f32::NAN; tokens.len()]);
        let actual: Vec<f32> = CUTS.windows(2).flat_map(|cut| run(cut[0], cut[1], &tokens)).collect();
        assert_close(&actual, &expected, 2e-4);
    }
}

#[test]
fn a_pool_that_cannot_be_reserved_is_an_error() {
    let shape = AttentionShape::plain(8, 8, 128);
    let mut cpu = backend();
    let attention = cpu.attention(shape).unwrap();
    assert!(matches!(cpu.kv_pool(&attention, usize::MAX / 4), Err(crate::Error::OutOfMemory(_))));
}
