//! Measures what processes use.

use std::fs;

use crate::Process;

/// Linux reports CPU time in these, whatever its own tick is.
const TICKS_A_SECOND: f64 = 100.0;

impl Process {
    /// In user and kernel mode, over all its threads.
    pub fn cpu_seconds(self) -> f64 {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.id())).unwrap();
        let times = stat.rsplit_once(')').unwrap().1.split_whitespace().skip(11).take(2);
        times.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / TICKS_A_SECOND
    }
}

/// Lets this process hold thousands of connections.
pub fn allow_open_files(count: u64) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    #[allow(unsafe_code)]
    // SAFETY: the pointers are to a live `rlimit`.
    let failed = unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit) != 0
            || libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: limit.rlim_cur.max(count), ..limit }) != 0
    };
    assert!(!failed, "this test needs {count} open files, and the hard limit is {}", limit.rlim_max);
}
