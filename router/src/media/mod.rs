//! Pictures and videos, from the parts of a message to the pixels that a replica asks for.
//!
//! `parts` takes them out of a request, and the `Darkroom` reads their headers and has the model's `Sight` size them.
//! `markup` then gives each its tokens. Only a request that has passed every check has its pictures decoded.

mod attached;
mod budget;
mod container;
mod darkroom;
mod developing;
mod features;
mod fetch;
mod film;
mod layout;
mod limits;
mod markup;
mod parts;
mod picture;
mod recipe;
mod sight;
mod sizing;
mod source;
#[cfg(test)]
mod tests;
mod wishes;

pub use attached::Attached;
pub use darkroom::Darkroom;
pub use limits::{MediaDomain, MediaLimits};
pub use parts::{MediaInput, Parts};
pub use recipe::Planned;
pub use sight::{Policy, Sight, Target};
