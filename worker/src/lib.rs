//! Holds one shard of a model and runs the steps that it is sent.
