//! Threads that share one operation's tasks.
//!
//! A decode step is hundreds of operations of tens of microseconds, less than a sleeping thread takes to wake. So the
//! caller works too and never waits for a helper that has not started, and helpers stay awake for a moment.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// How long a thread looks for its next event before it sleeps.
const PATIENCE: Duration = Duration::from_micros(100);
/// Multiply-adds below which sharing costs more than it saves.
const LEAST_SHARED_WORK: usize = 200_000;

type Job<'a> = &'a (dyn Fn() + Sync);

#[derive(Default)]
struct Shared {
    /// A helper holds the read lock for as long as it runs the job.
    job: RwLock<Option<Job<'static>>>,
    jobs_posted: AtomicU64,
    panicked: AtomicBool,
    disbanded: AtomicBool,
}

pub struct Team {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
}

impl Team {
    /// `threads` counts the caller.
    pub fn new(threads: usize) -> Result<Self> {
        let mut team = Self { shared: Arc::default(), helpers: Vec::new() };
        for number in 1..threads {
            let shared = Arc::clone(&team.shared);
            let helper = thread::Builder::new().name(format!("compute-{number}")).spawn(move || shared.help());
            let helper = helper.map_err(|error| Error::Device(format!("cannot start {threads} threads: {error}")))?;
            team.helpers.push(helper);
        }
        Ok(team)
    }

    pub fn threads(&self) -> usize {
        self.helpers.len() + 1
    }

    /// Runs each task once. `work` is roughly the multiply-adds of all of them.
    pub fn for_each<T>(&mut self, work: usize, tasks: impl Iterator<Item = T> + Send, run: impl Fn(T) + Sync) {
        if self.helpers.is_empty() || work < LEAST_SHARED_WORK {
            return tasks.for_each(run);
        }
        let tasks = Mutex::new(tasks);
        let next = || tasks.lock().unwrap_or_else(PoisonError::into_inner).next();
        self.share(&|| std::iter::from_fn(&next).for_each(&run));
    }

    #[allow(unsafe_code)]
    fn share(&mut self, job: Job<'_>) {
        // SAFETY: the job is withdrawn before this function returns, even if it panics, and withdrawing waits for
        // every helper that has seen it.
        self.shared.replace(Some(unsafe { std::mem::transmute::<Job<'_>, Job<'static>>(job) }));
        self.shared.jobs_posted.fetch_add(1, Ordering::Release);
        self.helpers.iter().for_each(|helper| helper.thread().unpark());
        let outcome = catch_unwind(AssertUnwindSafe(job));
        self.shared.replace(None);
        let helper_panicked = self.shared.panicked.swap(false, Ordering::Relaxed);
        if let Err(panic) = outcome {
            std::panic::resume_unwind(panic);
        }
        assert!(!helper_panicked, "a compute thread panicked");
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.shared.disbanded.store(true, Ordering::Release);
        for helper in self.helpers.drain(..) {
            helper.thread().unpark();
            let _ = helper.join();
        }
    }
}

impl Shared {
    fn replace(&self, job: Option<Job<'static>>) {
        let awaited = briefly_await(|| self.job.try_write().ok());
        *awaited.unwrap_or_else(|| self.job.write().unwrap_or_else(PoisonError::into_inner)) = job;
    }

    fn help(&self) {
        let mut seen = 0;
        while !self.disbanded.load(Ordering::Acquire) {
            let newer = || Some(self.jobs_posted.load(Ordering::Acquire)).filter(|&posted| posted != seen);
            let Some(posted) = briefly_await(newer) else {
                thread::park();
                continue;
            };
            seen = posted;
            let job = self.job.read().unwrap_or_else(PoisonError::into_inner);
            if job.is_some_and(|job| catch_unwind(AssertUnwindSafe(job)).is_err()) {
                self.panicked.store(true, Ordering::Relaxed);
            }
        }
    }
}

fn briefly_await<T>(mut event: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match event() {
            None if start.elapsed() < PATIENCE => std::hint::spin_loop(),
            outcome => return outcome,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once() {
        let mut team = Team::new(3).unwrap();
        let mut counts = vec![0; 1000];
        for _ in 0..200 {
            team.for_each(usize::MAX, counts.iter_mut(), |count| *count += 1);
        }
        assert_eq!(counts, vec![200; 1000]);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_team_lives_on() {
        let mut team = Team::new(2).unwrap();
        let failing = || team.for_each(usize::MAX, 0..100, |task| assert_ne!(task, 57));
        assert!(catch_unwind(AssertUnwindSafe(failing)).is_err());
        let mut done = [false; 10];
        team.for_each(usize::MAX, done.iter_mut(), |done| *done = true);
        assert_eq!(done, [true; 10]);
    }
}
