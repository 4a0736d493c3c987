//! Token rows on their way to other ranks' experts and back.
//!
//! As in the other collectives, rank 0 hears from everyone before it answers anyone. No two ranks ever send to each
//! other at once, so a message may be larger than the sockets hold.

use std::ops::Range;

use super::CpuBackend;
use super::elementwise::add;
use super::group::Group;
use crate::{Error, Exchange, Result};

/// The rows of one step's ranks, end to end. A rank without an exchange meets only itself.
pub struct Meeting<'a> {
    group: Option<&'a mut Group>,
    rank: usize,
    rows: Vec<Range<usize>>,
}

impl<'a> Meeting<'a> {
    /// `room` is the most rows of all `sources` together.
    pub fn new(exchange: Option<Exchange<'a, CpuBackend>>, own: usize, sources: usize, room: usize) -> Result<Self> {
        let (group, counts) = exchange.map(|Exchange { group, rows }| (group, rows.to_vec())).unzip();
        let (rank, ranks) = group.as_ref().map_or((0, 1), |group| (group.rank(), group.ranks()));
        let counts = counts.unwrap_or_else(|| vec![own]);
        if counts.len() != ranks || counts[rank] != own || counts.iter().sum::<usize>() > room {
            return Err(Error::Unsupported(format!(
                "rank {rank} of {ranks}, with {own} rows and room for {sources} sources, cannot exchange {counts:?}"
            )));
        }
        let mut end = 0;
        let rows = counts.into_iter().map(|count| {
            end += count;
            end - count..end
        });
        Ok(Self { group, rank, rows: rows.collect() })
    }

    pub fn own_rows(&self) -> Range<usize> {
        self.rows[self.rank].clone()
    }

    pub fn all_rows(&self) -> usize {
        self.rows.last().map_or(0, |rows| rows.end)
    }

    /// `all` holds this rank's rows in their place, and is given everyone else's.
    pub fn share(&mut self, all: &mut [f32], width: usize) -> Result<()> {
        let Some(group) = &mut self.group else { return Ok(()) };
        let part = |rank: usize| self.rows[rank].start * width..self.rows[rank].end * width;
        match self.rank {
            0 => (1..self.rows.len()).try_for_each(|rank| group.receive(rank, &mut all[part(rank)]))?,
            rank => group.send(0, &all[part(rank)])?,
        }
        group.broadcast(all)
    }

    /// Replaces this rank's own rows of `all` by their sums over the ranks.
    pub fn return_sums(&mut self, all: &mut [f32], width: usize) -> Result<()> {
        let Some(group) = &mut self.group else { return Ok(()) };
        let part = |rank: usize| self.rows[rank].start * width..self.rows[rank].end * width;
        if self.rank > 0 {
            group.send(0, all)?;
            return group.receive(0, &mut all[part(self.rank)]);
        }
        let mut incoming = vec![0.0; all.len()];
        for rank in 1..self.rows.len() {
            group.receive(rank, &mut incoming)?;
            add(all, &incoming);
        }
        (1..self.rows.len()).try_for_each(|rank| group.send(rank, &all[part(rank)]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::tests::on_ranks;

    #[test]
    fn messages_may_be_larger_than_the_sockets_hold() {
        let (rows, width) = ([3, 1, 2], 1 << 20);
        on_ranks(3, |rank, _, group| {
            let mut meeting = Meeting::new(Some(Exchange { group, rows: &rows }), rows[rank], 3, 6).unwrap();
            let own = meeting.own_rows().start * width..meeting.own_rows().end * width;
            let mut all = vec![rank as f32 + 1.0; 6 * width];
            meeting.share(&mut all, width).unwrap();
            assert!(all.chunks(width).map(|row| row[width - 1]).eq([1.0, 1.0, 1.0, 2.0, 3.0, 3.0]));
            meeting.return_sums(&mut all, width).unwrap();
            assert!(all[own].iter().all(|&sum| sum == 3.0 * (rank as f32 + 1.0)));
        });
    }
}
