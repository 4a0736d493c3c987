//! The best shape for a replica among the workers of one family, and which of them take it.

use std::{borrow::Cow, cell::OnceCell, cmp::Reverse};

use super::{
    Layout,
    costs::Costs,
    fleet::Seat,
    place::{Placer, Prefer, Site, Tensor},
    stages::{self, Stage, highest},
    width::Width,
};

/// Workers of one family, in each of the ways that they may form stages.
pub struct Choices<'a> {
    hosted: Candidates<'a>,
    /// For stages that span hosts, by the width of their attention groups, which do not.
    spanning: Vec<(u32, OnceCell<Candidates<'a>>)>,
}

impl<'a> Choices<'a> {
    pub fn new(placer: &'a Placer<'a>, seats: &'a [Seat], tensor: Tensor) -> Self {
        let spanning = placer.demand.attention_group_widths.iter().map(|&tp| (tp, OnceCell::new())).collect();
        Self { hosted: Candidates::new(placer, Cow::Borrowed(seats), tensor), spanning }
    }

    /// A stage spans hosts only where that takes fewer workers.
    fn shape(&self, tokens: u64) -> Option<(&Candidates<'a>, Shape<'a>)> {
        let Placer { demand, .. } = self.hosted.placer;
        // Unless any fit will do, a model that outgrows a host takes whole hosts, so that its pipeline is short.
        let host = if demand.has_experts() && tokens > demand.least_tokens { self.hosted.widest_host } else { 1 };
        let within_hosts = self.hosted.shape(tokens, host, None, None).map(|shape| (&self.hosted, shape));
        if within_hosts.as_ref().is_some_and(|(_, shape)| shape.pp == 1) {
            return within_hosts;
        }
        self.spanning.iter().fold(within_hosts, |best, (tp, candidates)| {
            let candidates = candidates.get_or_init(|| self.hosted.spanning(*tp));
            let shape = candidates.shape(tokens, host, Some(*tp), best.as_ref().map(|(_, shape)| shape.size));
            best.into_iter().chain(shape.map(|shape| (candidates, shape))).min_by_key(|(_, shape)| shape.rank())
        })
    }

    pub fn holds(&self, tokens: u64) -> bool {
        self.shape(tokens).is_some()
    }

    pub fn site(&self, tokens: u64) -> Option<Site> {
        self.shape(tokens).map(|(candidates, shape)| candidates.site(shape, tokens))
    }
}

/// A host's workers form groups in order, so a group is known by its last member, which is also its smallest.
struct Candidates<'a> {
    placer: &'a Placer<'a>,
    seats: Cow<'a, [Seat]>,
    widest_host: usize,
    /// For each seat: how many of its host's seats there are up to it, and the index of the one before it.
    links: Vec<(u32, usize)>,
}

struct Shape<'a> {
    width: &'a Width,
    pp: usize,
    /// The workers that it counts as taking.
    size: usize,
    spans_hosts: bool,
    costs: Costs<'a>,
}

impl<'a> Candidates<'a> {
    fn new(placer: &'a Placer<'a>, seats: Cow<'a, [Seat]>, tensor: Tensor) -> Self {
        let mut latest = vec![(0, 0); placer.fleet.hosts];
        let mut links = Vec::with_capacity(seats.len());
        for (index, &seat) in seats.iter().enumerate() {
            let host = if tensor == Tensor::WithinHost { placer.fleet[seat].host_number } else { 0 };
            let (count, previous) = latest[host];
            links.push((count + 1, previous));
            latest[host] = (count + 1, index);
        }
        let widest_host = latest.iter().map(|&(count, _)| count as usize).fold(1, usize::max);
        Self { placer, seats, widest_host, links }
    }

    /// Its groups of `tp` workers, end to end as if on one host.
    fn spanning(&self, tp: u32) -> Self {
        let mut seats = Vec::new();
        self.groups(tp as usize).for_each(|group| self.append(group, tp as usize, &mut seats));
        Self::new(self.placer, Cow::Owned(seats), Tensor::MayCrossHosts)
    }

