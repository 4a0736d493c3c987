//! A vision tower as a list of steps on a hidden state that has a row for each patch.

use crate::{Norm, Parameter, Projection};

#[derive(Clone, Debug, PartialEq)]
pub struct Tower {
    pub width: usize,
    pub heads: usize,
    /// Reads a patch by channel, frame, row and column.
    pub patches: Projection,
    pub rope: Option<PatchRope>,
    pub steps: Vec<TowerStep>,
    /// The width of the hidden states that [`TowerStep::Keep`] lays side by side; 0 if there is no such step.
    pub kept_width: usize,
}

/// Turns the two halves of a head: the first half of the pairs by one of a patch's coordinates, the rest by the other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PatchRope {
    pub base: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum TowerStep {
    Add(Table),
    Normalise(Norm),
    /// Appends the rows of zeros that round each tile of a canvas up to a multiple of 8.
    Pad,
    Block(Box<Block>),
    /// Copies the hidden state to columns `first`, `first + step` and so on of the kept ones.
    Keep {
        first: usize,
        step: usize,
    },
    Read(Readout),
}

/// Learnt rows that are added to the hidden state.
#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    pub rows: Parameter,
    pub index: TableIndex,
    pub share: Share,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableIndex {
    /// A square of this side, stretched over the frame with its corners aligned.
    Stretched { side: usize },
    /// One row, for the class rows.
    Class,
    /// By the place within a tile, where the class row comes first on a canvas and last in a separate tile.
    Place,
    /// By arrangement, counted from 1, and then by tile.
    Tile { with_class: bool },
    /// By arrangement, tile and place.
    TilePlace,
}

/// What multiplies a table, by way of the tanh of one learnt number.
#[derive(Clone, Debug, PartialEq)]
pub enum Share {
    All,
    Gate(Parameter),
    /// One minus that tanh.
    Rest(Parameter),
}

/// `x += attention(norm(x))`, then the same for the MLP.
#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    pub attention_norm: Norm,
    pub attention: TowerAttention,
    pub mlp_norm: Norm,
    pub mlp: Mlp,
    /// Their tanh multiplies the attention's result and the MLP's.
    pub gates: Option<[Parameter; 2]>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TowerAttention {
    pub query: Projection,
    pub key: Projection,
    pub value: Projection,
    pub output: Projection,
    pub is_windowed: bool,
}

/// `down(activation(up(x)))`, or `down(activation(gate(x)) * up(x))`.
#[derive(Clone, Debug, PartialEq)]
pub struct Mlp {
    pub gate: Option<Projection>,
    pub up: Projection,
    pub down: Projection,
    pub activation: Activation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Gelu,
    GeluTanh,
    QuickGelu,
    Silu,
}

/// Makes one part of the features from the hidden state, or from the kept ones if there are any, and leaves those as
/// they are. It starts with the rows that count, the patches of each cell one after the other.
#[derive(Clone, Debug, PartialEq)]
pub struct Readout {
    /// 0 for the part that stands in for tokens.
    pub part: usize,
    pub chain: Vec<ReadoutPart>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ReadoutPart {
    Normalise(Norm),
    /// Lays the rows of each cell side by side.
    Merge,
    Project(Projection),
    Activate(Activation),
}

impl Tower {
    pub fn head_size(&self) -> usize {
        self.width / self.heads
    }

    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.steps.iter().filter_map(|step| if let TowerStep::Block(block) = step { Some(&**block) } else { None })
    }

    pub fn readouts(&self) -> impl Iterator<Item = &Readout> {
        self.steps.iter().filter_map(|step| if let TowerStep::Read(readout) = step { Some(readout) } else { None })
    }

    pub(crate) fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        let split = self.blocks().flat_map(Block::projections).flat_map(Projection::parameters);
        self.unsplit_parameters().into_iter().chain(split)
    }

    /// Those that each rank holds whole, however the tower is placed.
    pub(crate) fn unsplit_parameters(&self) -> Vec<&Parameter> {
        let mut parameters: Vec<_> = self.patches.parameters().collect();
        for step in &self.steps {
            match step {
                TowerStep::Add(Table { rows, share: Share::Gate(gate), .. }) => parameters.extend([rows, gate]),
                TowerStep::Add(table) => parameters.push(&table.rows),
                TowerStep::Normalise(norm) => parameters.extend(norm.parameters()),
                TowerStep::Block(block) => {
                    parameters.extend([&block.attention_norm, &block.mlp_norm].into_iter().flat_map(Norm::parameters));
                    parameters.extend(block.gates.iter().flatten());
                }
                TowerStep::Read(readout) => readout.chain.iter().for_each(|part| match part {
                    ReadoutPart::Normalise(norm) => parameters.extend(norm.parameters()),
                    ReadoutPart::Project(projection) => parameters.extend(projection.parameters()),
                    ReadoutPart::Merge | ReadoutPart::Activate(_) => {}
                }),
                TowerStep::Pad | TowerStep::Keep { .. } => {}
            }
        }
        parameters
    }
}

impl Block {
    fn projections(&self) -> impl Iterator<Item = &Projection> {
        let TowerAttention { query, key, value, output, .. } = &self.attention;
        [query, key, value, output, &self.mlp.up, &self.mlp.down].into_iter().chain(&self.mlp.gate)
    }
}

impl From<Block> for TowerStep {
    fn from(block: Block) -> Self {
        Self::Block(Box::new(block))
    }
}

impl PatchRope {
    /// The coordinate that turns each pair.
    pub fn axes(self, head_size: usize) -> Vec<u8> {
        (0..head_size / 2).map(|pair| u8::from(pair >= head_size / 4)).collect()
    }

    /// `head_size / 2` pairs (cos, sin) for each position.
    pub fn table(self, head_size: usize, positions: usize) -> Vec<f32> {
        let quarter = head_size / 4;
        let frequency = |pair: usize| (self.base.powf(f64::from(pair as f32 / quarter as f32)) as f32).recip();
        let frequencies: Vec<f32> = (0..quarter).map(frequency).collect();
        let mut table = Vec::with_capacity(positions * head_size);
        for position in 0..positions {
            for frequency in &frequencies {
                let (sin, cos) = (position as f32 * frequency).sin_cos();
                table.extend([cos, sin]);
            }
            table.extend_from_within(table.len() - 2 * quarter..);
        }
        table
    }
}
