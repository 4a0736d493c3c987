//! A histogram of times that takes no lock, so that it can sit on the path of every token.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use prometheus_client::{
    encoding::{EncodeMetric, MetricEncoder, NoLabelSet},
    metrics::MetricType,
};

/// Upper bounds in microseconds.
pub type Bounds = &'static [u64];

const MS: u64 = 1_000;
const S: u64 = 1_000_000;

/// For steps and the gaps between tokens: from a small model on a GPU to a long prompt on the CPU.
#[rustfmt::skip]
pub const STEP_TIMES: Bounds = &[
    250, 500, 750, MS, 1_500, 2 * MS, 3 * MS, 5 * MS, 7_500, 10 * MS, 15 * MS, 20 * MS, 30 * MS, 50 * MS, 75 * MS,
    100 * MS, 150 * MS, 250 * MS, 500 * MS, S, 2_500 * MS, 10 * S, 60 * S,
];

/// For what a request waits for, up to a long answer.
#[rustfmt::skip]
pub const REQUEST_TIMES: Bounds = &[
    MS, 2_500, 5 * MS, 10 * MS, 25 * MS, 50 * MS, 75 * MS, 100 * MS, 150 * MS, 250 * MS, 500 * MS, 750 * MS, S,
    1_500 * MS, 2_500 * MS, 5 * S, 7_500 * MS, 10 * S, 15 * S, 30 * S, 60 * S, 120 * S, 300 * S, 600 * S, 1_800 * S,
];

#[derive(Debug)]
pub struct Histogram {
    bounds: Bounds,
    /// One for each bound, and one for all that is longer.
    counts: Box<[AtomicU64]>,
    micros: AtomicU64,
}

impl Histogram {
    pub fn new(bounds: Bounds) -> Self {
        Self { bounds, counts: (0..=bounds.len()).map(|_| AtomicU64::new(0)).collect(), micros: AtomicU64::new(0) }
    }

    pub fn observe(&self, time: Duration) {
        self.observe_shares(time, 1);
    }

    /// Counts `shares` equal times that together took `time`.
    pub fn observe_shares(&self, time: Duration, shares: u64) {
        let micros = time.as_micros() as u64;
        if let Some(each) = micros.checked_div(shares) {
            self.counts[self.bounds.partition_point(|&bound| bound < each)].fetch_add(shares, Relaxed);
            self.micros.fetch_add(micros, Relaxed);
        }
    }

    /// Empties it, and returns each bucket's count and the sum in microseconds, for another's [`Self::merge`].
    pub fn take(&self) -> (Vec<u64>, u64) {
        (self.counts.iter().map(|count| count.swap(0, Relaxed)).collect(), self.micros.swap(0, Relaxed))
    }

    pub fn merge(&self, counts: &[u64], micros: u64) {
        for (own, &count) in self.counts.iter().zip(counts) {
            own.fetch_add(count, Relaxed);
        }
        self.micros.fetch_add(micros, Relaxed);
    }
}

impl EncodeMetric for Histogram {
    fn encode(&self, mut encoder: MetricEncoder) -> std::fmt::Result {
        let seconds = |micros: u64| micros as f64 / S as f64;
        // The encoder writes the largest float as +Inf.
        let bounds = self.bounds.iter().map(|&bound| seconds(bound)).chain([f64::MAX]);
        let buckets: Vec<_> = bounds.zip(self.counts.iter().map(|count| count.load(Relaxed))).collect();
        let count = buckets.iter().map(|(_, count)| count).sum();
        encoder.encode_histogram::<NoLabelSet>(seconds(self.micros.load(Relaxed)), count, &buckets, None)
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Histogram
    }
}
