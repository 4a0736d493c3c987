//! Finds a checkpoint and reads its config into an architecture.
