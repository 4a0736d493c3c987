//! The feed-forward block: a gated network split by its intermediate values, routed experts, or both.

use std::collections::BTreeMap;

use flotilla_kernels::{Backend, Exchange, ExpertGroups, ExpertShape, Gate, Linear, Residual, Routing, Scoring};
use flotilla_models::{self as models, Architecture, Shard};

use crate::error::Result;
use crate::loader::Loader;

pub enum FeedForward<B: Backend> {
    Dense(Dense<B>),
    /// With its layer's number, which finds its router.
    Experts {
        layer: usize,
        shared: Option<Dense<B>>,
    },
}

pub struct Dense<B: Backend> {
    pub gate_and_up: Linear<B>,
    gate: Gate,
    pub down: Linear<B>,
    workspace: usize,
}

/// What the feed-forward blocks of a stage share.
pub struct Workspaces<B: Backend> {
    by_width: Vec<Workspace<B>>,
    /// In a stage that has experts.
    pub pool: Option<ExpertPool<B>>,
}

struct Workspace<B: Backend> {
    width: usize,
    gate_and_up: B::Activations,
    gated: B::Activations,
}

/// It starts empty: which experts a rank holds is up to the placement.
pub struct ExpertPool<B: Backend> {
    pub slots: B::Experts,
    /// By the number of their layer.
    pub routers: BTreeMap<usize, B::Router>,
}

fn routing(experts: &models::Experts) -> Routing {
    let models::Routing { chosen, scoring, groups, renormalise, scale, weigh_input, .. } = experts.routing;
    Routing {
        experts: experts.routing.experts,
        chosen,
        scoring: match scoring {
            models::Scoring::Softmax => Scoring::Softmax,
            models::Scoring::Sigmoid => Scoring::Sigmoid,
        },
        groups: groups.map(|models::ExpertGroups { count, kept, judged_by }| ExpertGroups { count, kept, judged_by }),
        renormalise,
        scale,
        weigh_input,
        shared_gate: experts.shared_gate.is_some(),
    }
}

impl<B: Backend> Workspaces<B> {
    pub fn new(backend: &mut B, architecture: &Architecture, shard: &Shard) -> Result<Self> {
        Self::with_slots(backend, architecture, shard, architecture.expert_slots(shard))
    }

    pub fn with_slots(backend: &mut B, architecture: &Architecture, shard: &Shard, slots: usize) -> Result<Self> {
        let experts = architecture.layers[shard.layers.clone()].iter().find_map(models::Layer::experts);
        let shape = experts.map(|experts| ExpertShape {
            hidden_size: architecture.hidden_size,
            intermediate_size: shard.rank.expert_slice().intermediate(experts.intermediate_size).len(),
            slots,
            sources: shard.rank.layout().attention_groups(),
            packed: architecture.has_packed_experts(),
            routing: routing(experts),
        });
        let slots = shape.map(|shape| backend.experts(shape)).transpose()?;
        Ok(Self { by_width: Vec::new(), pool: slots.map(|slots| ExpertPool { slots, routers: BTreeMap::new() }) })
    }

    fn of_width(&mut self, backend: &mut B, width: usize) -> Result<usize> {
        if let Some(found) = self.by_width.iter().position(|workspace| workspace.width == width) {
            return Ok(found);
        }
        let (gate_and_up, gated) = (backend.activations(2 * width)?, backend.activations(width)?);
        self.by_width.push(Workspace { width, gate_and_up, gated });
        Ok(self.by_width.len() - 1)
    }
}

fn pool<B: Backend>(pool: &mut Option<ExpertPool<B>>) -> &mut ExpertPool<B> {
    pool.as_mut().expect("a stage with experts has a pool")
}

