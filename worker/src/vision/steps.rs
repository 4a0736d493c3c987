//! A tower's steps, with their weights on the device.

use flotilla_kernels::{Activation, Columns, Linear, Norm, Sheets};
use flotilla_models::{self as models, ReadoutPart, Share, TableIndex, TensorRank, TowerStep, Vision};

use super::block::{Block, activation};
use crate::error::Result;
use crate::loader::Loader;

pub enum Step<B: Sheets> {
    Add {
        table: B::Sheet,
        index: TableIndex,
        share: f32,
    },
    Normalise(Norm<B>),
    Pad,
    Block(Box<Block<B>>),
    Keep(Columns),
    /// With the columns of the features that it fills.
    Read(Vec<Link<B>>, Columns),
}

/// Of a readout.
pub enum Link<B: Sheets> {
    Normalise(Norm<B>),
    /// To rows of this width.
    Reshape(usize),
    Project(Linear<B>),
    Activate(Activation),
}

impl<B: Sheets> Step<B> {
    pub fn load(backend: &mut B, loader: &Loader, step: &TowerStep, vision: &Vision, rank: TensorRank) -> Result<Self> {
        let tower = &vision.tower;
        Ok(match step {
            TowerStep::Add(models::Table { rows, index, share }) => {
                let share = match share {
                    Share::All => 1.0,
                    Share::Gate(gate) => loader.gate(gate)?,
                    Share::Rest(gate) => 1.0 - loader.gate(gate)?,
                };
                Self::Add { table: loader.sheet(backend, rows)?, index: *index, share }
            }
            TowerStep::Normalise(norm) => Self::Normalise(loader.norm(backend, norm)?),
            TowerStep::Pad => Self::Pad,
            TowerStep::Block(block) => Self::Block(Box::new(Block::load(backend, loader, block, tower, rank)?)),
            &TowerStep::Keep { first, step } => Self::Keep(Columns { first, step, width: tower.kept_width }),
            TowerStep::Read(readout) => {
                let link = |part: &ReadoutPart| -> Result<_> {
                    Ok(match part {
                        ReadoutPart::Normalise(norm) => Link::Normalise(loader.norm(backend, norm)?),
                        ReadoutPart::Merge => Link::Reshape(tower.width * vision.merge_size.pow(2)),
                        ReadoutPart::Project(projection) => Link::Project(loader.whole(backend, projection)?),
                        ReadoutPart::Activate(kind) => Link::Activate(activation(*kind)),
                    })
                };
                let columns =
                    Columns { first: readout.part * vision.hidden_size, step: 1, width: vision.feature_width() };
                Self::Read(readout.chain.iter().map(link).collect::<Result<_>>()?, columns)
            }
        })
    }
}
