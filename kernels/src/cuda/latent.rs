//! Launches the kernels of latent attention, between the two halves of the expansion.

use std::rc::Rc;

use super::CudaBackend;
use super::attention::{KvPool, StagedWork};
use super::blas::Heads;
use super::catalog::{self, Blocked, PROMPT_ROWS};
use super::device::Device;
use super::kernel::{Launch, Module};
use super::matrix::Matrix;
use super::memory::{Address, DeviceBuffer};
use super::product::{Product, Products};
use super::rope::Rope;
use super::tensors::Tensor;
use crate::{CacheFormat, Error, Expansion, LatentShape, Result};

const STAGES: usize = 4;
const PROMPT_TEAMS: usize = 4;
const HOPPER_QUERIES: usize = 64;
const TEAM_THREADS: usize = 128;
/// Beyond these, a block's pages would not fit in every card's shared memory.
const LARGEST_LATENT: usize = 512;
const LARGEST_ROPE: usize = 128;

/// What one layer's attention reads and writes.
pub struct Operands<'a> {
    pub rows: usize,
    pub rope: &'a Rope,
    pub expansion: &'a Expansion<CudaBackend>,
    pub queries: &'a Tensor,
    pub compressed: &'a Tensor,
    pub pool: &'a KvPool,
    pub out: &'a Tensor,
}

#[repr(C)]
struct Arguments {
    queries: Address,
    compressed: Address,
    absorbed: Address,
    pool: Address,
    rope: Address,
    norm: Address,
    pages: Address,
    items: Address,
    tiles: Address,
    partials: Address,
    scale_log2: f32,
    epsilon: f32,
    cache_scale: f32,
}

pub struct LatentAttention {
    shape: LatentShape,
    module: Module,
    /// Hopper's own kernels for attending, with their threads and shared memory.
    on_hopper: Option<(Module, usize, usize)>,
    absorbed: Tensor,
    /// The current layer's expansion if it is packed, since cuBLASLt reads it in both directions.
    unpacked: Matrix,
    partials: DeviceBuffer,
    busy_items: usize,
}

pub fn blocks_an_item(shape: &LatentShape) -> usize {
    shape.heads.div_ceil(16 * catalog::latent_teams(shape))
}

impl LatentAttention {
    pub(super) fn new(
        device: &Rc<Device>,
        shape: LatentShape,
        tokens: usize,
        busy_items: usize,
        hopper: bool,
    ) -> Result<Self> {
        let LatentShape { heads, latent_size, rope_size, key_size, value_size, .. } = shape;
        let sizes = [latent_size, rope_size, key_size, value_size];
        if latent_size > LARGEST_LATENT || rope_size > LARGEST_ROPE || sizes.iter().any(|size| size % 8 != 0) {
            return Err(Error::Unsupported(format!(
                "latent attention with latent, rope, key and value sizes {sizes:?} cannot run on CUDA, which takes \
                 multiples of 8, a latent up to {LARGEST_LATENT} and a rope key up to {LARGEST_ROPE}; use the CPU"
            )));
        }
        let on_hopper = catalog::hopper_latent_attention(device.dtype, &shape).filter(|_| hopper);
        Ok(Self {
            on_hopper: on_hopper.map(|Blocked { program, threads, shared_bytes }| {
                (Module::new(device, program), threads, shared_bytes)
            }),
            shape,
            module: Module::new(device, catalog::latent_attention(device.dtype, &shape)),
            absorbed: Tensor::zeroed(device, device.dtype, tokens, heads * latent_size)?,
            unpacked: Tensor::zeroed(device, device.dtype, heads * (key_size + value_size), latent_size)?.into(),
            partials: DeviceBuffer::zeroed(device, busy_items * heads * (latent_size + 4) * size_of::<f32>())?,
            busy_items,
        })
    }

    pub(super) fn page_bytes(&self) -> usize {
        catalog::latent_tile_bytes(&self.shape) / if self.shape.cache == CacheFormat::Fp8 { 2 } else { 1 }
    }

