//! The thread that owns the device, and carries out commands in order.

mod adapters;
mod assignment;
mod devices;
mod drafter;
mod encoder;
mod experts;
mod flight;
mod formation;
mod loading;
mod masks;
mod media;
mod memory;
mod meter;
mod pools;
mod rank;
mod reporter;
mod spans;
mod speculation;
mod steps;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, RecvTimeoutError, TryRecvError};
use std::time::{Duration, Instant};

use flotilla_kernels::Error::{Collective, Device as DeviceFault};
use flotilla_kernels::Sheets;
use flotilla_proto::internal::{self, EncodeRequest, FaultKind, Load, Placement, Tower, command, report};

use crate::activity::Activity;
use crate::error::{Error, Result, require};
use crate::sequences::Sequences;
use crate::{Device, Options};
pub use assignment::Assignment;
use encoder::{Answer, Encoder};
use formation::Invitations;
use rank::Rank;
pub use reporter::Reporter;

/// How long a rank that has reported a fault waits for the coordinator to end the epoch.
const DISMISSAL_TIME: Duration = Duration::from_secs(2);

pub enum Order {
    /// Ends the current epoch, and opens this reporter's if there is one. Its sender has raised the interrupt.
    Switch(Option<Reporter>),
    Command(command::Kind),
    Encode(Box<EncodeRequest>, Answer),
}

/// Returns when the orders end.
pub fn run(options: &Options, activity: &Activity, orders: &Receiver<Order>) {
    let interrupt = &activity.interrupt;
    match options.device {
        Device::Cpu => run_on(&|assignment| devices::cpu(options, interrupt, assignment), options, activity, orders),
        Device::Cuda(ordinal) => {
            run_on(&|assignment| devices::cuda(ordinal, interrupt, assignment), options, activity, orders)
        }
    }
}

pub fn run_on<B: Sheets>(
    make_backend: &dyn Fn(&Assignment) -> Result<B>,
    options: &Options,
    activity: &Activity,
    orders: &Receiver<Order>,
) {
    let mut executor = Executor {
        phase: Phase::Opened,
        rank: None,
        encoder: None,
        reporter: None,
        step: None,
        placement: Placement::default(),
        load_has_faulted: false,
        make_backend,
        options,
        activity,
    };
    let interrupt = &activity.interrupt;
    while let Some(order) = executor.next_order(orders) {
        match order {
            Order::Switch(reporter) => {
                executor.end_epoch();
                executor.reporter = reporter;
                interrupt.lower();
            }
            // An epoch that is about to end has no use for its backlog.
            Order::Command(_) | Order::Encode(..) if interrupt.is_raised() => {}
            Order::Command(command) => executor.attempt(|executor, reporter| executor.obey(reporter, command)),
            Order::Encode(request, answer) => executor.attempt(|executor, _| executor.encode(*request, answer)),
        }
    }
    executor.end_epoch();
}

enum Phase<B: Sheets> {
    Opened,
    Loaded { invitations: Invitations<B>, memory_utilization: f32 },
    Joined,
    Ready(Box<Sequences>),
    Encoding,
}

struct Executor<'a, B: Sheets> {
    phase: Phase<B>,
    rank: Option<Rank<B>>,
    /// Never beside a rank.
    encoder: Option<Encoder<B>>,
    /// None between epochs, and after a fault.
    reporter: Option<Reporter>,
    /// The step that a fault belongs to.
    step: Option<u64>,
    placement: Placement,
    /// The last load ended in a device fault.
    load_has_faulted: bool,
    make_backend: &'a dyn Fn(&Assignment) -> Result<B>,
    options: &'a Options,
    activity: &'a Activity,
}

