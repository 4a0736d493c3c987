use std::f64::consts::{PI, TAU};

use super::attention::{attended, rope_table, turned_at};
use super::{assert_close, backend, matrix, norm, normalised, on_ranks, random, times};
use crate::cpu::CpuBackend;
use crate::cpu::sheets::Sheet;
use crate::{
    Activation, Backend, Columns, Dtype, Linear, NormKind, RopeShape, Segment, SheetAttentionShape, Sheets,
    StoredBlock, Tap, Update,
};

pub fn sheet_of(cpu: &mut CpuBackend, values: &[f32], width: usize) -> Sheet {
    let (bytes, rows) = (bytemuck::cast_slice(values), values.len() / width);
    let mut sheet = cpu.sheet(rows, width).unwrap();
    cpu.load_sheet(StoredBlock { dtype: Dtype::F32, bytes, rows, row_stride: width }, width, &mut sheet).unwrap();
    sheet
}

#[track_caller]
fn assert_holds(cpu: &mut CpuBackend, sheet: &Sheet, width: usize, expected: &[f32]) {
    let read = cpu.read_sheet(sheet).unwrap();
    assert_eq!(read.width, width);
    assert_close(&read.dtype.widen(&read.bytes).collect::<Vec<_>>(), expected, 2e-5);
}

#[test]
fn each_run_of_pixels_has_its_own_levels() {
    let levels = [0.0, 1000.0, 2000.0].map(|first| std::array::from_fn(|byte| first + byte as f32));
    let mut cpu = backend();
    let mut out = cpu.sheet(2, 6).unwrap();
    cpu.load_pixels(&[0, 1, 2, 3, 4, 255, 6, 7, 8, 9, 10, 11], 6, &levels, &mut out).unwrap();
    let expected = [0, 1, 1002, 1003, 2004, 2255, 6, 7, 1008, 1009, 2010, 2011].map(|level| level as f32);
    assert_holds(&mut cpu, &out, 6, &expected);
    assert!(cpu.load_pixels(&[0; 7], 6, &levels, &mut out).is_err());
}

#[test]
fn rows_are_mixed_placed_and_reshaped() {
    let mut cpu = backend();
    let from = sheet_of(&mut cpu, &[1.0, 2.0, 10.0, 20.0, f32::NAN, f32::NAN], 2);
    let taps = [(1, 0.5), (0, 2.0), (2, 0.0), (99, 0.0)].map(|(row, weight)| Tap { row, weight });
    let (mut mixed, mut wide) = (sheet_of(&mut cpu, &[9.0; 4], 2), cpu.sheet(2, 8).unwrap());
    cpu.mix_rows(&from, &taps, 2, Update::Replace, &mut mixed).unwrap();
    assert_holds(&mut cpu, &mixed, 2, &[7.0, 14.0, 0.0, 0.0]);
    cpu.mix_rows(&from, &taps[..2], 1, Update::Add, &mut mixed).unwrap();
    assert!(cpu.mix_rows(&from, &[Tap { row: 3, weight: 1.0 }], 1, Update::Replace, &mut mixed).is_err());

    cpu.place_columns(&mixed, Columns { first: 1, step: 6, width: 8 }, &mut wide).unwrap();
    cpu.place_columns(&mixed, Columns { first: 3, step: 1, width: 8 }, &mut wide).unwrap();
    assert!(cpu.place_columns(&mixed, Columns { first: 2, step: 6, width: 8 }, &mut wide).is_err());
    cpu.reshape(&mut wide, 16).unwrap();
    assert_holds(&mut cpu, &wide, 16, &[0, 12, 0, 12, 24, 0, 0, 24, 0, 2, 0, 2, 4, 0, 0, 4].map(|value| value as f32));
    assert!(cpu.reshape(&mut wide, 4).is_err());
}

#[test]
fn more_rows_than_a_step_has_are_normalised_projected_and_added() {
    let (mut cpu, values, bias) = (backend(), random(1, 300 * 13), random(2, 21));
    let norm = norm(NormKind::Centred, 3, 13);
    let linear = Linear { weight: matrix(&mut cpu, 4, 21, 13), bias: Some(bias.clone()), scale: 0.5, adapters: None };
    let from = sheet_of(&mut cpu, &values, 13);
    let [mut normed, mut out, mut small] = [(300, 21), (300, 21), (300, 16)].map(|it| cpu.sheet(it.0, it.1).unwrap());
    cpu.normalise_sheet(&from, &norm, &mut normed).unwrap();
    cpu.project_sheet(&normed, &linear, Update::Replace, &mut out).unwrap();
    cpu.project_sheet(&from, &linear, Update::Add, &mut out).unwrap();

    let project = |row: &[f32]| times(4, 21, row).into_iter().zip(&bias).map(|(sum, bias)| 0.5 * sum + bias);
    let both = |row| project(&normalised(row, &norm)).zip(project(row)).map(|(x, y)| x + y).collect::<Vec<_>>();
    assert_holds(&mut cpu, &out, 21, &values.chunks(13).flat_map(both).collect::<Vec<_>>());
    assert!(cpu.project_sheet(&from, &linear, Update::Replace, &mut small).is_err());
    assert!(cpu.add_sheet(&from, &mut out).is_err());
}

