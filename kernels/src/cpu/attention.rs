//! Attention's pages, and what is done to a token's heads before and after they attend.
//!
//! For each KV head, a page holds one panel of keys, with a lane for each token, and then values as one panel for
//! every [`LANES`] elements of the head. So both of attention's products read the pages as they lie.

use super::CpuBackend;
use super::buffer::{Buffer, Rows};
use super::elementwise::sigmoid;
use super::norm::normalise_heads;
use super::panel::Panel;
use super::rope::Rope;
use super::simd::LANES;
use super::step::SpanRows;
use crate::packed::nearest_fp8;
use crate::{
    AttentionShape, CacheFormat, CacheScales, Codes, Error, LatentShape, Norm, PAGE_TOKENS, PageId, Reach, Result,
    Sharpening,
};

const _: () = assert!(PAGE_TOKENS == LANES);

pub enum Attention {
    Heads(AttentionShape),
    Latent(LatentShape),
}

pub fn wrong_kind() -> Error {
    Error::Unsupported("this attention was made for another kind of layer".into())
}

impl Attention {
    pub(super) fn causal(&self) -> Result<&AttentionShape> {
        match self {
            Self::Heads(shape) if shape.reach != Reach::Cross => Ok(shape),
            _ => Err(wrong_kind()),
        }
    }

    pub(super) fn cross(&self) -> Result<&AttentionShape> {
        match self {
            Self::Heads(shape) if shape.reach == Reach::Cross => Ok(shape),
            _ => Err(wrong_kind()),
        }
    }

    fn page_vectors(&self) -> usize {
        match self {
            Self::Heads(shape) => shape.kv_heads * head_vectors(shape.head_size),
            Self::Latent(shape) => shape.latent_size + shape.rope_size,
        }
    }

    pub(super) fn page_bytes(&self) -> usize {
        self.page_vectors() * size_of::<[f32; LANES]>()
    }
}

pub struct KvPool {
    pub(super) pages: usize,
    pub(super) page_vectors: usize,
    pub(super) vectors: Buffer<[f32; LANES]>,
    pub(super) scales: CacheScales,
}

#[inline(always)]
pub fn head_vectors(head_size: usize) -> usize {
    head_size + head_size.next_multiple_of(LANES)
}

/// The CPU rounds as a GPU does, and keeps the result in float32.
pub fn as_cached(format: CacheFormat, element: f32, scale: f32) -> f32 {
    match format {
        CacheFormat::Wide => element,
        CacheFormat::Fp8 => Codes::Fp8.level(nearest_fp8(element * scale.recip())) * scale,
    }
}

impl KvPool {
    pub(super) fn new(attention: &Attention, pages: usize) -> Result<Self> {
        let page_vectors = attention.page_vectors();
        Ok(Self { pages, page_vectors, vectors: Buffer::zeroed(pages, page_vectors)?, scales: CacheScales::ONE })
    }

    pub(super) fn page(&self, page: PageId) -> &Panel<f32> {
        &self.vectors[page.0 as usize * self.page_vectors..][..self.page_vectors]
    }

    pub(super) fn page_mut(&mut self, page: PageId) -> &mut Panel<f32> {
        &mut self.vectors[page.0 as usize * self.page_vectors..][..self.page_vectors]
    }

    /// That these pages are the pool's, and hold this many keys.
    pub(super) fn check(&self, pages: &[PageId], keys: usize) -> Result<()> {
        if let Some(page) = pages.iter().find(|page| page.0 as usize >= self.pages) {
            return Err(Error::Unsupported(format!("page {} is outside a pool of {}", page.0, self.pages)));
        }
        if keys > pages.len() * PAGE_TOKENS {
            return Err(Error::Unsupported(format!("{keys} keys do not fit in {} pages", pages.len())));
        }
        Ok(())
    }

    /// `row` starts with all heads' keys, and then their values.
    pub(super) fn store(&mut self, shape: &AttentionShape, pages: &[PageId], position: usize, row: &[f32]) {
        let (head_size, token) = (shape.head_size, position % PAGE_TOKENS);
        let (keys, values) = row.split_at(shape.kv_heads * head_size);
        let (scales, cached) = (self.scales, |element, scale| as_cached(shape.cache, element, scale));
        let heads = self.page_mut(pages[position / PAGE_TOKENS]).chunks_mut(head_vectors(head_size));
        for (head, (key, value)) in heads.zip(keys.chunks(head_size).zip(values.chunks(head_size))) {
            let (keys, values) = head.split_at_mut(head_size);
            keys.iter_mut().zip(key).for_each(|(vector, &element)| vector[token] = cached(element, scales.key));
            for (panel, elements) in value.chunks(LANES).enumerate() {
                let lanes = values[panel * PAGE_TOKENS + token].iter_mut().zip(elements);
                lanes.for_each(|(lane, &element)| *lane = cached(element, scales.value));
            }
        }
    }
}

pub fn check(shape: &AttentionShape) -> Result<()> {
    let AttentionShape { query_heads, kv_heads, head_size, scale, reach, sharpening, rope_size, gated, .. } = *shape;
    let heads_fit = query_heads > 0 && query_heads.is_multiple_of(kv_heads) && head_size > 0;
    let rope_fits = rope_size <= head_size && rope_size.is_multiple_of(2);
    let sees_itself = match reach {
        Reach::All => true,
        Reach::Cross => !gated && sharpening.is_none(),
        Reach::Window(tokens) | Reach::Chunk(tokens) => tokens > 0,
        Reach::Blocks(blocks) => blocks.tokens > 0 && blocks.local > 0 && blocks.stride > 0,
    };
    if heads_fit && rope_fits && scale > 0.0 && sees_itself && sharpening.is_none_or(|sharpening| sharpening.period > 0)
    {
        Ok(())
    } else {
        Err(Error::Unsupported(format!("cannot attend with {shape:?}")))
    }
}

/// Readies the queries and keys where they lie, and caches the spans' tokens.
pub fn store(
    shape: &AttentionShape,
    rope: Option<&Rope>,
    head_norms: Option<(&Norm<CpuBackend>, &Norm<CpuBackend>)>,
    spans: &[SpanRows],
    qkv: &mut Rows,
    pool: &mut KvPool,
) {
    let (head_size, (query_norm, key_norm)) = (shape.head_size, head_norms.unzip());
    for span in spans {
        for (row, position) in span.rows.clone().zip(span.position..) {
            let (queries, rest) = qkv.row_mut(row).split_at_mut(shape.output_width());
            for (heads, norm) in [(&mut *queries, query_norm), (&mut rest[..shape.kv_heads * head_size], key_norm)] {
                normalise_heads(heads, head_size, norm);
                if let Some(rope) = rope {
                    rope.turn(span.places[row - span.rows.start], heads, head_size);
                }
            }
            if let Some(Sharpening { period, strength }) = shape.sharpening {
                let factor = 1.0 + strength * (((position + 1) / period) as f32).ln_1p();
                queries.iter_mut().for_each(|element| *element *= factor);
            }
            pool.store(shape, &span.pages, position, rest);
        }
    }
}

/// Multiplies each result by the sigmoid of its gate, which ends its row of `qkv`.
pub fn gate(shape: &AttentionShape, rows: usize, qkv: &Rows, out: &mut Rows) {
    for row in 0..rows {
        let gates = &qkv.row(row)[shape.input_width() - shape.output_width()..shape.input_width()];
        out.row_mut(row).iter_mut().zip(gates).for_each(|(result, &gate)| *result *= sigmoid(gate));
    }
}
