//! Runs a draft beside the last stage of its target. It is split over the same ranks, and uses the same pages.

use std::ops::Range;

use flotilla_kernels::{Backend, Exchange, Linear, Norm, NormKind, Residual, RowOrder};
use flotilla_models::{self as models, Architecture, Shard, Wiring};
use flotilla_proto::internal::FaultKind;

use super::head::{self, Head};
use super::{Decoder, FeedForward, Groups, Layer, Mixer, Norms, Pool, PoolSizes, RopeTable, feed_forward, mixer};
use crate::error::Result;
use crate::experts::{Holding, Keeper, Store};
use crate::loader::Loader;

/// Where a pass takes its rows' states from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum States {
    /// The same rows of the target's step.
    Target,
    /// The rows of the pass before that the batch names as its sources.
    Own,
}

pub struct Draft<B: Backend> {
    /// Each is None where the stage has the target's.
    embedding: Option<B::Matrix>,
    head_table: Option<Linear<B>>,
    /// The token of this rank's first row of the embedding, and what multiplies that.
    lookup: (usize, f32),
    embedding_norm: Norm<B>,
    state_norm: Norm<B>,
    no_norm: Norm<B>,
    projection: Linear<B>,
    wiring: Wiring,
    layers: Vec<Layer<B>>,
    head: Head<B>,
    width: usize,
    embedded: B::Activations,
    states: B::Activations,
    /// The embedding and the state side by side, and the same as a projection reads it.
    pair: (B::Activations, B::Normed),
    taps: Option<B::Normed>,
    hidden: B::Activations,
    normed: B::Normed,
    pub rope: RopeTable<B>,
    mixers: mixer::Workspaces<B>,
    feed_forward: feed_forward::Workspaces<B>,
}

impl<B: Backend> Draft<B> {
    /// The loaders are the draft's and the target's.
    pub fn load(
        backend: &mut B,
        [loader, target_loader]: [&Loader; 2],
        draft: &models::Draft,
        (target, shard): (&Architecture, &Shard),
        context: usize,
    ) -> Result<Self> {
        let (model, rank, width) = (&draft.model, shard.rank.tensor(), target.hidden_size);
        let own_shard = Shard { layers: 0..model.layers.len(), rank: shard.rank };
        let mixers = model.layers.iter().map(|layer| &layer.mixer);
        let mixers = mixer::Workspaces::new(backend, mixers, rank, model.rope.head_size())?;
        let holdings = Holding::at_home(model, shard.rank);
        let slots = holdings.iter().flat_map(|holding| holding.copies.iter().flatten()).count();
        let mut feed_forward = feed_forward::Workspaces::with_slots(backend, model, &own_shard, slots)?;
        let mut layers = Vec::new();
        for (number, layer) in model.layers.iter().enumerate() {
            layers.push(Layer {
                mixer_norms: Norms::load(backend, loader, &layer.mixer_norm, None)?,
                mixer: Mixer::load(backend, loader, &layer.mixer, &mixers)?,
                feed_forward_norms: Norms::load(backend, loader, &layer.feed_forward_norm, None)?,
                feed_forward: FeedForward::load(backend, loader, (number, &layer.feed_forward), &mut feed_forward)?,
            });
        }
        let store = Store { backend: &mut *backend, pool: feed_forward.pool.as_mut() };
        Keeper::new(model, &own_shard, &loader.weights).arrange(store, loader, model, &holdings)?;

        let (table, table_loader, scale) = match draft.has_own_embedding {
            true => (&model.embedding, loader, 1.0),
            false => (&target.embedding, target_loader, target.embedding_scale),
        };
        let stage_has_table = !draft.has_own_embedding && (shard.layers.start == 0 || target.head.is_tied());
        let no_norm = Norm { kind: NormKind::Identity, weight: backend.vector(&[1.0; 8])?, bias: None, epsilon: 0.0 };
        let taps = target.taps().len();
        Ok(Self {
            embedding: (!stage_has_table).then(|| table_loader.table(backend, table)).transpose()?,
            head_table: draft.has_own_head.then(|| head::load_table(backend, loader, model)).transpose()?,
            lookup: (rank.vocabulary(table.rows()).start, scale),
            embedding_norm: loader.norm(backend, &draft.embedding_norm)?,
            state_norm: loader.norm(backend, &draft.state_norm)?,
            no_norm,
            projection: loader.whole(backend, &draft.projection)?,
            wiring: draft.wiring.clone(),
            layers,
            head: Head::load_within(backend, loader, model, target.vocabulary)?,
            width,
            embedded: backend.activations(width)?,
            states: backend.activations(width)?,
            pair: (backend.activations(2 * width)?, backend.normed(2 * width)?),
            taps: (taps > 0).then(|| backend.normed(taps * width)).transpose()?,
            hidden: backend.activations(width)?,
            normed: backend.normed(width)?,
            rope: RopeTable::new(backend, &model.rope, context)?,
            mixers,
            feed_forward,
        })
    }

