//! Launches the kernels of `sheets.cu`.

use std::rc::Rc;

use super::catalog;
use super::device::Device;
use super::kernel::Module;
use super::memory::Address;
use super::rowwise::row_launch;
use super::tensors::Tensor;
use super::upload::Uploader;
use crate::{Activation, Columns, Dtype, Overlay, Result, StoredBlock, Tap, Update};

/// What comes from the host passes through this much device memory, a part at a time.
const PARCEL_BYTES: usize = 8 << 20;

pub struct Rearranger {
    module: Module,
    /// Queued work reads it before the next copy overwrites it.
    pub parcel: Tensor,
    levels: Tensor,
}

impl Rearranger {
    pub fn new(device: &Rc<Device>) -> Result<Self> {
        Ok(Self {
            module: Module::new(device, catalog::sheets(device.dtype)),
            parcel: Tensor::zeroed(device, device.dtype, 1, PARCEL_BYTES / device.dtype.bytes())?,
            levels: Tensor::zeroed(device, Dtype::F32, 3, 256)?,
        })
    }

    /// How many rows of this size the parcel holds.
    pub fn parcel_rows(row_bytes: usize) -> usize {
        (PARCEL_BYTES / row_bytes).max(1)
    }

    pub fn look_up_pixels(&self, pixels: &[u8], levels: &[[f32; 256]; 3], out: &Tensor) -> Result<()> {
        #[repr(C)]
        struct Arguments([Address; 3], [u32; 2]);
        assert!(out.width.is_multiple_of(3) && pixels.len() == out.rows * out.width);
        self.levels.buffer.write(0, levels.as_flattened())?;
        let at_once = Self::parcel_rows(out.width);
        for (first, part) in (0..).step_by(at_once).zip(pixels.chunks(at_once * out.width)) {
            self.parcel.buffer.write(0, part)?;
            let addresses = [self.parcel.address(), self.levels.address(), out.row_address(first)];
            let arguments = Arguments(addresses, [out.width as u32, out.stride as u32]);
            let launch = row_launch(part.len() / out.width, 4 * out.stride);
            // SAFETY: the layout is `PixelArguments`, and the sizes were checked above.
            unsafe { self.module.launch(c"look_up_pixels", launch, &arguments) }?;
        }
        Ok(())
    }

    pub fn mix_rows(&self, from: &Tensor, taps: &[Tap], taps_a_row: usize, update: Update, out: &Tensor) -> Result<()> {
        assert!(taps.len() == out.rows * taps_a_row);
        assert!(taps.iter().all(|tap| tap.weight == 0.0 || (tap.row as usize) < from.rows));
        let at_once = Self::parcel_rows(taps_a_row * size_of::<Tap>());
        for (first, part) in (0..).step_by(at_once).zip(taps.chunks(at_once * taps_a_row)) {
            self.parcel.buffer.write(0, part)?;
            self.mix(from, (self.parcel.address(), taps_a_row), update, out, (first, part.len() / taps_a_row))?;
        }
        Ok(())
    }

    pub fn overlay(
        &mut self,
        uploader: &mut Uploader,
        Overlay { first_row, values }: Overlay<'_>,
        update: Update,
        out: &Tensor,
    ) -> Result<()> {
        assert!(first_row + values.rows <= out.rows);
        if update == Update::Replace {
            return uploader.copy(&values, out, first_row);
        }
        let at_once = Self::parcel_rows(out.row_bytes());
        for first in (0..values.rows).step_by(at_once) {
            let bytes = &values.bytes[first * values.row_stride * values.dtype.bytes()..];
            let part = StoredBlock { bytes, rows: at_once.min(values.rows - first), ..values };
            self.parcel.resize(part.rows, out.width)?;
            uploader.copy(&part, &self.parcel, 0)?;
            self.add_rows(&self.parcel, out, first_row + first)?;
        }
        Ok(())
    }

    /// Adds all of `from` to the rows of `out` from `first_row` on.
    pub fn add_rows(&self, from: &Tensor, out: &Tensor, first_row: usize) -> Result<()> {
        self.mix(from, (0, 1), Update::Add, out, (first_row, from.rows))
    }

    fn mix(
        &self,
        from: &Tensor,
        (taps, taps_a_row): (Address, usize),
        update: Update,
        out: &Tensor,
        (first_row, rows): (usize, usize),
    ) -> Result<()> {
        #[repr(C)]
        struct Arguments([Address; 3], [u32; 3]);
        assert!(from.width == out.width && first_row + rows <= out.rows);
        let arguments = Arguments(
            [from.address(), taps, out.row_address(first_row)],
            [out.stride as u32, taps_a_row as u32, u32::from(update == Update::Add)],
        );
        // SAFETY: the layout is `MixArguments`; the sizes were checked above, and the taps by the caller.
        unsafe { self.module.launch(c"mix_rows", row_launch(rows, out.stride), &arguments) }
    }

    pub fn place_columns(&self, from: &Tensor, Columns { first, step, .. }: Columns, out: &Tensor) -> Result<()> {
        #[repr(C)]
        struct Arguments([Address; 2], [u32; 5]);
        assert!(from.rows == out.rows && first + (from.width - 1) * step < out.width);
        let sizes = [from.width, from.stride, out.stride, first, step].map(|size| size as u32);
        let arguments = Arguments([from.address(), out.address()], sizes);
        // SAFETY: the layout is `PlaceArguments`, and the sizes were checked above.
        unsafe { self.module.launch(c"place_columns", row_launch(out.rows, 4 * from.stride), &arguments) }
    }

    /// Where `from` is twice as wide as `out`, its second half multiplies the results.
    pub fn activate(&self, from: &Tensor, activation: Activation, out: &Tensor) -> Result<()> {
        #[repr(C)]
        struct Arguments([Address; 2], [u32; 5]);
        let gated = from.width == 2 * out.width;
        assert!(from.rows == out.rows && (gated || from.width == out.width));
        let function = match activation {
            Activation::Gelu => 0,
            Activation::GeluTanh => 1,
            Activation::QuickGelu => 2,
            Activation::Silu => 3,
        };
        let sizes = [out.width, from.stride, out.stride, function, gated.into()].map(|size| size as u32);
        let arguments = Arguments([from.address(), out.address()], sizes);
        // SAFETY: the layout is `ActivateArguments`, and the sizes were checked above.
        unsafe { self.module.launch(c"activate", row_launch(out.rows, out.stride), &arguments) }
    }

    /// Clears each of the first rows whose word in `kept` is 0.
    pub fn mask_rows(&self, values: &Tensor, rows: usize, kept: Address) -> Result<()> {
        #[repr(C)]
        struct Arguments([Address; 2], u32);
        assert!(rows <= values.rows && kept != 0);
        let arguments = Arguments([values.address(), kept], values.stride as u32);
        // SAFETY: the layout is `MaskArguments`, and the size was checked above.
        unsafe { self.module.launch(c"mask_rows", row_launch(rows, values.stride), &arguments) }
    }
}
