//! A layer's router, and the launches of `expert_routing.cu`.

use std::ffi::CStr;
use std::rc::Rc;

use bytemuck::{Pod, Zeroable};

use super::catalog::{self, ExpertTiling};
use super::device::Device;
use super::expert_products::Tiles;
use super::kernel::{Launch, Module};
use super::matrix::Matrix;
use super::memory::{Address, DeviceBuffer};
use super::product::NextNorm;
use super::tensors::{Normed, Tensor};
use super::tuning::MAX_STREAMED_TOKENS;
use crate::{Dtype, Error, ExpertCounts, ExpertShape, HeldExpert, Result, Routing};

/// Counters lie this far apart.
const SPACING: usize = 8;
const ROW_THREADS: usize = 256;
/// The size of a tile, and of a pair.
const RECORD_BYTES: usize = 16;
const MOST_EXPERTS: usize = 1024;
/// A lane stands for each chosen expert, and for each group.
const LANES: usize = 32;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Held {
    slot: i32,
    copy: u16,
    copies: u16,
}

pub struct Router {
    pub(super) weight: Matrix,
    experts: usize,
    bias: Option<DeviceBuffer>,
    held: DeviceBuffer,
    counts: DeviceBuffer,
}

impl Router {
    pub(super) fn new(device: &Rc<Device>, routing: &Routing, weight: Matrix, bias: Option<&[f32]>) -> Result<Self> {
        let experts = routing.experts;
        assert!(weight.rows == experts + usize::from(routing.shared_gate) && bias.is_none_or(|it| it.len() == experts));
        let upload = |bias| {
            let buffer = DeviceBuffer::zeroed(device, size_of_val(bias))?;
            buffer.write(0, bias).map(|()| buffer)
        };
        let router = Self {
            weight,
            experts,
            bias: bias.map(upload).transpose()?,
            held: DeviceBuffer::zeroed(device, experts * size_of::<Held>())?,
            counts: DeviceBuffer::zeroed(device, (experts + 2) * SPACING * size_of::<u64>())?,
        };
        router.place(&vec![None; experts])?;
        // `counts` does not wait for the stream, so it must find them cleared.
        device.synchronise().map(|()| router)
    }

    pub(super) fn place(&self, held: &[Option<HeldExpert>]) -> Result<()> {
        assert_eq!(held.len(), self.experts);
        let entry = |held: &Option<HeldExpert>| match *held {
            Some(HeldExpert { slot, copy, copies }) => {
                Held { slot: slot as i32, copy: copy as u16, copies: copies as u16 }
            }
            None => Held { slot: -1, copy: 0, copies: 1 },
        };
        self.held.write(0, &held.iter().map(entry).collect::<Vec<_>>())
    }

    pub(super) fn counts(&self) -> Result<ExpertCounts> {
        let spaced = self.counts.peek::<u64>((self.experts + 2) * SPACING)?;
        let counts: Vec<_> = spaced.into_iter().step_by(SPACING).collect();
        Ok(ExpertCounts {
            tokens: counts[..self.experts].to_vec(),
            steps: counts[self.experts],
            used: counts[self.experts + 1],
        })
    }
}

/// This rank's own rows among all that it routes.
#[derive(Clone, Copy, Default)]
pub struct OwnRows {
    pub first: usize,
    pub rows: usize,
    /// Of a number on the device: those of them that are not padding.
    pub live: Address,
}

/// Consecutive tokens that are routed together.
#[derive(Clone, Copy)]
pub struct Tokens<'a> {
    pub values: &'a Tensor,
    /// The same values, where they come from a norm.
    pub normed: Option<&'a Normed>,
    pub rows: usize,
    /// The number of the first among all rows.
    pub first: usize,
    pub own: OwnRows,
}

/// What `combine` adds up for each row.
pub struct Summands {
    pub results: Address,
    /// If so, the results are this many whole sums of each row. If not, they are the pairs' own.
    pub parts: Option<usize>,
    /// A shared expert's results, and the first row's number among all rows.
    pub shared: Option<(Address, usize)>,
    /// Whether what the rows hold counts too.
    pub old: bool,
}

#[derive(Default)]
#[repr(C)]
struct Arguments {
    logits: Address,
    bias: Address,
    held: Address,
    counts: Address,
    sizes: Address,
    pairs: Address,
    tiles: Address,
    shared_weights: Address,
    input: Address,
    input_squares: Address,
    sorted: Address,
    live_rows: Address,
    first_row: u32,
    rows: u32,
    first_own_row: u32,
    own_rows: u32,
    logit_stride: u32,
    input_parts: u32,
    square_stride: u32,
    most_tiles: u32,
    tile_tokens: u32,
    box_tokens: u32,
    epsilon: f32,
    scale: f32,
}

impl Arguments {
    fn reading(values: &Tensor, normed: Option<&Normed>) -> Self {
        let pending = normed.and_then(|normed| Some((normed.squares.address, normed.pending?)));
        Self {
            input: values.address(),
            input_squares: pending.map_or(0, |(squares, _)| squares),
            input_parts: pending.map_or(0, |(_, scale)| scale.parts as u32),
            epsilon: pending.map_or(0.0, |(_, scale)| scale.epsilon),
            square_stride: MAX_STREAMED_TOKENS as u32,
            ..Self::default()
        }
    }
}

pub struct Dispatch {
    module: Module,
    routing: Routing,
    hidden_size: usize,
    /// The router's product goes here.
    pub logits: Tensor,
    sizes: DeviceBuffer,
    pairs: DeviceBuffer,
    tiles: DeviceBuffer,
    shared_weights: DeviceBuffer,
}