    pub(super) fn attend(&self, products: &mut Products, work: &StagedWork, operands: Operands<'_>) -> Result<()> {
        let LatentShape { heads, latent_size, rope_size, key_size, value_size, .. } = self.shape;
        let Operands { rows, expansion, queries, out, .. } = operands;
        let mut weight = &expansion.weight;
        if weight.parts().is_some() {
            products.embed(weight, (0, 1.0), [0; 2], weight.rows, self.unpacked.dense())?;
            weight = &self.unpacked;
        }
        let product = |input| Product { tokens: rows, input, normed: None, weight, bias: None, scale: 1.0 };
        let keys = Heads {
            count: heads,
            input_step: key_size + rope_size,
            columns: key_size,
            outputs: latent_size,
            weight_step: key_size + value_size,
            first_row: 0,
            transposed: true,
        };
        let values = Heads {
            input_step: latent_size,
            columns: latent_size,
            outputs: value_size,
            first_row: key_size,
            transposed: false,
            ..keys
        };
        products.blas.run_heads(keys, product(queries), &self.absorbed)?;
        self.attend_absorbed(work, &operands)?;
        products.blas.run_heads(values, product(&self.absorbed), out)
    }

    fn attend_absorbed(&self, work: &StagedWork, operands: &Operands<'_>) -> Result<()> {
        let LatentShape { heads, latent_size, rope_size, scale, cache, .. } = self.shape;
        let cache_scale = if cache == CacheFormat::Fp8 { operands.pool.scales.key } else { 1.0 };
        let norm = &operands.expansion.norm;
        assert!(operands.compressed.width == latent_size + rope_size && norm.weight.width == latent_size);
        let arguments = Arguments {
            queries: operands.queries.address(),
            compressed: operands.compressed.address(),
            absorbed: self.absorbed.address(),
            pool: operands.pool.pages.address,
            rope: operands.rope.address(),
            norm: norm.weight.address(),
            pages: work.pages,
            items: work.items,
            tiles: work.tiles,
            partials: self.partials.address,
            scale_log2: cache_scale * scale * std::f32::consts::LOG2_E,
            epsilon: norm.epsilon,
            cache_scale,
        };
        let (items, tiles) = (work.item_count, work.tile_count);
        let decoding = [blocks_an_item(&self.shape), items, 1];
        let (attending, decoded, prompt) = if let Some((module, threads, shared_bytes)) = &self.on_hopper {
            let blocks = |grid| Launch::new(grid, *threads).shared(*shared_bytes);
            (module, blocks(decoding), blocks([heads * PROMPT_ROWS / HOPPER_QUERIES, tiles, 1]))
        } else {
            let shared_bytes = STAGES * catalog::latent_tile_bytes(&self.shape);
            let teams = |grid, teams| Launch::new(grid, teams * TEAM_THREADS).shared(shared_bytes);
            let prompt = teams([heads.div_ceil(PROMPT_TEAMS), PROMPT_ROWS / 16, tiles], PROMPT_TEAMS);
            (&self.module, teams(decoding, catalog::latent_teams(&self.shape)), prompt)
        };
        // SAFETY: every kernel here takes `Arguments`; the widths were checked above and by the first product.
        let launch = |module: &Module, name, launch| unsafe { module.launch(name, launch, &arguments) };
        if items > 0 {
            launch(&self.module, c"store_decoded", Launch::new([items, 1, 1], 512))?;
            launch(attending, c"attend_decoded", decoded)?;
            launch(&self.module, c"merge_shares", Launch::new([heads, items.min(self.busy_items), 1], 128))?;
        }
        if tiles > 0 {
            launch(&self.module, c"store_prompt", Launch::new([PROMPT_ROWS, tiles, 1], 256))?;
            launch(attending, c"attend_prompt", prompt)?;
        }
        Ok(())
    }
}
