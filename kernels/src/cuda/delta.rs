//! Divides a batch for the gated delta net, and launches its kernels.

use std::cmp::Reverse;
use std::rc::Rc;

use bytemuck::{Pod, Zeroable};

use super::CudaBackend;
use super::catalog::{self, DELTA_CHUNK, DELTA_LOG, DeltaChunks, ScanBlock};
use super::device::Device;
use super::kernel::{Launch, Module};
use super::memory::{Address, DeviceBuffer};
use super::staging::Writer;
use super::tensors::Tensor;
use crate::{Batch, Capacity, DeltaShape, DeltaWeights, Dtype, Error, Result, StateId};

/// `convolve` and `gate_heads` give a block a quarter of a chunk, and this many columns.
const PIECES: usize = 4;
const BLOCK_COLUMNS: usize = 1024;
/// As `Log` in `delta.cuh`, where the position and each decay take four words.
const LOG_PADDING: usize = 4;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct DeltaSpan {
    row: u32,
    tokens: u32,
    position: u32,
    state: u32,
}

#[derive(Default)]
pub struct DeltaWork {
    decoding: Vec<DeltaSpan>,
    longer: Vec<DeltaSpan>,
    /// One of the longer spans, and a token within it.
    chunks: Vec<[u32; 2]>,
}

/// Where the current batch's `DeltaWork` lies on the device, with each array's length.
#[derive(Clone, Copy, Default)]
pub struct StagedDelta {
    decoding: (Address, usize),
    longer: (Address, usize),
    chunks: (Address, usize),
    short_spans: bool,
}

impl DeltaWork {
    pub fn bytes(capacity: &Capacity) -> usize {
        let chunks = capacity.tokens / DELTA_CHUNK + capacity.sequences;
        capacity.tokens.max(capacity.sequences) * size_of::<DeltaSpan>() + chunks * size_of::<[u32; 2]>()
    }

    pub fn stage(&mut self, batch: &Batch<'_>, decoded_tokens: usize, writer: &mut Writer<'_>) -> Result<StagedDelta> {
        self.decoding.clear();
        self.longer.clear();
        self.chunks.clear();
        let mut row = 0;
        for span in &batch.spans {
            let (tokens, position, state) = (span.tokens() as u32, span.position as u32, span.state.0);
            if span.tokens() <= decoded_tokens { &mut self.decoding } else { &mut self.longer }.push(DeltaSpan {
                row,
                tokens,
                position,
                state,
            });
            row += tokens;
        }
        self.decoding.resize(batch.graph_size.unwrap_or(self.decoding.len()), DeltaSpan::zeroed());
        self.longer.sort_unstable_by_key(|span| Reverse(span.tokens));
        for (index, span) in (0..).zip(&self.longer) {
            self.chunks.extend((0..span.tokens).step_by(DELTA_CHUNK).map(|token| [index, token]));
        }
        Ok(StagedDelta {
            decoding: (writer.array(&self.decoding)?, self.decoding.len()),
            longer: (writer.array(&self.longer)?, self.longer.len()),
            chunks: (writer.array(&self.chunks)?, self.chunks.len()),
            short_spans: decoded_tokens > 1,
        })
    }
}

pub struct StatePool {
    states: DeviceBuffer,
    state_bytes: usize,
}

impl StatePool {
    pub(super) fn copy(&self, from: StateId, to: StateId) -> Result<()> {
        let [from, to] = [from, to].map(|state| state.0 as usize * self.state_bytes);
        if from == to { Ok(()) } else { self.states.copy_within(from, to, self.state_bytes) }
    }
}

#[repr(C)]
struct Arguments {
    projected: Address,
    pool: Address,
    out: Address,
    convolution: Address,
    norm: Address,
    decay: Address,
    spans: Address,
    chunks: Address,
    mixed: Address,
    solved: Address,
    fading: Address,
    epsilon: f32,
}

pub struct Delta {
    shape: DeltaShape,
    ring: usize,
    token: Module,
    /// For spans with drafts.
    short_span: Option<Module>,
    chunks: Module,
    own_scan: Option<Module>,
    solve_bytes: usize,
    scan: ScanBlock,
    mixed: Tensor,
    solved: Tensor,
    fading: Tensor,
}

