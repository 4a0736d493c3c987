//! Collectives over TCP. Rank 0 is the hub: it alone adds, so every rank ends with the same bits.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use bytemuck::{cast_slice, cast_slice_mut};

use super::elementwise::add;
use super::link::{Interrupt, Link};
use crate::{Error, Result};

pub const FORMATION_TIME: Duration = Duration::from_secs(60);
/// A peer may be computing a long prompt with a large model.
const COLLECTIVE_TIME: Duration = Duration::from_secs(1800);
/// How long a caller that says nothing can hold up those behind it.
const GREETING_TIME: Duration = Duration::from_secs(5);
const ACCEPT_INTERVAL: Duration = Duration::from_millis(2);

pub struct Invitation {
    listener: TcpListener,
    /// Tells the ranks of this group from anything else that finds the port. Only roles that have proved the cluster
    /// secret are ever sent it.
    token: u128,
}

pub struct Group {
    rank: usize,
    ranks: usize,
    /// At rank 0, to ranks 1 and up; elsewhere, to rank 0. Empty after a failure.
    links: Vec<Link>,
    incoming: Vec<f32>,
}

fn failure(what: &str) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::Collective(format!("{what}: {error}"))
}

impl Invitation {
    pub(super) fn new(address: IpAddr) -> Result<(Self, Vec<u8>)> {
        let listen = || {
            let listener = TcpListener::bind((address, 0)).or_else(|error| match (error.kind(), address) {
                // Behind address translation, the address that others dial is not one of this machine's.
                (ErrorKind::AddrNotAvailable, IpAddr::V4(_)) => TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0)),
                (ErrorKind::AddrNotAvailable, IpAddr::V6(_)) => TcpListener::bind((Ipv6Addr::UNSPECIFIED, 0)),
                _ => Err(error),
            })?;
            listener.set_nonblocking(true)?;
            let token: u128 = rand::random();
            let ticket = format!("{} {token}", SocketAddr::new(address, listener.local_addr()?.port()));
            Ok((Self { listener, token }, ticket.into_bytes()))
        };
        listen().map_err(failure(&format!("cannot listen for other ranks on {address}")))
    }

    pub(super) fn host(self, ranks: usize, interrupt: &Interrupt, deadline: Instant) -> Result<Group> {
        let mut links: Vec<Option<Link>> = (1..ranks).map(|_| None).collect();
        // Each rank calls twice: with its link, and then with that link's sentinel.
        let mut unguarded: Vec<Option<Link>> = (1..ranks).map(|_| None).collect();
        while let Some(missing) = links.iter().position(Option::is_none) {
            let what = format!("rank {} of {ranks} did not join its group", missing + 1);
            interrupt.may_wait_until(deadline).map_err(failure(&what))?;
            match self.listener.accept() {
                Ok((stream, _)) => {
                    if let Some((rank, link)) = self.admit(stream, ranks, interrupt) {
                        match unguarded[rank - 1].take() {
                            Some(first) => links[rank - 1] = Some(first.guarded_by(link).map_err(failure(&what))?),
                            None => unguarded[rank - 1] = Some(link),
                        }
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => std::thread::sleep(ACCEPT_INTERVAL),
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) => return Err(failure(&what)(error)),
            }
        }
        let mut group = Group { rank: 0, ranks, links: links.into_iter().flatten().collect(), incoming: Vec::new() };
        group.broadcast(&mut [])?;
        Ok(group)
    }

    fn admit(&self, stream: TcpStream, ranks: usize, interrupt: &Interrupt) -> Option<(usize, Link)> {
        let mut link = Link::new(stream, interrupt).ok()?;
        let mut greeting = [0u128; 3];
        link.receive(cast_slice_mut(&mut greeting), Instant::now() + GREETING_TIME).ok()?;
        let [token, rank, size] = greeting;
        (token == self.token && size == ranks as u128 && (1..size).contains(&rank)).then_some((rank as usize, link))
    }
}

