//! What a step's tokens need for pictures: overlays, rope on several axes, and cross-attention.

use super::attention::{attended, rope_table, turned_at};
use super::sheets::sheet_of;
use super::{CONTEXT, assert_close, backend, begin, norm, normalised, random, sigmoid};
use crate::{
    AttentionShape, Backend, Batch, Cross, Dtype, Input, Inspect, NormKind, Overlay, PageId, Reach, RopePositions,
    RopeShape, Sheets, Sight, Span, StoredBlock, Update,
};

const PAGES: [PageId; 4] = [PageId(2), PageId(0), PageId(3), PageId(1)];

#[test]
fn gated_attention_turns_the_start_of_each_head_by_the_axis_of_each_pair() {
    let shape = AttentionShape { rope_size: 10, gated: true, ..AttentionShape::plain(4, 2, 24) };
    let (axes, table, width) = ([0, 1, 2, 1, 0], rope_table(10), shape.input_width());
    // The prompt's tokens have their places listed, one of them beyond the table. The later ones follow on.
    let mut places: Vec<[u32; 3]> = (0..20).map(|token| [3, token / 4, 5 * token + 1]).collect();
    places.extend((13..16).map(|place| [place; 3]));
    let rows = random(1, places.len() * width);

    let head = |token: usize, head: usize| &rows[token * width + head * 24..][..24];
    let turned = |token: usize, index: usize| {
        let place = |pair: usize| (places[token][usize::from(axes[pair])] as usize).min(CONTEXT - 1);
        [&turned_at(&head(token, index)[..10], &table, place), &head(token, index)[10..]].concat()
    };
    let mut expected = Vec::new();
    for (token, index) in (0..places.len()).flat_map(|token| (0..4).map(move |index| (token, index))) {
        let seen = (0..=token).map(|other| (turned(other, 4 + index / 2), head(other, 6 + index / 2).to_vec()));
        let result = attended(&turned(token, index), shape.scale, &seen.collect::<Vec<_>>());
        expected.extend(result.iter().zip(head(token, 8 + index)).map(|(value, &gate)| value * sigmoid(gate)));
    }

    let mut cpu = backend();
    let (attention, rope) =
        (cpu.attention(shape).unwrap(), cpu.rope(RopeShape { size: 10, axes: &axes }, &table).unwrap());
    let [mut qkv, mut out] = [width, shape.output_width()].map(|width| cpu.activations(width).unwrap());
    let (mut pool, mut actual) = (cpu.kv_pool(&attention, 4).unwrap(), Vec::new());
    for (tokens, positions) in [(0..20, RopePositions::Listed(&places[..20])), (20..23, RopePositions::Shifted(-7))] {
        let ids = vec![0; tokens.len()];
        let spans = vec![Span { rope: positions, ..Span::new(Input::Tokens(&ids), tokens.start, &PAGES) }];
        cpu.begin(&Batch { spans, ..Batch::default() }).unwrap();
        cpu.write_activations(&mut qkv, &rows[tokens.start * width..]).unwrap();
        cpu.attend(&attention, Some(&rope), None, &mut qkv, &mut pool, &mut out).unwrap();
        actual.extend(cpu.read_activations(&out, tokens.len()).unwrap());
    }
    assert_close(&actual, &expected, 1e-5);
}

