//! [`Backend`] for the CPU: joins the kernels of this folder to the current step.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::CpuOptions;
use super::adapters::Adapters;
use super::attend::{Readers, attend};
use super::attention::{self, Attention, KvPool, wrong_kind};
use super::buffer::Rows;
use super::delta::{self, Recurrence, StatePool};
use super::elementwise::{ELEMENT_WORK, add, clamp, gate_rows, widen_rows};
use super::experts::{self, Experts};
use super::group::{FORMATION_TIME, Group, Invitation};
use super::latent;
use super::matrix::Matrix;
use super::norm::{normalise, normalise_heads, normalise_into, normalise_wide, sum_normalised};
use super::product::Product;
use super::rope::Rope;
use super::routing::Router;
use super::sampler::Sampler;
use super::simd::InstructionSet;
use super::step::{SpanRows, Step};
use super::team::Team;
use crate::{
    AdapterShape, AdapterSlot, AttentionShape, Backend, Batch, CacheScales, Capacity, DeltaShape, DeltaWeights, Error,
    Exchange, ExchangeTime, Expansion, ExpertCounts, ExpertShape, ExpertWeights, Gate, HeldExpert, Inspect,
    LatentInputs, LatentShape, Linear, LowRank, Memory, Norm, Overlay, Residual, Result, RopeShape, RowOrder, Sampled,
    Slot, StateId, StepTicket, Update, WeightBlock, WideNorm,
};

pub struct CpuBackend {
    capacity: Capacity,
    options: CpuOptions,
    pub(super) instructions: InstructionSet,
    pub(super) team: Team,
    sampler: Sampler,
    step: Step,
    /// Holds a product until it joins the hidden state.
    update: Option<Rows>,
    drafts: usize,
    steps_finished: u64,
    unpolled: VecDeque<(StepTicket, Vec<Sampled>)>,
    exchange_time: ExchangeTime,
}

impl CpuBackend {
    pub fn new(capacity: Capacity, options: CpuOptions) -> Result<Self> {
        Ok(Self {
            capacity,
            instructions: InstructionSet::detect(),
            team: Team::new(options.threads)?,
            options,
            sampler: Sampler::new(capacity.sequences),
            step: Step::default(),
            update: None,
            drafts: 0,
            steps_finished: 0,
            unpolled: VecDeque::new(),
            exchange_time: ExchangeTime::default(),
        })
    }

    fn multiply(&mut self, input: &Rows, linear: &Linear<Self>, out: &mut Rows) {
        Product::linear(input, self.step.rows(), linear).write(&mut self.team, self.instructions, out);
        linear.adapters.iter().for_each(|adapters| adapters.add(&self.step.spans, input, linear.scale, out));
    }

    /// Adds what `compute` writes to the hidden state.
    fn update(&mut self, residual: Residual<'_, Self>, compute: impl FnOnce(&mut Self, &mut Rows)) -> Result<()> {
        let Residual { hidden, group, post_norm, next } = residual;
        let mut update = match self.update.take() {
            Some(update) if update.width == hidden.width => update,
            _ => self.activations(hidden.width)?,
        };
        compute(self, &mut update);
        if let Some(group) = group {
            self.all_reduce(group, &mut update)?;
        }
        if let Some((norm, _)) = post_norm {
            (0..self.step.rows()).for_each(|row| normalise(update.row_mut(row), norm));
        }
        add(&mut hidden.values, update.first(self.step.rows()));
        self.update = Some(update);
        next.map_or(Ok(()), |(norm, out)| self.normalise(hidden, norm, out))
    }

    /// Called at least once a layer, since a large model's step can take minutes.
    pub(super) fn check_interrupt(&self) -> Result<()> {
        if self.options.interrupt.is_raised() {
            return Err(Error::Collective("the step was interrupted".into()));
        }
        Ok(())
    }

    fn may_attend(&self, pool: &KvPool) -> Result<()> {
        self.check_interrupt()?;
        self.step.spans.iter().try_for_each(|span| pool.check(&span.pages, span.position + span.rows.len()))
    }
}

fn timed<T>(total: &mut Duration, exchange: impl FnOnce() -> T) -> T {
    let began = Instant::now();
    let outcome = exchange();
    *total += began.elapsed();
    outcome
}

