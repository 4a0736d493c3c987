//! Turns pictures and video into features, and gets those to the ranks that read them.

mod block;
mod features;
mod layout;
mod pixels;
mod relay;
mod steps;
mod tower;

pub use features::{Features, parts};
pub use pixels::shape_of;
pub use relay::Relay;
pub use tower::Tower;
