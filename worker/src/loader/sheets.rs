//! The parameters that only vision models have: tables of learnt rows, and gates.

use flotilla_kernels::{Dtype, Sheets, StoredBlock, WeightBlock, noise};
use flotilla_models::{Parameter, Projection};

use super::Loader;
use crate::error::Result;

impl Loader<'_> {
    /// `table` is a single run of rows.
    pub fn sheet<B: Sheets>(&self, backend: &mut B, table: &Parameter) -> Result<B::Sheet> {
        let (rows, width) = (table.rows(), table.columns);
        self.count((rows * width) as u64)?;
        let mut sheet = backend.sheet(rows, width)?;
        match self.weights.slice(table, 0..rows, 0..width)?[0].block() {
            WeightBlock::Stored(values) => backend.load_sheet(values, width, &mut sheet)?,
            WeightBlock::Random { seed, std, .. } => {
                let values = (0..(rows * width) as u64).map(|index| std * noise::normal(seed, index));
                let bytes: Vec<u8> = values.flat_map(f32::to_le_bytes).collect();
                let values = StoredBlock { dtype: Dtype::F32, bytes: &bytes, rows, row_stride: width };
                backend.load_sheet(values, width, &mut sheet)?;
            }
            WeightBlock::Packed(_) | WeightBlock::Quantised { .. } => return Err(super::weights::must_be_plain(table)),
        }
        Ok(sheet)
    }

    /// The tanh of a parameter that is one number.
    pub fn gate(&self, gate: &Parameter) -> Result<f32> {
        Ok(self.values(gate)?[0].tanh())
    }

    /// The projection with its result multiplied by a gate.
    pub fn gated(&self, projection: &Projection, gate: Option<&Parameter>) -> Result<Projection> {
        let factor = gate.map_or(Ok(1.0), |gate| self.gate(gate))?;
        Ok(Projection { scale: projection.scale * factor, ..projection.clone() })
    }
}
