//! What a worker has to offer the planner.

use std::fs;
use std::path::Path;

use flotilla_kernels::{cuda, memory_bandwidth};

use crate::error::{Error, Result};
use crate::{Device, Options};

#[derive(Clone, Debug, PartialEq)]
pub struct Description {
    /// This worker's share of its device's memory, whatever [`Options::memory`] says.
    pub memory_bytes: u64,
    /// Threads on the CPU, and its share of the memory's gigabytes a second on a GPU.
    pub speed: f32,
    pub device_name: String,
}

/// This may load the GPU driver, which blocks.
pub fn describe(options: &Options) -> Result<Description> {
    let sharers = options.device_sharers.max(1);
    let Device::Cuda(ordinal) = options.device else {
        let memory_bytes = host_memory() / sharers as u64;
        return Ok(Description { memory_bytes, speed: options.cpu_threads() as f32, device_name: "CPU".into() });
    };
    let gpus = cuda::devices()?;
    let gpu = gpus.get(ordinal).ok_or_else(|| {
        Error::Setup(format!("there is no cuda:{ordinal} among this machine's {} GPUs; check --device", gpus.len()))
    })?;
    Ok(Description {
        memory_bytes: (gpu.total_bytes / sharers) as u64,
        speed: memory_bandwidth(gpu).unwrap_or(1.0) / sharers as f32,
        device_name: gpu.name.clone(),
    })
}

/// The machine's memory, or its container's if that is less.
pub(crate) fn host_memory() -> u64 {
    /// Where the system does not say, the planner is not to be what stands in the way.
    const UNKNOWN_BYTES: u64 = 1 << 40;
    memory_under(Path::new("/")).unwrap_or(UNKNOWN_BYTES)
}

fn memory_under(root: &Path) -> Option<u64> {
    let read = |path: &Path| fs::read_to_string(root.join(path)).unwrap_or_default();
    let field = |path: &str, prefix: &str| {
        read(Path::new(path)).lines().find_map(|line| Some(line.strip_prefix(prefix)?.trim().to_owned()))
    };
    let total = field("proc/meminfo", "MemTotal:").and_then(|text| text.trim_end_matches(" kB").parse::<u64>().ok());
    let group = field("proc/self/cgroup", "0::/").unwrap_or_default();
    let limits = Path::new(&group).ancestors().map(|group| Path::new("sys/fs/cgroup").join(group).join("memory.max"));
    let limits = limits.chain(["sys/fs/cgroup/memory/memory.limit_in_bytes".into()]);
    limits.filter_map(|path| read(&path).trim().parse().ok()).chain(total.map(|kibibytes| kibibytes * 1024)).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_counts() {
        let root = tempfile::tempdir().unwrap();
        let after_writing = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
            memory_under(root.path())
        };
        assert_eq!(after_writing("proc/self/cgroup", "0::/pod/worker\n"), None);
        assert_eq!(after_writing("proc/meminfo", "MemTotal:       8 kB\nMemFree: 1 kB\n"), Some(8192));
        assert_eq!(after_writing("sys/fs/cgroup/pod/worker/memory.max", "max\n"), Some(8192));
        assert_eq!(after_writing("sys/fs/cgroup/pod/memory.max", "5000\n"), Some(5000));
        assert_eq!(after_writing("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n"), Some(4000));
    }
}
