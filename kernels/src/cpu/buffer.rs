//! Host memory that is aligned, zeroed, and committed only as it is touched.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};

use bytemuck::Pod;
use memmap2::MmapMut;

use crate::{Error, Result};

pub struct Buffer<T> {
    map: MmapMut,
    element: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    pub fn zeroed(rows: usize, width: usize) -> Result<Self> {
        let bytes = rows.saturating_mul(width).saturating_mul(size_of::<T>());
        let map = MmapMut::map_anon(bytes)
            .map_err(|error| Error::OutOfMemory(format!("cannot reserve {bytes} bytes of host memory: {error}")))?;
        Ok(Self { map, element: PhantomData })
    }

    /// For memory that will be filled and then read from end to end at every step.
    pub fn for_streaming(rows: usize, width: usize) -> Result<Self> {
        let buffer = Self::zeroed(rows, width)?;
        // Only a hint: a kernel without huge pages refuses it.
        #[cfg(target_os = "linux")]
        let _ = buffer.map.advise(memmap2::Advice::HugePage);
        Ok(buffer)
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.map)
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.map)
    }
}

/// Dense rows of float32.
pub struct Rows {
    pub(super) width: usize,
    pub(super) values: Buffer<f32>,
}

impl Rows {
    pub(super) fn new(rows: usize, width: usize) -> Result<Self> {
        if width == 0 {
            return Err(Error::Unsupported("a buffer needs at least one column".into()));
        }
        Ok(Self { width, values: Buffer::zeroed(rows, width)? })
    }

    pub(super) fn rows(&self) -> usize {
        self.values.len() / self.width
    }

    pub(super) fn range(&self, rows: &Range<usize>) -> &[f32] {
        &self.values[rows.start * self.width..rows.end * self.width]
    }

    pub(super) fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.width..][..self.width]
    }

    pub(super) fn row_mut(&mut self, row: usize) -> &mut [f32] {
        &mut self.values[row * self.width..][..self.width]
    }

    pub(super) fn first(&self, rows: usize) -> &[f32] {
        &self.values[..rows * self.width]
    }

    pub(super) fn first_mut(&mut self, rows: usize) -> &mut [f32] {
        &mut self.values[..rows * self.width]
    }
}

/// Rows that several threads write at once, each in its own rectangle.
pub struct SharedRows<'a> {
    start: *mut f32,
    length: usize,
    width: usize,
    rows: PhantomData<&'a mut Rows>,
}

// SAFETY: the only access is `cells`, whose callers keep to disjoint parts.
#[allow(unsafe_code)]
unsafe impl Sync for SharedRows<'_> {}

impl<'a> SharedRows<'a> {
    pub fn new(rows: &'a mut Rows) -> Self {
        Self { length: rows.values.len(), width: rows.width, start: rows.values.as_mut_ptr(), rows: PhantomData }
    }

    /// # Safety
    ///
    /// No other live slice may overlap this one.
    #[allow(unsafe_code, clippy::mut_from_ref)]
    #[inline(always)]
    pub unsafe fn cells(&self, row: usize, columns: Range<usize>) -> &mut [f32] {
        assert!(columns.start <= columns.end && columns.end <= self.width && (row + 1) * self.width <= self.length);
        // SAFETY: the range was just checked, and the caller rules out aliasing.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.width + columns.start), columns.len()) }
    }
}
