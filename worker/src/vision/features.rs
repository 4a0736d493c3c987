//! Rows of features in host memory.

use std::ops::Range;

use flotilla_kernels::{Dtype, HostRows, StoredBlock};
use flotilla_proto::internal::{Content, Form};

use crate::error::{Error, Result, require};

pub struct Features {
    content: Content,
    dtype: Dtype,
    pub rows: usize,
    pub width: usize,
}

impl Features {
    pub fn new(content: Content, rows: usize, width: usize) -> Result<Self> {
        let dtype = match content.form() {
            Form::Float32 => Dtype::F32,
            Form::Bfloat16 => Dtype::Bf16,
            Form::Float16 => Dtype::F16,
            Form::Pixels => return Err(Error::Command("a step reads a picture that has not been encoded".into())),
        };
        let bytes = content.data.len();
        require!(
            bytes == rows * width * dtype.bytes(),
            "{bytes} bytes are not {rows} rows of {width} {dtype:?} values"
        );
        Ok(Self { content, dtype, rows, width })
    }

    /// These rows, from this column on.
    pub fn block(&self, rows: Range<usize>, first_column: usize) -> StoredBlock<'_> {
        let bytes = &self.content.data[(rows.start * self.width + first_column) * self.dtype.bytes()..];
        StoredBlock { dtype: self.dtype, bytes, rows: rows.len(), row_stride: self.width }
    }
}

/// Collects what is read back from a device, top to bottom.
#[derive(Default)]
pub struct Gathered(Option<HostRows>);

impl Gathered {
    pub fn push(&mut self, rows: HostRows) {
        match &mut self.0 {
            Some(earlier) => earlier.bytes.extend_from_slice(&rows.bytes),
            None => self.0 = Some(rows),
        }
    }

    pub fn content(self) -> Content {
        let Some(HostRows { dtype, mut bytes, .. }) = self.0 else { return Content::default() };
        let form = match dtype {
            Dtype::F32 => Form::Float32,
            Dtype::Bf16 => Form::Bfloat16,
            Dtype::F16 => Form::Float16,
        };
        bytes.shrink_to_fit();
        Content { form: form.into(), data: bytes.into() }
    }
}

/// Cuts rows into parts of at most `most`.
pub fn parts(rows: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let end = rows.end;
    rows.step_by(most).map(move |start| start..end.min(start + most))
}
