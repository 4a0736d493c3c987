//! Takes a serving replica to the placement that is wanted, as many layers at a time as its spare slots allow.

use std::{ops::Range, time::Duration};

use flotilla_cluster::LayerExperts;
use flotilla_proto::internal::{PrepareExperts, SwitchExperts, command};

use super::{Desk, placement::arrivals, to_wire};

/// It lasts one epoch. Whatever it returns goes to every rank.
pub struct Mover<'a> {
    desk: &'a Desk,
    stages: &'a [Range<usize>],
    ranks: usize,
    rounds: u64,
    round: Option<Round>,
}

struct Round {
    layers: Vec<LayerExperts>,
    unprepared: Vec<usize>,
    waited: Duration,
}

#[derive(Debug, PartialEq, Eq)]
pub struct OutOfTurn;

impl<'a> Mover<'a> {
    pub fn new(desk: &'a Desk, stages: &'a [Range<usize>], ranks: usize) -> Self {
        Self { desk, stages, ranks, rounds: 0, round: None }
    }

    /// Asks for the next layers to be prepared, unless some are being.
    pub fn begin(&mut self) -> Option<command::Kind> {
        if self.round.is_some() {
            return None;
        }
        let layout = &self.desk.layout;
        let (mut spare, mut layers) = (vec![vec![layout.slots(); layout.ep as usize]; self.stages.len()], Vec::new());
        for (old, new) in self.desk.books().moves() {
            let stage = self.stages.iter().position(|layers| layers.contains(&new.layer)).unwrap_or(0);
            let left = spare[stage].iter().zip(arrivals(old, new)).map(|(spare, new)| spare.checked_sub(new));
            if let Some(left) = left.collect() {
                spare[stage] = left;
                layers.push(new.clone());
            }
        }
        layers.first()?;
        self.rounds += 1;
        let prepare = PrepareExperts { number: self.rounds, layers: layers.iter().map(to_wire).collect() };
        self.round = Some(Round { layers, unprepared: (0..self.ranks).collect(), waited: Duration::ZERO });
        Some(command::Kind::PrepareExperts(prepare))
    }

    /// The switch, once every rank has answered.
    pub fn prepared(&mut self, rank: usize, number: u64) -> Result<Option<command::Kind>, OutOfTurn> {
        let round = self.round.as_mut().filter(|_| number == self.rounds).ok_or(OutOfTurn)?;
        round.unprepared.retain(|&other| other != rank);
        let Some(round) = self.round.take_if(|round| round.unprepared.is_empty()) else { return Ok(None) };
        self.desk.switched(round.layers);
        Ok(Some(command::Kind::SwitchExperts(SwitchExperts { number })))
    }

    /// The ranks that have been preparing for longer than `deadline`, now that more time has passed.
    pub fn overdue(&mut self, passed: Duration, deadline: Duration) -> &[usize] {
        let Some(round) = &mut self.round else { return &[] };
        round.waited += passed;
        if round.waited > deadline { &round.unprepared } else { &[] }
    }
}