impl Delta {
    pub(super) fn new(
        device: &Rc<Device>,
        shape: DeltaShape,
        tokens: usize,
        drafts: usize,
        hopper: bool,
    ) -> Result<Self> {
        let DeltaShape { key_size, value_size, taps, value_heads, .. } = shape;
        let fits = |size: usize| size.is_power_of_two() && (16..=256).contains(&size);
        if !fits(key_size) || !fits(value_size) || key_size * value_size > 256 * 128 || !(1..=8).contains(&taps) {
            return Err(Error::Unsupported(format!(
                "a delta net with keys of {key_size}, values of {value_size} and a convolution of {taps} cannot run on \
                 CUDA, which takes powers of two from 16 to 256 (not both 256) and up to 8 taps; use the CPU"
            )));
        }
        let ring = taps + drafts;
        let DeltaChunks { program, solve_bytes, own_scan, scan } =
            catalog::delta_chunks(device.dtype, &shape, ring, hopper);
        let decoding = |tokens| Module::new(device, catalog::delta_token(device.dtype, &shape, ring, tokens));
        Ok(Self {
            shape,
            ring,
            token: decoding(1),
            short_span: (drafts > 0).then(|| decoding(1 + drafts)),
            chunks: Module::new(device, program),
            own_scan: own_scan.map(|program| Module::new(device, program)),
            solve_bytes,
            scan,
            mixed: Tensor::zeroed(device, device.dtype, tokens, shape.channels())?,
            solved: Tensor::zeroed(device, device.dtype, tokens, value_heads * 2 * DELTA_CHUNK)?,
            fading: Tensor::zeroed(device, Dtype::F32, tokens, value_heads)?,
        })
    }

    pub(super) fn state_bytes(&self) -> usize {
        let shape = &self.shape;
        let log = LOG_PADDING + DELTA_LOG * (shape.key_size + shape.value_size + LOG_PADDING);
        shape.value_heads * (shape.key_size * shape.value_size + log) * size_of::<f32>()
            + self.ring * self.mixed.row_bytes()
    }

    pub(super) fn pool(&self, device: &Rc<Device>, states: usize) -> Result<StatePool> {
        let state_bytes = self.state_bytes();
        Ok(StatePool { states: DeviceBuffer::zeroed(device, states * state_bytes)?, state_bytes })
    }

    pub(super) fn recur(
        &self,
        work: &StagedDelta,
        DeltaWeights { convolution, decay, norm }: &DeltaWeights<CudaBackend>,
        projected: &Tensor,
        pool: &StatePool,
        out: &Tensor,
    ) -> Result<()> {
        let shape = &self.shape;
        assert!(projected.width == shape.input_width() && out.width == shape.output_width());
        assert!(convolution.width == shape.taps * shape.channels() && norm.weight.width == shape.value_size);
        assert!(decay.dtype == Dtype::F32 && decay.width == 2 * shape.value_heads);
        let run = |module: &Module, name, launch, spans| {
            let arguments = Arguments {
                projected: projected.address(),
                pool: pool.states.address,
                out: out.address(),
                convolution: convolution.address(),
                norm: norm.weight.address(),
                decay: decay.address(),
                spans,
                chunks: work.chunks.0,
                mixed: self.mixed.address(),
                solved: self.solved.address(),
                fading: self.fading.address(),
                epsilon: norm.epsilon,
            };
            // SAFETY: every kernel of the delta net takes `Arguments`, and the widths were checked above.
            unsafe { module.launch(name, launch, &arguments) }
        };
        if let (spans, count @ 1..) = work.decoding {
            let module = self.short_span.as_ref().filter(|_| work.short_spans).unwrap_or(&self.token);
            run(module, c"delta_token", Launch::new([shape.value_heads, count, 1], 2 * shape.value_size), spans)?;
        }
        let ((spans, count @ 1..), (_, chunks)) = (work.longer, work.chunks) else { return Ok(()) };
        let by_pieces = |columns: usize| Launch::new([PIECES * chunks, columns.div_ceil(BLOCK_COLUMNS), 1], 128);
        let ScanBlock { values, threads, shared_bytes } = self.scan;
        let scan = Launch::new([out.width / values, count, 1], threads).shared(shared_bytes);
        run(&self.chunks, c"convolve", by_pieces(shape.channels()), spans)?;
        run(&self.chunks, c"solve", Launch::new([shape.value_heads, chunks, 1], 128).shared(self.solve_bytes), spans)?;
        run(self.own_scan.as_ref().unwrap_or(&self.chunks), c"scan", scan, spans)?;
        run(&self.chunks, c"gate_heads", by_pieces(out.width), spans)
    }
}
