//! One decoder that runs a shard of any architecture on any back end.

mod adaptable;
mod attention;
mod cross;
mod delta;
mod draft;
mod feed_forward;
mod head;
mod latent;
mod mixer;
mod pool;
mod rope;
mod taps;

use std::ops::Range;

use flotilla_kernels::{Backend, Exchange, Linear, Norm, Overlay, Residual, Update};
use flotilla_models::{self as models, Architecture, Shard};
use flotilla_proto::internal::FaultKind;

use crate::error::Result;
use crate::loader::Loader;
pub use draft::{Draft, States};
pub use feed_forward::ExpertPool;
use feed_forward::FeedForward;
use head::Head;
use mixer::Mixer;
pub use pool::{Pool, PoolSizes};
use rope::RopeTable;
use taps::Taps;

/// The ranks that this one exchanges data with.
pub struct Groups<B: Backend> {
    /// Its attention group.
    pub tensor: Option<B::Group>,
    /// The ranks that have its place in the other attention groups.
    pub exchange: Option<B::Group>,
    pub upstream: Option<B::Group>,
    pub downstream: Option<B::Group>,
    /// Which of them a collective that fails now belongs to.
    pub suspect: FaultKind,
}

impl<B: Backend> Groups<B> {
    pub const NONE: Self =
        Self { tensor: None, exchange: None, upstream: None, downstream: None, suspect: FaultKind::Peer };
}

/// Whose final hidden states are read after a pass.
#[derive(Clone, Copy)]
pub enum Wanted {
    AllRows,
    /// Those of this many outputs. The last feed-forward block may then leave out the rest of a prompt.
    Outputs(usize),
}

/// What one stage hands to the next.
struct Boundary<B: Backend> {
    hidden: B::Activations,
    taps: Option<Taps<B>>,
}

impl<B: Backend> Boundary<B> {
    /// In the order in which they cross an edge.
    fn tensors(&mut self, are_arriving: bool) -> impl Iterator<Item = &mut B::Activations> {
        let taps = self.taps.as_mut().filter(|taps| taps.arrives || !are_arriving);
        [&mut self.hidden].into_iter().chain(taps.map(|taps| &mut taps.values))
    }
}

/// The norms around a mixer or a feed-forward block.
struct Norms<B: Backend> {
    before: Norm<B>,
    after: Option<Norm<B>>,
}

impl<B: Backend> Norms<B> {
    fn load(backend: &mut B, loader: &Loader, before: &models::Norm, after: Option<&models::Norm>) -> Result<Self> {
        let after = after.map(|norm| loader.norm(backend, norm)).transpose()?;
        Ok(Self { before: loader.norm(backend, before)?, after })
    }
}

struct Layer<B: Backend> {
    mixer_norms: Norms<B>,
    mixer: Mixer<B>,
    feed_forward_norms: Norms<B>,
    feed_forward: FeedForward<B>,
}

impl<B: Backend> Layer<B> {
    /// Experts count their tokens, and cross-attention masks the block by position.
    fn ends_row_by_row(&self) -> bool {
        matches!(self.feed_forward, FeedForward::Dense(_)) && !matches!(self.mixer, Mixer::Cross(..))
    }
}

pub struct Decoder<B: Backend> {
    /// In the first stage. Its bias and scale are the head's, where it serves as that too.
    embedding: Option<Linear<B>>,
    embedding_scale: f32,
    /// The token of this rank's first row of the embedding.
    first_token: usize,
    layers: Vec<Layer<B>>,
    /// In the last stage, with its matrix unless that is this stage's embedding.
    head: Option<(Head<B>, Option<Linear<B>>)>,
    boundary: Boundary<B>,
    normed: B::Normed,
    /// For a block's result, where a norm follows the block.
    unnormed: Option<B::Activations>,
    pub rope: RopeTable<B>,
    mixers: mixer::Workspaces<B>,
    feed_forward: feed_forward::Workspaces<B>,
}

