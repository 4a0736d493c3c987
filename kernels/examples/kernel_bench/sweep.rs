//! Tries other plans for one matrix at a time, judged by the whole layer, since neighbouring kernels overlap.

use flotilla_kernels::Result;
use flotilla_kernels::cuda::{CudaBackend, StreamPlan, Tuning};

use crate::stack::{Operation, Stack};
use crate::{Sizes, WORK};

fn candidates(tokens: usize, (rows, columns): (usize, usize)) -> Vec<StreamPlan> {
    let widest = tokens.next_power_of_two().clamp(8, 128);
    let mut plans = Vec::new();
    for tile_tokens in [widest, widest / 2, widest / 4].into_iter().filter(|&tile| tile == widest || tile >= 16) {
        for (tile_rows, split) in [64, 128].into_iter().flat_map(|rows| [1, 2, 3, 4, 6, 8].map(|split| (rows, split))) {
            let blocks = rows.div_ceil(tile_rows) * tokens.div_ceil(tile_tokens) * split;
            if split == 1 || (blocks <= 528 && columns / split >= 128) {
                for (ring_kib, prefetch_blocks) in [(50, 0), (72, 0), (108, 0), (200, 0), (72, 16), (108, 16)] {
                    plans.push(StreamPlan { tile_tokens, tile_rows, split, ring_kib, prefetch_blocks });
                }
            }
        }
    }
    plans
}

pub fn search(backend: &mut CudaBackend, stack: &mut Stack, sizes: &Sizes) -> Result<()> {
    for work in WORK.into_iter().filter(|work| work.tokens == 1 && work.context < 1000) {
        backend.tuning().streamed_tokens = 0;
        println!("{work:?}: {:.1} with cuBLASLt", stack.time(backend, work, &Operation::LAYER)? * 1e6);
        backend.tuning().streamed_tokens = usize::MAX;
        for operation in [Operation::GateUp, Operation::Down, Operation::Qkv, Operation::Output] {
            let (matrix, mut times) = (sizes.matrix(operation), Vec::new());
            for plan in candidates(work.sequences, matrix) {
                backend.tuning().plans.insert(matrix, plan);
                times.push((stack.time(backend, work, &Operation::LAYER)?, plan));
            }
            times.sort_by(|a, b| a.0.total_cmp(&b.0));
            backend.tuning().plans.insert(matrix, times[0].1);
            let describe = |(time, plan): &(f64, StreamPlan)| {
                let StreamPlan { tile_tokens, tile_rows, split, ring_kib, prefetch_blocks } = plan;
                format!("{:.1} t{tile_tokens} r{tile_rows} s{split} k{ring_kib} p{prefetch_blocks}", time * 1e6)
            };
            println!("  {operation:?}: {}", times.iter().take(10).map(describe).collect::<Vec<_>>().join(", "));
        }
        *backend.tuning() = Tuning::default();
    }
    Ok(())
}
