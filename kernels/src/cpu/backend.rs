//! [`Backend`] for the CPU: joins the kernels of this folder to the current step.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::CpuOptions;
use super::attention::{self, KvPool};
use super::buffer::Rows;
use super::elementwise::{Gate, add, rms_normalise, rotate};
use super::group::{FORMATION_TIME, Group, Invitation};
use super::matrix::Matrix;
use super::product::Product;
use super::sampler::Sampler;
use super::simd::InstructionSet;
use super::step::Step;
use super::team::Team;
use crate::{
    AttentionShape, Backend, Batch, Capacity, Error, ExchangeTime, Inspect, Linear, Memory, Norm, Residual, Result,
    Sampled, Slot, StepTicket, WeightBlock,
};

/// What one element of an activation or a sample costs, in multiply-adds of a product.
const ELEMENT_WORK: usize = 16;

pub struct CpuBackend {
    capacity: Capacity,
    options: CpuOptions,
    instructions: InstructionSet,
    team: Team,
    sampler: Sampler,
    step: Step,
    /// Holds a product until it joins the hidden state.
    update: Option<Rows>,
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
            steps_finished: 0,
            unpolled: VecDeque::new(),
            exchange_time: ExchangeTime::default(),
        })
    }

    fn multiply(&mut self, input: &Rows, linear: &Linear<Self>, out: &mut Rows) {
        assert_eq!(input.width, linear.weight.columns, "a product's input must be as wide as its matrix");
        let product =
            Product { input: input.first(self.step.rows()), matrix: &linear.weight, bias: linear.bias.as_deref() };
        product.write(&mut self.team, self.instructions, out);
    }
}

fn timed<T>(total: &mut Duration, exchange: impl FnOnce() -> T) -> T {
    let began = Instant::now();
    let outcome = exchange();
    *total += began.elapsed();
    outcome
}

fn normalise_row(row: &[f32], norm: &Norm<CpuBackend>, out: &mut [f32]) {
    out.copy_from_slice(row);
    rms_normalise(out, &norm.weight, norm.epsilon);
}

impl Backend for CpuBackend {
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Activations = Rows;
    type Normed = Rows;
    type Logits = Rows;
    type Rope = Vec<f32>;
    type Attention = AttentionShape;
    type KvPool = KvPool;
    type Invitation = Invitation;
    type Group = Group;
    type Graph = Infallible;

    const STEPS_IN_FLIGHT: usize = 1;

    fn memory(&self) -> Result<Option<Memory>> {
        Ok(None)
    }

