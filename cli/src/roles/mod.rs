//! The three processes of a cluster. Each opens its port first, so they and etcd can start in any order.

pub mod coordinator;
mod drain;
mod readiness;
pub mod router;
pub mod worker;
