//! A TCP connection to one peer, on which no wait lasts for ever.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

/// How often a wait looks at its deadline and its interrupt.
const WAKE_INTERVAL: Duration = Duration::from_millis(100);

/// Lets another thread end a back end's waits for its peers. They fail while it is raised more often than lowered.
#[derive(Clone, Debug, Default)]
pub struct Interrupt(Arc<AtomicUsize>);

impl Interrupt {
    pub fn raise(&self) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }

    pub fn lower(&self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }

    pub fn is_raised(&self) -> bool {
        self.0.load(Ordering::SeqCst) > 0
    }

    pub(super) fn may_wait_until(&self, deadline: Instant) -> io::Result<()> {
        if self.is_raised() {
            Err(io::Error::other("the wait was interrupted"))
        } else if Instant::now() >= deadline {
            Err(io::Error::other("the deadline passed"))
        } else {
            Ok(())
        }
    }
}

pub struct Link {
    stream: TcpStream,
    interrupt: Interrupt,
    message: Vec<u8>,
}

impl Link {
    pub fn new(stream: TcpStream, interrupt: &Interrupt) -> io::Result<Self> {
        stream.set_nonblocking(false)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(WAKE_INTERVAL))?;
        stream.set_write_timeout(Some(WAKE_INTERVAL))?;
        Ok(Self { stream, interrupt: interrupt.clone(), message: Vec::new() })
    }

    /// Each message carries its length, so ranks that fall out of step fail at once.
    pub fn send(&mut self, bytes: &[u8], deadline: Instant) -> io::Result<()> {
        self.message.clear();
        self.message.extend((bytes.len() as u64).to_le_bytes());
        self.message.extend(bytes);
        transfer(self.message.len(), &self.interrupt, deadline, |done| self.stream.write(&self.message[done..]))
    }

    pub fn receive(&mut self, bytes: &mut [u8], deadline: Instant) -> io::Result<()> {
        let mut header = [0; 8];
        transfer(header.len(), &self.interrupt, deadline, |done| self.stream.read(&mut header[done..]))?;
        let length = u64::from_le_bytes(header);
        if length != bytes.len() as u64 {
            return Err(io::Error::other(format!("it sent {length} bytes where {} were due", bytes.len())));
        }
        transfer(bytes.len(), &self.interrupt, deadline, |done| self.stream.read(&mut bytes[done..]))
    }
}

fn transfer(
    length: usize,
    interrupt: &Interrupt,
    deadline: Instant,
    mut advance: impl FnMut(usize) -> io::Result<usize>,
) -> io::Result<()> {
    let mut done = 0;
    while done < length {
        match advance(done) {
            Ok(0) => return Err(io::Error::other("it closed the connection")),
            Ok(bytes) => done += bytes,
            Err(error) => match error.kind() {
                ErrorKind::WouldBlock | ErrorKind::TimedOut | ErrorKind::Interrupted => {
                    interrupt.may_wait_until(deadline)?;
                }
                _ => return Err(error),
            },
        }
    }
    Ok(())
}
