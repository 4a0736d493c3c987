//! Runs the experts that a rank holds. Tokens are grouped by expert, so a step reads each expert's weights once, and
//! the products of all experts share the threads together.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::CpuBackend;
use super::buffer::Rows;
use super::elementwise::{ELEMENT_WORK, add, gate_rows, sigmoid};
use super::exchange::Meeting;
use super::matrix::Matrix;
use super::product::{Product, write_stacked};
use super::routing::{self, Pick, Router};
use super::simd::InstructionSet;
use super::step::Step;
use super::team::Team;
use crate::{Dtype, Error, Exchange, ExpertShape, ExpertWeights, Gate, HeldExpert, Result};

struct Expert {
    gate_and_up: Matrix,
    down: Matrix,
}

pub struct Experts {
    shape: ExpertShape,
    slots: Vec<Option<Expert>>,
    /// For this rank's own tokens.
    logits: Rows,
    /// Each source's token rows, which become their weighted sums. This rank's own end up first.
    tokens: Rows,
    /// A row for each [`Visit`]: the expert's input, and later its output.
    visiting: Rows,
    gate_and_up: Rows,
    gated: Rows,
}

/// A token's use of an expert that this rank serves.
struct Visit {
    slot: usize,
    /// Its place among the picks of all rows.
    pick: usize,
}

impl Experts {
    pub(super) fn new(shape: ExpertShape, tokens: usize) -> Result<Self> {
        let ExpertShape { hidden_size, intermediate_size, slots, sources, routing, .. } = shape;
        routing::check(&routing)?;
        let visits = tokens * sources * routing.chosen;
        Ok(Self {
            shape,
            slots: (0..slots).map(|_| None).collect(),
            logits: Rows::new(tokens, routing.experts + usize::from(routing.shared_gate))?,
            tokens: Rows::new(tokens * sources, hidden_size)?,
            visiting: Rows::new(visits, hidden_size)?,
            gate_and_up: Rows::new(visits, 2 * intermediate_size)?,
            gated: Rows::new(visits, intermediate_size)?,
        })
    }

    pub(super) fn load(
        &mut self,
        team: &mut Team,
        dtype: Option<Dtype>,
        slot: usize,
        ExpertWeights { gate, up, down }: ExpertWeights<'_>,
    ) -> Result<()> {
        let ExpertShape { hidden_size, intermediate_size, slots, .. } = self.shape;
        let rows = [gate.rows(), up.rows(), down.rows()];
        if slot >= slots || rows != [intermediate_size, intermediate_size, hidden_size] {
            return Err(Error::Unsupported(format!(
                "an expert of {rows:?} rows has no slot {slot} in {:?}",
                self.shape
            )));
        }
        self.slots[slot] = None;
        self.slots[slot] = Some(Expert {
            gate_and_up: Matrix::new(team, dtype, hidden_size, &[gate, up])?,
            down: Matrix::new(team, dtype, intermediate_size, &[down])?,
        });
        Ok(())
    }

    pub(super) fn router(&self, weight: Matrix, bias: Option<&[f32]>) -> Result<Router> {
        Router::new(&self.shape.routing, weight, bias)
    }

    pub(super) fn run(
        &mut self,
        team: &mut Team,
        instructions: InstructionSet,
        step: &Step,
        router: &mut Router,
        input: &Rows,
        exchange: Option<Exchange<'_, CpuBackend>>,
    ) -> Result<()> {
        let (hidden_size, chosen) = (self.shape.hidden_size, self.shape.routing.chosen);
        let mut meeting = Meeting::new(exchange, step.rows(), self.shape.sources, self.tokens.rows())?;
        let own = meeting.own_rows();
        let scaled = |rows: &Range<usize>, width: usize| rows.start * width..rows.end * width;

        let mut picks = vec![Pick::NONE; meeting.all_rows() * chosen];
        let own_picks = &mut picks[scaled(&own, chosen)][..step.unpadded_rows() * chosen];
        self.route(team, instructions, router, input.first(own.len()), own_picks);
        let tokens = self.tokens.first_mut(meeting.all_rows());
        tokens[scaled(&own, hidden_size)].copy_from_slice(input.first(own.len()));
        meeting.share(tokens, hidden_size)?;
        meeting.share(cast_slice_mut(&mut picks), 2 * chosen)?;

        let served = |(at, &pick): (usize, &Pick)| Some(Visit { slot: router.slot(at / chosen, pick)?, pick: at });
        let mut visits: Vec<Visit> = picks.iter().enumerate().filter_map(served).collect();
        visits.sort_by_key(|visit| visit.slot);
        router.counts.used += self.compute(team, instructions, &visits, &picks)? as u64;
        router.counts.steps += 1;
        self.combine(team, &visits, &picks);

        let sums = self.tokens.first_mut(meeting.all_rows());
        meeting.return_sums(sums, hidden_size)?;
        sums.copy_within(scaled(&own, hidden_size), 0);
        Ok(())
    }

