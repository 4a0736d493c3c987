//! A layer of experts, from the router's product to the weighted sum, with no trip to the host.

use std::rc::Rc;

use super::CudaBackend;
use super::device::Device;
use super::expert_products::{ExpertProducts, SPARE_ROWS};
use super::expert_routing::{Dispatch, OwnRows, Router, Summands, Tokens};
use super::nccl::Swap;
use super::packed::PackedExperts;
use super::product::{Product, Products};
use super::residual::Target;
use super::tensors::{Normed, Tensor};
use super::upload::Uploader;
use crate::{Exchange, ExpertShape, ExpertWeights, Result, Routing, Update};

/// While there are this many experts for each pair, few tokens share one, and sorting costs more than it saves.
const EXPERTS_AN_UNSORTED_PAIR: usize = 4;

/// Every rank's rows, end to end.
struct Exchanged {
    /// Their tokens, and later this rank's part of their sums.
    rows: Tensor,
    /// Each rank's part of the sums of this rank's rows.
    returned: Tensor,
}

enum Slots {
    Plain(Box<ExpertProducts>),
    Packed(Box<PackedExperts>),
}

pub struct Experts {
    pub(super) shape: ExpertShape,
    slots: Slots,
    dispatch: Dispatch,
    /// For each pair: its token, and later its result.
    pairs: Tensor,
    /// A shared expert's results. Between ranks, it first holds the tokens that are routed together.
    spare: Tensor,
    exchanged: Option<Exchanged>,
    /// Of the layer in progress, and how many ranks returned parts if it was exchanged.
    own: OwnRows,
    parts: Option<usize>,
    has_run: bool,
}

impl Experts {
    pub(super) fn new(device: &Rc<Device>, shape: ExpertShape, tokens: usize, hopper: bool) -> Result<Self> {
        let rows = |rows| Tensor::zeroed(device, device.dtype, rows, shape.hidden_size);
        let exchanged =
            || Ok(Exchanged { rows: rows(shape.sources * tokens)?, returned: rows(shape.sources * tokens)? });
        let pairs = tokens * shape.routing.chosen;
        Ok(Self {
            shape,
            dispatch: Dispatch::new(device, &shape, tokens)?,
            slots: if shape.packed {
                Slots::Packed(Box::new(PackedExperts::new(device, shape, pairs)?))
            } else {
                Slots::Plain(Box::new(ExpertProducts::new(device, &shape, pairs, hopper)?))
            },
            pairs: rows(pairs + SPARE_ROWS)?,
            spare: rows(tokens)?,
            exchanged: (shape.sources > 1).then(exchanged).transpose()?,
            own: OwnRows::default(),
            parts: None,
            has_run: false,
        })
    }

    pub(super) fn load(
        &mut self,
        Products { rowwise, packed, .. }: &mut Products,
        uploader: &mut Uploader,
        slot: usize,
        weights: ExpertWeights<'_>,
    ) -> Result<()> {
        match &mut self.slots {
            Slots::Plain(slots) => slots.load(slot, weights, |block, to, row| uploader.fill(rowwise, block, to, row)),
            Slots::Packed(slots) => slots.load(packed, (uploader, rowwise), slot, weights),
        }
    }

    /// The first step is a warm-up, and leaves nothing to load or allocate while serving.
    fn settle(&mut self, products: &Products) -> Result<()> {
        match &mut self.slots {
            _ if std::mem::replace(&mut self.has_run, true) => Ok(()),
            Slots::Plain(slots) => slots.load_kernels(),
            Slots::Packed(slots) => slots.settle(&products.packed),
        }
    }

    pub(super) fn run(&mut self, products: &mut Products, router: &Router, input: &Normed, own: OwnRows) -> Result<()> {
        self.settle(products)?;
        (self.own, self.parts) = (own, None);
        self.compute(
            products,
            router,
            Tokens { values: &input.values, normed: Some(input), rows: own.rows, first: 0, own },
        )
    }

