//! Starts, finds and signals the processes of a test.

use std::ffi::OsStr;
use std::fs;
use std::process::{ExitStatus, Stdio};

use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::{binary, in_time};

/// The binary under test, with `arguments` split at white space.
pub fn flotilla(arguments: &str) -> Command {
    let mut command = supervised(binary::path());
    command.args(arguments.split_whitespace());
    command
}

/// It leads its own process group, as under a shell, and dies with the test's thread even if that is killed.
pub(crate) fn supervised(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.stdin(Stdio::null()).process_group(0);
    #[allow(unsafe_code)]
    // SAFETY: the closure makes one system call, which is safe between fork and exec.
    unsafe {
        command.pre_exec(|| {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            Ok(())
        });
    }
    command
}

/// What a command left behind.
#[derive(Debug)]
pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// The output of a command that must have succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.status.success(), "{}\n{}\n{}", self.status, self.stdout, self.stderr);
        self.stdout
    }

    /// The complaint of a command that must have failed in good order.
    #[track_caller]
    pub fn failure(self) -> String {
        assert!(matches!(self.status.code(), Some(1 | 2)), "{}\n{}\n{}", self.status, self.stdout, self.stderr);
        assert!(!self.stderr.contains("panicked"), "{}", self.stderr);
        self.stderr
    }
}

/// Runs a command to its end, with `input` as its standard input.
pub async fn run(command: &mut Command, input: &str) -> Finished {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let name = format!("{:?}", command.as_std());
    let mut child = command.spawn().unwrap_or_else(|error| panic!("cannot run {name}: {error}"));
    // A command that fails early closes its input, and its status tells more than the broken pipe.
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes()).await;
    let output = in_time(&name, child.wait_with_output()).await.unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Finished { status: output.status, stdout: text(&output.stdout), stderr: text(&output.stderr) }
}

/// A process that a test started, or its child. The start time tells it from a later process with the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Process {
    started: u64,
    id: i32,
}

impl Process {
    /// The process and its parent's id, unless it has ended.
    fn read(id: i32) -> Option<(Self, i32)> {
        let stat = fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
        let fields: Vec<&str> = stat.rsplit_once(')')?.1.split_whitespace().collect();
        let process = Self { started: fields[19].parse().ok()?, id };
        (!matches!(fields[0], "Z" | "X")).then_some((process, fields[1].parse().ok()?))
    }

    pub fn with_id(id: u32) -> Option<Self> {
        Some(Self::read(id.try_into().ok()?)?.0)
    }

    pub fn id(self) -> i32 {
        self.id
    }

    /// Its own memory, without the pages of mapped files, which the kernel drops and reads again as it likes.
    pub fn resident_bytes(self) -> u64 {
        self.memory("RssAnon:")
    }

    /// The most that it has ever had in memory, mapped files included.
    pub fn peak_bytes(self) -> u64 {
        self.memory("VmHWM:")
    }

    /// Mapped files included. Unlike the peak, sandboxed kernels report it too.
    pub fn mapped_bytes(self) -> u64 {
        self.memory("VmRSS:")
    }

    /// From now on an allocation fails, and so ends the process, if it would take its data more than this further.
    pub fn cap_growth(self, bytes: usize) {
        let cap = self.memory("VmData:") + bytes as u64;
        let limit = libc::rlimit { rlim_cur: cap, rlim_max: cap };
        #[allow(unsafe_code)]
        // SAFETY: one pointer is to a live `rlimit`, and the other may be null.
        let failed = unsafe { libc::prlimit(self.id, libc::RLIMIT_DATA, &raw const limit, std::ptr::null_mut()) != 0 };
        assert!(!failed, "{}", std::io::Error::last_os_error());
    }

    fn memory(self, figure: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id)).unwrap();
        let kibibytes = status.lines().find_map(|line| line.strip_prefix(figure)?.strip_suffix("kB"));
        kibibytes.expect("the process has ended").trim().parse::<u64>().unwrap() * 1024
    }

    /// Oldest first.
    pub fn children(self) -> Vec<Self> {
        if !self.is_alive() {
            return Vec::new();
        }
        let mut children: Vec<Self> = fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| Self::read(entry.ok()?.file_name().to_str()?.parse().ok()?))
            .filter_map(|(process, parent)| (parent == self.id).then_some(process))
            .collect();
        children.sort();
        children
    }

    pub fn is_alive(self) -> bool {
        Self::read(self.id).is_some_and(|(process, _)| process == self)
    }

    pub fn signal(self, signal: i32) {
        self.send(self.id, signal);
    }

    /// Signals the group that this process leads, as a terminal does on Ctrl-C.
    pub fn signal_group(self, signal: i32) {
        self.send(-self.id, signal);
    }

    fn send(self, target: i32, signal: i32) {
        if self.is_alive() {
            #[allow(unsafe_code)]
            // SAFETY: `kill` takes no pointers.
            unsafe {
                libc::kill(target, signal);
            }
        }
    }
}