#[test]
fn each_token_sees_the_keys_of_its_sight_and_is_fed_as_that_says() {
    let (shape, keys) = (AttentionShape { reach: Reach::Cross, ..AttentionShape::plain(4, 2, 20) }, 45);
    let sights = [(12, 0..keys, false), (14, 19..40, true), (19, 0..0, true), (24, 3..7, true)]
        .map(|(position, keys, fed)| Sight { position, keys, fed });
    let (cross, positions) = (Cross { pages: &PAGES, sights: &sights }, 10..27);
    let (stored, queries) = (random(1, keys * 80), random(2, positions.len() * 80));
    let [query_norm, key_norm] = [3, 4].map(|seed| norm(NormKind::Rms, seed, 20));

    let mut expected = Vec::new();
    for (index, query) in queries.chunks(20).enumerate() {
        let sight = sights.iter().rfind(|sight| sight.position <= positions.start + index / 4);
        let head = |key: usize, first: usize| &stored[key * 80 + (first + index % 4 / 2) * 20..][..20];
        let seen = sight.iter().flat_map(|sight| sight.keys.clone());
        let seen: Vec<_> = seen.map(|key| (normalised(head(key, 0), &key_norm), head(key, 2).to_vec())).collect();
        let query = normalised(query, &query_norm);
        expected.extend(if seen.is_empty() { vec![0.0; 20] } else { attended(&query, shape.scale, &seen) });
    }

    let mut cpu = backend();
    let attention = cpu.attention(shape).unwrap();
    let mut pool = cpu.kv_pool(&attention, 4).unwrap();
    for (first_key, rows) in [(0, &[f32::NAN; 64 * 80][..]), (21, &stored[21 * 80..]), (0, &stored[..21 * 80])] {
        let sheet = sheet_of(&mut cpu, rows, 80);
        cpu.store_cross(&attention, Some(&key_norm), &sheet, first_key, &PAGES, &mut pool).unwrap();
        assert!(cpu.store_cross(&attention, None, &sheet, 60, &PAGES, &mut pool).is_err());
    }
    let spans = vec![Span { cross, ..Span::new(Input::Tokens(&[0; 17]), positions.start, &PAGES) }];
    cpu.begin(&Batch { spans, ..Batch::default() }).unwrap();
    let [mut rows, mut out] = [80; 2].map(|width| cpu.activations(width).unwrap());
    cpu.write_activations(&mut rows, &queries).unwrap();
    cpu.write_activations(&mut out, &queries).unwrap();
    cpu.attend_cross(&attention, Some(&query_norm), &mut rows, &pool, &mut out).unwrap();
    assert_close(&cpu.read_activations(&out, 17).unwrap(), &expected, 1e-5);

    cpu.write_activations(&mut out, &queries).unwrap();
    cpu.mask_unfed(&mut out).unwrap();
    assert_eq!(cpu.read_activations(&out, 17).unwrap(), [&[0.0; 4 * 80], &queries[4 * 80..]].concat());
}

#[test]
fn overlays_replace_or_add_to_their_rows_only() {
    let bytes: Vec<u8> =
        [1.0, 2.0, 9.0, 3.0, 4.0].iter().flat_map(|&x| half::bf16::from_f32(x).to_le_bytes()).collect();
    let at = |first_row, rows| Overlay {
        first_row,
        values: StoredBlock { dtype: Dtype::Bf16, bytes: &bytes, rows, row_stride: 3 },
    };
    let mut cpu = backend();
    begin(&mut cpu, &[0; 4], 0);
    let mut hidden = cpu.activations(2).unwrap();
    cpu.write_activations(&mut hidden, &[0.5; 8]).unwrap();
    cpu.overlay(&[at(2, 2)], Update::Replace, &mut hidden).unwrap();
    cpu.overlay(&[at(0, 1), at(3, 1)], Update::Add, &mut hidden).unwrap();
    assert_eq!(cpu.read_activations(&hidden, 4).unwrap(), [1.5, 2.5, 0.5, 0.5, 1.0, 2.0, 4.0, 6.0]);
    for outside in [at(3, 2), at(9, 1), at(0, 3)] {
        assert!(cpu.overlay(&[outside], Update::Add, &mut hidden).is_err());
    }
}

#[test]
fn rows_are_summed_after_their_norm() {
    let (mut cpu, values, norm) = (backend(), random(1, 5 * 7), norm(NormKind::Rms, 2, 7));
    begin(&mut cpu, &[0; 5], 0);
    let mut hidden = cpu.activations(7).unwrap();
    cpu.write_activations(&mut hidden, &values).unwrap();
    let sums = cpu.sum_rows(&hidden, &norm, &[4..5, 1..3]).unwrap();
    let [second, third, last] = [1, 2, 4].map(|row| normalised(&values[row * 7..][..7], &norm));
    assert_close(&sums[0], &last, 1e-6);
    assert_close(&sums[1], &second.iter().zip(third).map(|(x, y)| x + y).collect::<Vec<_>>(), 1e-6);
}
