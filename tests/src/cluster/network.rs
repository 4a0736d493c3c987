//! The hosts that a test's processes run on: a loopback address, or network namespaces that can be cut apart.

use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use tokio::process::Command;

use crate::run;

#[derive(Clone)]
pub struct Host {
    pub address: IpAddr,
    /// `None` on loopback.
    namespace: Option<Arc<File>>,
}

impl Host {
    /// A loopback address that no other test has, in this process or another.
    pub(super) fn loopback() -> Self {
        static NEXT: AtomicU8 = AtomicU8::new(2);
        let [.., high, low] = std::process::id().to_be_bytes();
        Self { address: Ipv4Addr::new(127, high, low, NEXT.fetch_add(1, Ordering::Relaxed)).into(), namespace: None }
    }

    /// Makes `command` run on this host.
    pub(super) fn adopt(&self, command: &mut Command) {
        if let Some(namespace) = self.namespace.clone() {
            #[allow(unsafe_code)]
            // SAFETY: the closure makes one system call, which is safe between fork and exec.
            unsafe {
                command.pre_exec(move || enter(&namespace));
            }
        }
    }

    /// Feeds `script` to a program that changes this host's network.
    async fn configure(&self, program: &str, option: &str, script: &str) {
        assert!(self.namespace.is_some(), "the machine's own network is not a test's to change");
        let mut command = Command::new(program);
        self.adopt(&mut command);
        run(command.args([option, "-"]), script).await.success();
    }

    async fn ip(&self, script: &str) {
        self.configure("ip", "-batch", script).await;
    }

    async fn nft(&self, script: &str) {
        self.configure("nft", "--file", script).await;
    }
}

/// Hosts on one bridge, with no route to anywhere else. It needs root.
///
/// The test's thread, and so all that it starts, is on the `hub` host until this is dropped. No namespace has a name,
/// so the kernel removes each with its last process, however the test ends.
pub struct Network {
    pub hub: Host,
    hosts: Vec<Host>,
    outside: File,
}

impl Network {
    pub async fn new() -> Self {
        let outside = current_namespace();
        let hub = Self::host(1);
        enter(hub.namespace.as_ref().unwrap()).unwrap();
        hub.ip(&format!(
            "link set lo up\nlink add name hub type bridge\naddress add {}/24 dev hub\nlink set hub up\n",
            hub.address
        ))
        .await;
        Self { hosts: vec![hub.clone()], hub, outside }
    }

    fn host(number: usize) -> Host {
        let namespace = std::thread::spawn(|| {
            #[allow(unsafe_code)]
            // SAFETY: `unshare` takes no pointers, and changes only this thread.
            let result = unsafe { libc::unshare(libc::CLONE_NEWNET) };
            assert_eq!(result, 0, "cannot make a network namespace without root: {}", io::Error::last_os_error());
            current_namespace()
        });
        Host {
            address: Ipv4Addr::new(10, 0, 0, number as u8).into(),
            namespace: Some(namespace.join().unwrap().into()),
        }
    }

    pub async fn add_host(&mut self) -> Host {
        let number = self.hosts.len() + 1;
        let host = Self::host(number);
        let namespace = format!("/proc/{}/fd/{}", std::process::id(), host.namespace.as_ref().unwrap().as_raw_fd());
        self.hub
            .ip(&format!(
                "link add name port{number} type veth peer name eth0 netns {namespace}\n\
                 link set port{number} master hub up\n"
            ))
            .await;
        host.ip(&format!("link set lo up\naddress add {}/24 dev eth0\nlink set eth0 up\n", host.address)).await;
        self.hosts.push(host.clone());
        host
    }

    /// Drops the packets between two hosts as they arrive, so that senders meet silence and no error.
    pub async fn cut(&self, one: &Host, other: &Host) {
        for (receiver, sender) in [(one, other), (other, one)] {
            receiver
                .nft(&format!(
                    "add table ip cut\n\
                     add chain ip cut input {{ type filter hook input priority 0; }}\n\
                     add rule ip cut input ip saddr {} drop\n",
                    sender.address
                ))
                .await;
        }
    }

    /// Cuts a host from all others.
    pub async fn isolate(&self, host: &Host) {
        for other in self.hosts.iter().filter(|other| other.address != host.address) {
            self.cut(host, other).await;
        }
    }

    /// Undoes every cut.
    pub async fn heal(&self) {
        for host in &self.hosts {
            host.nft("flush ruleset\n").await;
        }
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        enter(&self.outside).unwrap();
    }
}

fn current_namespace() -> File {
    File::open("/proc/thread-self/ns/net").unwrap()
}

/// Moves the calling thread into a network namespace.
fn enter(namespace: &File) -> io::Result<()> {
    #[allow(unsafe_code)]
    // SAFETY: `setns` takes no pointers, and the descriptor is open.
    let result = unsafe { libc::setns(namespace.as_raw_fd(), libc::CLONE_NEWNET) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
