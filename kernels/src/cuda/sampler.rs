//! Describes outputs to `sample.cu`, launches it, and reads what it chose.

use std::ops::Range;
use std::rc::Rc;

use bytemuck::{Pod, Zeroable};

use super::catalog;
use super::device::Device;
use super::kernel::{Launch, Module};
use super::masks::Masks;
use super::memory::{Address, DeviceBuffer};
use super::staging::{Staging, Writer};
use super::tensors::Tensor;
use crate::{Capacity, Choice, Dtype, Filters, MAX_DRAFTS, Output, Result, Sampled, Slot};

const NONE: u32 = u32::MAX;
const GENERAL: u32 = 1;
const PENALISED: u32 = 2;
const TENTATIVE: u32 = 4;
/// Keeps `score / temperature` finite.
const LOWEST_TEMPERATURE: f32 = 1e-20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Row {
    noise_key: u64,
    flags: u32,
    forced: u32,
    slot: u32,
    vocabulary: u32,
    top_k: u32,
    inverse_temperature: f32,
    min_p_gap: f32,
    top_p: f32,
    repetition: f32,
    presence: f32,
    frequency: f32,
    first_adjustment: u32,
    adjustments: u16,
    uncounted: u16,
    top_logprobs: u32,
    first_result: u32,
    mask: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct TokenValue {
    token: u32,
    value: f32,
}

#[repr(C)]
struct Arguments {
    logits: Address,
    scores: Address,
    rows: Address,
    adjustments: Address,
    masks: Address,
    results: Address,
    last_chosen: Address,
    counts: Address,
    winners: Address,
    arrivals: Address,
    width: u32,
    stride: u32,
}

/// The entries of the results that hold one output's choice and alternatives.
pub type ResultPlace = Range<usize>;

pub struct Sampler {
    module: Module,
    multiprocessors: usize,
    scores: Tensor,
    counts: DeviceBuffer,
    history: DeviceBuffer,
    winners: DeviceBuffer,
    arrivals: DeviceBuffer,
    rows: Vec<Row>,
    adjustments: Vec<TokenValue>,
    /// Where the last two lie on the device.
    staged: [Address; 2],
    masks: Masks,
    /// For the rows of a step with masks, which change after they have been staged.
    masked_rows: DeviceBuffer,
}

impl Sampler {
    pub fn new(device: &Rc<Device>, capacity: &Capacity, lanes: usize) -> Result<Self> {
        let module = Module::new(device, catalog::sample());
        let scores = Tensor::zeroed(device, Dtype::F32, capacity.sequences, capacity.vocabulary)?;
        Ok(Self {
            module,
            multiprocessors: device.multiprocessors,
            counts: DeviceBuffer::zeroed(device, capacity.sequences * scores.row_bytes())?,
            scores,
            history: DeviceBuffer::zeroed(device, capacity.context * size_of::<u32>())?,
            winners: DeviceBuffer::zeroed(device, capacity.sequences * size_of::<u64>())?,
            arrivals: DeviceBuffer::zeroed(device, capacity.sequences * size_of::<u32>())?,
            rows: Vec::new(),
            adjustments: Vec::new(),
            staged: [0; 2],
            masks: Masks::new(device, capacity, lanes)?,
            masked_rows: DeviceBuffer::zeroed(device, capacity.sequences * size_of::<Row>())?,
        })
    }

    pub fn metadata_bytes(capacity: &Capacity) -> usize {
        capacity.tokens * size_of::<Row>()
            + capacity.sequences * (Output::MAX_ADJUSTMENTS + MAX_DRAFTS) * size_of::<TokenValue>()
    }

    pub fn result_bytes(capacity: &Capacity) -> usize {
        let outputs = if capacity.vocabulary == 0 { 1 } else { capacity.tokens };
        outputs * (1 + Output::MAX_TOP_LOGPROBS) * size_of::<TokenValue>()
    }

    pub fn stage(
        &mut self,
        outputs: &[Output<'_>],
        writer: &mut Writer<'_>,
        places: &mut Vec<ResultPlace>,
    ) -> Result<()> {
        self.rows.clear();
        self.adjustments.clear();
        self.masks.begin();
        for output in outputs {
            let first = places.last().map_or(0, |place| place.end);
            let alternatives = output.logprobs.map(|count| count.min(Output::MAX_TOP_LOGPROBS));
            places.push(first..first + 1 + alternatives.unwrap_or(0));
            assert!(output.slot.is_none_or(|slot| (slot.0 as usize) < self.scores.rows));
            let mut row = Row {
                flags: if alternatives.is_some() { GENERAL } else { 0 },
                slot: output.slot.map_or(NONE, |slot| slot.0),
                top_logprobs: alternatives.map_or(NONE, |count| count as u32),
                first_result: first as u32,
                mask: NONE,
                ..Row::zeroed()
            };
            self.describe(&output.choice, &mut row);
            if let Some(uncounted) = output.tentative {
                row.flags |= TENTATIVE;
                row.uncounted = uncounted.len() as u16;
                self.adjustments.extend(uncounted.iter().map(|&token| TokenValue { token, value: 0.0 }));
            }
            self.rows.push(row);
        }
        self.staged = [writer.array(&self.rows)?, writer.array(&self.adjustments)?];
        Ok(())
    }

    fn describe(&mut self, choice: &Choice<'_>, row: &mut Row) {
        match *choice {
            Choice::Forced(token) => {
                assert!((token as usize) < self.scores.width);
                row.forced = token;
                row.flags |= GENERAL;
            }
            Choice::Sample { vocabulary_size, biases, banned, penalties, temperature, filters, noise_key } => {
                row.forced = NONE;
                row.noise_key = noise_key;
                row.vocabulary = vocabulary_size.min(self.scores.width) as u32;
                row.first_adjustment = self.adjustments.len() as u32;
                row.adjustments = (biases.len() + banned.len()) as u16;
                let bans = banned.iter().map(|&token| (token, f32::NEG_INFINITY));
                self.adjustments
                    .extend(biases.iter().copied().chain(bans).map(|(token, value)| TokenValue { token, value }));
                if temperature > 0.0 {
                    let temperature = temperature.max(LOWEST_TEMPERATURE);
                    row.inverse_temperature = temperature.recip();
                    row.min_p_gap = (-temperature * filters.min_p.ln()).max(0.0);
                    row.top_k = if filters.top_k < row.vocabulary as usize { filters.top_k as u32 } else { 0 };
                    row.top_p = filters.top_p;
                }
                if let Some(penalties) = penalties.filter(|_| row.slot != NONE) {
                    (row.repetition, row.presence) = (penalties.repetition, penalties.presence);
                    row.frequency = penalties.frequency;
                    row.flags |= GENERAL | PENALISED;
                }
                if row.adjustments > 0 || (temperature > 0.0 && filters != Filters::NONE) {
                    row.flags |= GENERAL;
                }
            }
        }
    }

    pub fn allow(&mut self, staging: &Staging, output: usize, mask: &[u32]) -> Result<()> {
        self.rows[output].mask = self.masks.add(staging.lane(), mask)?;
        self.rows[output].flags |= GENERAL;
        Ok(())
    }

    pub fn sample(
        &mut self,
        staging: &Staging,
        logits: &Tensor,
        outputs: Range<usize>,
        last_chosen: Address,
    ) -> Result<()> {
        assert!(logits.width == self.scores.width && outputs.len() <= self.scores.rows);
        let masks = self.masks.send(staging.lane())?;
        let rows = match masks {
            Some(_) => self.masked_rows.write(0, &self.rows[outputs.clone()]).map(|()| self.masked_rows.address)?,
            None => self.staged[0] + (outputs.start * size_of::<Row>()) as u64,
        };
        let arguments = Arguments {
            logits: logits.address(),
            scores: self.scores.address(),
            rows,
            adjustments: self.staged[1],
            masks: masks.unwrap_or(0),
            results: staging.results(),
            last_chosen,
            counts: self.counts.address,
            winners: self.winners.address,
            arrivals: self.arrivals.address,
            width: logits.width as u32,
            stride: logits.stride as u32,
        };
        let rows = &self.rows[outputs];
        let general = rows.iter().filter(|row| row.flags & GENERAL != 0).count();
        if general < rows.len() {
            let blocks_a_row = (16 * self.multiprocessors).div_ceil(rows.len()).min(logits.width.div_ceil(2048));
            // SAFETY: the layout is `Arguments`, and `stage` checked each row.
            unsafe {
                self.module.launch(c"sample_plain", Launch::new([rows.len(), blocks_a_row, 1], 256), &arguments)
            }?;
        }
        if general > 0 {
            // SAFETY: as above.
            unsafe { self.module.launch(c"sample_general", Launch::new([rows.len(), 1, 1], 1024), &arguments) }?;
        }
        Ok(())
    }

    pub fn reset_counts(&self, slot: Slot, prompt: &[u32], generated: &[u32]) -> Result<()> {
        self.counts.clear(slot.0 as usize * self.scores.row_bytes(), self.scores.row_bytes())?;
        self.add_counts(slot, prompt, generated)
    }

    pub fn add_counts(&self, slot: Slot, prompt: &[u32], generated: &[u32]) -> Result<()> {
        #[repr(C)]
        struct CountArguments([Address; 2], [u32; 3]);
        assert!((slot.0 as usize) < self.scores.rows);
        let (offset, tokens) = (slot.0 as usize * self.scores.row_bytes(), [prompt, generated].concat());
        if tokens.is_empty() {
            return Ok(());
        }
        self.history.write(0, &tokens)?;
        let arguments = CountArguments(
            [self.counts.address + offset as u64, self.history.address],
            [prompt.len(), tokens.len(), self.scores.width].map(|size| size as u32),
        );
        // SAFETY: the layout is `CountArguments`, and both ranges were checked above.
        unsafe { self.module.launch(c"count_tokens", Launch::new([tokens.len().div_ceil(256), 1, 1], 256), &arguments) }
    }
}

pub fn read_results(results: &[u8], places: &[ResultPlace]) -> Vec<Sampled> {
    let results: &[TokenValue] = bytemuck::cast_slice(results);
    let read = |place: &ResultPlace| {
        let (chosen, alternatives) = (results[place.start], &results[place.start + 1..place.end]);
        let top = alternatives.iter().filter(|entry| entry.token != NONE).map(|entry| (entry.token, entry.value));
        Sampled { token: chosen.token, logprob: chosen.value, top: top.collect() }
    };
    places.iter().map(read).collect()
}
