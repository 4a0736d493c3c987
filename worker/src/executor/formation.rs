//! A rank's part in forming a replica. Every rank does the same things in the same order, so collectives match.

use flotilla_kernels::{Batch, Choice, Drafting, Filters, Input, Output, PAGE_TOKENS, PageId, Sheets, Slot, Span};
use flotilla_proto::internal::{Allocate, FaultKind, Join, Loaded, Ready};

use super::drafter::Drafter;
use super::rank::Rank;
use super::steps::Recording;
use crate::error::{Result, require};
use crate::layers::{PoolSizes, Wanted};
use crate::sequences::{DraftRules, MediaRules, Sequences, Stage};

/// The groups that this rank hosts, until they form.
pub struct Invitations<B: Sheets> {
    tensor: Option<B::Invitation>,
    exchange: Option<B::Invitation>,
    downstream: Option<B::Invitation>,
}

impl<B: Sheets> Rank<B> {
    pub fn invite(&mut self) -> Result<(Invitations<B>, Loaded)> {
        let (rank, stage) = (self.assignment.shard.rank, self.assignment.stage());
        let mut invite = |hosts: bool| -> Result<_> {
            let (invitation, ticket) = hosts.then(|| self.backend.invite()).transpose()?.unzip();
            Ok((invitation, ticket.unwrap_or_default()))
        };
        let (tensor, tensor_ticket) = invite(rank.tensor().rank() == 0 && rank.tensor().ranks() > 1)?;
        let (exchange, exchange_ticket) = invite(rank.attention_group() == 0 && rank.layout().attention_groups() > 1)?;
        let (downstream, downstream_ticket) = invite(stage == Stage::Earlier)?;
        Ok((Invitations { tensor, exchange, downstream }, Loaded { tensor_ticket, exchange_ticket, downstream_ticket }))
    }

    pub fn join(&mut self, invitations: Invitations<B>, join: &Join) -> Result<()> {
        let (rank, has_upstream) = (self.assignment.shard.rank, self.assignment.shard.layers.start > 0);
        let (tensor, group, groups) = (rank.tensor(), rank.attention_group(), rank.layout().attention_groups());
        require!(group == 0 || !join.exchange_ticket.is_empty(), "a join lacks the first attention group's ticket");
        require!(tensor.rank() == 0 || !join.tensor_ticket.is_empty(), "a join lacks the tensor group's ticket");
        require!(!has_upstream || !join.upstream_ticket.is_empty(), "a join lacks the previous stage's ticket");
        self.groups.suspect = FaultKind::TensorPeer;
        let mut form = |invitation: Option<B::Invitation>, ticket: &[u8], rank: usize, ranks: usize| match invitation {
            Some(invitation) => self.backend.host(invitation, ranks).map(Some),
            None => (rank > 0).then(|| self.backend.join(ticket, rank, ranks)).transpose(),
        };
        self.groups.tensor = form(invitations.tensor, &join.tensor_ticket, tensor.rank(), tensor.ranks())?;
        self.groups.exchange = form(invitations.exchange, &join.exchange_ticket, group, groups)?;
        self.groups.suspect = FaultKind::UpstreamPeer;
        self.groups.upstream = has_upstream.then(|| self.backend.join(&join.upstream_ticket, 1, 2)).transpose()?;
        self.groups.suspect = FaultKind::DownstreamPeer;
        self.groups.downstream =
            invitations.downstream.map(|invitation| self.backend.host(invitation, 2)).transpose()?;
        Ok(())
    }

    /// Connections open, and take their memory, on first use.
    pub fn warm_connections(&mut self) -> Result<()> {
        if self.assignment.shard.rank.layout().width() > 1 || self.assignment.stage() != Stage::Only {
            self.pools = self.decoder.pools(&mut self.backend, PoolSizes::LEAST)?;
            self.drafter.iter_mut().try_for_each(|drafter| drafter.make_pools(&mut self.backend, PoolSizes::LEAST))?;
            self.rehearse_prompt(&self.in_each_group(1))?;
            self.rehearse_unequal_groups()?;
            self.pools.clear();
            self.drafter.iter_mut().for_each(Drafter::drop_pools);
        }
        self.warm_tower()
    }

