//! Which rank holds which expert: the rules of a placement, the balancer, and a replica's moves from one to the next.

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
pub use counts::{Counts, imbalance, rank_loads};
pub(crate) use desk::Desk;
pub(crate) use mover::Mover;
pub(crate) use placement::to_wire;
pub use placement::{Invalid, check, in_force};