impl<B: Sheets> Executor<'_, B> {
    /// Reports steps as they finish, until there is an order and room for it.
    fn next_order(&mut self, orders: &Receiver<Order>) -> Option<Order> {
        loop {
            self.attempt(Self::report_steps);
            self.attempt(Self::tend_experts);
            if self.leisure_from_adapters().is_some() {
                self.attempt(Self::tend_adapters);
            }
            let in_flight = self.rank.as_ref().map_or(0, Rank::steps_in_flight);
            if in_flight == 0 {
                let leisure = self.leisure().into_iter().chain(self.leisure_from_adapters()).min();
                let Some(leisure) = leisure else { return orders.recv().ok() };
                match orders.recv_timeout(leisure) {
                    Err(RecvTimeoutError::Timeout) => continue,
                    order => return order.ok(),
                }
            }
            if in_flight <= B::STEPS_IN_FLIGHT || self.activity.interrupt.is_raised() {
                match orders.try_recv() {
                    Ok(order) => return Some(order),
                    Err(TryRecvError::Disconnected) => return None,
                    Err(TryRecvError::Empty) => {}
                }
            }
            // The shortest sleep is longer than a small model's layer.
            std::thread::yield_now();
        }
    }

    fn report_steps(&mut self, reporter: &Reporter) -> Result<()> {
        let Some(rank) = &mut self.rank else { return Ok(()) };
        while let Some(done) = rank.collect().inspect_err(|_| self.step = rank.oldest_step())? {
            reporter.finished(done.number, rank.backend.take_exchange_time());
            if rank.assignment.stage().samples() && rank.assignment.shard.rank.tensor().rank() == 0 {
                let attention_group = rank.assignment.shard.rank.attention_group() as u32;
                reporter.send(report::Kind::StepDone(internal::StepDone { attention_group, ..done }));
            }
        }
        Ok(())
    }

    /// Before work that holds this thread, so that tokens which are due do not wait for it.
    fn report_all_steps(&mut self, reporter: &Reporter) -> Result<()> {
        while self.rank.as_ref().is_some_and(|rank| rank.steps_in_flight() > 0) {
            require!(!self.activity.interrupt.is_raised(), "the epoch has ended");
            self.report_steps(reporter)?;
            std::thread::yield_now();
        }
        Ok(())
    }

    /// Turns an error or a panic into the epoch's fault.
    fn attempt(&mut self, action: impl FnOnce(&mut Self, &Reporter) -> Result<()>) {
        let Some(reporter) = self.reporter.clone() else { return };
        let Err(error) = without_panic(|| action(self, &reporter)) else { return };
        let message = self.step.take().map_or_else(|| error.to_string(), |step| format!("in step {step}: {error}"));
        let kind = match (&error, &self.rank) {
            (Error::Backend(Collective(_)), rank) => rank.as_ref().map_or(FaultKind::Peer, Rank::suspect),
            _ => FaultKind::Own,
        };
        // What fails because its epoch has ended is no news.
        if !self.activity.interrupt.is_raised() {
            tracing::warn!("{message}");
            reporter.fault(kind, message);
            self.await_dismissal();
        }
        match error {
            // A fault may stay with the process's context. While loading, only a second one shows that it has.
            Error::Backend(DeviceFault(_))
                if self.rank.is_none() && self.encoder.is_none() && !self.load_has_faulted =>
            {
                self.load_has_faulted = true;
            }
            Error::Backend(DeviceFault(_)) | Error::Unrecoverable(_) => self.give_up(&error),
            _ => {}
        }
        self.end_epoch();
        if matches!(error, Error::Crash(_)) {
            (self.rank, self.encoder) = (None, None);
        }
    }

    /// An aborted collective can hand its peers wrong values, so the coordinator must have stopped believing them first.
    fn await_dismissal(&self) {
        let (began, has_peers) = (Instant::now(), self.rank.as_ref().is_some_and(Rank::has_peers));
        while has_peers && !self.activity.interrupt.is_raised() && began.elapsed() < DISMISSAL_TIME {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn end_epoch(&mut self) {
        (self.phase, self.reporter) = (Phase::Opened, None);
        if let Some(Err(error)) = self.rank.as_mut().map(|rank| without_panic(|| rank.end_epoch())) {
            self.give_up(&error);
        }
        self.activity.enter(internal::Phase::Idle);
    }

    fn give_up(&mut self, cause: &Error) {
        self.activity.give_up(cause);
        // Freeing its buffers would wait for the device.
        std::mem::forget((self.rank.take(), self.encoder.take()));
    }

    fn obey(&mut self, reporter: &Reporter, command: command::Kind) -> Result<()> {
        let (phase, answer) = match (std::mem::replace(&mut self.phase, Phase::Opened), command, &mut self.rank) {
            (Phase::Opened, command::Kind::Load(load), _) if load.tower() == Tower::Alone => {
                self.become_encoder(&load, reporter)?
            }
            (Phase::Opened, command::Kind::Load(load), _) => self.load(&load)?,
            (Phase::Loaded { invitations, memory_utilization }, command::Kind::Join(join), Some(rank)) => {
                rank.join(invitations, &join)?;
                self.activity.enter(internal::Phase::WarmingUp);
                rank.warm_connections()?;
                (Phase::Joined, report::Kind::Joined(rank.offer(memory_utilization, self.options)?))
            }
            (Phase::Joined, command::Kind::Allocate(allocate), Some(rank)) => {
                self.activity.enter(internal::Phase::WarmingUp);
                let (sequences, ready) = rank.allocate(&allocate, self.options.memory)?;
                self.activity.enter(internal::Phase::Serving);
                // The warm-up does not count.
                rank.backend.take_exchange_time();
                reporter.start_meter(self.placement);
                (Phase::Ready(Box::new(sequences)), report::Kind::Ready(ready))
            }
            (Phase::Ready(mut sequences), command::Kind::Step(step), Some(_)) => {
                if !step.encode.is_empty() {
                    self.report_all_steps(reporter)?;
                }
                // Set first, in case of a panic.
                self.step = Some(step.number);
                reporter.submitted(&step);
                let rank = self.rank.as_mut().expect("an epoch that serves has its shard");
                if !step.encode.is_empty() {
                    rank.encode(&step.encode, self.activity, reporter.epoch)?;
                }
                rank.submit(&mut sequences, step, &self.activity.stash)?;
                self.step = None;
                self.phase = Phase::Ready(sequences);
                return Ok(());
            }
            (phase @ Phase::Ready(_), command::Kind::Forget(forget), _) => {
                self.phase = phase;
                self.activity.stash.forget(&forget.ids);
                return Ok(());
            }
            (Phase::Ready(mut sequences), command::Kind::LearnGrammar(order), Some(rank)) => {
                rank.learn_grammar(&mut sequences.grammars, order, self.options.read_compiler, reporter)?;
                self.phase = Phase::Ready(sequences);
                return Ok(());
            }
            (Phase::Ready(mut sequences), command::Kind::ForgetGrammar(order), _) => {
                sequences.grammars.forget(order.number);
                self.phase = Phase::Ready(sequences);
                return Ok(());
            }
            (phase @ Phase::Ready(_), command::Kind::LoadAdapter(order), Some(rank)) => {
                self.phase = phase;
                return rank.load_adapter(order);
            }
            (phase @ Phase::Ready(_), command::Kind::PrepareExperts(order), Some(rank)) => {
                self.phase = phase;
                return rank.prepare_experts(&order);
            }
            (phase @ Phase::Ready(_), command::Kind::SwitchExperts(order), Some(rank)) => {
                self.phase = phase;
                return rank.switch_experts(order.number);
            }
            _ => return Err(Error::Command("an epoch goes load, join, allocate, then steps".into())),
        };
        self.phase = phase;
        reporter.send(answer);
        Ok(())
    }

    fn load(&mut self, load: &Load) -> Result<(Phase<B>, report::Kind)> {
        let memory_utilization = load.memory_utilization;
        require!(memory_utilization > 0.0 && memory_utilization <= 1.0, "memory_utilization is {memory_utilization}");
        let (invitations, loaded) = self.hold(load)?.invite()?;
        self.load_has_faulted = false;
        self.placement = load.placement.unwrap_or_default();
        self.activity.enter(internal::Phase::Joining);
        Ok((Phase::Loaded { invitations, memory_utilization }, report::Kind::Loaded(loaded)))
    }
}

fn without_panic(action: impl FnOnce() -> Result<()>) -> Result<()> {
    catch_unwind(AssertUnwindSafe(action)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::Crash(format!("the worker panicked: {}", message.unwrap_or("no message"))))
    })
}
