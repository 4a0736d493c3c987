//! Plans replicas and schedules their batches.
