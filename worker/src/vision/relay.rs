//! Hands features from the rank that made them to the others that read them.

use flotilla_kernels::{Result, Sheets};
use flotilla_proto::internal::Content;

use super::features::{Features, Gathered, parts};

/// Features cross in parts, so that a picture of any size needs no more room.
const ROWS: usize = 1024;

pub struct Relay<B: Sheets> {
    sheet: B::Sheet,
    width: usize,
}

impl<B: Sheets> Relay<B> {
    pub fn new(backend: &mut B, width: usize) -> Result<Self> {
        Ok(Self { sheet: backend.sheet(ROWS, width)?, width })
    }

    /// One rank of the group has these `rows` as its `own`. Adding the others' zeros leaves them exact.
    pub fn share(
        &mut self,
        backend: &mut B,
        group: &mut B::Group,
        own: Option<&Features>,
        rows: usize,
    ) -> Result<Content> {
        let mut gathered = Gathered::default();
        for part in parts(0..rows, ROWS) {
            match own {
                Some(features) => backend.load_sheet(features.block(part, 0), self.width, &mut self.sheet)?,
                None => backend.clear_sheet(part.len(), self.width, &mut self.sheet)?,
            }
            backend.reduce_sheet(group, &mut self.sheet)?;
            gathered.push(backend.read_sheet(&self.sheet)?);
        }
        Ok(gathered.content())
    }

    pub fn send(&mut self, backend: &mut B, edge: &mut B::Group, features: &Features) -> Result<()> {
        parts(0..features.rows, ROWS).try_for_each(|part| {
            backend.load_sheet(features.block(part, 0), self.width, &mut self.sheet)?;
            backend.send_sheet(edge, &self.sheet)
        })
    }

    pub fn receive(&mut self, backend: &mut B, edge: &mut B::Group, rows: usize) -> Result<Content> {
        let mut gathered = Gathered::default();
        for part in parts(0..rows, ROWS) {
            backend.receive_sheet(edge, part.len(), self.width, &mut self.sheet)?;
            gathered.push(backend.read_sheet(&self.sheet)?);
        }
        Ok(gathered.content())
    }
}
