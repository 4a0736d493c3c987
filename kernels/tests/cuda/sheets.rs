use flotilla_kernels::{
    Activation, Columns, Dtype, Inspect, Norm, NormKind, Overlay, RopeShape, RowOrder, Segment, SheetAttentionShape,
    Sheets, Tap, Update,
};

use crate::sequences::{place, rope_table};
use crate::support::{
    CAPACITY, Results, assert_all_close, cpu, cuda, each_cuda, finish, linear, norm, prompt, random, sheet, stored,
};

pub fn read<B: Sheets>(backend: &mut B, name: &str, sheet: &B::Sheet) -> (String, usize, Vec<f32>) {
    let rows = backend.read_sheet(sheet).unwrap();
    (name.into(), rows.width, rows.dtype.widen(&rows.bytes).collect())
}

/// One sheet takes every result, so each has to cope with what the last left in it.
fn rowwise<B: Sheets>(backend: &mut B, [rows, width]: [usize; 2]) -> Results {
    let (from, mut out) = (sheet(backend, 1, [rows, width]), backend.sheet(rows + 9, 3 * width + 8).unwrap());
    let mut results = Vec::new();
    let mut run = |name: &str, operations: &dyn Fn(&mut B, &mut B::Sheet) -> flotilla_kernels::Result<()>| {
        operations(backend, &mut out).unwrap();
        results.push(read(backend, &format!("{name} of {rows} by {width}"), &out));
    };
    let levels = [3, 4, 5].map(|seed| random(seed, 256, 1.0).try_into().unwrap());
    let pixels: Vec<u8> = (0..rows * 3 * width).map(|index| (index * 37 % 251) as u8).collect();
    run("pixels", &|backend, out| backend.load_pixels(&pixels, 3 * width, &levels, out));
    let tap = |index: usize| Tap { row: (index * 7 % rows) as u32, weight: [0.5, 0.0, -1.25, 2.0][index % 4] };
    let taps: Vec<_> = (0..3 * (rows + 9)).map(tap).collect();
    run("mix", &|backend, out| backend.mix_rows(&from, &taps, 3, Update::Replace, out));
    run("mix and add", &|backend, out| backend.mix_rows(&from, &taps[..rows + 9], 1, Update::Add, out));
    run("columns", &|backend, out| {
        (0..2).try_for_each(|first| backend.place_columns(&from, Columns { first, step: 2, width: 2 * width }, out))
    });
    run("clear and add", &|backend, out| backend.clear_sheet(rows, width, out).and(backend.add_sheet(&from, out)));
    for activation in [Activation::Gelu, Activation::GeluTanh, Activation::QuickGelu, Activation::Silu] {
        run(&format!("{activation:?}"), &|backend, out| {
            backend.load_sheet(stored(&random(2, rows * width, 1.0), width), width, out)?;
            backend.activate(out, activation)
        });
        run(&format!("gate by {activation:?}"), &|backend, out| backend.gate_sheet(&from, activation, out));
    }
    run("norm", &|backend, out| {
        let centred = Norm { kind: NormKind::Centred, ..norm(backend, 6, width) };
        backend.normalise_sheet(&from, &centred, out)
    });
    for update in [Update::Replace, Update::Add] {
        run(&format!("product, {update:?}"), &|backend, out| {
            let linear = linear(backend, 7, [200, width], true);
            backend.project_sheet(&from, &linear, update, out)
        });
    }
    run("reshape", &|backend, out| backend.reshape(out, 800));
    results
}

#[test]
#[ignore = "needs a GPU"]
fn operations_on_sheets_match_the_cpu() {
    let sizes = [[4, 196], [52, 144], [1300, 198]];
    let expected = sizes.map(|size| rowwise(&mut cpu(CAPACITY), size));
    each_cuda(|backend, dtype, case| {
        for (size, expected) in sizes.into_iter().zip(&expected) {
            assert_all_close(&rowwise(backend, size), expected, dtype, case);
        }
    });
}

