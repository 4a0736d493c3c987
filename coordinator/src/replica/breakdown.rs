//! Why an epoch ended, and which ranks may be at fault.

use flotilla_cluster::FailureKind;
use flotilla_proto::internal::{Fault, FaultKind};

/// A worker's position in its replica: stage by stage, then by attention group and tensor rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rank(pub usize);

#[derive(Debug)]
pub struct Breakdown {
    pub kind: FailureKind,
    /// The rank that `cause` speaks of.
    pub rank: Rank,
    /// Ranks that could as well be to blame.
    pub others: Vec<Rank>,
    pub cause: String,
}

impl Breakdown {
    pub fn new(kind: FailureKind, rank: Rank, cause: impl Into<String>) -> Self {
        Self { kind, rank, others: Vec::new(), cause: cause.into() }
    }

    /// `width` ranks make a stage, and `ranks` the replica.
    pub fn from_fault(fault: Fault, rank @ Rank(index): Rank, width: usize, ranks: usize) -> Self {
        let stage = index - index % width;
        let (kind, others) = match fault.kind() {
            FaultKind::Own => (FailureKind::Crash, 0..0),
            FaultKind::Refused => (FailureKind::Refused, 0..0),
            FaultKind::TensorPeer => (FailureKind::Cut, stage..stage + width),
            FaultKind::UpstreamPeer if index >= width => (FailureKind::Cut, index - width..index - width + 1),
            FaultKind::DownstreamPeer if index + width < ranks => (FailureKind::Cut, index + width..index + width + 1),
            _ => (FailureKind::Cut, 0..ranks),
        };
        Self { kind, rank, others: others.map(Rank).collect(), cause: fault.message }
    }

    pub fn suspects(&self) -> impl Iterator<Item = Rank> {
        std::iter::once(self.rank).chain(self.others.iter().copied().filter(|&other| other != self.rank))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fault_implicates_the_group_that_it_names() {
        let suspects = |kind: FaultKind, rank| {
            let breakdown =
                Breakdown::from_fault(Fault { message: String::new(), kind: kind.into() }, Rank(rank), 2, 6);
            breakdown.suspects().map(|rank| rank.0).collect::<Vec<_>>()
        };
        assert_eq!(suspects(FaultKind::Own, 3), [3]);
        assert_eq!(suspects(FaultKind::TensorPeer, 3), [3, 2]);
        assert_eq!(suspects(FaultKind::UpstreamPeer, 3), [3, 1]);
        assert_eq!(suspects(FaultKind::DownstreamPeer, 3), [3, 5]);
        assert_eq!(suspects(FaultKind::DownstreamPeer, 5), [5, 0, 1, 2, 3, 4], "the last stage has none after it");
    }
}
