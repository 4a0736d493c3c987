//! A placement on its way in. A thread of its own reads the new experts, so that no step waits for a disk.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError, sync_channel};

use flotilla_models::{ExpertParameters, TensorRank};

use super::Holding;
use super::slots::ExpertId;
use crate::error::{Error, Result};
use crate::loader::{ExpertSlice, Weights};

/// Experts that wait in host memory for their turn.
const READ_AHEAD: usize = 4;

pub struct Preparation {
    pub number: u64,
    pub holdings: Vec<Holding>,
    /// Experts that have yet to arrive.
    pub awaited: usize,
    pub is_announced: bool,
    /// Dropping it stops the thread.
    arrivals: Receiver<Result<(ExpertId, ExpertSlice<'static>)>>,
}

impl Preparation {
    pub fn start(
        number: u64,
        holdings: Vec<Holding>,
        lacking: Vec<(ExpertId, ExpertParameters)>,
        weights: Arc<Weights>,
        slice: TensorRank,
    ) -> Result<Self> {
        let (awaited, (sender, arrivals)) = (lacking.len(), sync_channel(READ_AHEAD));
        let read = move || {
            let read = |(id, expert)| Ok((id, weights.expert(&expert, slice)?.into_owned()));
            lacking.into_iter().map(read).all(|arrival| sender.send(arrival).is_ok())
        };
        let thread = std::thread::Builder::new().name("expert-reader".into()).spawn(read);
        thread.map_err(|error| Error::Setup(format!("cannot start a thread to read experts: {error}")))?;
        Ok(Self { number, holdings, awaited, is_announced: false, arrivals })
    }

    /// Never blocks.
    pub fn next_arrival(&mut self) -> Result<Option<(ExpertId, ExpertSlice<'static>)>> {
        match self.arrivals.try_recv() {
            Ok(arrival) => {
                self.awaited -= 1;
                arrival.map(Some)
            }
            Err(TryRecvError::Disconnected) if self.awaited > 0 => {
                Err(Error::Crash("the thread that reads experts stopped".into()))
            }
            Err(_) => Ok(None),
        }
    }
}
