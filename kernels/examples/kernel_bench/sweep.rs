//! Tries other plans for one matrix at a time, judged by the whole layer, since neighbouring kernels overlap.

use flotilla_kernels::Result;
use flotilla_kernels::cuda::{CudaBackend, Handover, StreamPlan, Tuning};

use crate::stack::{Operation, Stack};
use crate::{Sizes, WORK};

const MULTIPROCESSORS: usize = 132;
const MATRICES: [Operation; 4] = [Operation::GateUp, Operation::Down, Operation::Qkv, Operation::Output];

fn divisions(plan: StreamPlan, tokens: usize, (rows, columns): (usize, usize)) -> Vec<StreamPlan> {
    let widest = tokens.next_power_of_two().clamp(8, 64);
    let mut plans = Vec::new();
    for tile_tokens in [widest, widest / 2, widest / 4].into_iter().filter(|&tile| tile == widest || tile >= 16) {
        for (tile_rows, split) in [64, 128].into_iter().flat_map(|rows| [1, 2, 3, 4, 6, 8].map(|split| (rows, split))) {
            let blocks = rows.div_ceil(tile_rows) * tokens.div_ceil(tile_tokens) * split;
            if split == 1 || (blocks <= 3 * MULTIPROCESSORS && columns / split >= 128) {
                plans.extend([72, 108, 200].map(|ring_kib| StreamPlan {
                    tile_tokens,
                    tile_rows,
                    split,
                    ring_kib,
                    ..plan
                }));
            }
        }
    }
    plans
}

fn pacings(plan: StreamPlan) -> Vec<StreamPlan> {
    let handovers = [Handover::Start, Handover::Input, Handover::LastCopy, Handover::Sums];
    let with_window = |window_kib| handovers.map(|handover| StreamPlan { window_kib, handover, ..plan });
    [16, 32, 48, 64, 96, 200].into_iter().flat_map(with_window).collect()
}

fn describe((time, plan): &(f64, StreamPlan)) -> String {
    let StreamPlan { tile_tokens, tile_rows, split, ring_kib, window_kib, handover } = plan;
    format!("{:.1} {tile_tokens}x{tile_rows}/{split} {ring_kib}:{window_kib} {handover:?}", time * 1e6)
}

pub fn search(backend: &mut CudaBackend, stack: &mut Stack, sizes: &Sizes) -> Result<()> {
    for work in WORK.into_iter().filter(|work| work.tokens == 1 && work.context < 1000 && work.sequences <= 64) {
        backend.tuning().streamed_tokens = 0;
        println!("{work:?}: {:.1} with cuBLASLt", stack.time(backend, work, &Operation::LAYER)? * 1e6);
        backend.tuning().streamed_tokens = usize::MAX;
        for round in 0..3 {
            for operation in MATRICES {
                let matrix = sizes.matrix(operation);
                let best = backend.tuning().plan(MULTIPROCESSORS, work.sequences, matrix.0, matrix.1);
                let mut times = Vec::new();
                for plan in if round == 1 { divisions(best, work.sequences, matrix) } else { pacings(best) } {
                    backend.tuning().plans.insert(matrix, plan);
                    times.push((stack.time(backend, work, &Operation::LAYER)?, plan));
                }
                times.sort_by(|a, b| a.0.total_cmp(&b.0));
                backend.tuning().plans.insert(matrix, times[0].1);
                println!("  {operation:?}: {}", times.iter().take(12).map(describe).collect::<Vec<_>>().join(", "));
            }
        }
        *backend.tuning() = Tuning::default();
    }
    Ok(())
}