impl Dispatch {
    pub fn new(device: &Rc<Device>, shape: &ExpertShape, tokens: usize) -> Result<Self> {
        let routing @ Routing { experts, chosen, .. } = shape.routing;
        let groups = routing.groups.map_or(1, |groups| groups.count);
        if experts > MOST_EXPERTS || chosen > LANES || groups > LANES {
            return Err(Error::Unsupported(format!(
                "choosing {chosen} of {experts} experts in {groups} groups cannot run on CUDA, which takes up to \
                 {LANES} of {MOST_EXPERTS} in {LANES} groups; use the CPU"
            )));
        }
        Ok(Self {
            module: Module::new(device, catalog::expert_routing(device.dtype, shape.hidden_size, &routing)),
            routing,
            hidden_size: shape.hidden_size,
            logits: Tensor::zeroed(device, Dtype::F32, tokens, experts + usize::from(routing.shared_gate))?,
            sizes: DeviceBuffer::zeroed(device, experts * SPACING * size_of::<u32>())?,
            pairs: DeviceBuffer::zeroed(device, tokens * chosen * RECORD_BYTES)?,
            tiles: DeviceBuffer::zeroed(device, tokens * chosen * RECORD_BYTES)?,
            shared_weights: DeviceBuffer::zeroed(device, shape.sources * tokens * size_of::<f32>())?,
        })
    }

    fn launch(&self, name: &'static CStr, blocks: usize, threads: usize, arguments: &Arguments) -> Result<()> {
        // SAFETY: the layout is the kernels' `Arguments`, and the callers checked the sizes.
        unsafe { self.module.launch(name, Launch::new([blocks, 1, 1], threads), arguments) }
    }

    /// Chooses experts from `logits`, and lists the tiles for a kernel. With `sorted`, it also copies each token there
    /// for each of its pairs.
    pub fn route(
        &self,
        router: &Router,
        tokens: Tokens<'_>,
        (kernel, tiling): (usize, ExpertTiling),
        sorted: Option<&Tensor>,
    ) -> Result<Tiles> {
        let (Routing { experts, chosen, scale, .. }, rows) = (self.routing, tokens.rows);
        assert!(rows <= self.logits.rows.min(tokens.values.rows) && tokens.values.width == self.hidden_size);
        let pairs = rows * chosen;
        let most = if sorted.is_some() { pairs.min(experts + pairs / tiling.tokens) } else { pairs };
        let arguments = Arguments {
            logits: self.logits.address(),
            bias: router.bias.as_ref().map_or(0, |bias| bias.address),
            held: router.held.address,
            counts: router.counts.address,
            sizes: self.sizes.address,
            pairs: self.pairs.address,
            tiles: self.tiles.address,
            shared_weights: self.shared_weights.address,
            sorted: sorted.map_or(0, Tensor::address),
            live_rows: tokens.own.live,
            first_row: tokens.first as u32,
            rows: rows as u32,
            first_own_row: tokens.own.first as u32,
            own_rows: tokens.own.rows as u32,
            logit_stride: self.logits.stride as u32,
            most_tiles: most as u32,
            tile_tokens: tiling.tokens as u32,
            box_tokens: tiling.box_tokens as u32,
            scale,
            ..Arguments::reading(tokens.values, tokens.normed)
        };
        self.launch(c"route", rows.div_ceil(4), 128, &arguments)?;
        if sorted.is_some() {
            self.launch(c"gather", rows + 1, ROW_THREADS, &arguments)?;
        }
        Ok(Tiles { address: self.tiles.address, most, sorted: sorted.is_some(), kernel })
    }

    pub fn copy_normalised(&self, input: &Normed, own: OwnRows, to: &Tensor) -> Result<()> {
        assert!(own.first + own.rows <= to.rows && [input.values.width, to.width] == [self.hidden_size; 2]);
        let arguments =
            Arguments { sorted: to.row_address(own.first), ..Arguments::reading(&input.values, Some(input)) };
        self.launch(c"complete_norm", own.rows, ROW_THREADS, &arguments)
    }

    /// Writes `rows` rows of the hidden size to `out`. `next` is a plain RMS norm.
    pub fn combine(&self, summands: Summands, rows: usize, out: Address, next: Option<NextNorm<'_>>) -> Result<()> {
        #[repr(C)]
        struct Arguments([Address; 8], [u32; 2], f32);
        let Summands { results, parts, shared, old } = summands;
        let gate_of = |(_, first_row)| self.shared_weights.address + (first_row * size_of::<f32>()) as u64;
        let (next_weight, next_normed, epsilon) = next.map_or((0, 0, 0.0), |(norm, normed)| {
            assert!([norm.weight.width, normed.values.width] == [self.hidden_size; 2] && rows <= normed.values.rows);
            normed.pending = None;
            (norm.weight.address(), normed.values.address(), norm.epsilon)
        });
        let arguments = Arguments(
            [
                results,
                if parts.is_some() { 0 } else { self.pairs.address },
                self.sizes.address,
                shared.map_or(0, |(results, _)| results),
                shared.filter(|_| self.routing.shared_gate).map_or(0, gate_of),
                out,
                next_weight,
                next_normed,
            ],
            [parts.unwrap_or(0) as u32, u32::from(old)],
            epsilon,
        );
        // SAFETY: the layout is `CombineArguments`, and the callers' buffers hold these rows.
        unsafe { self.module.launch(c"combine", Launch::new([rows, 1, 1], ROW_THREADS), &arguments) }
    }
}
