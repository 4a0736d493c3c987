//! Keeps a rank's pool of experts as the placement wants it, both when an epoch begins and while steps run.

mod holding;
mod preparation;
mod slots;
mod usage;

use std::sync::Arc;
use std::time::{Duration, Instant};

use flotilla_kernels::Backend;
use flotilla_models::{Architecture, ExpertParameters, Shard};
use flotilla_proto::internal::PrepareExperts;

use crate::error::{Error, Result, require};
use crate::layers::ExpertPool;
use crate::loader::{ExpertSlice, Loader, Weights};
pub use holding::Holding;
use preparation::Preparation;
use slots::{ExpertId, Slots};
pub use usage::Usage;

/// How long new experts may keep a step waiting. One expert is loaded however long it takes.
const TURN_TIME: Duration = Duration::from_millis(2);

pub struct Keeper {
    slots: Slots,
    /// Where there are several expert ranks, and so experts may move.
    pub weights: Option<Arc<Weights>>,
    preparation: Option<Preparation>,
}

/// The back end with its pool, which a stage without experts lacks.
pub struct Store<'a, B: Backend> {
    pub backend: &'a mut B,
    pub pool: Option<&'a mut ExpertPool<B>>,
}

fn parameters(architecture: &Architecture, id: ExpertId) -> ExpertParameters {
    architecture.layers[id.layer].experts().expect("a holding's layer has experts").expert(id.expert)
}

impl Keeper {
    pub fn new(architecture: &Architecture, shard: &Shard, weights: &Weights) -> Self {
        let weights = (shard.rank.layout().expert_ranks() > 1).then(|| Arc::new(weights.unmapped()));
        Self { slots: Slots::new(architecture.expert_slots(shard)), weights, preparation: None }
    }

    /// Goes straight to a placement of all the shard's layers, while no step runs.
    pub fn arrange<B: Backend>(
        &mut self,
        mut store: Store<'_, B>,
        loader: &Loader<'_>,
        architecture: &Architecture,
        holdings: &[Holding],
    ) -> Result<()> {
        holdings.iter().for_each(|holding| self.slots.keep_only(holding));
        for id in self.slots.lacking(holdings) {
            store.load(&mut self.slots, id, &loader.expert(&parameters(architecture, id))?)?;
        }
        store.serve(&mut self.slots, holdings)
    }

    pub fn prepare(&mut self, architecture: &Architecture, shard: &Shard, order: &PrepareExperts) -> Result<()> {
        let number = order.number;
        require!(self.preparation.is_none(), "placement {number} came before the switch to the one before it");
        let weights = self.weights.clone();
        let weights = weights.ok_or_else(|| Error::Command("with one expert rank, experts cannot move".into()))?;
        let holdings = Holding::of_layers(architecture, shard, &order.layers)?;
        let (lacking, spare) = (self.slots.lacking(&holdings), self.slots.free());
        require!(lacking.len() <= spare, "placement {number} brings {} experts for {spare} slots", lacking.len());
        let lacking = lacking.into_iter().map(|id| (id, parameters(architecture, id))).collect();
        self.preparation = Some(Preparation::start(number, holdings, lacking, weights, shard.rank.expert_slice())?);
        Ok(())
    }

    pub fn is_preparing(&self) -> bool {
        self.preparation.as_ref().is_some_and(|preparation| !preparation.is_announced)
    }

    /// Loads a few of the experts that have been read. Returns the placement's number once, when it has them all.
    pub fn take_turn<B: Backend>(&mut self, mut store: Store<'_, B>) -> Result<Option<u64>> {
        let Some(preparation) = self.preparation.as_mut().filter(|it| !it.is_announced) else { return Ok(None) };
        let start = Instant::now();
        while let Some((id, expert)) = preparation.next_arrival()? {
            store.load(&mut self.slots, id, &expert)?;
            if start.elapsed() >= TURN_TIME {
                break;
            }
        }
        preparation.is_announced = preparation.awaited == 0;
        Ok(preparation.is_announced.then_some(preparation.number))
    }

    pub fn switch<B: Backend>(&mut self, mut store: Store<'_, B>, number: u64) -> Result<()> {
        let prepared = self.preparation.take_if(|it| it.number == number && it.is_announced);
        let prepared = prepared.ok_or_else(|| Error::Command(format!("placement {number} has not been prepared")))?;
        store.serve(&mut self.slots, &prepared.holdings)
    }

    /// What has been loaded stays, in case the next epoch wants it.
    pub fn end_epoch(&mut self) {
        self.preparation = None;
    }
}

impl<B: Backend> Store<'_, B> {
    fn load(&mut self, slots: &mut Slots, id: ExpertId, expert: &ExpertSlice<'_>) -> Result<()> {
        let pool = self.pool.as_mut().expect("a stage that is to hold an expert has a pool");
        slots.fill(id, |slot| Ok(expert.lend(|weights| self.backend.load_expert(&mut pool.slots, slot, weights))?))
    }

    /// From the next step on.
    fn serve(&mut self, slots: &mut Slots, holdings: &[Holding]) -> Result<()> {
        for holding in holdings {
            let router = self.pool.as_mut().and_then(|pool| pool.routers.get_mut(&holding.layer));
            self.backend.place_experts(router.expect("a holding's layer has a router"), &slots.held(holding))?;
            slots.keep_only(holding);
        }
        Ok(())
    }
}
