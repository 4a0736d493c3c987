//! The inputs of some layers, side by side, on their way to a draft in the last stage.

use flotilla_kernels::{Backend, Result, RowOrder};
use flotilla_models::{Architecture, Shard};

pub struct Taps<B: Backend> {
    pub values: B::Activations,
    /// A layer of this stage by its place there, and the first column that its input fills.
    own: Vec<(usize, usize)>,
    /// An earlier stage has filled some columns.
    pub arrives: bool,
}

impl<B: Backend> Taps<B> {
    /// None before the first stage that has any.
    pub fn new(backend: &mut B, model: &Architecture, Shard { layers, .. }: &Shard) -> Result<Option<Self>> {
        let Some(&first) = model.taps().iter().min().filter(|&&first| first < layers.end) else { return Ok(None) };
        let own = model.taps().iter().enumerate().filter(|(_, layer)| layers.contains(layer));
        Ok(Some(Self {
            values: backend.activations(model.taps().len() * model.hidden_size)?,
            own: own.map(|(tap, layer)| (layer - layers.start, tap * model.hidden_size)).collect(),
            arrives: first < layers.start,
        }))
    }

    pub fn take(&mut self, backend: &mut B, layer: usize, hidden: &B::Activations) -> Result<()> {
        let mut columns = self.own.iter().filter(|(own, _)| *own == layer);
        columns.try_for_each(|&(_, column)| backend.copy_rows(hidden, RowOrder::Same, None, &mut self.values, column))
    }
}
