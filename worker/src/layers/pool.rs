//! What a layer remembers of its sequences.

use flotilla_kernels::{Backend, Result, StateId};

/// One layer's. A stage may have none of a type.
pub enum Pool<B: Backend> {
    Pages(B::KvPool),
    States(B::StatePool),
}

/// The places in each pool of a type.
#[derive(Clone, Copy, Debug)]
pub struct PoolSizes {
    pub pages: usize,
    pub states: usize,
    pub cross_pages: usize,
}

impl PoolSizes {
    /// Enough for a warm-up of a few tokens.
    pub const LEAST: Self = Self { pages: 1, states: 1, cross_pages: 1 };
}

impl<B: Backend> Pool<B> {
    /// Does nothing in a pool of another type.
    pub fn copy_state(&mut self, backend: &mut B, from: StateId, to: StateId) -> Result<()> {
        match self {
            Self::States(pool) => backend.copy_state(pool, from, to),
            Self::Pages(_) => Ok(()),
        }
    }

    pub(super) fn pages(&mut self) -> &mut B::KvPool {
        let Self::Pages(pool) = self else { unreachable!("a layer gets the pool that it made") };
        pool
    }

    pub(super) fn states(&mut self) -> &mut B::StatePool {
        let Self::States(pool) = self else { unreachable!("a layer gets the pool that it made") };
        pool
    }
}
