//! Chooses the layout and the workers of one replica.

use std::{borrow::Cow, ops::RangeInclusive};

use super::{
    Demand, Layout,
    fleet::{Fleet, Seat},
    shapes::Choices,
    stages::highest,
};

#[derive(Clone)]
pub struct Site {
    pub layout: Layout,
    /// Stage by stage.
    pub seats: Vec<Seat>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Prefer {
    Fastest,
    /// Leaves large workers to models that need them.
    Smallest,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tensor {
    WithinHost,
    /// Only where the split is pinned and nothing else works.
    MayCrossHosts,
}

#[derive(Clone, Copy)]
pub struct Placer<'a> {
    pub fleet: &'a Fleet<'a>,
    pub demand: &'a Demand,
    pub prefer: Prefer,
    pub tensor: Tensor,
}

impl Placer<'_> {
    /// The fewest of `seats` (which are in order) that give KV for the most of `tokens` that any of them can.
    pub fn place(&self, seats: &[Seat], tokens: RangeInclusive<u64>) -> Option<Site> {
        let (mut seats, mut site) = (Cow::Borrowed(seats), self.place_unchecked(seats, tokens.clone())?);
        while let Some([earlier, later]) = self.fleet.apart_pair(&site.seats) {
            let without = |seat| {
                let others: Vec<_> = seats.iter().copied().filter(|&other| other != seat).collect();
                self.place_unchecked(&others, tokens.clone()).map(|site| (Cow::Owned(others), site))
            };
            // The one that fails with more peers is the likelier cause.
            let cuts = |seat| seats.iter().filter(|&&other| self.fleet.are_apart(seat, other)).count();
            let (worse, better) = if cuts(earlier) > cuts(later) { (earlier, later) } else { (later, earlier) };
            (seats, site) = without(worse).or_else(|| without(better))?;
        }
        Some(site)
    }

    fn place_unchecked(&self, seats: &[Seat], tokens: RangeInclusive<u64>) -> Option<Site> {
        let (least, wanted) = tokens.into_inner();
        let families = self.fleet.families(seats).filter(|seats| self.demand.runs_on(self.fleet[seats[0]].hardware));
        let attempt = |tensor| {
            families.clone().find_map(|seats| {
                let choices = Choices::new(self, seats, tensor);
                choices.site(wanted).or_else(|| {
                    (least < wanted && choices.holds(least)).then_some(())?;
                    choices.site(highest(least, wanted, |tokens| choices.holds(tokens)))
                })
            })
        };
        let may_cross = self.tensor == Tensor::MayCrossHosts && self.demand.split.is_some_and(|split| split.tp > 1);
        attempt(Tensor::WithinHost).or_else(|| may_cross.then(|| attempt(Tensor::MayCrossHosts))?)
    }

    /// As roomy as it can be, however tight that is.
    pub fn place_any(&self, seats: &[Seat]) -> Option<Site> {
        self.place(seats, self.demand.least_tokens..=self.demand.roomy_tokens)
    }

    /// The tokens of KV that its tightest rank has room for, up to the number that makes it roomy.
    pub fn room(&self, layout: &Layout, seats: &[Seat]) -> u64 {
        let tokens = |(rank, &seat)| self.demand.kv_tokens(layout, rank / layout.width(), &self.fleet[seat]);
        seats.iter().enumerate().map(tokens).fold(self.demand.roomy_tokens, u64::min)
    }
}
