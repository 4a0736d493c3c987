//! One decoder that runs a shard of any architecture on any back end.

mod attention;
mod feed_forward;
mod head;

use std::ops::Range;

use flotilla_kernels::{Backend, Norm, Residual};
use flotilla_models::{self as models, Architecture, Mixer};
use flotilla_proto::internal::FaultKind;

use crate::error::Result;
use crate::loader::Loader;
use attention::Attention;
use feed_forward::FeedForward;
use head::Head;

/// The ranks that this one exchanges data with.
pub struct Groups<B: Backend> {
    pub tensor: Option<B::Group>,
    pub upstream: Option<B::Group>,
    pub downstream: Option<B::Group>,
    /// Which of them a collective that fails now belongs to.
    pub suspect: FaultKind,
}

impl<B: Backend> Groups<B> {
    pub const NONE: Self = Self { tensor: None, upstream: None, downstream: None, suspect: FaultKind::Peer };
}

/// What one stage hands to the next.
struct Boundary<B: Backend> {
    hidden: B::Activations,
}

impl<B: Backend> Boundary<B> {
    /// In the order in which they cross an edge.
    fn tensors(&mut self) -> impl Iterator<Item = &mut B::Activations> {
        [&mut self.hidden].into_iter()
    }
}

struct Layer<B: Backend> {
    mixer_norm: Norm<B>,
    mixer: Attention<B>,
    feed_forward_norm: Norm<B>,
    feed_forward: FeedForward<B>,
}

pub struct Decoder<B: Backend> {
    /// In the first stage.
    embedding: Option<B::Matrix>,
    /// The token of this rank's first row of the embedding.
    first_token: usize,
    layers: Vec<Layer<B>>,
    /// In the last stage, with its matrix unless that is this stage's embedding.
    head: Option<(Head<B>, Option<B::Matrix>)>,
    boundary: Boundary<B>,
    normed: B::Normed,
    attention: attention::Workspaces<B>,
    feed_forward: Vec<feed_forward::Workspace<B>>,
}

impl<B: Backend> Decoder<B> {
    /// `range` holds at least one of the architecture's layers.
    pub fn load(
        backend: &mut B,
        loader: &Loader,
        architecture: &Architecture,
        range: Range<usize>,
        context: usize,
    ) -> Result<Self> {
        let described = &architecture.layers[range.clone()];
        // Before the weights, so that kernels compile while they load.
        let mixers = described.iter().map(|models::Layer { mixer: Mixer::Attention(mixer), .. }| mixer);
        let attention = attention::Workspaces::new(backend, mixers, loader.rank, &architecture.rope, context)?;

        let embedding = (range.start == 0).then(|| loader.table(backend, &architecture.embedding)).transpose()?;
        let (mut layers, mut feed_forward) = (Vec::new(), Vec::new());
        for layer in described {
            let (Mixer::Attention(mixer), models::FeedForward::Dense(dense)) = (&layer.mixer, &layer.feed_forward);
            layers.push(Layer {
                mixer_norm: loader.norm(backend, &layer.mixer_norm)?,
                mixer: Attention::load(backend, loader, mixer, &attention)?,
                feed_forward_norm: loader.norm(backend, &layer.feed_forward_norm)?,
                feed_forward: FeedForward::load(backend, loader, dense, &mut feed_forward)?,
            });
        }
        let mut head = None;
        if range.end == architecture.layers.len() {
            let shares_embedding = embedding.is_some() && architecture.head == models::Head::Tied;
            let table = (!shares_embedding).then(|| loader.table(backend, architecture.head_weight())).transpose()?;
            head = Some((Head::load(backend, loader, architecture)?, table));
        }
        Ok(Self {
            embedding,
            first_token: loader.rank.vocabulary(architecture.vocabulary).start,
            layers,
            head,
            boundary: Boundary { hidden: backend.activations(architecture.hidden_size)? },
            normed: backend.normed(architecture.hidden_size)?,
            attention,
            feed_forward,
        })
    }

    /// The bytes of one page in all of this stage's layers.
    pub fn page_bytes(&self, backend: &B) -> usize {
        self.layers.iter().map(|layer| backend.page_bytes(layer.mixer.kernel(&self.attention))).sum()
    }

    /// One for each layer.
    pub fn kv_pools(&self, backend: &mut B, pages: usize) -> flotilla_kernels::Result<Vec<B::KvPool>> {
        self.layers.iter().map(|layer| backend.kv_pool(layer.mixer.kernel(&self.attention), pages)).collect()
    }

    /// Takes the current batch from its tokens or the previous stage, through the layers, to the next stage.
    pub fn forward(
        &mut self,
        backend: &mut B,
        groups: &mut Groups<B>,
        pools: &mut [B::KvPool],
    ) -> flotilla_kernels::Result<()> {
        groups.suspect = FaultKind::TensorPeer;
        if let Some(table) = &self.embedding {
            backend.embed(table, self.first_token, &mut self.boundary.hidden)?;
            if let Some(group) = &mut groups.tensor {
                backend.all_reduce(group, &mut self.boundary.hidden)?;
            }
        }
        if let Some(edge) = &mut groups.upstream {
            let received = self.boundary.tensors().try_for_each(|tensor| backend.receive(edge, tensor));
            received.inspect_err(|_| groups.suspect = FaultKind::UpstreamPeer)?;
        }

        let (hidden, normed) = (&mut self.boundary.hidden, &mut self.normed);
        backend.normalise(hidden, &self.layers[0].mixer_norm, normed)?;
        for (index, (layer, pool)) in self.layers.iter().zip(pools).enumerate() {
            layer.mixer.compute(backend, &mut self.attention, normed, pool)?;
            let next = Some((&layer.feed_forward_norm, &mut *normed));
            layer.mixer.add(backend, &self.attention, Residual { hidden, group: groups.tensor.as_mut(), next })?;

            layer.feed_forward.compute(backend, &mut self.feed_forward, normed)?;
            let next = self.layers.get(index + 1).map(|next| (&next.mixer_norm, &mut *normed));
            layer.feed_forward.add(
                backend,
                &self.feed_forward,
                Residual { hidden, group: groups.tensor.as_mut(), next },
            )?;
        }

        let Some(edge) = &mut groups.downstream else { return Ok(()) };
        let sent = self.boundary.tensors().try_for_each(|tensor| backend.send(edge, tensor));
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

    pub fn sample(&self, backend: &mut B, outputs: Range<usize>) -> flotilla_kernels::Result<()> {
        match &self.head {
            Some((head, _)) if !outputs.is_empty() => backend.sample(&head.logits, outputs),
            _ => Ok(()),
        }
    }
}
