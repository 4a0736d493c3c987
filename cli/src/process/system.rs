//! What this process asks of the operating system.

use std::path::PathBuf;

use anyhow::Context;

/// Ask early: once an upgrade has replaced the file, the answer names the one that is gone.
pub fn program() -> anyhow::Result<PathBuf> {
    std::env::current_exe().context("cannot find this program's file, to start workers from")
}

/// Each client holds a socket, and the usual soft limit of 1,024 is below the length of the queue.
#[allow(unsafe_code)]
pub fn raise_open_file_limit() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls get a pointer to a live `rlimit`. If either fails, the limit stays as it was.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit) == 0 {
            limit.rlim_cur = limit.rlim_max;
            libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit);
        }
    }
}

/// Skips the exit handlers of libraries: a GPU driver's can wait for a kernel that will never finish.
#[allow(unsafe_code)]
pub fn exit_at_once(status: u8) -> ! {
    // SAFETY: `_exit` takes no pointers and may be called from any thread.
    unsafe { libc::_exit(status.into()) }
}
