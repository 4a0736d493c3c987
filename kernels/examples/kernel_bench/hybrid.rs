//! The mixers of `qwen3.5-9b`, and its tower's attention over a picture of 1,024 × 1,024.

use std::time::Instant;

use flotilla_kernels::cuda::CudaBackend as Cuda;
use flotilla_kernels::{
    AttentionShape, Backend, Batch, Capacity, DeltaShape, DeltaWeights, Dtype, Input, Inspect, Norm, NormKind,
    PAGE_TOKENS, PageId, Result, RopeShape, Segment, SheetAttentionShape, Sheets, Span, StateId, StoredBlock, noise,
};

use crate::stack::{median_seconds, wait};
use crate::{CONTEXT, WORK, Work, floor_seconds};

const CAPACITY: Capacity = Capacity { tokens: 8192, sequences: 256, context: CONTEXT, vocabulary: 0 };
const PAGES: usize = 256 * 1024 / PAGE_TOKENS;
/// Enough that their pools do not fit in the cache, except for one short sequence.
const LAYERS: usize = 4;
const STATE_LAYERS: usize = 24;

/// A run of normal values, repeated, since drawing all of them would take seconds.
fn normal(count: usize) -> Vec<f32> {
    let run: Vec<f32> = (0..100_003).map(|index| noise::normal(1, index)).collect();
    run.into_iter().cycle().take(count).collect()
}

type Graph = <Cuda as Backend>::Graph;

fn record(
    backend: &mut Cuda,
    batch: &Batch<'_>,
    layers: usize,
    mut layer: impl FnMut(&mut Cuda, usize) -> Result<()>,
) -> Result<Graph> {
    backend.begin(batch)?;
    layer(backend, 0)?;
    let graph = backend.capture(|backend| (0..layers).try_for_each(|number| layer(backend, number)))?;
    wait(backend).map(|()| graph)
}

fn time(backend: &mut Cuda, batch: &Batch<'_>, layer: impl FnMut(&mut Cuda, usize) -> Result<()>) -> Result<f64> {
    let graph = record(backend, batch, LAYERS, layer)?;
    Ok(median_seconds(backend, batch, |backend| backend.replay(&graph))? / LAYERS as f64)
}

pub fn report() -> Result<()> {
    let backend = &mut Cuda::new(0, Dtype::Bf16, CAPACITY)?;
    let net = DeltaShape { key_heads: 16, value_heads: 32, key_size: 128, value_size: 128, taps: 4 };
    let heads = AttentionShape { rope_size: 64, gated: true, ..AttentionShape::plain(16, 4, 256) };
    let (delta, attention) = (backend.delta(net)?, backend.attention(heads)?);
    let rope = backend.rope(RopeShape::single_axis(64), &[0.6, 0.8].repeat(CONTEXT * 32))?;
    let weights = DeltaWeights {
        convolution: backend.vector(&normal(net.taps * net.channels()))?,
        decay: backend.exact_vector(&[0.1; 64])?,
        norm: Norm { kind: NormKind::Rms, weight: backend.vector(&[1.0; 128])?, bias: None, epsilon: 1e-6 },
    };
    let [mut projected, mut qkv] = [backend.activations(net.input_width())?, backend.activations(heads.input_width())?];
    backend.write_activations(&mut projected, &normal(CAPACITY.tokens * net.input_width()))?;
    backend.write_activations(&mut qkv, &normal(CAPACITY.tokens * heads.input_width()))?;
    let mut out = backend.activations(4096)?;
    let mut pools = (0..LAYERS).map(|_| backend.kv_pool(&attention, PAGES)).collect::<Result<Vec<_>>>()?;
    let mut states =
        (0..STATE_LAYERS).map(|_| backend.state_pool(&delta, CAPACITY.sequences)).collect::<Result<Vec<_>>>()?;

    println!("\nqwen3.5-9b: microseconds (floor)\n| Sequences × tokens, context | Delta net | Attention |");
    let (ids, pages): (_, Vec<_>) = ([0; CAPACITY.tokens], (0..PAGES as u32).map(PageId).collect());
    for Work { sequences, tokens, context } in WORK {
        let batch_at = |position: usize| {
            let span = |(state, pages)| Span {
                state: StateId(state),
                ..Span::new(Input::Tokens(&ids[..tokens]), position, pages)
            };
            let spans = (0..).zip(pages.chunks(context.div_ceil(PAGE_TOKENS))).take(sequences).map(span).collect();
            Batch { spans, ..Batch::default() }
        };
        let batch = batch_at(context - tokens);
        let graph = record(backend, &batch, STATE_LAYERS, |backend, layer| {
            backend.recur(&delta, &weights, &mut projected, &mut states[layer], &mut out)
        })?;
        // A state is written only now and then, so a decoding sequence has to move on.
        let positions: Vec<_> = if tokens == 1 { (context - 32..context).collect() } else { vec![0; 2] };
        let started = Instant::now();
        for &position in &positions {
            backend.begin(&batch_at(position))?;
            backend.replay(&graph)?;
            wait(backend)?;
        }
        let recur = started.elapsed().as_secs_f64() / (positions.len() * STATE_LAYERS) as f64;
        let attend = time(backend, &batch, |backend, layer| {
            backend.attend(&attention, Some(&rope), None, &mut qkv, &mut pools[layer], &mut out)
        })?;
        let moved = 2 * net.key_size * net.output_width() + tokens * (net.input_width() + net.output_width());
        let pairs = tokens * (2 * context - tokens + 1) / 2;
        let [recur, recur_floor, attend, attend_floor] = [
            recur,
            floor_seconds((sequences * moved) as f64, 0.0),
            attend,
            floor_seconds((sequences * context * 2048) as f64, (sequences * pairs * 8192) as f64),
        ]
        .map(|seconds| seconds * 1e6);
        println!(
            "| {sequences} × {tokens}, {context} | {recur:.1} ({recur_floor:.1}) | {attend:.1} ({attend_floor:.1}) |"
        );
    }
    report_tower(backend)
}

fn report_tower(backend: &mut Cuda) -> Result<()> {
    let (rows, width) = (4096, 16 * 72);
    let mut attention =
        backend.sheet_attention(SheetAttentionShape { heads: 16, head_size: 72, scale: 0.12, most_rows: rows })?;
    let (mut qkv, mut out, values) =
        (backend.sheet(rows, 3 * width)?, backend.sheet(rows, width)?, normal(rows * 3 * width));
    let block = StoredBlock { dtype: Dtype::F32, bytes: bytemuck::cast_slice(&values), rows, row_stride: 3 * width };
    backend.load_sheet(block, 3 * width, &mut qkv)?;
    backend.arrange(&mut attention, &[Segment { queries: 0..rows, keys: 0..rows }], &[])?;
    let seconds =
        time(backend, &Batch::default(), |backend, _| backend.attend_sheet(&attention, None, &mut qkv, &mut out))?;
    let floor = floor_seconds(0.0, (2 * rows * rows * width) as f64);
    println!("Its tower's attention over {rows} patches: {:.1} ({:.1})", seconds * 1e6, floor * 1e6);
    Ok(())
}
