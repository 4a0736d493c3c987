//! Which rank holds which expert: the balancer, and a replica's moves from one to the next.

mod balancer;
mod counts;
mod desk;
pub(crate) mod keeper;
pub(crate) mod metrics;
mod mover;
mod placement;
#[cfg(test)]
mod tests;

pub use balancer::{Eagerness, Rebalanced, initial, rebalance};
pub use counts::{Counts, rank_loads};
pub(crate) use desk::Desk;
pub use flotilla_cluster::placement::{Invalid, check, imbalance, in_force};
pub(crate) use mover::Mover;
pub(crate) use placement::to_wire;