impl Group {
    pub(super) fn join(ticket: &[u8], rank: usize, ranks: usize, interrupt: &Interrupt) -> Result<Self> {
        let parse = || -> Option<(SocketAddr, u128)> {
            let (address, token) = str::from_utf8(ticket).ok()?.split_once(' ')?;
            Some((address.parse().ok()?, token.parse().ok()?))
        };
        let (address, token) = parse().ok_or_else(|| {
            Error::Collective("the ticket is not a CPU worker's; a replica's workers need one kind of device".into())
        })?;
        let connect = || {
            let deadline = Instant::now() + FORMATION_TIME;
            let call = || {
                let mut link = Link::connect(address, interrupt)?;
                link.send(cast_slice(&[token, rank as u128, ranks as u128]), deadline).map(|()| link)
            };
            let mut link = call()?.guarded_by(call()?)?;
            link.receive(&mut [], deadline)?;
            Ok(Self { rank, ranks, links: vec![link], incoming: Vec::new() })
        };
        connect().map_err(failure(&format!("cannot join the group at {address} as rank {rank} of {ranks}")))
    }

    pub(super) fn rank(&self) -> usize {
        self.rank
    }

    pub(super) fn ranks(&self) -> usize {
        self.ranks
    }

    pub(super) fn all_reduce(&mut self, values: &mut [f32]) -> Result<()> {
        if self.rank == 0 {
            let mut incoming = std::mem::take(&mut self.incoming);
            incoming.resize(values.len(), 0.0);
            for rank in 1..self.ranks {
                self.receive(rank, &mut incoming)?;
                add(values, &incoming);
            }
            self.incoming = incoming;
        } else {
            self.send(0, values)?;
        }
        self.broadcast(values)
    }

    /// Fills `all` with every rank's part, one after another.
    pub(super) fn all_gather(&mut self, part: &[f32], all: &mut [f32]) -> Result<()> {
        if self.rank == 0 {
            all[..part.len()].copy_from_slice(part);
            (1..self.ranks).try_for_each(|rank| self.receive(rank, &mut all[rank * part.len()..][..part.len()]))?;
        } else {
            self.send(0, part)?;
        }
        self.broadcast(all)
    }

    pub(super) fn broadcast(&mut self, values: &mut [f32]) -> Result<()> {
        match self.rank {
            0 => (1..self.ranks).try_for_each(|rank| self.send(rank, values)),
            _ => self.receive(0, values),
        }
    }

    pub(super) fn send(&mut self, to: usize, values: &[f32]) -> Result<()> {
        self.exchange(to, |link, deadline| link.send(cast_slice(values), deadline))
    }

    pub(super) fn receive(&mut self, from: usize, values: &mut [f32]) -> Result<()> {
        self.exchange(from, |link, deadline| link.receive(cast_slice_mut(values), deadline))
    }