fn activated(activation: Activation, x: f64) -> f64 {
    let density = |at: f64| (-at * at / 2.0).exp() / TAU.sqrt();
    x * match activation {
        Activation::Gelu => {
            0.5 + (0..4000).map(|step| density(x * (f64::from(step) + 0.5) / 4e3) * x / 4e3).sum::<f64>()
        }
        Activation::GeluTanh => 0.5 * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044_715 * x.powi(3))).tanh()),
        Activation::QuickGelu => 1.0 / (1.0 + (-1.702 * x).exp()),
        Activation::Silu => 1.0 / (1.0 + (-x).exp()),
    }
}

#[test]
fn activations_equal_their_formulas() {
    let values: Vec<f32> = (-60..60).map(|step| step as f32 / 8.0).chain([-100.0, 100.0, 0.0, 1.0, 1.0, 1.0]).collect();
    let mut cpu = backend();
    for activation in [Activation::Gelu, Activation::GeluTanh, Activation::QuickGelu, Activation::Silu] {
        let expected: Vec<f32> = values.iter().map(|&x| activated(activation, x.into()) as f32).collect();
        let (mut sheet, mut gated) = (sheet_of(&mut cpu, &values, 6), cpu.sheet(21, 3).unwrap());
        cpu.gate_sheet(&sheet, activation, &mut gated).unwrap();
        let products = (0..values.len()).filter(|index| index % 6 < 3).map(|index| expected[index] * values[index + 3]);
        assert_holds(&mut cpu, &gated, 3, &products.collect::<Vec<_>>());
        cpu.activate(&mut sheet, activation).unwrap();
        assert_holds(&mut cpu, &sheet, 6, &expected);
    }
}

#[test]
fn each_segment_attends_to_its_own_keys() {
    let (heads, size, rows) = (3, 20, 131);
    let segments = [(40..41, 40..41), (0..40, 0..40), (41..120, 41..rows), (120..rows, 41..120)]
        .map(|(queries, keys)| Segment { queries, keys });
    let places: Vec<[u32; 3]> = (0..rows as u32).map(|row| [0, row / 9, row % 9]).collect();
    let (axes, table, values) = ([[1; 5], [2; 5]].concat(), rope_table(size), random(1, rows * 3 * heads * size));
    let head = |row: usize, head: usize| &values[(row * 3 * heads + head) * size..][..size];

    let mut cpu = backend();
    let shape = SheetAttentionShape { heads, head_size: size, scale: 0.2, most_rows: rows };
    let (mut attention, mut out) = (cpu.sheet_attention(shape).unwrap(), cpu.sheet(rows, heads * size).unwrap());
    let rope = cpu.rope(RopeShape { size, axes: &axes }, &table).unwrap();
    for (rope, places) in [(Some(&rope), &places[..]), (None, &[])] {
        let ready = |row: usize, index: usize| match places.get(row) {
            Some(place) => turned_at(head(row, index), &table, |pair| place[usize::from(axes[pair])] as usize),
            None => head(row, index).to_vec(),
        };
        let mut expected = Vec::new();
        for (row, index) in (0..rows).flat_map(|row| (0..heads).map(move |index| (row, index))) {
            let keys = segments.iter().find(|segment| segment.queries.contains(&row)).unwrap().keys.clone();
            let seen = keys.map(|key| (ready(key, heads + index), head(key, 2 * heads + index).to_vec()));
            expected.extend(attended(&ready(row, index), shape.scale, &seen.collect::<Vec<_>>()));
        }
        let mut qkv = sheet_of(&mut cpu, &values, 3 * heads * size);
        cpu.arrange(&mut attention, &segments, places).unwrap();
        cpu.attend_sheet(&attention, rope, &mut qkv, &mut out).unwrap();
        assert_holds(&mut cpu, &out, heads * size, &expected);
    }
    for (queries, keys) in [(1..9, 1..9), (0..9, 0..0), (0..9, 0..10), (0..rows + 1, 0..9)] {
        assert!(cpu.arrange(&mut attention, &[Segment { queries, keys }], &[]).is_err());
    }
}

#[test]
fn sheets_are_summed_over_ranks_and_cross_an_edge() {
    on_ranks(2, |rank, cpu, group| {
        let mut sheet = sheet_of(cpu, &[1.0 + rank as f32; 6], 3);
        cpu.reduce_sheet(group, &mut sheet).unwrap();
        assert_holds(cpu, &sheet, 3, &[3.0; 6]);
        if rank == 0 {
            let sent = sheet_of(cpu, &[4.0, 5.0], 2);
            cpu.send_sheet(group, &sent).unwrap();
        } else {
            cpu.receive_sheet(group, 1, 2, &mut sheet).unwrap();
            assert_holds(cpu, &sheet, 2, &[4.0, 5.0]);
        }
    });
}