    /// `picks` leaves out the rows of padding.
    fn route(
        &mut self,
        team: &mut Team,
        instructions: InstructionSet,
        router: &mut Router,
        input: &[f32],
        picks: &mut [Pick],
    ) {
        let (routing, width) = (&self.shape.routing, self.logits.width);
        Product::plain(input, &router.weight).write(team, instructions, &mut self.logits);
        let work = picks.len() / routing.chosen * width * 4 * ELEMENT_WORK;
        let rows = self.logits.values.chunks_mut(width).zip(picks.chunks_mut(routing.chosen));
        team.for_each(work, rows, |(logits, picks)| {
            routing::pick(routing, &router.bias, &mut logits[..routing.experts], picks);
        });
        picks.iter().for_each(|pick| router.counts.tokens[pick.expert as usize] += 1);
    }

    /// Leaves each visit's output in `visiting`, and returns how many experts ran.
    fn compute(
        &mut self,
        team: &mut Team,
        instructions: InstructionSet,
        visits: &[Visit],
        picks: &[Pick],
    ) -> Result<usize> {
        let ExpertShape { hidden_size, routing, .. } = self.shape;
        let mut crowds = Vec::new();
        for crowd in visits.chunk_by(|one, other| one.slot == other.slot) {
            let (slot, start) = (crowd[0].slot, crowds.last().map_or(0, |(_, rows): &(_, Range<usize>)| rows.end));
            let expert = self.slots.get(slot).and_then(Option::as_ref);
            let expert = expert.ok_or_else(|| Error::Unsupported(format!("slot {slot} holds no expert")))?;
            crowds.push((expert, start..start + crowd.len()));
        }

        let inputs = self.visiting.values.chunks_mut(hidden_size).zip(visits);
        team.for_each(visits.len() * hidden_size * ELEMENT_WORK, inputs, |(input, visit)| {
            let weight = if routing.weigh_input { picks[visit.pick].weight } else { 1.0 };
            let token = self.tokens.row(visit.pick / routing.chosen);
            input.iter_mut().zip(token).for_each(|(input, value)| *input = weight * value);
        });
        let multiply = |team: &mut Team, input: &Rows, matrix: fn(&Expert) -> &Matrix, out: &mut Rows| {
            let products = crowds.iter().map(|(expert, rows)| Product::plain(input.range(rows), matrix(expert)));
            write_stacked(&products.collect::<Vec<_>>(), team, instructions, out);
        };
        multiply(team, &self.visiting, |expert| &expert.gate_and_up, &mut self.gate_and_up);
        gate_rows(team, instructions, Gate::Silu, visits.len(), &self.gate_and_up, &mut self.gated);
        multiply(team, &self.gated, |expert| &expert.down, &mut self.visiting);
        Ok(crowds.len())
    }

    /// Sums in the order of a token's picks, so that the result does not depend on slots or on other tokens.
    fn combine(&mut self, team: &mut Team, visits: &[Visit], picks: &[Pick]) {
        let ExpertShape { hidden_size, routing, .. } = self.shape;
        let mut outputs = vec![None; picks.len()];
        for (row, visit) in visits.iter().enumerate() {
            let weight = if routing.weigh_input { 1.0 } else { picks[visit.pick].weight };
            outputs[visit.pick] = Some((self.visiting.row(row), weight));
        }
        let rows = self.tokens.values.chunks_mut(hidden_size).zip(outputs.chunks(routing.chosen));
        team.for_each(visits.len() * hidden_size * ELEMENT_WORK, rows, |(sums, outputs)| {
            sums.fill(0.0);
            for &(output, weight) in outputs.iter().flatten() {
                sums.iter_mut().zip(output).for_each(|(sum, value)| *sum += weight * value);
            }
        });
    }

    /// Gates the shared expert's output in `update`, and adds the routed experts' sums to it.
    pub(super) fn add_to(&self, update: &mut Rows, rows: usize) {
        let routing = &self.shape.routing;
        if routing.shared_gate {
            for row in 0..rows {
                let gate = sigmoid(self.logits.row(row)[routing.experts]);
                update.row_mut(row).iter_mut().for_each(|value| *value *= gate);
            }
        }
        add(update.first_mut(rows), self.tokens.first(rows));
    }
}

pub fn place(router: &mut Router, held: &[Option<HeldExpert>]) -> Result<()> {
    if held.len() != router.held.len() || held.iter().flatten().any(|held| held.copy >= held.copies) {
        return Err(Error::Unsupported(format!("{held:?} is not a placement of {} experts", router.held.len())));
    }
    router.held.copy_from_slice(held);
    Ok(())
}
