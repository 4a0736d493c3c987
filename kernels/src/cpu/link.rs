//! A TCP connection to one peer, on which no wait lasts for ever.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use socket2::{SockRef, TcpKeepalive};

/// How often a wait looks at its deadline and its interrupt.
const WAKE_INTERVAL: Duration = Duration::from_millis(20);
const CONNECT_TIME: Duration = Duration::from_secs(4);
/// A sentinel is probed this often, and fails when this many probes in a row go unanswered.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const PROBES: u32 = 3;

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
    /// An idle connection to the same peer, which TCP's keep-alive fails when the network between them is cut. On
    /// `stream`, data in flight suspends keep-alive, and a timeout would take a busy peer for a lost one.
    sentinel: Option<TcpStream>,
}

impl Link {
    pub fn connect(address: SocketAddr, interrupt: &Interrupt) -> io::Result<Self> {
        let (sender, connected) = mpsc::channel();
        std::thread::Builder::new().spawn(move || sender.send(TcpStream::connect_timeout(&address, CONNECT_TIME)))?;
        let deadline = Instant::now() + 2 * CONNECT_TIME;
        loop {
            match connected.recv_timeout(WAKE_INTERVAL) {
                Ok(stream) => return Self::new(stream?, interrupt),
                Err(_) => interrupt.may_wait_until(deadline)?,
            }
        }
    }

    pub fn new(stream: TcpStream, interrupt: &Interrupt) -> io::Result<Self> {
        stream.set_nonblocking(false)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(WAKE_INTERVAL))?;
        stream.set_write_timeout(Some(WAKE_INTERVAL))?;
        Ok(Self { stream, interrupt: interrupt.clone(), message: Vec::new(), sentinel: None })
    }

    pub fn guarded_by(self, sentinel: Self) -> io::Result<Self> {
        let probes = TcpKeepalive::new().with_time(PROBE_INTERVAL).with_interval(PROBE_INTERVAL).with_retries(PROBES);
        SockRef::from(&sentinel.stream).set_tcp_keepalive(&probes)?;
        Ok(Self { sentinel: Some(sentinel.stream), ..self })
    }

    /// Each message carries its length, so ranks that fall out of step fail at once.
    pub fn send(&mut self, bytes: &[u8], deadline: Instant) -> io::Result<()> {
        self.message.clear();
        self.message.extend((bytes.len() as u64).to_le_bytes());
        self.message.extend(bytes);
        self.transfer(self.message.len(), deadline, |mut stream, done| stream.write(&self.message[done..]))
    }

    pub fn receive(&mut self, bytes: &mut [u8], deadline: Instant) -> io::Result<()> {
        let mut header = [0; 8];
        self.transfer(header.len(), deadline, |mut stream, done| stream.read(&mut header[done..]))?;
        let length = u64::from_le_bytes(header);
        if length != bytes.len() as u64 {
            return Err(io::Error::other(format!("it sent {length} bytes where {} were due", bytes.len())));
        }
        self.transfer(bytes.len(), deadline, |mut stream, done| stream.read(&mut bytes[done..]))
    }

    fn transfer(
        &self,
        length: usize,
        deadline: Instant,
        mut advance: impl FnMut(&TcpStream, usize) -> io::Result<usize>,
    ) -> io::Result<()> {
        let mut done = 0;
        while done < length {
            match advance(&self.stream, done) {
                Ok(0) => return Err(io::Error::other("it closed the connection")),
                Ok(bytes) => done += bytes,
                Err(error) => match error.kind() {
                    ErrorKind::WouldBlock | ErrorKind::TimedOut | ErrorKind::Interrupted => {
                        self.interrupt.may_wait_until(deadline)?;
                        if let Some(cut) = self.sentinel.as_ref().map_or(Ok(None), TcpStream::take_error)? {
                            return Err(io::Error::other(format!("it cannot be reached any more: {cut}")));
                        }
                    }
                    _ => return Err(error),
                },
            }
        }
        Ok(())
    }
}
