//! How many KV pages a rank has room for.

use flotilla_kernels::{Memory, PAGE_TOKENS};

use crate::error::{Error, Result};

const GIB: usize = 1 << 30;
/// For the CUDA context, libraries, graphs and communicators, which the back end does not count.
const UNCOUNTED_BYTES: usize = 3 * GIB / 2;
const LEFT_FREE_BYTES: usize = GIB;
/// The prefix cache touches a whole pool in the end, so the host's stays modest.
const HOST_POOL_BYTES: usize = GIB;
/// It grows up to this size to hold one whole context.
const LARGEST_HOST_POOL_BYTES: usize = 4 * GIB;

/// `cap` is `--memory`.
pub fn check_cap(cap: Option<u64>, weight_bytes: u64, kv_bytes: u64) -> Result<()> {
    let Some(cap) = cap.filter(|&cap| weight_bytes + kv_bytes > cap) else { return Ok(()) };
    let kv = if kv_bytes > 0 { format!(" and {kv_bytes} of KV") } else { String::new() };
    Err(Error::Setup(format!(
        "{weight_bytes} bytes of weights{kv} exceed this worker's --memory of {cap}; raise it, or spread the model \
         over more workers"
    )))
}

pub fn host_pages(page_bytes: usize, context: usize) -> usize {
    let one_context = context.div_ceil(PAGE_TOKENS).min(LARGEST_HOST_POOL_BYTES / page_bytes);
    one_context.max(HOST_POOL_BYTES / page_bytes).max(1)
}

pub fn device_pages(page_bytes: usize, memory: Memory, utilization: f32, sharers: usize) -> Result<usize> {
    let share = (memory.total as f64 * f64::from(utilization)) as usize / sharers;
    let allowed = share.saturating_sub(memory.held + UNCOUNTED_BYTES);
    let available = memory.free.saturating_sub(LEFT_FREE_BYTES) / sharers;
    match allowed.min(available) / page_bytes {
        0 => {
            let [total, free, share, held, reserve] =
                [memory.total, memory.free, share, memory.held, UNCOUNTED_BYTES].map(|bytes| bytes as f64 / GIB as f64);
            Err(Error::Setup(format!(
                "no room for the KV cache: {free:.1} of the GPU's {total:.1} GiB are free, and of this worker's share \
                 of {share:.1} GiB, weights and buffers take {held:.1} and {reserve:.1} are kept in reserve. Free the \
                 GPU, raise --gpu-memory-utilization, lower --max-num-batched-tokens, or add GPUs with --tp or --pp"
            )))
        }
        pages => Ok(pages),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn a_device_pool_keeps_within_both_the_share_and_what_is_free() {
        let pages = |free, sharers| device_pages(MIB, Memory { total: 80 * GIB, free, held: 10 * GIB }, 0.75, sharers);
        assert_eq!(pages(69 * GIB, 1).unwrap(), 48 * 1024 + 512);
        assert_eq!(pages(59 * GIB, 2).unwrap(), 18 * 1024 + 512);
        assert_eq!(pages(9 * GIB, 2).unwrap(), 4 * 1024);
        assert!(pages(GIB, 1).unwrap_err().to_string().contains("1.0 of the GPU's 80.0 GiB are free"));
        assert!(pages(20 * GIB, 6).unwrap_err().to_string().contains("share of 10.0 GiB"));
    }

    #[test]
    fn a_host_pool_grows_only_to_hold_one_context() {
        assert_eq!([512, 32_768, 1 << 20].map(|context| host_pages(MIB, context)), [1024, 2048, 4096]);
    }
}
