//! A rank's part in forming a replica. Every rank does the same things in the same order, so collectives match.

use flotilla_kernels::{Backend, Batch, Choice, Filters, Input, Output, PAGE_TOKENS, PageId, Slot, Span};
use flotilla_proto::internal::{FaultKind, Join, Loaded, Ready};

use super::memory;
use super::rank::Rank;
use crate::Options;
use crate::error::{Result, require};
use crate::resources::host_memory;
use crate::sequences::{Sequences, Stage};

/// The groups that this rank hosts, until they form.
pub struct Invitations<B: Backend> {
    tensor: Option<B::Invitation>,
    downstream: Option<B::Invitation>,
}

impl<B: Backend> Rank<B> {
    pub fn invite(&mut self) -> Result<(Invitations<B>, Loaded)> {
        let (rank, stage) = (self.assignment.shard.tensor, self.assignment.stage());
        let mut invite = |hosts: bool| -> Result<_> {
            let (invitation, ticket) = hosts.then(|| self.backend.invite()).transpose()?.unzip();
            Ok((invitation, ticket.unwrap_or_default()))
        };
        let (tensor, tensor_ticket) = invite(rank.rank() == 0 && rank.ranks() > 1)?;
        let (downstream, downstream_ticket) = invite(stage == Stage::Earlier)?;
        Ok((Invitations { tensor, downstream }, Loaded { tensor_ticket, downstream_ticket }))
    }

    pub fn join(&mut self, invitations: Invitations<B>, join: &Join) -> Result<()> {
        let (tensor, has_upstream) = (self.assignment.shard.tensor, self.assignment.shard.layers.start > 0);
        require!(tensor.rank() == 0 || !join.tensor_ticket.is_empty(), "a join lacks the tensor group's ticket");
        require!(!has_upstream || !join.upstream_ticket.is_empty(), "a join lacks the previous stage's ticket");
        self.groups.suspect = FaultKind::TensorPeer;
        self.groups.tensor = match invitations.tensor {
            Some(invitation) => Some(self.backend.host(invitation, tensor.ranks())?),
            None if tensor.rank() > 0 => Some(self.backend.join(&join.tensor_ticket, tensor.rank(), tensor.ranks())?),
            None => None,
        };
        self.groups.suspect = FaultKind::UpstreamPeer;
        self.groups.upstream = has_upstream.then(|| self.backend.join(&join.upstream_ticket, 1, 2)).transpose()?;
        self.groups.suspect = FaultKind::DownstreamPeer;
        self.groups.downstream =
            invitations.downstream.map(|invitation| self.backend.host(invitation, 2)).transpose()?;
        Ok(())
    }

    /// Connections open, and take their memory, on first use.
    pub fn warm_connections(&mut self) -> Result<()> {
        if self.assignment.shard.tensor.ranks() > 1 || self.assignment.stage() != Stage::Only {
            self.pools = self.decoder.kv_pools(&mut self.backend, 1)?;
            self.rehearse_prompt(1)?;
            self.pools.clear();
        }
        Ok(())
    }

    pub fn page_capacity(&self, utilization: f32, options: &Options) -> Result<usize> {
        let (page_bytes, sharers) = (self.decoder.page_bytes(&self.backend), options.device_sharers);
        memory::check_cap(options.memory, self.weight_bytes, page_bytes as u64)?;
        let pages_within = |bytes: u64| bytes.saturating_sub(self.weight_bytes) as usize / page_bytes;
        let pages = match self.backend.memory()? {
            Some(memory) => memory::device_pages(page_bytes, memory, utilization, sharers)?,
            None => {
                let share = (host_memory() as f64 * f64::from(utilization)) as u64 / sharers as u64;
                memory::host_pages(page_bytes, self.assignment.capacity.context).min(pages_within(share).max(1))
            }
        };
        Ok(options.memory.map_or(pages, |cap| pages.min(pages_within(cap))))
    }

    pub fn allocate(&mut self, pages: usize, cap: Option<u64>) -> Result<(Sequences, Ready)> {
        require!(pages > 0, "a pool needs at least one page");
        memory::check_cap(cap, self.weight_bytes, pages as u64 * self.decoder.page_bytes(&self.backend) as u64)?;
        self.pools = self.decoder.kv_pools(&mut self.backend, pages)?;
        let graph_sizes = self.backend.graph_sizes();
        graph_sizes.iter().rev().try_for_each(|&size| self.capture(size))?;
        let capacity = self.assignment.capacity;
        // A GPU chooses and loads its kernels on first use. The CPU would only be kept busy.
        let useful = if self.backend.memory()?.is_some() { pages * PAGE_TOKENS } else { 1 };
        self.rehearse_prompt(useful.min(capacity.tokens).min(capacity.context))?;

        let sequences =
            Sequences::new(capacity, self.assignment.architecture.vocabulary, pages, self.assignment.stage());
        Ok((sequences, Ready { graph_sizes: graph_sizes.into_iter().map(|size| size as u32).collect() }))
    }

    fn capture(&mut self, size: usize) -> Result<()> {
        self.rehearse(&Batch { graph_size: Some(size), ..Batch::default() }, |rank| {
            let mut decode = |backend: &mut B| {
                rank.decoder.forward(backend, &mut rank.groups, &mut rank.pools)?;
                rank.decoder.project_logits(backend, &mut rank.groups, 0..size)
            };
            decode(&mut rank.backend)?;
            let graph = rank.backend.capture(decode)?;
            rank.graphs.push((size, graph));
            Ok(())
        })
    }

    fn rehearse_prompt(&mut self, length: usize) -> Result<()> {
        let tokens = vec![0; length];
        let pages: Vec<_> = (0..length.div_ceil(PAGE_TOKENS) as u32).map(PageId).collect();
        let spans = vec![Span { input: Input::Tokens(&tokens), position: 0, pages: &pages }];
        let choice = Choice::Sample {
            vocabulary_size: self.assignment.architecture.vocabulary,
            biases: &[],
            banned: &[],
            penalties: None,
            temperature: 1.0,
            filters: Filters::NONE,
            noise_key: 0,
        };
        let output = Output { row: length - 1, choice, slot: Some(Slot(0)), logprobs: None };
        let outputs = self.assignment.stage().samples().then_some(output).into_iter().collect();
        let batch = Batch { spans, outputs, graph_size: None };
        self.rehearse(&batch, |rank| rank.run_eagerly(&batch))
    }
}