impl<B: Backend> Decoder<B> {
    /// Loads all but the routed experts. The shard holds at least one of the architecture's layers.
    pub fn load(
        backend: &mut B,
        loader: &Loader,
        architecture: &Architecture,
        shard: &Shard,
        context: usize,
    ) -> Result<Self> {
        let (described, rank) = (&architecture.layers[shard.layers.clone()], shard.rank.tensor());
        // Before the weights, so that kernels compile while they load.
        let mixers = described.iter().map(|layer| &layer.mixer);
        let mixers = mixer::Workspaces::new(backend, mixers, rank, architecture.rope.head_size())?;
        let mut feed_forward = feed_forward::Workspaces::new(backend, architecture, shard)?;

        let (embeds, samples) = (shard.layers.start == 0, shard.layers.end == architecture.layers.len());
        let shares_table = embeds && samples && architecture.head.is_tied();
        let embedding = match (embeds, shares_table) {
            (false, _) => None,
            (_, true) => Some(head::load_table(backend, loader, architecture)?),
            _ => Some(Linear {
                weight: loader.table(backend, &architecture.embedding)?,
                bias: None,
                scale: 1.0,
                adapters: None,
            }),
        };
        let mut layers = Vec::new();
        for (number, layer) in shard.layers.clone().zip(described) {
            let layer = &*cross::with_gates(loader, layer)?;
            let models::Layer { mixer_norm, mixer_post_norm, feed_forward_norm, feed_forward_post_norm, .. } = layer;
            layers.push(Layer {
                mixer_norms: Norms::load(backend, loader, mixer_norm, mixer_post_norm.as_ref())?,
                mixer: Mixer::load(backend, loader, &layer.mixer, &mixers)?,
                feed_forward_norms: Norms::load(backend, loader, feed_forward_norm, feed_forward_post_norm.as_ref())?,
                feed_forward: FeedForward::load(backend, loader, (number, &layer.feed_forward), &mut feed_forward)?,
            });
        }
        let mut head = None;
        if samples {
            let table = (!shares_table).then(|| head::load_table(backend, loader, architecture)).transpose()?;
            head = Some((Head::load(backend, loader, architecture)?, table));
        }
        let has_post_norms =
            layers.iter().any(|layer| layer.mixer_norms.after.is_some() || layer.feed_forward_norms.after.is_some());
        Ok(Self {
            embedding,
            embedding_scale: architecture.embedding_scale,
            first_token: rank.vocabulary(architecture.input_vocabulary()).start,
            layers,
            head,
            boundary: Boundary {
                hidden: backend.activations(architecture.hidden_size)?,
                taps: Taps::new(backend, architecture, shard)?,
            },
            normed: backend.normed(architecture.hidden_size)?,
            unnormed: has_post_norms.then(|| backend.activations(architecture.hidden_size)).transpose()?,
            rope: RopeTable::new(backend, &architecture.rope, context)?,
            mixers,
            feed_forward,
        })
    }

    pub fn expert_pool(&mut self) -> Option<&mut ExpertPool<B>> {
        self.feed_forward.pool.as_mut()
    }

    /// The bytes of one page in all of this stage's layers. It is 0 if none of them has pages.
    pub fn page_bytes(&self, backend: &B) -> usize {
        self.layers.iter().map(|layer| layer.mixer.page_bytes(backend, &self.mixers)).sum()
    }

    /// The same for one recurrent state.
    pub fn state_bytes(&self, backend: &B) -> usize {
        self.layers.iter().map(|layer| layer.mixer.state_bytes(backend, &self.mixers)).sum()
    }

    /// One for each layer.
    pub fn pools(&self, backend: &mut B, sizes: PoolSizes) -> flotilla_kernels::Result<Vec<Pool<B>>> {
        self.layers.iter().map(|layer| layer.mixer.pool(backend, &self.mixers, sizes)).collect()
    }

