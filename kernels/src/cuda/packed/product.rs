//! Launches `packed_product.cu` and `packed_product_hopper.cu`.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use cudarc::driver::sys::CUtensorMap;

use super::format::{Layout, TILE_ROWS, Weights};
use super::packer::{self, InputRoom, Packer};
use super::plan::{Card, PackedPlan};
use crate::cuda::catalog::{ALIGNMENT_SLACK, program};
use crate::cuda::compile::{Program, source};
use crate::cuda::device::Device;
use crate::cuda::kernel::{Launch, Module};
use crate::cuda::memory::{Address, DeviceBuffer};
use crate::cuda::tensor_map::tensor_map;
use crate::cuda::tensors::Tensor;
use crate::cuda::tuning::Handover;
use crate::{Dtype, Result};

const MAX_STAGES: usize = 24;
/// Outside Hopper's own paths a block stays under 99 KiB of shared memory, the least that any card offers.
const COMMON_RING_BYTES: usize = 96 << 10;
/// A float for each row of a tile and token, with padding.
const SUM_BYTES: usize = (TILE_ROWS + 4) * size_of::<f32>();
/// Without clusters, the most blocks for each multiprocessor that may share tasks.
const SHARING_BLOCKS: usize = 2;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Variant {
    coding: usize,
    groups: usize,
    tokens: usize,
    fp8_input: bool,
}

impl Variant {
    fn new(layout: &Layout, tokens: usize, fp8_input: bool) -> Self {
        Self { coding: layout.kind.coding(), groups: layout.groups, tokens, fp8_input }
    }

    /// Those that plans choose among.
    fn all(layout: &Layout, hopper: bool) -> impl Iterator<Item = Self> {
        let exact = [8, 16, 32, 64, 128].into_iter().filter(move |&tokens| hopper || tokens <= 64);
        let rounded = [128, 256].into_iter().filter(move |_| hopper && layout.takes_fp8);
        exact
            .map(|tokens| Self::new(layout, tokens, false))
            .chain(rounded.map(|tokens| Self::new(layout, tokens, true)))
    }

    fn program(self, dtype: Dtype, hopper: bool) -> Program {
        let source = if hopper { source!("packed_product_hopper.cu") } else { source!("packed_product.cu") };
        program(
            source,
            dtype,
            &[
                ("CODES", self.coding),
                ("TOKENS", self.tokens),
                ("GROUPS", self.groups),
                ("FP8_INPUT", usize::from(self.fp8_input)),
            ],
        )
    }
}

/// Every coding, number of groups and width of tile, though not every combination. The two types take turns.
pub fn catalog(hopper: bool) -> Vec<Program> {
    let exact = [(0, 0, 8), (1, 4, 16), (2, 8, 32), (3, 1, if hopper { 128 } else { 8 }), (4, 2, 64), (5, 0, 64)];
    let rounded = [(0, 0, 128), (0, 1, 256)].into_iter().filter(|_| hopper);
    let variant = |(coding, groups, tokens), fp8_input| Variant { coding, groups, tokens, fp8_input };
    let variants =
        exact.map(|sizes| variant(sizes, false)).into_iter().chain(rounded.map(|sizes| variant(sizes, true)));
    let dtypes = [Dtype::Bf16, Dtype::F16];
    let products = variants.zip(dtypes.into_iter().cycle());
    products.map(|(variant, dtype)| variant.program(dtype, hopper)).chain(dtypes.map(packer::program)).collect()
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum Ending {
    #[default]
    Plain,
    Float32,
    Gated,
    Residual,
}

/// The kernels' `Arguments` that do not follow from a plan.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Work {
    pub weights: Weights,
    pub slots: Address,
    pub tiles: Address,
    pub input_scales: Address,
    pub input_squares: Address,
    pub out: Address,
    pub bias: Address,
    pub next_weight: Address,
    pub next_normed: Address,
    pub next_squares: Address,
    pub tokens: u32,
    pub token_tiles: u32,
    pub row_tiles: u32,
    pub outputs: u32,
    pub columns: u32,
    pub out_stride: u32,
    pub pairs_an_input: u32,
    pub input_parts: u32,
    pub tiles_ready: u32,
    pub ending: Ending,
    pub epsilon: f32,
    pub scale: f32,
}

#[repr(C)]
struct Arguments {
    input_map: CUtensorMap,
    work: Work,
    input: Address,
    partials: Address,
    arrivals: Address,
    table: [u8; 32],
    input_width: u32,
    input_stride: u32,
    split: u32,
    stages: u32,
    stage_bytes: u32,
    window: u32,
    handover: Handover,
}

