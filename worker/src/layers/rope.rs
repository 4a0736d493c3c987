//! The table of rope's angles. For a context of millions of tokens it takes gigabytes, so it reaches only as far as
//! the KV pool lets a sequence go.

use flotilla_kernels::{Backend, Result, RopeShape};
use flotilla_models::Rope;

/// These come with the weights, before the pool's size is known.
const FIRST_POSITIONS: usize = 1 << 17;

pub struct RopeTable<B: Backend> {
    pub angles: B::Rope,
    positions: usize,
    rope: Rope,
    context: usize,
}

impl<B: Backend> RopeTable<B> {
    pub fn new(backend: &mut B, rope: &Rope, context: usize) -> Result<Self> {
        Self::of_length(backend, rope, context, context.min(FIRST_POSITIONS))
    }

    fn of_length(backend: &mut B, rope: &Rope, context: usize, positions: usize) -> Result<Self> {
        let angles = backend
            .rope(RopeShape { size: rope.head_size(), axes: rope.axes() }, &rope.table_up_to(positions, context))?;
        Ok(Self { angles, positions, rope: rope.clone(), context })
    }

    /// What [`Self::cover`] would add.
    pub fn bytes_to_cover(&self, pool_tokens: usize) -> usize {
        pool_tokens.min(self.context).saturating_sub(self.positions) * self.rope.head_size() * size_of::<f32>()
    }

    /// No graph may have used the table.
    pub fn cover(&mut self, backend: &mut B, pool_tokens: usize) -> Result<()> {
        if self.bytes_to_cover(pool_tokens) > 0 {
            *self = Self::of_length(backend, &self.rope, self.context, pool_tokens.min(self.context))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use flotilla_kernels::Capacity;
    use flotilla_kernels::cpu::{CpuBackend, CpuOptions};
    use flotilla_models::Architecture;

    use super::*;

    #[test]
    fn it_grows_to_the_pool_with_the_frequencies_of_the_whole_context() {
        let config = r#"{"model_type": "llama", "head_dim": 4, "rope_scaling": {"type": "dynamic", "factor": 100}}"#;
        let (rope, context) = (Architecture::from_config_json(config).unwrap().rope, FIRST_POSITIONS + 100);
        let capacity = Capacity { tokens: 1, sequences: 1, context, vocabulary: 0 };
        let mut cpu = CpuBackend::new(capacity, CpuOptions { threads: 1, ..CpuOptions::default() }).unwrap();
        let (mut table, whole) = (RopeTable::new(&mut cpu, &rope, context).unwrap(), rope.table(context));
        for (pool_tokens, added) in [(16, 0), (FIRST_POSITIONS + 30, 30), (16, 0), (usize::MAX, 70)] {
            let before = table.angles.table().len();
            assert_eq!(table.bytes_to_cover(pool_tokens), added * 16);
            table.cover(&mut cpu, pool_tokens).unwrap();
            assert!(table.angles.table() == &whole[..before + added * 4]);
        }
    }
}
