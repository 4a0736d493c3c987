//! How a rank spends an epoch: in steps, in collectives and idle. The coordinator turns that into metrics.

use std::collections::VecDeque;
use std::mem;
use std::time::{Duration, Instant};

use flotilla_cluster::monitoring::{Histogram, STEP_TIMES};
use flotilla_kernels::ExchangeTime;
use flotilla_proto::internal::{Effort, Placement, Step};

use super::spans::{Notes, Spans};

/// The coordinator says that a sequence has ended only with the next step, and there may be none.
const LAST_STEP_AFTER: Duration = Duration::from_secs(1);

pub struct Meter {
    in_flight: VecDeque<(Instant, Option<Notes>)>,
    /// All time up to here has been counted as a step or as idle.
    counted_to: Instant,
    last_finish: Instant,
    steps: Histogram,
    idle: Duration,
    /// None until the back end has measured one.
    collective: Option<Duration>,
    spans: Spans,
}

impl Meter {
    pub fn new(placement: Placement, now: Instant) -> Self {
        Self {
            in_flight: VecDeque::new(),
            counted_to: now,
            last_finish: now,
            steps: Histogram::new(STEP_TIMES),
            idle: Duration::ZERO,
            collective: None,
            spans: Spans::new(placement),
        }
    }

    pub fn submitted(&mut self, step: &Step, now: Instant) {
        self.in_flight.push_back((now, Notes::of(step, &self.spans.placement)));
    }

    /// The oldest step has run. It began when it was submitted, or when the one before it ended.
    pub fn finished(&mut self, exchange: Option<ExchangeTime>, now: Instant) {
        let Some((submitted, notes)) = self.in_flight.pop_front() else { return };
        let began = submitted.max(self.counted_to);
        let waited = exchange.map_or(Duration::ZERO, |exchange| exchange.pipeline).min(now - began);
        self.idle += began - self.counted_to + waited;
        self.steps.observe(now - began - waited);
        if let Some(exchange) = exchange {
            *self.collective.get_or_insert_default() += exchange.collective;
        }
        (self.counted_to, self.last_finish) = (now, now);
        if let Some(notes) = notes {
            self.spans.ran(notes, began + waited..now);
        }
    }

    /// What it has done since the last call.
    pub fn take(&mut self, now: Instant) -> Effort {
        if self.in_flight.is_empty() {
            self.idle += now - mem::replace(&mut self.counted_to, now);
            if now - self.last_finish >= LAST_STEP_AFTER {
                self.spans.end_all();
            }
        }
        let micros = |time: &mut Duration| mem::take(time).as_micros() as u64;
        let (step_counts, step_micros) = self.steps.take();
        let (idle_micros, collective_micros) = (micros(&mut self.idle), self.collective.as_mut().map(micros));
        Effort { step_counts, step_micros, idle_micros, collective_micros, ..Effort::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_moment_is_counted_once_as_a_step_or_as_idle() {
        let (start, ms) = (Instant::now(), Duration::from_millis);
        let mut meter = Meter::new(Placement::default(), start);
        // The second step is queued behind the first, and then waits 4 ms for the stage before.
        meter.submitted(&Step::default(), start + ms(10));
        meter.submitted(&Step::default(), start + ms(11));
        meter.finished(None, start + ms(30));
        let first = meter.take(start + ms(35));
        assert_eq!((first.step_micros, first.idle_micros, first.collective_micros), (20_000, 10_000, None));

        meter.finished(Some(ExchangeTime { collective: ms(3), pipeline: ms(4) }), start + ms(50));
        let second = meter.take(start + ms(100));
        assert_eq!((second.step_micros, second.idle_micros, second.collective_micros), (16_000, 54_000, Some(3_000)));
        assert_eq!(second.step_counts.iter().sum::<u64>(), 1);
    }
}
