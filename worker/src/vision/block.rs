//! A tower's block. Attention splits by heads and the MLP by its inner values, and a rank may have none of either.

use std::ops::Range;

use flotilla_kernels::{Activation, Linear, Norm, Result, Sheets, Update};
use flotilla_models::{self as models, Projection, TensorRank, Tower};

use crate::loader::Loader;

/// See [`models::TowerRoom`].
pub struct Room<B: Sheets> {
    pub hidden: B::Sheet,
    /// As large as `hidden`.
    pub spare: B::Sheet,
    pub wide: B::Sheet,
    pub narrow: B::Sheet,
    /// The rows and the width of `hidden`.
    pub shape: [usize; 2],
}

/// What a rank with heads attends with.
pub struct Attentions<B: Sheets> {
    pub whole: B::SheetAttention,
    pub windowed: Option<B::SheetAttention>,
    pub rope: Option<B::Rope>,
}

pub struct Block<B: Sheets> {
    attention: Option<Branch<B>>,
    is_windowed: bool,
    mlp: Option<Branch<B>>,
    activation: Activation,
    is_gated: bool,
}

/// This rank's part of one of a block's two branches.
struct Branch<B: Sheets> {
    norm: Norm<B>,
    first: Linear<B>,
    last: Linear<B>,
}

pub fn activation(activation: models::Activation) -> Activation {
    match activation {
        models::Activation::Gelu => Activation::Gelu,
        models::Activation::GeluTanh => Activation::GeluTanh,
        models::Activation::QuickGelu => Activation::QuickGelu,
        models::Activation::Silu => Activation::Silu,
    }
}

impl<B: Sheets> Branch<B> {
    fn load(
        backend: &mut B,
        loader: &Loader,
        norm: &models::Norm,
        (first, last): (&[&Projection], &Projection),
        slice: Range<usize>,
    ) -> crate::error::Result<Option<Self>> {
        if slice.is_empty() {
            return Ok(None);
        }
        let parts: Vec<_> = first.iter().map(|&part| (part, slice.clone())).collect();
        // Every rank of a tower that is whole adds the bias.
        let last = match slice.len() == last.weight.columns {
            true => loader.whole(backend, last)?,
            false => loader.split_inputs(backend, last, slice)?,
        };
        Ok(Some(Self { norm: loader.norm(backend, norm)?, first: loader.split_outputs(backend, &parts)?, last }))
    }

    /// `middle` takes the first projection's result from `wide`, and returns the sheet that has its own.
    fn add(
        branch: Option<&Self>,
        backend: &mut B,
        Room { hidden, spare, wide, narrow, shape }: &mut Room<B>,
        group: Option<&mut B::Group>,
        middle: impl for<'a> FnOnce(&mut B, &'a mut B::Sheet, &'a mut B::Sheet) -> Result<&'a B::Sheet>,
    ) -> Result<()> {
        match branch {
            Some(Self { norm, first, last }) => {
                backend.normalise_sheet(hidden, norm, spare)?;
                backend.project_sheet(spare, first, Update::Replace, wide)?;
                let result = middle(backend, wide, narrow)?;
                match group {
                    Some(_) => backend.project_sheet(result, last, Update::Replace, spare)?,
                    None => backend.project_sheet(result, last, Update::Add, hidden)?,
                }
            }
            None => backend.clear_sheet(shape[0], shape[1], spare)?,
        }
        let Some(group) = group else { return Ok(()) };
        backend.reduce_sheet(group, spare)?;
        backend.add_sheet(spare, hidden)
    }
}

impl<B: Sheets> Block<B> {
    pub fn load(
        backend: &mut B,
        loader: &Loader,
        block: &models::Block,
        tower: &Tower,
        rank: TensorRank,
    ) -> crate::error::Result<Self> {
        let models::Block { attention_norm, attention, mlp_norm, mlp, gates } = block;
        let output = loader.gated(&attention.output, gates.as_ref().map(|gates| &gates[0]))?;
        let down = loader.gated(&mlp.down, gates.as_ref().map(|gates| &gates[1]))?;
        let heads = rank.tower_heads(tower);
        let heads = heads.start * tower.head_size()..heads.end * tower.head_size();
        let qkv = [&attention.query, &attention.key, &attention.value];
        let inner: Vec<_> = mlp.gate.iter().chain([&mlp.up]).collect();
        Ok(Self {
            attention: Branch::load(backend, loader, attention_norm, (&qkv, &output), heads)?,
            is_windowed: attention.is_windowed,
            mlp: Branch::load(backend, loader, mlp_norm, (&inner, &down), rank.intermediate(down.weight.columns))?,
            activation: activation(mlp.activation),
            is_gated: mlp.gate.is_some(),
        })
    }

    /// `group` is present if the tower is split.
    pub fn run(
        &self,
        backend: &mut B,
        room: &mut Room<B>,
        attentions: Option<&Attentions<B>>,
        mut group: Option<&mut B::Group>,
    ) -> Result<()> {
        Branch::add(self.attention.as_ref(), backend, room, group.as_deref_mut(), |backend, qkv, attended| {
            let Attentions { whole, windowed, rope } = attentions.expect("a rank with heads has them");
            let attention = windowed.as_ref().filter(|_| self.is_windowed).unwrap_or(whole);
            backend.attend_sheet(attention, rope.as_ref(), qkv, attended)?;
            Ok(&*attended)
        })?;
        Branch::add(self.mlp.as_ref(), backend, room, group, |backend, inner, gated| {
            if self.is_gated {
                backend.gate_sheet(inner, self.activation, gated)?;
                return Ok(&*gated);
            }
            backend.activate(inner, self.activation)?;
            Ok(&*inner)
        })
    }
}