    pub fn allocate(&mut self, order: &Allocate, cap: Option<u64>) -> Result<(Sequences, Ready)> {
        let sizes = self.make_pools(order, cap)?;
        let graph_sizes = self.backend.graph_sizes();
        graph_sizes.iter().rev().try_for_each(|&size| self.capture(size))?;
        let capacity = self.assignment.capacity;
        // A GPU chooses and loads its kernels on first use. The CPU would only be kept busy.
        let useful = if self.backend.memory()?.is_some() { sizes.pages * PAGE_TOKENS } else { 1 };
        self.rehearse_prompt(&self.in_each_group(useful.min(capacity.tokens).min(capacity.context)))?;
        // The warm-up's tokens are nobody's.
        self.take_expert_use()?;

        let (vocabulary, rank) = (self.assignment.architecture.vocabulary, self.assignment.shard.rank);
        let mut sequences = Sequences::new(capacity, vocabulary, sizes, self.assignment.stage(), rank);
        sequences.adapter_slots = self.adapters.as_ref().map_or(0, |slots| slots.count);
        sequences.media = MediaRules::new(&self.assignment.architecture, sizes.cross_pages);
        if let Some(settings) = &self.assignment.speculation {
            let graph_sizes = if settings.uses_graphs { graph_sizes.clone() } else { Vec::new() };
            sequences.drafts = DraftRules { longest: settings.longest, graph_sizes };
        }
        Ok((sequences, Ready { graph_sizes: graph_sizes.into_iter().map(|size| size as u32).collect() }))
    }

    fn capture(&mut self, size: usize) -> Result<()> {
        for adapted in std::iter::once(false).chain(self.adapters.as_ref().map(|_| true)) {
            self.capture_decoder(size, false, adapted)?;
            if self.assignment.speculation.is_some() {
                self.capture_decoder(size, true, adapted)?;
            }
        }
        self.capture_draft(size, &self.in_each_group(size))
    }

    fn capture_decoder(&mut self, size: usize, short_spans: bool, adapted: bool) -> Result<()> {
        let (rows, drafting) = (self.in_each_group(size), Drafting { short_spans, sources: Vec::new() });
        let batch = Batch { graph_size: Some(size), drafting, adapted, ..Batch::default() };
        self.rehearse(&batch, |rank| {
            let mut decode = |backend: &mut B| {
                rank.decoder.forward(backend, &mut rank.groups, &mut rank.pools, &rows, &[], Wanted::AllRows)?;
                rank.decoder.project_logits(backend, &mut rank.groups, 0..size)
            };
            decode(&mut rank.backend)?;
            let graph = rank.backend.capture(decode)?;
            rank.graphs.push((Recording::of(&batch), graph));
            Ok(())
        })
    }

    fn in_each_group(&self, rows: usize) -> Vec<usize> {
        vec![rows; self.assignment.shard.rank.layout().attention_groups()]
    }

    /// Unequal parts may travel over other connections than equal ones.
    fn rehearse_unequal_groups(&mut self) -> Result<()> {
        let (mut lengths, capacity) = (self.in_each_group(1), self.assignment.capacity);
        lengths[0] = capacity.tokens.min(capacity.context).min(2);
        if lengths.len() > 1 { self.rehearse_prompt(&lengths) } else { Ok(()) }
    }

    /// `lengths` has one for each attention group.
    fn rehearse_prompt(&mut self, lengths: &[usize]) -> Result<()> {
        let length = lengths[self.assignment.shard.rank.attention_group()];
        let tokens = vec![0; length];
        let pages: Vec<_> = (0..length.div_ceil(PAGE_TOKENS) as u32).map(PageId).collect();
        let spans = vec![Span::new(Input::Tokens(&tokens), 0, &pages)];
        let choice = Choice::Sample {
            vocabulary_size: self.assignment.architecture.vocabulary,
            biases: &[],
            banned: &[],
            penalties: None,
            temperature: 1.0,
            filters: Filters::NONE,
            noise_key: 0,
        };
        let output = Output { row: length - 1, choice, slot: Some(Slot(0)), logprobs: None, tentative: None };
        let outputs = self.assignment.stage().samples().then_some(output).into_iter().collect();
        let batch = Batch { spans, outputs, ..Batch::default() };
        self.rehearse(&batch, |rank| rank.run_eagerly(&batch, lengths, &[], Wanted::AllRows))?;
        self.rehearse_draft(batch.spans, lengths)
    }
}