pub struct PackedProducts {
    pub(super) device: Rc<Device>,
    pub(super) card: Card,
    pub(super) packer: Packer,
    /// The widest so far. Matrices keep theirs, so that graphs stay valid when a wider one comes.
    pub(super) room: Option<Rc<InputRoom>>,
    pub(super) room_rows: usize,
    modules: RefCell<HashMap<Variant, Module>>,
    /// Without clusters: each task's arrivals, and each block's sums.
    shared_tasks: Option<[DeviceBuffer; 2]>,
}

impl PackedProducts {
    pub(in crate::cuda) fn new(device: &Rc<Device>, hopper: bool, tokens: usize) -> Self {
        Self {
            device: device.clone(),
            card: Card { multiprocessors: device.multiprocessors, hopper },
            packer: Packer::new(device),
            room: None,
            room_rows: tokens,
            modules: RefCell::default(),
            shared_tasks: None,
        }
    }

    /// Starts to compile what such weights need.
    pub(super) fn expect(&mut self, layout: &Layout) -> Result<()> {
        let Card { multiprocessors, hopper } = self.card;
        for variant in Variant::all(layout, hopper) {
            let module = || Module::new(&self.device, variant.program(self.device.dtype, hopper));
            self.modules.borrow_mut().entry(variant).or_insert_with(module);
        }
        if !hopper && self.shared_tasks.is_none() {
            let buffer = |bytes| DeviceBuffer::zeroed(&self.device, SHARING_BLOCKS * multiprocessors * bytes);
            self.shared_tasks =
                Some([buffer(size_of::<u32>())?, buffer(self.card.tile_tokens(256, false) * SUM_BYTES)?]);
        }
        Ok(())
    }

    pub fn load_kernels(&self) -> Result<()> {
        self.modules.borrow().values().try_for_each(|module| module.load().map(drop))
    }

    /// # Safety
    /// `work` covers what the launch touches, and none of its weights has more blocks than `layout`.
    pub(super) unsafe fn launch(&self, layout: &Layout, plan: PackedPlan, input: &Tensor, work: Work) -> Result<()> {
        let PackedPlan { tile_tokens, split, ring_kib, window_kib, handover, fp8_input } = plan;
        let (Card { multiprocessors, hopper }, blocks) =
            (self.card, (work.token_tiles * work.row_tiles) as usize * split);
        assert!(hopper || split == 1 || blocks <= SHARING_BLOCKS * multiprocessors);
        assert!(
            tile_tokens == self.card.tile_tokens(tile_tokens, fp8_input)
                && (!fp8_input || (hopper && layout.takes_fp8))
        );
        let input_bytes = tile_tokens * if fp8_input { 128 } else { 256 };
        let stage_bytes = (input_bytes + layout.tile_bytes()).next_multiple_of(ALIGNMENT_SLACK);
        let stages = if hopper {
            (ring_kib * 1024 / stage_bytes).clamp(2, MAX_STAGES).min(layout.blocks.div_ceil(split))
        } else {
            (COMMON_RING_BYTES / stage_bytes).min(4)
        };
        let [arrivals, partials] =
            self.shared_tasks.as_ref().map_or([0; 2], |both| both.each_ref().map(|it| it.address));
        let arguments = Arguments {
            input_map: if hopper { tensor_map(input, tile_tokens)? } else { CUtensorMap { opaque: [0; 16] } },
            work,
            input: input.address(),
            partials,
            arrivals,
            table: layout.kind.table(self.device.dtype),
            input_width: input.width as u32,
            input_stride: input.stride as u32,
            split: split as u32,
            stages: stages as u32,
            stage_bytes: stage_bytes as u32,
            window: (window_kib * 1024 / layout.tile_bytes()).clamp(1, stages) as u32,
            handover,
        };
        let threads = if !hopper {
            256
        } else if tile_tokens == 256 {
            384
        } else {
            352
        };
        let launch = Launch::new([blocks, 1, 1], threads)
            .shared((stages * stage_bytes).max(tile_tokens * SUM_BYTES) + ALIGNMENT_SLACK)
            .cluster(if hopper { split } else { 1 });
        let variant = Variant::new(layout, tile_tokens, fp8_input);
        let mut modules = self.modules.borrow_mut();
        // Only a plan from outside finds none.
        let module = modules
            .entry(variant)
            .or_insert_with(|| Module::new(&self.device, variant.program(self.device.dtype, hopper)));
        // SAFETY: the layout is the kernel's `Arguments`, and the caller vouches for the rest.
        unsafe { module.launch(c"packed_product", launch, &arguments) }
    }
}