    fn append(&self, group: usize, width: usize, seats: &mut Vec<Seat>) {
        let first = seats.len();
        seats.extend(self.members(group, width));
        seats[first..].reverse();
    }

    /// The largest first.
    fn groups(&self, width: usize) -> impl Iterator<Item = usize> {
        let (links, tp, mut next) = (self.links.as_slice(), width as u32, 0);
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
    fn members(&self, group: usize, width: usize) -> impl Iterator<Item = Seat> {
        let indices = std::iter::successors(Some(group), |&index| Some(self.links[index].1));
        indices.take(width).map(|index| self.seats[index])
    }

    fn stage(&self, group: usize, costs: &Costs<'_>) -> Stage {
        let workers = self.members(group, costs.width.split.width()).map(|seat| &self.placer.fleet[seat]);
        workers.fold(Stage { budget: u64::MAX, speed: f32::MAX }, |stage, worker| Stage {
            budget: stage.budget.min(costs.budget(worker)),
            speed: stage.speed.min(worker.speed),
        })
    }

    /// With `spanning_tp`, only of several attention groups that are so wide. It takes at most `limit` workers.
    fn shape(&self, tokens: u64, host: usize, spanning_tp: Option<u32>, limit: Option<usize>) -> Option<Shape<'a>> {
        let demand = self.placer.demand;
        let suits = |it: &&Width| spanning_tp.is_none_or(|tp| tp == it.split.tp && it.split.attention_groups > 1);
        let mut best: Option<Shape<'a>> = None;
        for width in demand.allowed_widths().filter(suits) {
            let ranks = width.split.width();
            let most_stages = best.as_ref().map(|best| best.size).or(limit).unwrap_or(self.seats.len()) / ranks;
            if most_stages == 0 || ranks > self.widest_host {
                break;
            }
            let costs = demand.costs(width, self.placer.fleet[self.seats[0]].hardware);
            let mut stages = Vec::new();
            let holds = |group| {
                stages.push(self.stage(group, &costs));
                demand.pp.is_none_or(|pp| pp as usize == stages.len())
                    && stages::hold(&costs, &arranged(&stages, &stages), tokens)
            };
            let found = self.groups(ranks).take(most_stages.min(demand.layers)).position(holds);
            let shape = found.map(|last| {
                let workers = ranks * (last + 1);
                let size = if workers > host { workers.next_multiple_of(host) } else { workers };
                Shape { width, pp: last + 1, size, spans_hosts: spanning_tp.is_some(), costs }
            });
            best = best.into_iter().chain(shape).min_by_key(Shape::rank);
        }
        best
    }

    fn site(&self, Shape { width, pp, costs, .. }: Shape<'_>, tokens: u64) -> Site {
        let groups: Vec<_> = self.groups(width.split.width()).collect();
        let Placer { demand, fleet, prefer, .. } = *self.placer;
        let window = |start: usize| &groups[start..start + pp];
        let stages = |start| window(start).iter().map(|&group| self.stage(group, &costs)).collect::<Vec<_>>();
        let holds = |start| {
            let stages = stages(start);
            stages::hold(&costs, &arranged(&stages, &stages), tokens)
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
            self.append(group, width.split.width(), &mut seats);
        }
        let stages = stages::divide(demand, &costs, &arranged(&stages, &stages), tokens);
        Site { layout: Layout { split: width.split, stages }, seats }
    }
}

impl Shape<'_> {
    /// The smallest; then within hosts; then one that divides evenly; then the widest, because that shortens a step.
    fn rank(&self) -> impl Ord + use<> {
        let Width { split, is_uneven, drawbacks, .. } = *self.width;
        (self.size, self.spans_hosts, is_uneven, Reverse(split.width()), drawbacks)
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
