//! The thread that owns the device, and carries out commands in order.

mod assignment;
mod devices;
mod formation;
mod memory;
mod rank;
mod reporter;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::Instant;

use flotilla_kernels::Backend;
use flotilla_kernels::cpu::Interrupt;
use flotilla_proto::internal::{Joined, Load, command, report};

use crate::error::{Error, Result, require};
use crate::sequences::Sequences;
use crate::{Device, Options};
pub use assignment::Assignment;
use formation::Invitations;
use rank::Rank;
pub use reporter::Reporter;

pub enum Order {
    /// Ends the current epoch, and opens this reporter's if there is one. Its sender has raised the interrupt.
    Switch(Option<Reporter>),
    Command(command::Kind),
}

/// Returns when the orders end.
pub fn run(options: &Options, interrupt: &Interrupt, orders: &Receiver<Order>) {
    match options.device {
        Device::Cpu => run_on(&|assignment| devices::cpu(options, interrupt, assignment), options, interrupt, orders),
        Device::Cuda(ordinal) => run_on(&|assignment| devices::cuda(ordinal, assignment), options, interrupt, orders),
    }
}

pub fn run_on<B: Backend>(
    make_backend: &dyn Fn(&Assignment) -> Result<B>,
    options: &Options,
    interrupt: &Interrupt,
    orders: &Receiver<Order>,
) {
    let mut executor = Executor { phase: Phase::Opened, rank: None, reporter: None, make_backend, options, interrupt };
    while let Some(order) = executor.next_order(orders) {
        match order {
            Order::Switch(reporter) => {
                executor.end_epoch();
                executor.reporter = reporter;
                interrupt.lower();
            }
            // An epoch that is about to end has no use for its backlog.
            Order::Command(_) if interrupt.is_raised() => {}
            Order::Command(command) => executor.attempt(|executor, reporter| executor.obey(reporter, command)),
        }
    }
    executor.end_epoch();
}

enum Phase<B: Backend> {
    Opened,
    Loaded { invitations: Invitations<B>, memory_utilization: f32 },
    Joined,
    Ready(Sequences),
}

struct Executor<'a, B: Backend> {
    phase: Phase<B>,
    rank: Option<Rank<B>>,
    /// None between epochs, and after a fault.
    reporter: Option<Reporter>,
    make_backend: &'a dyn Fn(&Assignment) -> Result<B>,
    options: &'a Options,
    interrupt: &'a Interrupt,
}

impl<B: Backend> Executor<'_, B> {
    /// Reports steps as they finish, until there is an order and room for it.
    fn next_order(&mut self, orders: &Receiver<Order>) -> Option<Order> {
        loop {
            self.attempt(Self::report_steps);
            let in_flight = self.rank.as_ref().map_or(0, Rank::steps_in_flight);
            if in_flight == 0 {
                return orders.recv().ok();
            }
            if in_flight <= B::STEPS_IN_FLIGHT || self.interrupt.is_raised() {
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
        while let Some(done) = rank.collect()? {
            reporter.finished(done.number);
            if rank.assignment.stage().samples() && rank.assignment.shard.tensor.rank() == 0 {
                reporter.send(report::Kind::StepDone(done));
            }
        }
        Ok(())
    }

    /// Turns an error or a panic into the epoch's fault.
    fn attempt(&mut self, action: impl FnOnce(&mut Self, &Reporter) -> Result<()>) {
        let Some(reporter) = self.reporter.clone() else { return };
        let Err(error) = without_panic(|| action(self, &reporter)) else { return };
        tracing::debug!(%error, "the epoch has failed");
        reporter.fault(&error);
        self.end_epoch();
        if matches!(error, Error::Crash(_) | Error::Backend(flotilla_kernels::Error::Device(_))) {
            self.rank = None;
        }
    }

    fn end_epoch(&mut self) {
        (self.phase, self.reporter) = (Phase::Opened, None);
        if let Some(Err(error)) = self.rank.as_mut().map(|rank| without_panic(|| rank.end_epoch())) {
            tracing::warn!(%error, "unloading the shard, because its last steps did not end cleanly");
            self.rank = None;
        }
    }

    fn obey(&mut self, reporter: &Reporter, command: command::Kind) -> Result<()> {
        let (phase, answer) = match (std::mem::replace(&mut self.phase, Phase::Opened), command, &mut self.rank) {
            (Phase::Opened, command::Kind::Load(load), _) => self.load(load)?,
            (Phase::Loaded { invitations, memory_utilization }, command::Kind::Join(join), Some(rank)) => {
                rank.join(invitations, &join)?;
                let pages = rank.page_capacity(memory_utilization, self.options.device_sharers)?;
                (Phase::Joined, report::Kind::Joined(Joined { page_capacity: pages.try_into().unwrap_or(u32::MAX) }))
            }
            (Phase::Joined, command::Kind::Allocate(allocate), Some(rank)) => {
                let (sequences, ready) = rank.allocate(allocate.pages as usize)?;
                (Phase::Ready(sequences), report::Kind::Ready(ready))
            }
            (Phase::Ready(mut sequences), command::Kind::Step(step), Some(rank)) => {
                rank.submit(&mut sequences, step)?;
                self.phase = Phase::Ready(sequences);
                return Ok(());
            }
            _ => return Err(Error::Command("an epoch goes load, join, allocate, then steps".into())),
        };
        self.phase = phase;
        reporter.send(answer);
        Ok(())
    }

    fn load(&mut self, load: Load) -> Result<(Phase<B>, report::Kind)> {
        let memory_utilization = load.memory_utilization;
        require!(memory_utilization > 0.0 && memory_utilization <= 1.0, "memory_utilization is {memory_utilization}");
        let assignment = Assignment::new(load)?;
        // Any other shard is dropped here, to make room.
        let rank = match self.rank.take().filter(|rank| rank.assignment == assignment) {
            Some(rank) => rank,
            None => {
                let (start, shard) = (Instant::now(), assignment.shard.clone());
                let backend = (self.make_backend)(&assignment)?;
                let rank = Rank::load(assignment, backend, self.interrupt.clone())?;
                let (device, tensor_rank) = (self.options.device, shard.tensor.rank());
                tracing::info!(%device, layers = ?shard.layers, tensor_rank, "loaded in {:.1?}", start.elapsed());
                rank
            }
        };
        let (invitations, loaded) = self.rank.insert(rank).invite()?;
        Ok((Phase::Loaded { invitations, memory_utilization }, report::Kind::Loaded(loaded)))
    }
}

fn without_panic(action: impl FnOnce() -> Result<()>) -> Result<()> {
    catch_unwind(AssertUnwindSafe(action)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::Crash(format!("the worker panicked: {}", message.unwrap_or("no message"))))
    })
}