    pub fn page_bytes(&self, backend: &B) -> usize {
        self.layers.iter().map(|layer| layer.mixer.page_bytes(backend, &self.mixers)).sum()
    }

    pub fn pools(&self, backend: &mut B, sizes: PoolSizes) -> flotilla_kernels::Result<Vec<Pool<B>>> {
        self.layers.iter().map(|layer| layer.mixer.pool(backend, &self.mixers, sizes)).collect()
    }

    /// Takes the current batch through the layers. `rows` holds the token rows of each attention group.
    pub fn forward(
        &mut self,
        backend: &mut B,
        (target, states): (&Decoder<B>, States),
        groups: &mut Groups<B>,
        pools: &mut [Pool<B>],
        rows: &[usize],
    ) -> flotilla_kernels::Result<()> {
        groups.suspect = FaultKind::TensorPeer;
        self.gather_states(backend, target, states)?;
        let table = self.embedding.as_ref().unwrap_or_else(|| {
            target.embedding.as_ref().map_or_else(|| &target.head_table().weight, |table| &table.weight)
        });
        backend.embed(table, self.lookup.0, self.lookup.1, &mut self.embedded)?;
        if let Some(group) = &mut groups.tensor {
            backend.all_reduce(group, &mut self.embedded)?;
        }
        let (hidden, normed, (pair, normed_pair)) = (&mut self.hidden, &mut self.normed, &mut self.pair);
        backend.copy_rows(&self.embedded, RowOrder::Same, Some(&self.embedding_norm), pair, 0)?;
        backend.copy_rows(&self.states, RowOrder::Same, Some(&self.state_norm), pair, self.width)?;
        backend.normalise(pair, &self.no_norm, normed_pair)?;
        if let Wiring::Tapped { adds_to_normed, .. } = self.wiring {
            backend.copy_rows(&self.states, RowOrder::Same, adds_to_normed.then_some(&self.state_norm), hidden, 0)?;
        } else {
            backend.project(normed_pair, &self.projection, hidden)?;
        }

        for (layer, pool) in self.layers.iter().zip(pools) {
            let input = match self.wiring {
                Wiring::Tapped { .. } => &*normed_pair,
                Wiring::Fused => backend.normalise(hidden, &layer.mixer_norms.before, normed).map(|()| &*normed)?,
            };
            layer.mixer.compute(backend, &mut self.mixers, &self.rope.angles, input, pool, groups.tensor.as_mut())?;
            let next = Some((&layer.feed_forward_norms.before, &mut *normed));
            let residual = Residual { hidden, group: groups.tensor.as_mut(), post_norm: None, next };
            layer.mixer.add(backend, &self.mixers, residual)?;
            let exchange = groups.exchange.as_mut().map(|group| Exchange { group, rows });
            layer.feed_forward.compute(backend, &mut self.feed_forward, normed, exchange)?;
            let residual = Residual { hidden, group: groups.tensor.as_mut(), post_norm: None, next: None };
            layer.feed_forward.add(backend, &mut self.feed_forward, residual)?;
        }
        Ok(())
    }

    fn gather_states(&mut self, backend: &mut B, target: &Decoder<B>, from: States) -> flotilla_kernels::Result<()> {
        match (from, self.taps.as_mut().zip(target.boundary.taps.as_ref())) {
            (States::Target, Some((normed, taps))) => {
                backend.normalise(&taps.values, &self.no_norm, normed)?;
                backend.project(normed, &self.projection, &mut self.states)
            }
            (States::Target, None) => {
                let norm = target.head.as_ref().map(|(head, _)| &head.norm);
                backend.copy_rows(&target.boundary.hidden, RowOrder::Same, norm, &mut self.states, 0)
            }
            (States::Own, taps) => {
                let norm = taps.is_none().then_some(&self.head.norm);
                backend.copy_rows(&self.hidden, RowOrder::Sources, norm, &mut self.states, 0)
            }
        }
    }

    pub fn project_logits(
        &mut self,
        backend: &mut B,
        target: &Decoder<B>,
        groups: &mut Groups<B>,
        outputs: Range<usize>,
    ) -> flotilla_kernels::Result<()> {
        let table = self.head_table.as_ref().unwrap_or_else(|| target.head_table());
        self.head.project(backend, table, &self.hidden, outputs, groups.tensor.as_mut())
    }

    pub fn sample(&self, backend: &mut B, outputs: Range<usize>) -> flotilla_kernels::Result<()> {
        backend.sample(&self.head.logits, outputs)
    }
}

impl<B: Backend> Decoder<B> {
    fn head_table(&self) -> &Linear<B> {
        let own = self.head.as_ref().and_then(|(_, table)| table.as_ref());
        own.or(self.embedding.as_ref()).expect("the stage that drafts has the head")
    }
}