    /// Takes the current batch from its tokens or the previous stage, through the layers, to the next stage. `rows`
    /// holds the token rows of each attention group. The first of `overlays` replace rows of the stage's input, and
    /// the others are each added after one layer.
    pub fn forward(
        &mut self,
        backend: &mut B,
        groups: &mut Groups<B>,
        pools: &mut [Pool<B>],
        rows: &[usize],
        overlays: &[Vec<Overlay<'_>>],
        wanted: Wanted,
    ) -> flotilla_kernels::Result<()> {
        groups.suspect = FaultKind::TensorPeer;
        if let Some(table) = &self.embedding {
            backend.embed(&table.weight, self.first_token, self.embedding_scale, &mut self.boundary.hidden)?;
            if let Some(group) = &mut groups.tensor {
                backend.all_reduce(group, &mut self.boundary.hidden)?;
            }
        }
        if let Some(edge) = &mut groups.upstream {
            let received = self.boundary.tensors(true).try_for_each(|tensor| backend.receive(edge, tensor));
            received.inspect_err(|_| groups.suspect = FaultKind::UpstreamPeer)?;
        }

        let (hidden, normed) = (&mut self.boundary.hidden, &mut self.normed);
        let overlays_at = |index: usize| overlays.get(index).filter(|overlays| !overlays.is_empty());
        if let Some(overlays) = overlays_at(0) {
            backend.overlay(overlays, Update::Replace, hidden)?;
        }
        backend.normalise(hidden, &self.layers[0].mixer_norms.before, normed)?;
        for (index, (layer, pool)) in self.layers.iter().zip(pools).enumerate() {
            self.boundary.taps.iter_mut().try_for_each(|taps| taps.take(backend, index, hidden))?;
            layer.mixer.compute(backend, &mut self.mixers, &self.rope.angles, normed, pool, groups.tensor.as_mut())?;
            let (next, added) =
                (self.layers.get(index + 1).map(|next| &next.mixer_norms.before), overlays_at(index + 1));
            let is_last = next.is_none() && added.is_none() && self.head.is_some();
            let wanted = if is_last && layer.ends_row_by_row() { wanted } else { Wanted::AllRows };
            let residual = Residual {
                hidden,
                group: groups.tensor.as_mut(),
                post_norm: layer.mixer_norms.after.as_ref().zip(self.unnormed.as_mut()),
                next: matches!(wanted, Wanted::AllRows).then_some((&layer.feed_forward_norms.before, &mut *normed)),
            };
            layer.mixer.add(backend, &self.mixers, residual)?;
            match wanted {
                Wanted::AllRows => {}
                Wanted::Outputs(0) => break,
                Wanted::Outputs(_) => {
                    backend.keep_output_rows(hidden, normed)?;
                    backend.normalise(hidden, &layer.feed_forward_norms.before, normed)?;
                }
            }

            let exchange = groups.exchange.as_mut().map(|group| Exchange { group, rows });
            layer.feed_forward.compute(backend, &mut self.feed_forward, normed, exchange)?;
            if let Mixer::Cross(..) = layer.mixer {
                layer.feed_forward.mask_unfed(backend, &mut self.feed_forward)?;
            }
            let residual = Residual {
                hidden,
                group: groups.tensor.as_mut(),
                post_norm: layer.feed_forward_norms.after.as_ref().zip(self.unnormed.as_mut()),
                next: next.filter(|_| added.is_none()).map(|norm| (norm, &mut *normed)),
            };
            layer.feed_forward.add(backend, &mut self.feed_forward, residual)?;
            if let Some(overlays) = added {
                backend.overlay(overlays, Update::Add, hidden)?;
                next.map_or(Ok(()), |norm| backend.normalise(hidden, norm, normed))?;
            }
        }

        let Some(edge) = &mut groups.downstream else { return Ok(()) };
        let sent = self.boundary.tensors(false).try_for_each(|tensor| backend.send(edge, tensor));
        sent.inspect_err(|_| groups.suspect = FaultKind::DownstreamPeer)
    }

    /// Computes these outputs' logits for [`Self::sample`]. Only the last stage has anything to do.
    pub fn project_logits(
        &mut self,
        backend: &mut B,
        groups: &mut Groups<B>,
        outputs: Range<usize>,
    ) -> flotilla_kernels::Result<()> {
        let Some((head, table)) = &mut self.head else { return Ok(()) };
        let table = table.as_ref().or(self.embedding.as_ref()).expect("a head has its own table or the embedding");
        head.project(backend, table, &self.boundary.hidden, outputs, groups.tensor.as_mut())
    }

    /// For each range of the batch's token rows, their sum after the final norm. Only the last stage has any.
    pub fn sum_rows(&self, backend: &mut B, rows: &[Range<usize>]) -> flotilla_kernels::Result<Vec<Vec<f32>>> {
        match &self.head {
            Some((head, _)) if !rows.is_empty() => backend.sum_rows(&self.boundary.hidden, &head.norm, rows),
            _ => Ok(Vec::new()),
        }
    }

    pub fn sample(&self, backend: &mut B, outputs: Range<usize>) -> flotilla_kernels::Result<()> {
        match &self.head {
            Some((head, _)) if !outputs.is_empty() => backend.sample(&head.logits, outputs),
            _ => Ok(()),
        }
    }
}