    fn exchange(&mut self, peer: usize, transfer: impl FnOnce(&mut Link, Instant) -> io::Result<()>) -> Result<()> {
        let outcome = match self.links.get_mut(peer.saturating_sub(1)) {
            Some(link) => transfer(link, Instant::now() + COLLECTIVE_TIME),
            None => Err(io::Error::other("the group has failed")),
        };
        outcome.map_err(|error| {
            // Hanging up on the rest passes the failure on.
            self.links.clear();
            Error::Collective(format!("rank {} of {} lost rank {peer}: {error}", self.rank, self.ranks))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::cpu::tests::random;

    fn invite() -> (Invitation, Vec<u8>) {
        Invitation::new(Ipv4Addr::LOCALHOST.into()).unwrap()
    }

    fn on_each_rank<T: Send>(ranks: usize, interrupt: &Interrupt, run: impl Fn(Group) -> T + Sync) -> Vec<T> {
        let (invitation, ticket) = invite();
        let (ticket, run) = (&ticket, &run);
        thread::scope(|scope| {
            let guest = |rank| scope.spawn(move || run(Group::join(ticket, rank, ranks, interrupt).unwrap()));
            let guests: Vec<_> = (1..ranks).map(guest).collect();
            let host = run(invitation.host(ranks, interrupt, Instant::now() + FORMATION_TIME).unwrap());
            std::iter::once(host).chain(guests.into_iter().map(|guest| guest.join().unwrap())).collect()
        })
    }

    #[test]
    fn every_rank_gets_the_same_bits_however_large_the_message() {
        let parts = [0, 1, 2].map(|rank| random(rank, 1 << 20));
        let sums: Vec<f32> = (0..1 << 20).map(|i| parts[0][i] + parts[1][i] + parts[2][i]).collect();
        let all = parts.concat();
        let agreed = on_each_rank(3, &Interrupt::default(), |mut group| {
            let (mut values, mut gathered) = (parts[group.rank].clone(), vec![0.0; all.len()]);
            group.all_gather(&values, &mut gathered).unwrap();
            group.all_reduce(&mut values).unwrap();
            (values == sums, gathered == all)
        });
        assert_eq!(agreed, [(true, true); 3]);
    }

    #[test]
    fn a_lost_peer_fails_every_other_rank() {
        let errors = on_each_rank(3, &Interrupt::default(), |mut group| {
            (group.rank != 2).then(|| group.all_reduce(&mut [1.0]).unwrap_err().to_string())
        });
        assert!(errors[0].as_ref().unwrap().contains("lost rank 2"), "{errors:?}");
        assert!(errors[1].as_ref().unwrap().contains("lost rank 0"), "{errors:?}");
    }

    #[test]
    fn a_peer_that_is_only_busy_is_waited_for() {
        let received = on_each_rank(2, &Interrupt::default(), |mut group| {
            // More than the sockets hold, for longer than it takes to notice a cut.
            let mut values = vec![group.rank as f32; 1 << 23];
            if group.rank == 0 {
                thread::sleep(Duration::from_secs(5));
            }
            group.all_reduce(&mut values).map(|()| values[0]).unwrap()
        });
        assert_eq!(received, [1.0, 1.0]);
    }

    #[test]
    fn ranks_out_of_step_fail() {
        let failed = on_each_rank(2, &Interrupt::default(), |mut group| {
            group.all_reduce(&mut vec![1.0; group.rank + 1]).is_err()
        });
        assert_eq!(failed, [true, true]);
    }

    #[test]
    fn an_interrupt_ends_the_wait_for_a_silent_peer() {
        let interrupt = Interrupt::default();
        let mut groups = on_each_rank(2, &interrupt, |group| group);
        interrupt.raise();
        assert!(groups[1].receive(0, &mut [0.0]).unwrap_err().to_string().contains("interrupted"));
    }

    #[test]
    fn callers_without_the_token_take_no_ranks_place() {
        let (invitation, ticket) = invite();
        let (address, interrupt) = (invitation.listener.local_addr().unwrap(), Interrupt::default());
        let deadline = Instant::now() + FORMATION_TIME;
        let strangers = [0, invitation.token ^ (1 << 127)].map(|token| {
            let mut link = Link::connect(address, &interrupt).unwrap();
            link.send(cast_slice(&[token, 1, 2]), deadline).map(|()| link).unwrap()
        });
        let host = thread::spawn(move || invitation.host(2, &Interrupt::default(), deadline));
        let mut guest = Group::join(&ticket, 1, 2, &interrupt).unwrap();
        host.join().unwrap().unwrap().send(1, &[7.0]).unwrap();
        let mut received = [0.0];
        guest.receive(0, &mut received).unwrap();
        assert_eq!(received, [7.0]);
        assert!(strangers.into_iter().all(|mut link| link.receive(&mut [], deadline).is_err()));
    }

    #[test]
    fn a_wrong_token_is_turned_away_and_the_host_gives_up() {
        let (invitation, _) = invite();
        let forged = format!("{} {}", invitation.listener.local_addr().unwrap(), invitation.token ^ 1);
        let deadline = Instant::now() + Duration::from_millis(300);
        let host = thread::spawn(move || invitation.host(2, &Interrupt::default(), deadline));
        assert!(Group::join(forged.as_bytes(), 1, 2, &Interrupt::default()).is_err());
        assert!(host.join().unwrap().err().unwrap().to_string().contains("rank 1 of 2 did not join"));
        assert!(Group::join(&[0xFF; 128], 1, 2, &Interrupt::default()).is_err());
    }
}