    fn matrix(&mut self, columns: usize, blocks: &[WeightBlock<'_>]) -> Result<Matrix> {
        Matrix::new(&mut self.team, self.options.matrix_dtype, columns, blocks)
    }

    fn vector(&mut self, values: &[f32]) -> Result<Vec<f32>> {
        Ok(values.to_vec())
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

    fn rope(&mut self, _head_size: usize, table: &[f32]) -> Result<Vec<f32>> {
        Ok(table.to_vec())
    }

    fn attention(&mut self, shape: AttentionShape) -> Result<AttentionShape> {
        let AttentionShape { query_heads, kv_heads, head_size, scale, window } = shape;
        let heads_fit = query_heads > 0 && query_heads.is_multiple_of(kv_heads) && head_size > 0 && head_size % 2 == 0;
        if heads_fit && scale > 0.0 && window != Some(0) {
            Ok(shape)
        } else {
            Err(Error::Unsupported(format!("cannot attend with {shape:?}")))
        }
    }

    fn page_bytes(&self, shape: &AttentionShape) -> usize {
        attention::page_bytes(shape)
    }

    fn kv_pool(&mut self, shape: &AttentionShape, pages: usize) -> Result<KvPool> {
        KvPool::new(shape, pages)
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

    fn begin(&mut self, batch: &Batch<'_>) -> Result<()> {
        self.step = Step::new(batch, self.capacity, &self.sampler)?;
        Ok(())
    }

    fn embed(&mut self, table: &Matrix, first_token: usize, hidden: &mut Rows) -> Result<()> {
        for (row, &token) in self.step.tokens.iter().enumerate() {
            match (token as usize).checked_sub(first_token).filter(|&entry| entry < table.rows) {
                Some(entry) => table.read_row(entry, hidden.row_mut(row)),
                None => hidden.row_mut(row).fill(0.0),
            }
        }
        Ok(())
    }

    fn normalise(&mut self, hidden: &Rows, norm: &Norm<Self>, out: &mut Rows) -> Result<()> {
        (0..self.step.rows()).for_each(|row| normalise_row(hidden.row(row), norm, out.row_mut(row)));
        Ok(())
    }

    fn project(&mut self, input: &Rows, linear: &Linear<Self>, out: &mut Rows) -> Result<()> {
        self.multiply(input, linear, out);
        Ok(())
    }

    fn project_gated(&mut self, input: &Rows, linear: &Linear<Self>, scratch: &mut Rows, out: &mut Rows) -> Result<()> {
        self.multiply(input, linear, scratch);
        let (rows, width, instructions) = (self.step.rows(), out.width, self.instructions);
        let tasks = scratch.first(rows).chunks(scratch.width).zip(out.first_mut(rows).chunks_mut(width));
        self.team.for_each(rows * width * ELEMENT_WORK, tasks, |(gate_and_up, out)| {
            instructions.run(Gate { gate_and_up, out });
        });
        Ok(())
    }

    fn project_residual(&mut self, input: &Rows, linear: &Linear<Self>, residual: Residual<'_, Self>) -> Result<()> {
        let Residual { hidden, group, next } = residual;
        let mut update = match self.update.take() {
            Some(update) if update.width == hidden.width => update,
            _ => self.activations(hidden.width)?,
        };
        self.multiply(input, linear, &mut update);
        if let Some(group) = group {
            self.all_reduce(group, &mut update)?;
        }
        add(&mut hidden.values, update.first(self.step.rows()));
        self.update = Some(update);
        next.map_or(Ok(()), |(norm, out)| self.normalise(hidden, norm, out))
    }

    fn attend(
        &mut self,
        shape: &AttentionShape,
        rope: &Vec<f32>,
        head_norms: Option<(&Norm<Self>, &Norm<Self>)>,
        qkv: &mut Rows,
        pool: &mut KvPool,
        out: &mut Rows,
    ) -> Result<()> {
        // Once a layer, since a large model's step can take minutes.
        if self.options.interrupt.is_raised() {
            return Err(Error::Collective("the step was interrupted".into()));
        }
        let (head_size, kv_width) = (shape.head_size, shape.kv_heads * shape.head_size);
        let (query_norm, key_norm) = head_norms.unzip();
        for span in &self.step.spans {
            if let Some(page) = span.pages.iter().find(|page| page.0 as usize >= pool.pages) {
                return Err(Error::Unsupported(format!("page {} is outside a pool of {}", page.0, pool.pages)));
            }
            for (row, position) in span.rows.clone().zip(span.position..) {
                let (queries, keys_and_values) = qkv.row_mut(row).split_at_mut(shape.query_heads * head_size);
                let (keys, values) = keys_and_values.split_at_mut(kv_width);
                for (heads, norm) in [(queries, query_norm), (&mut *keys, key_norm)] {
                    for head in heads.chunks_mut(head_size) {
                        if let Some(norm) = norm {
                            rms_normalise(head, &norm.weight, norm.epsilon);
                        }
                        rotate(head, &rope[position * head_size..][..head_size]);
                    }
                }
                pool.store(&span.pages, position, keys, values);
            }
        }
        attention::attend(&mut self.team, self.instructions, shape, &self.step.spans, qkv, pool, out);
        Ok(())
    }

    fn project_logits(
        &mut self,
        hidden: &Rows,
        outputs: Range<usize>,
        norm: &Norm<Self>,
        head: &Matrix,
        scratch: &mut Rows,
        logits: &mut Rows,
    ) -> Result<()> {
        let rows = &self.step.output_rows[outputs];
        for (output, &row) in rows.iter().enumerate() {
            normalise_row(hidden.row(row), norm, scratch.row_mut(output));
        }
        let product = Product { input: scratch.first(rows.len()), matrix: head, bias: None };
        product.write(&mut self.team, self.instructions, logits);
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
