//! Launches the kernels of `norm.cu`.

use std::ops::Range;
use std::rc::Rc;

use super::device::Device;
use super::kernel::{Launch, Module};
use super::memory::{Address, DeviceBuffer};
use super::nccl::Group;
use super::rowwise::row_launch;
use super::tensors::{Normed, Tensor, address_or_null};
use super::{CudaBackend, catalog};
use crate::{Dtype, NormKind, Result, Update, WideNorm};

pub type Norm = crate::Norm<CudaBackend>;

/// The rows that one block sums.
const SUMMED_ROWS: usize = 32;

#[repr(C)]
struct NormArguments {
    hidden: Address,
    rows: Address,
    weight: Address,
    bias: Address,
    out: Address,
    width: u32,
    stride: u32,
    out_stride: u32,
    kind: u32,
    adds: u32,
    epsilon: f32,
}

impl NormArguments {
    fn new(from: &Tensor, rows: Address, norm: Option<&Norm>, update: Update, out: Address) -> Self {
        let norm = norm.filter(|norm| norm.kind != NormKind::Identity);
        let (weight, bias) = (norm.map(|norm| &norm.weight), norm.and_then(|norm| norm.bias.as_ref()));
        assert!(weight.iter().chain(&bias).all(|vector| vector.width == from.width));
        Self {
            hidden: from.address(),
            rows,
            weight: address_or_null(weight),
            bias: address_or_null(bias),
            out,
            width: from.width as u32,
            stride: from.stride as u32,
            out_stride: from.stride as u32,
            kind: norm.map_or(2, |norm| u32::from(norm.kind == NormKind::Centred)),
            adds: u32::from(update == Update::Add),
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
        }
    }
}

pub struct Norms {
    module: Module,
    /// For each token, of its queries and of its keys.
    wide_squares: Tensor,
}

impl Norms {
    pub fn new(device: &Rc<Device>, tokens: usize) -> Result<Self> {
        let module = Module::new(device, catalog::norm(device.dtype));
        Ok(Self { module, wide_squares: Tensor::zeroed(device, Dtype::F32, tokens, 2)? })
    }

    /// `picked` lists the rows of `hidden` to read; null reads the first ones.
    pub fn normalise(
        &self,
        hidden: &Tensor,
        picked: Address,
        rows: usize,
        norm: &Norm,
        out: &mut Normed,
    ) -> Result<()> {
        out.pending = None;
        self.launch(hidden, picked, rows, Some(norm), Update::Replace, &out.values)
    }

    pub fn add_normalised(&self, values: &Tensor, rows: usize, norm: &Norm, hidden: &Tensor) -> Result<()> {
        self.launch(values, 0, rows, Some(norm), Update::Add, hidden)
    }

    /// Into the columns of `out` from `first_column` on.
    pub fn copy_rows(
        &self,
        from: &Tensor,
        picked: Address,
        rows: usize,
        norm: Option<&Norm>,
        out: &Tensor,
        first_column: usize,
    ) -> Result<()> {
        assert!(from.width == from.stride && first_column.is_multiple_of(8));
        assert!(first_column + from.width <= out.width && rows <= out.rows);
        let to = out.address() + (first_column * out.dtype.bytes()) as u64;
        let arguments = NormArguments {
            out_stride: out.stride as u32,
            ..NormArguments::new(from, picked, norm, Update::Replace, to)
        };
        // SAFETY: the sizes were checked above.
        unsafe { self.module.launch(c"normalise", row_launch(rows, from.stride), &arguments) }
    }

    pub fn pick_rows(&self, from: &Tensor, picked: Address, rows: usize, out: &Tensor) -> Result<()> {
        self.launch(from, picked, rows, None, Update::Replace, out)
    }

    pub fn normalise_all(&self, from: &Tensor, norm: &Norm, out: &Tensor) -> Result<()> {
        self.launch(from, 0, from.rows, Some(norm), Update::Replace, out)
    }

    fn launch(
        &self,
        from: &Tensor,
        picked: Address,
        rows: usize,
        norm: Option<&Norm>,
        update: Update,
        out: &Tensor,
    ) -> Result<()> {
        assert!(from.width == out.width && rows <= out.rows);
        let arguments = NormArguments::new(from, picked, norm, update, out.address());
        // SAFETY: the sizes were checked above.
        unsafe { self.module.launch(c"normalise", row_launch(rows, from.stride), &arguments) }
    }

    /// For each range, the sum of its normalised rows. `wait` returns once the device is idle.
    pub fn sum_rows(
        &self,
        hidden: &Tensor,
        norm: &Norm,
        ranges: &[Range<usize>],
        room: &DeviceBuffer,
        wait: impl Fn() -> Result<()>,
    ) -> Result<Vec<Vec<f32>>> {
        let mut pieces = Vec::new();
        for (owner, range) in ranges.iter().enumerate() {
            assert!(range.end <= hidden.rows);
            let piece = |first: usize| (owner, [first, range.end.min(first + SUMMED_ROWS)].map(|row| row as u32));
            pieces.extend(range.clone().step_by(SUMMED_ROWS).map(piece));
        }
        let (mut sums, sum_bytes) = (vec![vec![0.0; hidden.width]; ranges.len()], hidden.width * size_of::<f32>());
        for pieces in pieces.chunks(room.bytes / (sum_bytes + size_of::<[u32; 2]>())) {
            let (owners, bounds): (Vec<usize>, Vec<[u32; 2]>) = pieces.iter().copied().unzip();
            let after_sums = pieces.len() * sum_bytes;
            room.write(after_sums, &bounds)?;
            let arguments =
                NormArguments::new(hidden, room.address + after_sums as u64, Some(norm), Update::Replace, room.address);
            // SAFETY: the rows were checked above, and `write` that the sums fit.
            unsafe { self.module.launch(c"sum_normalised", Launch::new([pieces.len(), 1, 1], 512), &arguments) }?;
            wait()?;
            let parts: Vec<f32> = room.peek(pieces.len() * hidden.width)?;
            for (owner, part) in owners.into_iter().zip(parts.chunks_exact(hidden.width)) {
                sums[owner].iter_mut().zip(part).for_each(|(sum, value)| *sum += value);
            }
        }
        Ok(sums)
    }

    pub fn normalise_wide(
        &self,
        qkv: &Tensor,
        rows: usize,
        norms: &[WideNorm<CudaBackend>; 2],
        group: Option<&Group>,
    ) -> Result<()> {
        #[repr(C)]
        struct Arguments([Address; 4], [[u32; 2]; 2], [[f32; 2]; 2], u32);
        for WideNorm { norm, columns, .. } in norms {
            assert!(columns.start.is_multiple_of(8) && columns.end.is_multiple_of(8) && columns.end <= qkv.width);
            assert!(norm.weight.width == columns.len() && rows <= qkv.rows.min(self.wide_squares.rows));
        }
        let both = norms.each_ref();
        let arguments = Arguments(
            [qkv, &self.wide_squares, &both[0].norm.weight, &both[1].norm.weight].map(Tensor::address),
            [both.map(|it| it.columns.start as u32), both.map(|it| it.columns.len() as u32)],
            [both.map(|it| it.share), both.map(|it| it.norm.epsilon)],
            qkv.stride as u32,
        );
        // SAFETY: the layout is `WideArguments`, and the sizes were checked above.
        let launch = |name| unsafe { self.module.launch(name, Launch::new([rows, 2, 1], 256), &arguments) };
        launch(c"sum_wide_squares")?;
        group.iter().try_for_each(|group| group.all_reduce(&self.wide_squares, rows))?;
        launch(c"normalise_wide")
    }
}
