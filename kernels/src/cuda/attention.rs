//! Launches the attention kernels.

use std::ffi::CStr;
use std::rc::Rc;

use super::catalog::{self, AttentionKind, Blocked, PROMPT_ROWS};
use super::device::Device;
use super::kernel::{Launch, Module};
use super::memory::{Address, DeviceBuffer};
use super::norm::Norm;
use super::rope::Rope;
use super::tensors::{Tensor, address_or_null};
use crate::{AttentionShape, CacheFormat, CacheScales, Error, Reach, Result};

/// Where the current batch's `AttentionWork` lies on the device.
#[derive(Clone, Copy, Default)]
pub struct StagedWork {
    pub pages: Address,
    pub places: Address,
    /// Only where attention is not causal.
    pub windows: Address,
    pub items: Address,
    pub item_count: usize,
    pub tiles: Address,
    pub tile_count: usize,
    /// An item may have several tokens.
    pub short_spans: bool,
}

pub struct KvPool {
    pub(super) pages: DeviceBuffer,
    pub(super) scales: CacheScales,
}

impl KvPool {
    pub(super) fn new(device: &Rc<Device>, bytes: usize) -> Result<Self> {
        Ok(Self { pages: DeviceBuffer::zeroed(device, bytes)?, scales: CacheScales::ONE })
    }
}

/// What one layer's attention reads and writes.
pub struct Operands<'a> {
    pub rope: Option<&'a Rope>,
    /// For queries, then for keys.
    pub head_norms: [Option<&'a Norm>; 2],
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
    places: Address,
    windows: Address,
    query_norm: Address,
    key_norm: Address,
    pages: Address,
    items: Address,
    tiles: Address,
    partials: Address,
    arrivals: Address,
    axes: [[u64; 2]; 2],
    scale_log2: f32,
    query_epsilon: f32,
    key_epsilon: f32,
    sharpening: f32,
    scales: [f32; 2],
    window: i32,
    tile_count: i32,
    last_place: u32,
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
    pub(super) shape: AttentionShape,
    input_width: usize,
    decode: Option<Decode>,
    store: Kernel,
    prompt: Kernel,
    /// How many blocks the prompt kernel takes, if they stay resident.
    resident_blocks: Option<usize>,
}

struct Decode {
    /// For one token and, where there are drafts, for several; each with its blocks an item.
    kernels: Vec<(Kernel, usize)>,
    partials: DeviceBuffer,
    arrivals: DeviceBuffer,
}

/// The decode kernel gives a block at most 16 queries of one KV head.
pub fn blocks_an_item(shape: &AttentionShape, tokens: usize) -> usize {
    shape.kv_heads * (tokens * shape.query_heads / shape.kv_heads).div_ceil(16)
}

/// How many decode items keep the card's memory busy.
pub fn busy_items(device: &Device, blocks_an_item: usize, blocks_a_multiprocessor: usize) -> usize {
    (blocks_a_multiprocessor * device.multiprocessors / blocks_an_item).clamp(1, 64)
}

impl HeadAttention {
    pub(super) fn new(
        device: &Rc<Device>,
        shape: AttentionShape,
        hopper: bool,
        drafts: usize,
        busy_items: usize,
    ) -> Result<Self> {
        let kind = AttentionKind { dtype: device.dtype, shape, within_sheets: false, hopper };
        let prompts = Self::for_prompts(device, kind)?;
        let partial_bytes = (catalog::padded_head_size(&shape) + 4) * size_of::<f32>();
        let longest = if shape.reach == Reach::Cross { 1 } else { 1 + drafts };
        let kernel =
            |tokens| (Kernel::new(device, c"decode_attention", kind.decode(tokens)), blocks_an_item(&shape, tokens));
        let decode = Decode {
            kernels: (longest > 1).then_some(1).into_iter().chain([longest]).map(kernel).collect(),
            partials: DeviceBuffer::zeroed(device, busy_items * longest * shape.query_heads * partial_bytes)?,
            arrivals: DeviceBuffer::zeroed(device, busy_items * blocks_an_item(&shape, longest) * size_of::<u32>())?,
        };
        Ok(Self { decode: Some(decode), ..prompts })
    }

    pub(super) fn within_sheets(device: &Rc<Device>, shape: AttentionShape, hopper: bool) -> Result<Self> {
        let kind = AttentionKind { dtype: device.dtype, shape, within_sheets: true, hopper };
        Ok(Self { input_width: 3 * shape.output_width(), ..Self::for_prompts(device, kind)? })
    }

