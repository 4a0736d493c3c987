//! Pictures, video and embeddings in prompts: what a sequence needs, and what a replica's workers hold.

mod attachments;
mod library;
mod rules;

pub use attachments::{Attachments, Claim, MediaKey};
pub use library::{Errand, Library, LibraryConfig, LibraryStats};
pub use rules::MediaRules;
