//! Launches the attention kernels.

use std::ffi::CStr;
use std::rc::Rc;

use super::catalog::{self, Blocked, PROMPT_ROWS};
use super::device::Device;
use super::kernel::{Launch, Module};
use super::memory::{Address, DeviceBuffer};
use super::norm::Norm;
use super::tensors::{Tensor, address_or_null};
use crate::{AttentionShape, Error, Reach, Result};

/// Where the current batch's `AttentionWork` lies on the device.
#[derive(Clone, Copy, Default)]
pub struct StagedWork {
    pub pages: Address,
    pub items: Address,
    pub item_count: usize,
    pub tiles: Address,
    pub tile_count: usize,
}

pub struct Rope(pub(super) DeviceBuffer);

pub struct KvPool(pub(super) DeviceBuffer);

/// What one layer's attention reads and writes.
pub struct Operands<'a> {
    pub rope: Option<&'a Rope>,
    /// For queries, then for keys.
    pub head_norms: Option<[&'a Norm; 2]>,
    pub qkv: &'a Tensor,
    pub pool: &'a KvPool,
    pub out: &'a Tensor,
}

#[repr(C)]
struct Arguments {
    qkv: Address,
    pool: Address,
    out: Address,
    rope: Address,
    query_norm: Address,
    key_norm: Address,
    pages: Address,
    items: Address,
    tiles: Address,
    partials: Address,
    arrivals: Address,
    scale_log2: f32,
    query_epsilon: f32,
    key_epsilon: f32,
    sharpening: f32,
    window: i32,
    tile_count: i32,
    sharpening_period: u32,
    sparse_blocks: [u32; 5],
}

struct Kernel {
    module: Module,
    name: &'static CStr,
    threads: usize,
    shared_bytes: usize,
}

impl Kernel {
    fn new(device: &Rc<Device>, name: &'static CStr, Blocked { program, threads, shared_bytes }: Blocked) -> Self {
        Self { module: Module::new(device, program), name, threads, shared_bytes }
    }

    fn launch(&self, x: usize, y: usize, arguments: &Arguments) -> Result<()> {
        let launch = Launch::new([x, y, 1], self.threads).shared(self.shared_bytes);
        // SAFETY: every attention kernel takes `Arguments`, and `attend` checked the buffers' widths.
        unsafe { self.module.launch(self.name, launch, arguments) }
    }
}

pub struct HeadAttention {
    shape: AttentionShape,
    decode: Kernel,
    store: Kernel,
    prompt: Kernel,
    /// How many blocks the prompt kernel takes, if they stay resident.
    resident_blocks: Option<usize>,
    partials: DeviceBuffer,
    arrivals: DeviceBuffer,
}

/// The decode kernel gives a block at most 16 query heads of one KV head.
pub fn blocks_an_item(shape: &AttentionShape) -> usize {
    shape.kv_heads * (shape.query_heads / shape.kv_heads).div_ceil(16)
}

/// How many decode items keep the card's memory busy.
pub fn busy_items(device: &Device, blocks_an_item: usize) -> usize {
    (2 * device.multiprocessors / blocks_an_item).clamp(1, 64)
}

impl HeadAttention {
    pub(super) fn new(device: &Rc<Device>, shape: AttentionShape, hopper: bool, busy_items: usize) -> Result<Self> {
        if !shape.head_size.is_multiple_of(8) || shape.head_size > 256 {
            return Err(Error::Unsupported(format!(
                "attention heads of size {} cannot run on CUDA, which takes multiples of 8 up to 256; use the CPU",
                shape.head_size
            )));
        }
        let partial_bytes = (catalog::padded_head_size(&shape) + 4) * size_of::<f32>();
        Ok(Self {
            shape,
            decode: Kernel::new(device, c"decode_attention", catalog::decode_attention(device.dtype, &shape, hopper)),
            store: Kernel::new(device, c"prompt_store", catalog::prompt_store(device.dtype, &shape)),
            prompt: Kernel::new(device, c"prompt_attention", catalog::prompt_attention(device.dtype, &shape, hopper)),
            resident_blocks: catalog::resident_prompt_attention(&shape, hopper).then_some(device.multiprocessors),
            partials: DeviceBuffer::zeroed(device, busy_items * shape.query_heads * partial_bytes)?,
            arrivals: DeviceBuffer::zeroed(device, busy_items * blocks_an_item(&shape) * size_of::<u32>())?,
        })
    }

    pub(super) fn page_bytes(&self) -> usize {
        self.shape.kv_heads * catalog::head_page_bytes(&self.shape)
    }

    pub(super) fn attend(
        &self,
        work: &StagedWork,
        Operands { rope, head_norms, qkv, pool, out }: Operands<'_>,
    ) -> Result<()> {
        let AttentionShape { query_heads, kv_heads, head_size, scale, reach, sharpening } = self.shape;
        assert!(qkv.width == (query_heads + 2 * kv_heads) * head_size && out.width == query_heads * head_size);
        let weight = |which: usize| address_or_null(head_norms.map(|norms| &norms[which].weight));
        let epsilon = |which: usize| head_norms.map_or(0.0, |norms| norms[which].epsilon);
        let (window, sparse_blocks) = match reach {
            Reach::All => (usize::MAX, [0; 5]),
            Reach::Window(tokens) | Reach::Chunk(tokens) => (tokens, [0; 5]),
            Reach::Blocks(it) => (usize::MAX, [it.tokens, it.local, it.stride, it.head_step, it.first_head]),
        };
        let arguments = Arguments {
            qkv: qkv.address(),
            pool: pool.0.address,
            out: out.address(),
            rope: rope.map_or(0, |rope| rope.0.address),
            query_norm: weight(0),
            key_norm: weight(1),
            pages: work.pages,
            items: work.items,
            tiles: work.tiles,
            partials: self.partials.address,
            arrivals: self.arrivals.address,
            scale_log2: scale * std::f32::consts::LOG2_E,
            query_epsilon: epsilon(0),
            key_epsilon: epsilon(1),
            sharpening: sharpening.map_or(0.0, |it| it.strength),
            sharpening_period: sharpening.map_or(0, |it| it.period.try_into().unwrap_or(u32::MAX)),
            sparse_blocks: sparse_blocks.map(|size| size.try_into().unwrap_or(u32::MAX)),
            window: window.try_into().unwrap_or(i32::MAX),
            tile_count: work.tile_count as i32,
        };
        if work.item_count > 0 {
            self.decode.launch(blocks_an_item(&self.shape), work.item_count, &arguments)?;
        }
        if work.tile_count > 0 {
            self.store.launch(PROMPT_ROWS, work.tile_count, &arguments)?;
            match self.resident_blocks {
                Some(blocks) => self.prompt.launch(blocks.min(query_heads * work.tile_count), 1, &arguments)?,
                None => self.prompt.launch(query_heads, work.tile_count, &arguments)?,
            }
        }
        Ok(())
    }
}
