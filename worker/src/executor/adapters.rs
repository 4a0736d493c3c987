//! Gets adapters into their slots, one projection at a time, between steps.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use flotilla_kernels::{AdapterShape, AdapterSlot, Sheets};
use flotilla_models::Checkpoint;
use flotilla_proto::internal::{AdapterLoaded, AdapterRoom, LoadAdapter, report};

use super::{Assignment, Executor, Rank, Reporter};
use crate::adapters::{Reading, Shelf, Sliced};
use crate::error::{Error, Result, require};
use crate::layers::Decoder;
use crate::loader::Loader;

/// How often an idle rank looks whether an adapter has been read.
const ARRIVAL_INTERVAL: Duration = Duration::from_millis(1);

/// Of a rank that has room for adapters.
pub struct Slots {
    pub count: usize,
    shelf: Arc<Shelf>,
    readings: Vec<(AdapterSlot, Reading)>,
    /// Each with the next projection to fill.
    fillings: VecDeque<(AdapterSlot, Arc<Sliced>, usize)>,
}

impl Slots {
    pub fn make<B: Sheets>(
        backend: &mut B,
        loader: &Loader<'_>,
        decoder: &mut Decoder<B>,
        assignment: &Assignment,
    ) -> Result<Option<Self>> {
        let Some(AdapterRoom { slots, rank }) = assignment.adapter_room() else { return Ok(None) };
        require!(slots > 0 && rank > 0, "{slots} slots for adapters of rank {rank} hold nothing");
        let (slots, rank, mut cuts) = (slots as usize, rank as usize, Vec::new());
        for (linear, first) in decoder.adaptable(&assignment.architecture.layers[assignment.shard.layers.clone()]) {
            let cut = loader.cut_of(&first.weight).expect("this loader loaded the decoder");
            let parts = cut.parts.iter().map(|(_, rows)| rows.len()).collect();
            linear.adapters =
                Some(backend.adapters(AdapterShape { slots, rank, columns: cut.columns.len(), parts })?);
            cuts.push(cut);
        }
        let (model, commit) = assignment.source();
        let shelf = Shelf::new(Checkpoint::open(&model, &commit)?.adapter_targets()?, cuts, rank);
        Ok(Some(Self { count: slots, shelf, readings: Vec::new(), fillings: VecDeque::new() }))
    }

    pub fn end_epoch(&mut self) {
        self.readings.clear();
        self.fillings.clear();
    }
}

impl<B: Sheets> Rank<B> {
    pub(super) fn load_adapter(&mut self, LoadAdapter { slot, adapter }: LoadAdapter) -> Result<()> {
        let slots = self.adapters.as_mut().filter(|slots| (slot as usize) < slots.count);
        let slots = slots.ok_or_else(|| Error::Command(format!("there is no adapter slot {slot}")))?;
        let reading = Arc::clone(&slots.shelf).start_reading(adapter.unwrap_or_default());
        let reading = reading.map_err(|error| Error::Setup(format!("cannot start to read an adapter: {error}")))?;
        slots.readings.push((AdapterSlot(slot), reading));
        Ok(())
    }
}

impl<B: Sheets> Executor<'_, B> {
    pub(super) fn tend_adapters(&mut self, reporter: &Reporter) -> Result<()> {
        let Some(Rank { adapters: Some(slots), decoder, backend, assignment, .. }) = &mut self.rank else {
            return Ok(());
        };
        let answer = |AdapterSlot(slot), failure| {
            reporter.send(report::Kind::AdapterLoaded(AdapterLoaded { slot, failure }));
        };
        for (slot, reading) in slots.readings.extract_if(.., |(_, reading)| reading.is_finished()) {
            match reading.join().unwrap_or_else(|_| Err("reading it panicked".into())) {
                Ok(sliced) => slots.fillings.push_back((slot, sliced, 0)),
                Err(cause) => {
                    tracing::warn!("cannot load an adapter: {cause}");
                    answer(slot, cause);
                }
            }
        }

        let Some((slot, sliced, next)) = slots.fillings.pop_front() else { return Ok(()) };
        let Some(updates) = sliced.updates(next) else {
            answer(slot, String::new());
            return Ok(());
        };
        let layers = &assignment.architecture.layers[assignment.shard.layers.clone()];
        let (linear, _) = decoder.adaptable(layers).swap_remove(next);
        backend.load_adapter(linear.adapters.as_mut().expect("it was given room"), slot, &updates)?;
        slots.fillings.push_front((slot, sliced, next + 1));
        Ok(())
    }

    /// How long an idle rank may wait for an order before its adapters need it; None for ever.
    pub(super) fn leisure_from_adapters(&self) -> Option<Duration> {
        let Slots { readings, fillings, .. } = self.rank.as_ref()?.adapters.as_ref()?;
        if fillings.is_empty() { (!readings.is_empty()).then_some(ARRIVAL_INTERVAL) } else { Some(Duration::ZERO) }
    }
}
