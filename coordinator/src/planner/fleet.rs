//! The workers in the one order in which the planner considers them.

use std::{
    cmp::Reverse,
    collections::HashMap,
    ops::{Deref, Index},
};

use super::Worker;

/// A position in the fleet. Within a family, an earlier worker has at least as much memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seat(usize);

pub struct Member<'a> {
    worker: &'a Worker,
    /// Shared by workers that may form a replica together: those of one pool, kind of hardware and build.
    pub family: usize,
    pub host_number: usize,
    /// Idle, but still named as a rank by a replica in trouble. Only another replica, which removes that one, may take it.
    pub is_stranded: bool,
}

pub struct Fleet<'a> {
    members: Vec<Member<'a>>,
    seats: HashMap<&'a str, Seat>,
    pub hosts: usize,
}

impl<'a> Fleet<'a> {
    pub fn new(workers: &'a [Worker]) -> Self {
        let family = |worker: &'a Worker| (&worker.pool, worker.hardware, &worker.build);
        let mut workers: Vec<_> = workers.iter().collect();
        workers.sort_by_cached_key(|&worker| {
            let memory = worker.memory.min(worker.memory_cap.unwrap_or(u64::MAX));
            // The bits of positive floats are in their order. By length first, worker-9 precedes worker-10.
            let speed = worker.speed.max(0.0).to_bits();
            let (host, id) = (&worker.host, &worker.id);
            (family(worker), Reverse(memory), Reverse(speed), host.len(), host, id.len(), id)
        });
        let (mut members, mut hosts) = (Vec::new(), HashMap::new());
        for (number, run) in workers.chunk_by(|one, other| family(one) == family(other)).enumerate() {
            for &worker in run {
                let next = hosts.len();
                let host_number = *hosts.entry(&worker.host).or_insert(next);
                members.push(Member { worker, family: number, host_number, is_stranded: false });
            }
        }
        let seats = workers.iter().enumerate().map(|(index, worker)| (worker.id.as_str(), Seat(index))).collect();
        Self { members, seats, hosts: hosts.len() }
    }

    pub fn strand(&mut self, seat: Seat) {
        self.members[seat.0].is_stranded = true;
    }

    pub fn seats(&self) -> impl Iterator<Item = Seat> + use<> {
        (0..self.members.len()).map(Seat)
    }

    pub fn find(&self, id: &str) -> Option<Seat> {
        self.seats.get(id).copied()
    }

    /// Divides `seats`, which are in order.
    pub fn families<'s>(&self, mut seats: &'s [Seat]) -> impl Iterator<Item = &'s [Seat]> + Clone {
        std::iter::from_fn(move || {
            let family = self[*seats.first()?].family;
            seats.split_off(..seats.partition_point(|&seat| self[seat].family == family))
        })
    }

    pub fn are_apart(&self, one: Seat, other: Seat) -> bool {
        self[one].apart_from.contains(&self[other].id) || self[other].apart_from.contains(&self[one].id)
    }

    /// Two of these workers that cannot reach each other, the earlier first.
    pub fn apart_pair(&self, seats: &[Seat]) -> Option<[Seat; 2]> {
        seats.iter().enumerate().filter(|&(_, &seat)| !self[seat].apart_from.is_empty()).find_map(|(index, &seat)| {
            let other = seats.iter().position(|&other| other != seat && self.are_apart(seat, other))?;
            Some([seats[index.min(other)], seats[index.max(other)]])
        })
    }

    pub fn ids(&self, seats: &[Seat]) -> Vec<String> {
        seats.iter().map(|&seat| self[seat].id.clone()).collect()
    }
}

impl<'a> Index<Seat> for Fleet<'a> {
    type Output = Member<'a>;

    fn index(&self, seat: Seat) -> &Member<'a> {
        &self.members[seat.0]
    }
}

impl Deref for Member<'_> {
    type Target = Worker;

    fn deref(&self) -> &Worker {
        self.worker
    }
}

/// All of these seats, in order.
pub fn union(parts: &[&[Seat]]) -> Vec<Seat> {
    let mut seats = parts.concat();
    seats.sort();
    seats
}

/// Takes `taken` out of `seats`, which are in order.
pub fn remove(seats: &mut Vec<Seat>, taken: &[Seat]) {
    for seat in taken {
        if let Ok(index) = seats.binary_search(seat) {
            seats.remove(index);
        }
    }
}