impl<B: Backend> Dense<B> {
    fn load(backend: &mut B, loader: &Loader, dense: &models::Dense, workspaces: &mut Workspaces<B>) -> Result<Self> {
        let slice = loader.rank.tensor().intermediate(dense.intermediate_size);
        Ok(Self {
            workspace: workspaces.of_width(backend, slice.len())?,
            gate_and_up: loader.split_outputs(backend, &[(&dense.gate, slice.clone()), (&dense.up, slice.clone())])?,
            gate: match dense.activation {
                models::Gate::Silu => Gate::Silu,
                models::Gate::ClampedGelu { limit } => Gate::ClampedGelu { limit },
            },
            down: loader.split_inputs(backend, &dense.down, slice)?,
        })
    }

    fn compute(&self, backend: &mut B, all: &mut [Workspace<B>], normed: &B::Normed) -> flotilla_kernels::Result<()> {
        let Workspace { gate_and_up, gated, .. } = &mut all[self.workspace];
        backend.project_gated(normed, &self.gate_and_up, self.gate, gate_and_up, gated)
    }
}

impl<B: Backend> FeedForward<B> {
    pub fn load(
        backend: &mut B,
        loader: &Loader,
        (layer, described): (usize, &models::FeedForward),
        workspaces: &mut Workspaces<B>,
    ) -> Result<Self> {
        let experts = match described {
            models::FeedForward::Dense(dense) => {
                return Dense::load(backend, loader, dense, workspaces).map(Self::Dense);
            }
            models::FeedForward::Experts(experts) => experts,
        };
        let rows = std::iter::once(&experts.router).chain(&experts.shared_gate).map(|part| (part, 0..part.rows()));
        let weight = loader.stack(backend, &rows.collect::<Vec<_>>())?;
        let bias = match &experts.router_bias {
            Some(bias) => Some(loader.weights.vector(bias)?.unwrap_or_else(|| vec![0.0; bias.rows()])),
            None => None,
        };
        let ExpertPool { slots, routers } = pool(&mut workspaces.pool);
        routers.insert(layer, backend.router(slots, weight, bias.as_deref())?);
        let shared = experts.shared.as_ref().map(|shared| Dense::load(backend, loader, shared, workspaces));
        Ok(Self::Experts { layer, shared: shared.transpose()? })
    }

    /// Reads `normed`, and leaves its result in the workspaces for [`Self::add`].
    pub fn compute(
        &self,
        backend: &mut B,
        workspaces: &mut Workspaces<B>,
        normed: &B::Normed,
        exchange: Option<Exchange<'_, B>>,
    ) -> flotilla_kernels::Result<()> {
        match self {
            Self::Dense(dense) => dense.compute(backend, &mut workspaces.by_width, normed),
            Self::Experts { layer, shared } => {
                shared.iter().try_for_each(|shared| shared.compute(backend, &mut workspaces.by_width, normed))?;
                let ExpertPool { slots, routers } = pool(&mut workspaces.pool);
                backend.run_experts(slots, routers.get_mut(layer).expect("it came with the layer"), normed, exchange)
            }
        }
    }

    /// Between [`Self::compute`] and [`Self::add`], in a cross-attention layer.
    pub fn mask_unfed(&self, backend: &mut B, workspaces: &mut Workspaces<B>) -> flotilla_kernels::Result<()> {
        let Self::Dense(dense) = self else { return Ok(()) };
        backend.mask_unfed(&mut workspaces.by_width[dense.workspace].gated)
    }

    pub fn add(
        &self,
        backend: &mut B,
        workspaces: &mut Workspaces<B>,
        to: Residual<'_, B>,
    ) -> flotilla_kernels::Result<()> {
        let gated = |dense: &Dense<B>| &workspaces.by_width[dense.workspace].gated;
        match self {
            Self::Dense(dense) => backend.project_residual(gated(dense), &dense.down, to),
            Self::Experts { shared, .. } => {
                let shared = shared.as_ref().map(|shared| (gated(shared), &shared.down));
                backend.add_experts(&mut pool(&mut workspaces.pool).slots, shared, to)
            }
        }
    }
}
