//! Llama's products with packed weights. A sweep changes one thing in one matrix's plan at a time, and judges by the
//! whole layer, since neighbouring kernels overlap.

use flotilla_kernels::cuda::{CudaBackend, Handover, PackedPlan};
use flotilla_kernels::{Capacity, Dtype, Quantisation, Result};

use crate::stack::{Operation, Stack};
use crate::{CONTEXT, SHAPES, Sizes, WORK, Work, decode};

const SIZES: &Sizes = &SHAPES[1];
const PRODUCTS: [Operation; 4] = [Operation::Qkv, Operation::Output, Operation::GateUp, Operation::Down];

/// Of the bytes of 16-bit weights, and of the time that multiplying them takes.
pub fn shares(to: Quantisation) -> (f64, f64) {
    if to == Quantisation::Fp8 { (0.5, 0.5) } else { (4.25 / 16.0, 1.0) }
}

fn floor_seconds(to: Quantisation, operation: Operation, work: Work) -> f64 {
    let ((rows, columns), (bytes, time)) = (SIZES.matrix(operation), shares(to));
    let tokens = match operation {
        Operation::Attention => return SIZES.floor_seconds(operation, work),
        Operation::Head => work.sequences,
        _ => work.sequences * work.tokens,
    };
    crate::floor_seconds((rows * columns) as f64 * bytes, (rows * columns * tokens) as f64 * time)
}

pub fn report(sweeping: bool) -> Result<()> {
    for to in [Quantisation::Int4, Quantisation::Fp8] {
        let capacity = Capacity { tokens: 8192, sequences: 256, context: CONTEXT, vocabulary: SIZES.vocabulary };
        let backend = &mut CudaBackend::new(0, Dtype::Bf16, capacity)?;
        let stack = &mut Stack::new(backend, SIZES, Some(to))?;
        println!("\n{} in {to:?}: microseconds (floor)", SIZES.name);
        println!("| Sequences × tokens, context | QKV | Output | Gate, up | Down | Layer | Head |");
        for work in WORK.into_iter().filter(|work| work.context < 1000) {
            print!("| {} × {}, {} |", work.sequences, work.tokens, work.context);
            for operations in PRODUCTS.chunks(1).chain([&Operation::LAYER[..], &[Operation::Head]]) {
                let floor: f64 = operations.iter().map(|&operation| floor_seconds(to, operation, work)).sum();
                print!(" {:.1} ({:.1}) |", stack.time(backend, work, operations)? * 1e6, floor * 1e6);
            }
            println!();
        }
        for sequences in [1, 16, 64, 128].into_iter().filter(|_| sweeping) {
            sweep(backend, stack, decode(sequences, if sequences == 1 { 384 } else { 64 }))?;
        }
        crate::experts::report(false, Some(to))?;
    }
    Ok(())
}

/// The plans that differ from this one in one choice.
fn neighbours(plan: PackedPlan, choice: usize, tokens: usize) -> Vec<PackedPlan> {
    match choice {
        0 if tokens > 32 => {
            let widths = [64, 128, 256].into_iter().filter(|&width| width <= tokens && (width < 256 || plan.fp8_input));
            widths.flat_map(|tile_tokens| [1, 2, 3].map(|split| PackedPlan { tile_tokens, split, ..plan })).collect()
        }
        1 if tokens <= 32 => [1, 2, 3, 4, 6, 8].map(|split| PackedPlan { split, ..plan }).into(),
        2 => [54, 72, 108, 216].map(|ring_kib| PackedPlan { ring_kib, ..plan }).into(),
        3 if tokens <= 32 => [18, 36, 72, 216].map(|window_kib| PackedPlan { window_kib, ..plan }).into(),
        4 => [Handover::Start, Handover::Input, Handover::LastCopy, Handover::Sums]
            .map(|handover| PackedPlan { handover, ..plan })
            .into(),
        _ => Vec::new(),
    }
}

fn describe(PackedPlan { tile_tokens, split, ring_kib, window_kib, handover, .. }: PackedPlan) -> String {
    format!("{tile_tokens}/{split} {ring_kib}:{window_kib} {handover:?}")
}

fn sweep(backend: &mut CudaBackend, stack: &mut Stack, work: Work) -> Result<()> {
    let mut least = stack.time(backend, work, &Operation::LAYER)?;
    println!("{work:?}: {:.1}", least * 1e6);
    for (index, operation) in PRODUCTS.into_iter().enumerate().rev() {
        let mut best = backend.packed_plan(stack.weight(index), work.sequences).expect("the weights are packed");
        print!("  {operation:?} from {}:", describe(best));
        for choice in 0..5 {
            let start = best;
            for plan in neighbours(start, choice, work.sequences).into_iter().filter(|&plan| plan != start) {
                backend.tuning().packed.plans.insert(SIZES.matrix(operation), plan);
                let time = stack.time(backend, work, &Operation::LAYER)?;
                print!(" {:.1} {},", time * 1e6, describe(plan));
                if time < least {
                    (least, best) = (time, plan);
                }
            }
        }
        backend.tuning().packed.plans.insert(SIZES.matrix(operation), best);
        println!("\n    best {:.1} {}", least * 1e6, describe(best));
    }
    backend.tuning().packed.plans.clear();
    Ok(())
}