impl Backend for CpuBackend {
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Adapters = Adapters;
    type Activations = Rows;
    type Normed = Rows;
    type Logits = Rows;
    type Rope = Rope;
    type Attention = Attention;
    type KvPool = KvPool;
    type Delta = DeltaShape;
    type StatePool = StatePool;
    type Experts = Experts;
    type Router = Router;
    type Invitation = Invitation;
    type Group = Group;
    type Graph = Infallible;

    const STEPS_IN_FLIGHT: usize = 1;

    fn memory(&self) -> Result<Option<Memory>> {
        Ok(None)
    }

    fn expect_drafts(&mut self, drafts: usize) {
        self.drafts = drafts;
    }

    fn matrix(&mut self, columns: usize, blocks: &[WeightBlock<'_>]) -> Result<Matrix> {
        Matrix::new(&mut self.team, self.options.matrix_dtype, columns, blocks)
    }

    fn vector(&mut self, values: &[f32]) -> Result<Vec<f32>> {
        Ok(values.to_vec())
    }

    fn exact_vector(&mut self, values: &[f32]) -> Result<Vec<f32>> {
        self.vector(values)
    }

    fn adapters(&mut self, shape: AdapterShape) -> Result<Adapters> {
        Ok(Adapters::new(shape))
    }

    fn load_adapter(
        &mut self,
        adapters: &mut Adapters,
        slot: AdapterSlot,
        updates: &[Option<LowRank<'_>>],
    ) -> Result<()> {
        adapters.load(slot, updates)
    }

    fn activations(&mut self, width: usize) -> Result<Rows> {
        Rows::new(self.capacity.tokens, width)
    }

    fn normed(&mut self, width: usize) -> Result<Rows> {
        Rows::new(self.capacity.tokens.max(self.capacity.sequences), width)
    }

    fn logits(&mut self, width: usize) -> Result<Rows> {
        Rows::new(self.capacity.sequences, width)
    }

    fn rope(&mut self, shape: RopeShape<'_>, table: &[f32]) -> Result<Rope> {
        Rope::new(shape, table)
    }

    fn attention(&mut self, shape: AttentionShape) -> Result<Attention> {
        attention::check(&shape).map(|()| Attention::Heads(shape))
    }

    fn latent_attention(&mut self, shape: LatentShape) -> Result<Attention> {
        latent::check(&shape).map(|()| Attention::Latent(shape))
    }

    fn page_bytes(&self, attention: &Attention) -> usize {
        attention.page_bytes()
    }

    fn kv_pool(&mut self, attention: &Attention, pages: usize) -> Result<KvPool> {
        KvPool::new(attention, pages)
    }

    fn scale_cache(&mut self, pool: &mut KvPool, scales: CacheScales) {
        pool.scales = scales;
    }

    fn delta(&mut self, shape: DeltaShape) -> Result<DeltaShape> {
        delta::check(&shape).map(|()| shape)
    }

    fn state_bytes(&self, shape: &DeltaShape) -> usize {
        delta::state_values(shape, self.drafts) * size_of::<f32>()
    }

    fn state_pool(&mut self, shape: &DeltaShape, states: usize) -> Result<StatePool> {
        StatePool::new(shape, states, self.drafts)
    }

    fn copy_state(&mut self, pool: &mut StatePool, from: StateId, to: StateId) -> Result<()> {
        pool.copy(from, to)
    }

    fn experts(&mut self, shape: ExpertShape) -> Result<Experts> {
        Experts::new(shape, self.capacity.tokens)
    }

    fn load_expert(&mut self, experts: &mut Experts, slot: usize, weights: ExpertWeights<'_>) -> Result<()> {
        experts.load(&mut self.team, self.options.matrix_dtype, slot, weights)
    }

    fn router(&mut self, experts: &Experts, weight: Matrix, bias: Option<&[f32]>) -> Result<Router> {
        experts.router(weight, bias)
    }

    fn place_experts(&mut self, router: &mut Router, held: &[Option<HeldExpert>]) -> Result<()> {
        experts::place(router, held)
    }

    fn expert_counts(&mut self, router: &Router) -> Result<ExpertCounts> {
        Ok(router.counts.clone())
    }

    fn invite(&mut self) -> Result<(Invitation, Vec<u8>)> {
        Invitation::new(self.options.peer_address)
    }

    fn host(&mut self, invitation: Invitation, ranks: usize) -> Result<Group> {
        invitation.host(ranks, &self.options.interrupt, Instant::now() + FORMATION_TIME)
    }

    fn join(&mut self, ticket: &[u8], rank: usize, ranks: usize) -> Result<Group> {
        Group::join(ticket, rank, ranks, &self.options.interrupt)
    }

    fn reset_counts(&mut self, slot: Slot, prompt: &[u32], generated: &[u32]) -> Result<()> {
        self.sampler.reset_counts(slot, prompt, generated);
        Ok(())
    }

    fn add_counts(&mut self, slot: Slot, generated: &[u32]) -> Result<()> {
        self.sampler.add_counts(slot, generated);
        Ok(())
    }

    fn begin(&mut self, batch: &Batch<'_>) -> Result<()> {
        self.step = Step::new(batch, self.capacity, &self.sampler)?;
        Ok(())
    }

    fn embed(&mut self, table: &Matrix, first_token: usize, scale: f32, hidden: &mut Rows) -> Result<()> {
        for (row, &token) in self.step.tokens.iter().enumerate() {
            match (token as usize).checked_sub(first_token).filter(|&entry| entry < table.rows) {
                Some(entry) => table.read_row(entry, hidden.row_mut(row)),
                None => hidden.row_mut(row).fill(0.0),
            }
        }
        hidden.first_mut(self.step.rows()).iter_mut().for_each(|value| *value *= scale);
        Ok(())
    }

    fn overlay(&mut self, overlays: &[Overlay<'_>], update: Update, hidden: &mut Rows) -> Result<()> {
        let (width, rows) = (hidden.width, self.step.rows());
        overlays.iter().try_for_each(|&Overlay { first_row, values }| {
            widen_rows(values, width, update, &mut hidden.first_mut(rows)[first_row.min(rows) * width..])
        })
    }

    fn normalise(&mut self, hidden: &Rows, norm: &Norm<Self>, out: &mut Rows) -> Result<()> {
        (0..self.step.rows()).for_each(|row| normalise_into(hidden.row(row), norm, out.row_mut(row)));
        Ok(())
    }

    fn copy_rows(
        &mut self,
        from: &Rows,
        order: RowOrder,
        norm: Option<&Norm<Self>>,
        out: &mut Rows,
        first_column: usize,
    ) -> Result<()> {
        for row in 0..self.step.rows() {
            let source = match order {
                RowOrder::Same => row,
                RowOrder::Sources => self.step.drafting.sources.get(row).copied().unwrap_or(0),
            };
            let copy = &mut out.row_mut(row)[first_column..][..from.width];
            copy.copy_from_slice(from.row(source));
            norm.inspect(|norm| normalise(copy, norm));
        }
        Ok(())
    }

    fn project(&mut self, input: &Rows, linear: &Linear<Self>, out: &mut Rows) -> Result<()> {
        self.multiply(input, linear, out);
        Ok(())
    }

    fn project_gated(
        &mut self,
        input: &Rows,
        linear: &Linear<Self>,
        gate: Gate,
        scratch: &mut Rows,
        out: &mut Rows,
    ) -> Result<()> {
        self.multiply(input, linear, scratch);
        gate_rows(&mut self.team, self.instructions, gate, self.step.rows(), scratch, out);
        Ok(())
    }

    fn project_residual(&mut self, input: &Rows, linear: &Linear<Self>, residual: Residual<'_, Self>) -> Result<()> {
        self.update(residual, |cpu, update| cpu.multiply(input, linear, update))
    }

    fn normalise_wide(&mut self, qkv: &mut Rows, norms: &[WideNorm<Self>; 2], group: Option<&mut Group>) -> Result<()> {
        normalise_wide(qkv, self.step.rows(), norms, group)
    }

    fn clamp(&mut self, values: &mut Rows, limit: f32) -> Result<()> {
        values.first_mut(self.step.rows()).iter_mut().for_each(|value| *value = clamp(*value, -limit, limit));
        Ok(())
    }

    fn attend(
        &mut self,
        attention: &Attention,
        rope: Option<&Rope>,
        head_norms: Option<(&Norm<Self>, &Norm<Self>)>,
        qkv: &mut Rows,
        pool: &mut KvPool,
        out: &mut Rows,
    ) -> Result<()> {
        let shape = attention.causal()?;
        self.may_attend(pool)?;
        rope.map_or(Ok(()), |rope| rope.check_size(shape.rope_size))?;
        attention::store(shape, rope, head_norms, &self.step.spans, qkv, pool);
        let readers: Vec<_> = self.step.spans.iter().map(Readers::causal).collect();
        attend(&mut self.team, self.instructions, shape, &readers, qkv, pool, out);
        if shape.gated {
            attention::gate(shape, self.step.unpadded_rows(), qkv, out);
        }
        Ok(())
    }

    fn attend_latent(
        &mut self,
        attention: &Attention,
        rope: &Rope,
        expansion: &Expansion<Self>,
        mut inputs: LatentInputs<'_, Self>,
        pool: &mut KvPool,
        out: &mut Rows,
    ) -> Result<()> {
        let Attention::Latent(shape) = attention else { return Err(wrong_kind()) };
        self.may_attend(pool)?;
        rope.check_size(shape.rope_size)?;
        latent::store(shape, rope, expansion, &self.step.spans, &mut inputs, pool);
        let attend = latent::Attend { shape, weight: &expansion.weight, queries: inputs.queries, pool };
        attend.write(&mut self.team, self.instructions, &self.step.spans, out);
        Ok(())
    }

    fn attend_cross(
        &mut self,
        attention: &Attention,
        query_norm: Option<&Norm<Self>>,
        queries: &mut Rows,
        pool: &KvPool,
        out: &mut Rows,
    ) -> Result<()> {
        let shape = attention.cross()?;
        for cross in self.step.spans.iter().map(SpanRows::cross) {
            let seen = cross.sights.iter().filter(|sight| !sight.keys.is_empty());
            pool.check(cross.pages, seen.map(|sight| sight.keys.end).max().unwrap_or(0))?;
        }
        for row in 0..self.step.rows() {
            normalise_heads(&mut queries.row_mut(row)[..shape.output_width()], shape.head_size, query_norm);
        }
        let readers: Vec<_> = self.step.spans.iter().map(Readers::cross).collect();
        attend(&mut self.team, self.instructions, shape, &readers, queries, pool, out);
        Ok(())
    }

    fn mask_unfed(&mut self, values: &mut Rows) -> Result<()> {
        for span in &self.step.spans {
            for (row, position) in span.rows.clone().zip(span.position..) {
                if !span.cross().sight(position).is_some_and(|sight| sight.fed) {
                    values.row_mut(row).fill(0.0);
                }
            }
        }
        Ok(())
    }

    fn recur(
        &mut self,
        shape: &DeltaShape,
        weights: &DeltaWeights<Self>,
        projected: &mut Rows,
        pool: &mut StatePool,
        out: &mut Rows,
    ) -> Result<()> {
        self.check_interrupt()?;
        let drafts = if self.step.drafting.short_spans { self.drafts } else { 0 };
        let mut recurrence =
            Recurrence { shape, weights, team: &mut self.team, instructions: self.instructions, drafts };
        self.step.spans.iter().try_for_each(|span| recurrence.run(span, projected, pool, out))
    }

    fn run_experts(
        &mut self,
        experts: &mut Experts,
        router: &mut Router,
        input: &Rows,
        exchange: Option<Exchange<'_, Self>>,
    ) -> Result<()> {
        experts.run(&mut self.team, self.instructions, &self.step, router, input, exchange)
    }

    fn add_experts(
        &mut self,
        experts: &mut Experts,
        shared: Option<(&Rows, &Linear<Self>)>,
        residual: Residual<'_, Self>,
    ) -> Result<()> {
        self.update(residual, |cpu, update| {
            match shared {
                Some((input, linear)) => cpu.multiply(input, linear, update),
                None => update.first_mut(cpu.step.rows()).fill(0.0),
            }
            experts.add_to(update, cpu.step.rows());
        })
    }

    fn keep_output_rows(&mut self, hidden: &mut Rows, scratch: &mut Rows) -> Result<()> {
        for (output, row) in self.step.output_rows.iter_mut().enumerate() {
            scratch.row_mut(output).copy_from_slice(hidden.row(std::mem::replace(row, output)));
        }
        self.step.tokens.truncate(self.step.output_rows.len());
        hidden.first_mut(self.step.rows()).copy_from_slice(scratch.first(self.step.rows()));
        Ok(())
    }

    fn project_logits(
        &mut self,
        hidden: &Rows,
        outputs: Range<usize>,
        norm: &Norm<Self>,
        head: &Linear<Self>,
        scratch: &mut Rows,
        logits: &mut Rows,
    ) -> Result<()> {
        let rows = &self.step.output_rows[outputs];
        for (output, &row) in rows.iter().enumerate() {
            normalise_into(hidden.row(row), norm, scratch.row_mut(output));
        }
        Product::linear(scratch, rows.len(), head).write(&mut self.team, self.instructions, logits);
        Ok(())
    }

    fn allow(&mut self, output: usize, mask: &[u32]) -> Result<()> {
        let request = self.step.requests.get_mut(output);
        request.ok_or_else(|| Error::Unsupported(format!("the step has no output {output}")))?.allow(mask);
        Ok(())
    }

    fn sample(&mut self, logits: &Rows, outputs: Range<usize>) -> Result<()> {
        let vocabulary = self.capacity.vocabulary.min(logits.width);
        let (requests, results) = (&self.step.requests[outputs.clone()], &mut self.step.results[outputs]);
        let sampler = &self.sampler;
        // One output cannot be shared.
        let work = requests.len().saturating_sub(1) * vocabulary * ELEMENT_WORK;
        self.team.for_each(work, results.iter_mut().zip(requests).enumerate(), |(row, (result, request))| {
            *result = sampler.choose(request, &logits.row(row)[..vocabulary]);
        });
        requests.iter().zip(results).for_each(|(request, result)| self.sampler.record(request, result.token));
        Ok(())
    }

    fn sum_rows(&mut self, hidden: &Rows, norm: &Norm<Self>, rows: &[Range<usize>]) -> Result<Vec<Vec<f32>>> {
        rows.iter().map(|rows| sum_normalised(hidden, norm, rows)).collect()
    }

    fn all_reduce(&mut self, group: &mut Group, values: &mut Rows) -> Result<()> {
        timed(&mut self.exchange_time.collective, || group.all_reduce(values.first_mut(self.step.rows())))
    }

    fn gather_logits(
        &mut self,
        group: &mut Group,
        rows: usize,
        part: &Rows,
        scratch: &mut Rows,
        whole: &mut Rows,
    ) -> Result<()> {
        let all = &mut scratch.values[..group.ranks() * rows * part.width];
        timed(&mut self.exchange_time.collective, || group.all_gather(part.first(rows), all))?;
        for row in 0..rows {
            for (rank, cells) in whole.row_mut(row).chunks_mut(part.width).take(group.ranks()).enumerate() {
                cells.copy_from_slice(&all[(rank * rows + row) * part.width..][..cells.len()]);
            }
        }
        Ok(())
    }

    fn send(&mut self, edge: &mut Group, values: &Rows) -> Result<()> {
        timed(&mut self.exchange_time.pipeline, || edge.send(1, values.first(self.step.rows())))
    }

    fn receive(&mut self, edge: &mut Group, values: &mut Rows) -> Result<()> {
        timed(&mut self.exchange_time.pipeline, || edge.receive(0, values.first_mut(self.step.rows())))
    }

    fn finish(&mut self) -> Result<StepTicket> {
        self.steps_finished += 1;
        let ticket = StepTicket(self.steps_finished);
        self.unpolled.push_back((ticket, std::mem::take(&mut self.step).results));
        Ok(ticket)
    }

    fn poll(&mut self, step: StepTicket) -> Result<Option<Vec<Sampled>>> {
        match self.unpolled.pop_front_if(|(oldest, _)| *oldest == step) {
            Some((_, results)) => Ok(Some(results)),
            None => Err(Error::Device(format!("step {} is not the oldest that is waiting", step.0))),
        }
    }

    fn take_exchange_time(&mut self) -> Option<ExchangeTime> {
        Some(std::mem::take(&mut self.exchange_time))
    }

    fn graph_sizes(&self) -> Vec<usize> {
        Vec::new()
    }

    fn capture(&mut self, _operations: impl FnOnce(&mut Self) -> Result<()>) -> Result<Infallible> {
        Err(Error::Unsupported("the CPU back end has no graphs".into()))
    }

    fn replay(&mut self, graph: &Infallible) -> Result<()> {
        match *graph {}
    }
}

impl Inspect for CpuBackend {
    fn write_activations(&mut self, buffer: &mut Rows, values: &[f32]) -> Result<()> {
        buffer.values[..values.len()].copy_from_slice(values);
        Ok(())
    }

    fn read_activations(&mut self, buffer: &Rows, rows: usize) -> Result<Vec<f32>> {
        Ok(buffer.first(rows).to_vec())
    }

    fn write_logits(&mut self, buffer: &mut Rows, values: &[f32]) -> Result<()> {
        self.write_activations(buffer, values)
    }

    fn read_logits(&mut self, buffer: &Rows, rows: usize) -> Result<Vec<f32>> {
        self.read_activations(buffer, rows)
    }
}
