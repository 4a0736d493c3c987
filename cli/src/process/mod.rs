//! This process and its children: signals, devices and supervision.

mod devices;
mod signals;
mod supervisor;
pub mod system;

pub use devices::{Machine, Seat};
pub use signals::Signals;
pub use supervisor::{Launch, Supervisor, follow_parent};