    fn for_prompts(device: &Rc<Device>, kind: AttentionKind) -> Result<Self> {
        let AttentionShape { head_size, rope_size, .. } = kind.shape;
        if !head_size.is_multiple_of(8) || head_size > 256 || !rope_size.is_multiple_of(4) || rope_size > head_size {
            return Err(Error::Unsupported(format!(
                "attention heads of size {head_size} with rope on {rope_size} cannot run on CUDA, which takes multiples \
                 of 8 up to 256 and rope on a multiple of 4; use the CPU"
            )));
        }
        Ok(Self {
            shape: kind.shape,
            input_width: kind.shape.input_width(),
            decode: None,
            store: Kernel::new(device, c"prompt_store", kind.store()),
            prompt: Kernel::new(device, c"prompt_attention", kind.prompt()),
            resident_blocks: kind.is_resident().then_some(device.multiprocessors),
        })
    }

    pub(super) fn page_bytes(&self) -> usize {
        self.shape.kv_heads * catalog::head_page_bytes(&self.shape)
    }

    fn arguments(&self, work: &StagedWork, Operands { rope, head_norms, qkv, pool, out }: Operands<'_>) -> Arguments {
        let AttentionShape { scale, reach, sharpening, rope_size, head_size, .. } = self.shape;
        assert!(rope.is_none_or(|rope| rope.size == rope_size));
        assert!(head_norms.iter().flatten().all(|norm| norm.weight.width == head_size));
        let [query_norm, key_norm] = head_norms.map(|norm| address_or_null(norm.map(|norm| &norm.weight)));
        let [query_epsilon, key_epsilon] = head_norms.map(|norm| norm.map_or(0.0, |norm| norm.epsilon));
        let scales = if self.shape.cache == CacheFormat::Fp8 { pool.scales } else { CacheScales::ONE };
        let (window, sparse_blocks) = match reach {
            Reach::All | Reach::Cross => (usize::MAX, [0; 5]),
            Reach::Window(tokens) | Reach::Chunk(tokens) => (tokens, [0; 5]),
            Reach::Blocks(it) => (usize::MAX, [it.tokens, it.local, it.stride, it.head_step, it.first_head]),
        };
        Arguments {
            qkv: qkv.address(),
            pool: pool.pages.address,
            out: out.address(),
            rope: rope.map_or(0, Rope::address),
            places: work.places,
            windows: work.windows,
            query_norm,
            key_norm,
            pages: work.pages,
            items: work.items,
            tiles: work.tiles,
            partials: self.decode.as_ref().map_or(0, |decode| decode.partials.address),
            arrivals: self.decode.as_ref().map_or(0, |decode| decode.arrivals.address),
            axes: rope.map_or([[0; 2]; 2], |rope| rope.axes),
            scales: [scales.key, scales.value],
            scale_log2: scales.key * scale * std::f32::consts::LOG2_E,
            query_epsilon,
            key_epsilon,
            sharpening: sharpening.map_or(0.0, |it| it.strength),
            last_place: rope.map_or(0, |rope| rope.last_position),
            sharpening_period: sharpening.map_or(0, |it| it.period.try_into().unwrap_or(u32::MAX)),
            sparse_blocks: sparse_blocks.map(|size| size.try_into().unwrap_or(u32::MAX)),
            window: window.try_into().unwrap_or(i32::MAX),
            tile_count: work.tile_count as i32,
        }
    }

    pub(super) fn attend(&self, work: &StagedWork, operands: Operands<'_>) -> Result<()> {
        assert!(operands.qkv.width == self.input_width && operands.out.width == self.shape.output_width());
        let (arguments, query_heads) = (self.arguments(work, operands), self.shape.query_heads);
        if let Some(decode) = self.decode.as_ref().filter(|_| work.item_count > 0) {
            let (kernel, blocks) = &decode.kernels[usize::from(work.short_spans)];
            kernel.launch(*blocks, work.item_count, &arguments)?;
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

    /// `pages` is on the device, and reaches the last key.
    pub(super) fn store_cross(
        &self,
        key_norm: Option<&Norm>,
        rows: &Tensor,
        first_key: usize,
        pages: Address,
        pool: &KvPool,
    ) -> Result<()> {
        assert!(self.shape.reach == Reach::Cross && rows.width == 2 * self.shape.kv_heads * self.shape.head_size);
        let operands = Operands { rope: None, head_norms: [None, key_norm], qkv: rows, pool, out: rows };
        let arguments = self.arguments(&StagedWork { pages, ..StagedWork::default() }, operands);
        let launch = Launch::new([rows.rows, 1, 1], self.store.threads);
        // SAFETY: it takes `Arguments`, and the width was checked above.
        unsafe {
            self.store.module.launch(c"cross_store", launch, &Arguments { window: first_key as i32, ..arguments })
        }
    }
}
