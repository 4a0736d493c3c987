//! Latent attention at DeepSeek-V3's sizes, with both halves of the expansion.

use flotilla_kernels::cuda::CudaBackend as Cuda;
use flotilla_kernels::{
    Backend, Batch, CacheFormat, Capacity, Dtype, Expansion, Input, LatentInputs, LatentShape, Norm, NormKind,
    PAGE_TOKENS, PageId, Result, RopeShape, Span,
};

use crate::stack::{median_seconds, random, wait};
use crate::{CONTEXT, Work, decode, floor_seconds};

const WORK: [Work; 3] = [decode(1, CONTEXT), decode(64, 4096), Work { sequences: 1, tokens: 4096, context: 4096 }];
const PAGES: usize = 64 * 4096 / PAGE_TOKENS;

/// As many as the longest prompt has.
fn random_rows(backend: &mut Cuda, seed: u64, width: usize) -> Result<<Cuda as Backend>::Activations> {
    let (ids, pages): (Vec<u32>, _) = ((0..4096).collect(), [PageId(0); 4096 / PAGE_TOKENS]);
    let (table, mut rows) = (random(backend, seed, (ids.len(), width))?.weight, backend.activations(width)?);
    backend.begin(&Batch { spans: vec![Span::new(Input::Tokens(&ids), 0, &pages)], ..Batch::default() })?;
    backend.embed(&table, 0, 1.0, &mut rows)?;
    wait(backend).map(|()| rows)
}

pub fn report() -> Result<()> {
    println!("\nLatent attention: microseconds (floor)\n| Heads | Sequences × tokens, context | Layer |");
    for heads in [16, 128] {
        let shape = LatentShape {
            heads,
            latent_size: 512,
            rope_size: 64,
            key_size: 128,
            value_size: 128,
            scale: 0.07,
            cache: CacheFormat::Wide,
        };
        let capacity = Capacity { tokens: 4096, sequences: 64, context: CONTEXT, vocabulary: 0 };
        let backend = &mut Cuda::new(0, Dtype::Bf16, capacity)?;
        let attention = backend.latent_attention(shape)?;
        let rope = backend.rope(RopeShape::single_axis(64), &[0.6, 0.8].repeat(CONTEXT * 32))?;
        let norm = Norm { kind: NormKind::Rms, weight: backend.vector(&[1.0; 512])?, bias: None, epsilon: 1e-6 };
        let expansion = Expansion { norm, weight: random(backend, 1, (heads * 256, 512))?.weight };
        let (mut queries, compressed) = (random_rows(backend, 2, heads * 192)?, random_rows(backend, 3, 576)?);
        let (mut out, mut pool) = (backend.activations(heads * 128)?, backend.kv_pool(&attention, PAGES)?);
        let (ids, pages): (_, Vec<_>) = ([0; 4096], (0..PAGES as u32).map(PageId).collect());
        for Work { sequences, tokens, context } in WORK {
            let span = |pages| Span::new(Input::Tokens(&ids[..tokens]), context - tokens, pages);
            let batch = Batch {
                spans: pages.chunks(context / PAGE_TOKENS).take(sequences).map(span).collect(),
                ..Batch::default()
            };
            let mut attend = |backend: &mut Cuda| {
                let inputs = LatentInputs { queries: &mut queries, compressed: &compressed };
                backend.attend_latent(&attention, &rope, &expansion, inputs, &mut pool, &mut out)
            };
            backend.begin(&batch)?;
            attend(backend)?;
            let graph = backend.capture(attend)?;
            wait(backend)?;
            let seconds = median_seconds(backend, &batch, |backend| backend.replay(&graph))?;
            let pairs = sequences * tokens * (2 * context - tokens + 1) / 2;
            let floor = floor_seconds(
                (sequences * context * 576 + heads * 256 * 512) as f64,
                (pairs * heads * (576 + 512)) as f64,
            );
            println!("| {heads} | {sequences} × {tokens}, {context} | {:.1} ({:.1}) |", seconds * 1e6, floor * 1e6);
        }
    }
    Ok(())
}