    /// Only the device knows which tokens chose which rank's experts, and NCCL needs sizes on the host. So every row
    /// goes to every rank.
    pub(super) fn run_exchanged(
        &mut self,
        products: &mut Products,
        router: &Router,
        input: &Normed,
        own: OwnRows,
        Exchange { group, rows }: Exchange<'_, CudaBackend>,
    ) -> Result<()> {
        self.settle(products)?;
        let Some(Exchanged { rows: all, returned }) = &self.exchanged else {
            return self.run(products, router, input, own);
        };
        assert!(rows.len() == self.shape.sources && rows[group.rank] == own.rows);
        let start = |rank: usize| rows[..rank].iter().sum::<usize>();
        let rows_of = |rank: usize| start(rank)..start(rank + 1);
        let own = OwnRows { first: start(group.rank), ..own };
        (self.own, self.parts) = (own, Some(rows.len()));

        self.dispatch.copy_normalised(input, own, all)?;
        let others = (0..rows.len()).filter(|&rank| rank != group.rank);
        group.all_to_all(
            all,
            all,
            others.map(|rank| Swap { rank, sent: rows_of(group.rank), received: rows_of(rank) }),
        )?;
        // In pieces, so that the room for pairs need not grow with the ranks.
        let total = start(rows.len());
        for first in (0..total).step_by(self.spare.rows) {
            let rows = self.spare.rows.min(total - first);
            if first > 0 {
                self.spare.copy_rows(all, first..first + rows)?;
            }
            let values = if first > 0 { &self.spare } else { all };
            self.compute(products, router, Tokens { values, normed: None, rows, first, own })?;
            let summands = Summands { results: self.pairs.address(), parts: None, shared: None, old: false };
            self.dispatch.combine(summands, rows, all.row_address(first), None)?;
        }
        let swap = |rank| Swap { rank, sent: rows_of(rank), received: rank * own.rows..(rank + 1) * own.rows };
        group.all_to_all(all, returned, (0..rows.len()).map(swap))
    }

    /// Leaves each pair's result in `pairs`.
    fn compute(&self, products: &mut Products, router: &Router, tokens: Tokens<'_>) -> Result<()> {
        let (Routing { experts, chosen, .. }, Tokens { values, normed, rows, .. }) = (self.shape.routing, tokens);
        // Ranks that hold the same tokens must choose the same experts.
        let scores = Product { tokens: rows, input: values, normed, weight: &router.weight, bias: None, scale: 1.0 };
        products.reproducible(scores, &self.dispatch.logits)?;
        let sorted = (rows > 1 && rows * chosen * EXPERTS_AN_UNSORTED_PAIR > experts).then_some(&self.pairs);
        let mean_share = (rows * chosen) as f32 / experts as f32;
        let room =
            if sorted.is_some() { (mean_share * products.tuning.expert_tile_room).min(rows as f32) } else { 1.0 };
        let (input, packed, tuning) = (sorted.unwrap_or(values), &products.packed, &products.tuning.packed);
        match &self.slots {
            Slots::Plain(slots) => {
                slots.run(self.dispatch.route(router, tokens, slots.kernel_for(room), sorted)?, input, &self.pairs)
            }
            Slots::Packed(slots) => {
                let tiles = self.dispatch.route(router, tokens, slots.kernel_for(packed, tuning, room), sorted)?;
                slots.run(packed, tuning, (tiles, rows * chosen), input, &self.pairs)
            }
        }
    }

    pub(super) fn sum(&self, products: &mut Products, shared: Option<Product<'_>>, target: Target<'_>) -> Result<()> {
        assert!(target.out.width == self.shape.hidden_size && self.own.rows <= target.out.rows);
        shared.into_iter().try_for_each(|product| products.plain(product, &self.spare))?;
        let returned = self.exchanged.as_ref().filter(|_| self.parts.is_some());
        let summands = Summands {
            results: returned.map_or(&self.pairs, |exchanged| &exchanged.returned).address(),
            parts: self.parts,
            shared: shared.map(|_| (self.spare.address(), self.own.first)),
            old: target.update == Update::Add,
        };
        self.dispatch.combine(summands, self.own.rows, target.out.address(), target.next)
    }
}
