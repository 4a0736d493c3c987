//! Chooses the layout and the workers of one replica.

use std::{borrow::Cow, cmp::Reverse, ops::RangeInclusive};

use super::{
    Demand, Layout,
    demand::{Costs, Width},
    fleet::{Fleet, Seat},
    stages::{self, Stage, highest},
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
    /// Only where `--tp` is given and nothing else works.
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
                let candidates = Candidates::new(self, seats, tensor);
                candidates.site(wanted).or_else(|| {
                    candidates.shape(least).filter(|_| least < wanted)?;
                    candidates.site(highest(least, wanted, |tokens| candidates.shape(tokens).is_some()))
                })
            })
        };
        let may_cross = self.tensor == Tensor::MayCrossHosts && self.demand.tp.is_some_and(|tp| tp > 1);
        attempt(Tensor::WithinHost).or_else(|| may_cross.then(|| attempt(Tensor::MayCrossHosts))?)
    }

    /// As roomy as it can be, however tight that is.
    pub fn place_any(&self, seats: &[Seat]) -> Option<Site> {
        self.place(seats, self.demand.least_tokens..=self.demand.roomy_tokens)
    }

    /// The tokens of KV that its tightest rank has room for, up to the number that makes it roomy.
    pub fn room(&self, layout: &Layout, seats: &[Seat]) -> u64 {
        let tokens = |(rank, &seat)| self.demand.kv_tokens(layout, rank / layout.tp as usize, &self.fleet[seat]);
        seats.iter().enumerate().map(tokens).fold(self.demand.roomy_tokens, u64::min)
    }
}

/// Workers of one family. A host's workers form tensor groups in order, so a group is known by its last member,
/// which is also its smallest.
struct Candidates<'a> {
    placer: &'a Placer<'a>,
    seats: &'a [Seat],
    /// For each seat: how many of its host's seats there are up to it, and the index of the one before it.
    links: Vec<(u32, usize)>,
}

struct Shape<'a> {
    width: &'a Width,
    pp: usize,
    costs: Costs,
}

impl<'a> Candidates<'a> {
    fn new(placer: &'a Placer<'a>, seats: &'a [Seat], tensor: Tensor) -> Self {
        let mut latest = vec![(0, 0); placer.fleet.hosts];
        let mut links = Vec::with_capacity(seats.len());
        for (index, &seat) in seats.iter().enumerate() {
            let host = if tensor == Tensor::WithinHost { placer.fleet[seat].host_number } else { 0 };
            let (count, previous) = latest[host];
            links.push((count + 1, previous));
            latest[host] = (count + 1, index);
        }
        Self { placer, seats, links }
    }

    /// The largest first.
    fn groups(&self, width: &Width) -> impl Iterator<Item = usize> {
        let (links, tp, mut next) = (self.links.as_slice(), width.tp, 0);
        std::iter::from_fn(move || {
            while next < links.len() {
                next += 1;
                if links[next - 1].0 % tp == 0 {
                    return Some(next - 1);
                }
            }
            None
        })
    }

    /// From the last to the first.
    fn members(&self, group: usize, width: &Width) -> impl Iterator<Item = Seat> {
        let indices = std::iter::successors(Some(group), |&index| Some(self.links[index].1));
        indices.take(width.tp as usize).map(|index| self.seats[index])
    }

    fn stage(&self, group: usize, width: &Width, costs: &Costs) -> Stage {
        let workers = self.members(group, width).map(|seat| &self.placer.fleet[seat]);
        workers.fold(Stage { budget: u64::MAX, speed: f32::MAX }, |stage, worker| Stage {
            budget: stage.budget.min(costs.budget(worker)),
            speed: stage.speed.min(worker.speed),
        })
    }

    /// The smallest; then one whose heads divide evenly; then the widest, because tensor ranks shorten a step.
    fn shape(&self, tokens: u64) -> Option<Shape<'a>> {
        let demand = self.placer.demand;
        let rank = |shape: &Shape<'_>| (shape.size(), shape.width.is_uneven, Reverse(shape.width.tp));
        let mut best: Option<Shape<'a>> = None;
        for width in demand.allowed_widths() {
            let most_stages = best.as_ref().map_or(self.seats.len(), Shape::size) / width.tp as usize;
            if most_stages == 0 {
                break;
            }
            let costs = demand.costs(width, self.placer.fleet[self.seats[0]].hardware);
            let mut stages = Vec::new();
            let holds = |group| {
                stages.push(self.stage(group, width, &costs));
                demand.pp.is_none_or(|pp| pp as usize == stages.len())
                    && stages::hold(demand, &costs, &arranged(&stages, &stages), tokens)
            };
            let found = self.groups(width).take(most_stages.min(demand.layers)).position(holds);
            let shape = found.map(|last| Shape { width, pp: last + 1, costs });
            best = best.into_iter().chain(shape).min_by_key(rank);
        }
        best
    }

    fn site(&self, tokens: u64) -> Option<Site> {
        let Shape { width, pp, costs } = self.shape(tokens)?;
        let groups: Vec<_> = self.groups(width).collect();
        let Placer { demand, fleet, prefer, .. } = *self.placer;
        let window = |start: usize| &groups[start..start + pp];
        let stages = |start| window(start).iter().map(|&group| self.stage(group, width, &costs)).collect::<Vec<_>>();
        let holds = |start| {
            let stages = stages(start);
            stages::hold(demand, &costs, &arranged(&stages, &stages), tokens)
        };

        // Of equal workers the first are taken, so that a host is used up before the next is begun.
        let smallest = highest(0, (groups.len() - pp) as u64, |start| holds(start as usize)) as usize;
        let worker = |group: usize| &fleet[self.seats[group]];
        let kind = |group: usize| (worker(group).memory, worker(group).memory_cap, worker(group).speed);
        let chosen = match prefer {
            Prefer::Smallest => smallest,
            Prefer::Fastest => {
                let speed = |start| window(start).iter().map(|&group| worker(group).speed).fold(f32::MAX, f32::min);
                (0..=smallest).max_by(|&one, &other| speed(one).total_cmp(&speed(other))).unwrap_or(0)
            }
        };
        let first_equal = groups[..chosen].partition_point(|&group| kind(group) != kind(groups[chosen + pp - 1]));
        let is_equal = |&start: &usize| kind(groups[start]) == kind(groups[chosen + pp - 1]);
        let start = [first_equal].into_iter().filter(is_equal).chain([chosen]).find(|&start| holds(start));
        let start = start.unwrap_or(smallest);

        let stages = stages(start);
        let mut seats = Vec::new();
        for group in arranged(window(start), &stages) {
            let first = seats.len();
            seats.extend(self.members(group, width));
            seats[first..].reverse();
        }
        let stages = stages::divide(demand, &costs, &arranged(&stages, &stages), tokens);
        Some(Site { layout: Layout { tp: width.tp, stages }, seats })
    }
}

impl Shape<'_> {
    fn size(&self) -> usize {
        self.width.tp as usize * self.pp
    }
}

/// Puts `items`, one for each of `stages` from the largest down, in the pipeline's order. The two largest go to its
/// ends, which hold the embedding and the head.
fn arranged<T: Clone>(items: &[T], stages: &[Stage]) -> Vec<T> {
    let mut items = items.to_vec();
    if stages.first().map(|stage| stage.budget) != stages.last().map(|stage| stage.budget) {
        items.rotate_left(1);
    }
    items
}
