//! Times each kernel at real sizes, beside its floor on an H100. `--library` adds the same with cuBLASLt alone, and
//! `--sweep` searches for better ways to divide the streamed products. `--sparse` leaves out the dense shapes, and
//! `--hybrid` times only Qwen3.5's mixers and its tower.
//! `--packed` times FP8 and int4 weights instead.

mod experts;
mod hybrid;
mod latent;
mod packed;
mod stack;
mod sweep;

use flotilla_kernels::cuda::{CudaBackend, Tuning};
use flotilla_kernels::{Capacity, Dtype, Result};
use stack::{Operation, Sampling, Stack};

const BYTES_A_SECOND: f64 = 3.0e12;
const OPERATIONS_A_SECOND: f64 = 798e12;
const CONTEXT: usize = 32_768;

struct Sizes {
    name: &'static str,
    hidden: usize,
    inner: usize,
    query_heads: usize,
    kv_heads: usize,
    head_size: usize,
    vocabulary: usize,
    /// Enough that their weights do not fit in the cache.
    layers: usize,
}

#[rustfmt::skip]
const SHAPES: [Sizes; 3] = [
    Sizes { name: "qwen3-30b-a3b, with one expert", hidden: 2048, inner: 768, query_heads: 32, kv_heads: 4, head_size: 128, vocabulary: 151_936, layers: 12 },
    Sizes { name: "llama-3.1-8b", hidden: 4096, inner: 14336, query_heads: 32, kv_heads: 8, head_size: 128, vocabulary: 128_256, layers: 6 },
    Sizes { name: "qwen2.5-0.5b", hidden: 896, inner: 4864, query_heads: 14, kv_heads: 2, head_size: 64, vocabulary: 151_936, layers: 24 },
];

/// Each of `sequences` adds `tokens`, and then holds `context`.
#[derive(Clone, Copy, Debug)]
struct Work {
    sequences: usize,
    tokens: usize,
    context: usize,
}

const fn decode(sequences: usize, context: usize) -> Work {
    Work { sequences, tokens: 1, context }
}

const WORK: [Work; 11] = [
    decode(1, 384),
    decode(16, 900),
    decode(32, 640),
    decode(64, 900),
    decode(96, 900),
    decode(128, 900),
    decode(192, 900),
    decode(256, 900),
    decode(1, CONTEXT),
    Work { sequences: 16, tokens: 512, context: 512 },
    Work { sequences: 1, tokens: 8192, context: 8192 },
];

impl Sizes {
    /// Rows and columns.
    fn matrix(&self, operation: Operation) -> (usize, usize) {
        match operation {
            Operation::Qkv => ((self.query_heads + 2 * self.kv_heads) * self.head_size, self.hidden),
            Operation::Attention => (0, 0),
            Operation::Output => (self.hidden, self.query_heads * self.head_size),
            Operation::GateUp => (2 * self.inner, self.hidden),
            Operation::Down => (self.hidden, self.inner),
            Operation::Head => (self.vocabulary, self.hidden),
        }
    }

    fn floor_seconds(&self, operation: Operation, Work { sequences, tokens, context }: Work) -> f64 {
        let (rows, columns) = self.matrix(operation);
        let (elements, multiplications) = match operation {
            Operation::Attention => {
                let pairs = tokens * (2 * context - tokens + 1) / 2;
                let of_head = 2 * sequences * self.head_size;
                (of_head * self.kv_heads * context, of_head * self.query_heads * pairs)
            }
            Operation::Head => (rows * columns, rows * columns * sequences),
            _ => (rows * columns, rows * columns * sequences * tokens),
        };
        floor_seconds(elements as f64, multiplications as f64)
    }
}

/// For reading this many 16-bit elements, and for this many multiplications with their additions.
fn floor_seconds(elements: f64, multiplications: f64) -> f64 {
    (2.0 * elements / BYTES_A_SECOND).max(2.0 * multiplications / OPERATIONS_A_SECOND)
}

fn report(backend: &mut CudaBackend, stack: &mut Stack, sizes: &Sizes) -> Result<()> {
    println!(
        "| Sequences × tokens, context | QKV | Attention | Output | Gate, up | Down | Layer | Head | Sampling: greedy, plain, filtered |"
    );
    for work in WORK {
        print!("| {} × {}, {} |", work.sequences, work.tokens, work.context);
        for operations in Operation::LAYER.chunks(1).chain([&Operation::LAYER[..], &[Operation::Head]]) {
            let floor: f64 = operations.iter().map(|&operation| sizes.floor_seconds(operation, work)).sum();
            print!(" {:.1} ({:.1}) |", stack.time(backend, work, operations)? * 1e6, floor * 1e6);
        }
        let [greedy, plain, filtered] = [Sampling::GREEDY, Sampling::PLAIN, Sampling::FILTERED]
            .map(|sampling| stack.time_sampling(backend, work, sampling));
        println!(" {:.0}, {:.0}, {:.0} |", greedy? * 1e6, plain? * 1e6, filtered? * 1e6);
    }
    Ok(())
}

fn main() -> Result<()> {
    let asked = |flag| std::env::args().any(|argument| argument == flag);
    if asked("--packed") {
        return packed::report(asked("--sweep"));
    }
    hybrid::report()?;
    if asked("--hybrid") {
        return Ok(());
    }
    experts::report(asked("--sweep"), None)?;
    latent::report()?;
    for sizes in &SHAPES[..if asked("--sparse") { 1 } else { SHAPES.len() }] {
        let capacity = Capacity { tokens: 8192, sequences: 256, context: CONTEXT, vocabulary: sizes.vocabulary };
        let mut backend = CudaBackend::new(0, Dtype::Bf16, capacity)?;
        let mut stack = Stack::new(&mut backend, sizes, None)?;
        println!("\n{}: microseconds (floor)", sizes.name);
        report(&mut backend, &mut stack, sizes)?;
        if asked("--library") {
            *backend.tuning() = Tuning {
                streamed_tokens: 0,
                least_gate_share: f32::INFINITY,
                timed_algorithms: false,
                ..Tuning::default()
            };
            println!("With cuBLASLt's first suggestion for every product");
            report(&mut backend, &mut stack, sizes)?;
            *backend.tuning() = Tuning::default();
        }
        if asked("--sweep") {
            sweep::search(&mut backend, &mut stack, sizes)?;
        }
    }
    Ok(())
}