fn attend<B: Sheets>(backend: &mut B, heads: usize, head_size: usize) -> Results {
    // Mild scores, since the CPU does not round the rotated queries and keys.
    let shape = SheetAttentionShape { heads, head_size, scale: 0.06, most_rows: 1500 };
    let mut attention = backend.sheet_attention(shape).unwrap();
    let axes: Vec<u8> = (0..head_size / 2).map(|pair| 1 + u8::from(pair >= head_size / 4)).collect();
    let rope = backend.rope(RopeShape { size: head_size, axes: &axes }, &rope_table(head_size)).unwrap();
    let own = |rows: std::ops::Range<usize>| Segment { queries: rows.clone(), keys: rows };
    let arrangements = [
        (1500, vec![own(0..1500)], true),
        (777, vec![own(0..1), own(1..65), own(65..600), own(600..777)], true),
        (420, vec![Segment { queries: 0..133, keys: 0..420 }, Segment { queries: 133..420, keys: 0..133 }], false),
    ];
    let mut out = backend.sheet(1500, heads * head_size).unwrap();
    let run = |(rows, segments, turns): (usize, Vec<Segment>, bool)| {
        let places: Vec<_> = (0..if turns { rows } else { 0 }).map(place).collect();
        let mut qkv = sheet(backend, rows as u64, [rows, 3 * heads * head_size]);
        backend.arrange(&mut attention, &segments, &places).unwrap();
        backend.attend_sheet(&attention, turns.then_some(&rope), &mut qkv, &mut out).unwrap();
        read(backend, &format!("{rows} rows of {shape:?}"), &out)
    };
    arrangements.map(run).into()
}

#[test]
#[ignore = "needs a GPU"]
fn attention_within_sheets_matches_the_cpu() {
    for (heads, head_size, dtype) in [(3, 72, Dtype::Bf16), (5, 32, Dtype::F16)] {
        let expected = attend(&mut cpu(CAPACITY), heads, head_size);
        for hopper_paths in [true, false] {
            let actual = attend(&mut cuda(dtype, CAPACITY, hopper_paths), heads, head_size);
            assert_all_close(&actual, &expected, dtype, &format!("{dtype:?}, Hopper's paths {hopper_paths}"));
        }
    }
}

/// The rows are wide enough that the longer overlay travels in two parts.
fn overlay_and_sum<B: Inspect>(backend: &mut B) -> Results {
    let (rows, width) = (1000, 5001);
    let mut hidden = backend.activations(width).unwrap();
    backend.write_activations(&mut hidden, &random(1, rows * width, 1.0)).unwrap();
    let [short, long] = [3, 900].map(|rows| random(rows as u64, rows * width, 1.0));
    let overlay = |first_row, values| Overlay { first_row, values: stored(values, width) };
    let norm = norm(backend, 2, width);
    backend.begin(&prompt(rows)).unwrap();
    backend.overlay(&[overlay(0, &short), overlay(50, &long)], Update::Replace, &mut hidden).unwrap();
    backend.overlay(&[overlay(7, &long), overlay(997, &short)], Update::Add, &mut hidden).unwrap();
    let sums = backend.sum_rows(&hidden, &norm, &[999..1000, 0..33, 5..1000]).unwrap();
    finish(backend);
    vec![
        ("overlays".into(), width, backend.read_activations(&hidden, rows).unwrap()),
        ("sums".into(), width, sums.concat()),
    ]
}

fn copy_rows<B: Inspect>(backend: &mut B) -> Results {
    let (rows, width) = (37, 264);
    backend.expect_drafts(1);
    let [mut from, mut out] = [width, 2 * width].map(|width| backend.activations(width).unwrap());
    backend.write_activations(&mut from, &random(1, 100 * width, 1.0)).unwrap();
    let (norm, mut batch) = (norm(backend, 2, width), prompt(rows));
    batch.drafting.sources = (0..rows).map(|row| row * 7 % 100).collect();
    backend.begin(&batch).unwrap();
    backend.copy_rows(&from, RowOrder::Sources, Some(&norm), &mut out, width).unwrap();
    backend.copy_rows(&from, RowOrder::Same, None, &mut out, 0).unwrap();
    finish(backend);
    vec![("copies".into(), 2 * width, backend.read_activations(&out, rows).unwrap())]
}

#[test]
#[ignore = "needs a GPU"]
fn copied_rows_match_the_cpu() {
    assert_all_close(&copy_rows(&mut cuda(Dtype::F16, CAPACITY, true)), &copy_rows(&mut cpu(CAPACITY)), Dtype::F16, "");
}

#[test]
#[ignore = "needs a GPU"]
fn overlays_and_sums_of_rows_match_the_cpu() {
    let expected = overlay_and_sum(&mut cpu(CAPACITY));
    assert_all_close(&overlay_and_sum(&mut cuda(Dtype::Bf16, CAPACITY, true)), &expected, Dtype::Bf16, "");
}
