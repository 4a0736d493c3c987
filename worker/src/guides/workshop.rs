//! The threads that compile grammars and compute masks, and the tokens that they work with.

use std::num::NonZero;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::thread::available_parallelism;

use flotilla_models::{Checkpoint, StageRank};
use llguidance::Matcher;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::error::{Error, Result};
use crate::lock;

const MAX_MASK_THREADS: usize = 16;
/// So that one costly grammar does not hold up the next.
const COMPILE_THREADS: usize = 2;

/// Turns Lark into a matcher for one checkpoint's tokens.
pub type Compiler = Arc<dyn Fn(&str) -> Result<Matcher, String> + Send + Sync>;
pub type ReadCompiler = fn(&Checkpoint) -> Result<Compiler, String>;

/// It is made for a shard's first grammar, and outlives epochs.
pub struct Workshop {
    pub(super) rank: StageRank,
    source: (String, String),
    read: ReadCompiler,
    compiler: Mutex<Option<Compiler>>,
    compile_threads: ThreadPool,
    pub(super) mask_threads: ThreadPool,
}

impl Workshop {
    /// `source` is the checkpoint's name and commit.
    pub fn new(source: (String, String), rank: StageRank, read: ReadCompiler) -> Result<Self> {
        let pool = |name: &'static str, threads| {
            let pool = ThreadPoolBuilder::new().num_threads(threads).thread_name(move |_| name.to_owned()).build();
            pool.map_err(|error| Error::Setup(format!("cannot start the threads for grammars: {error}")))
        };
        let cores = available_parallelism().map_or(1, NonZero::get);
        let (compile_threads, mask_threads) =
            (pool("grammars", COMPILE_THREADS)?, pool("masks", cores.min(MAX_MASK_THREADS))?);
        Ok(Self { rank, source, read, compiler: Mutex::default(), compile_threads, mask_threads })
    }

    pub(super) fn compile_later(&self, job: impl FnOnce() + Send + 'static) {
        self.compile_threads.spawn_fifo(job);
    }

    pub(super) fn compile(&self, lark: &str) -> Result<Matcher, String> {
        without_panic(|| self.compiler()?(lark))
    }

    /// A failure is not remembered, since the files may come back.
    fn compiler(&self) -> Result<Compiler, String> {
        let mut kept = lock(&self.compiler);
        if let Some(compiler) = &*kept {
            return Ok(compiler.clone());
        }
        let checkpoint = Checkpoint::open(&self.source.0, &self.source.1).map_err(|error| error.to_string());
        let compiler = checkpoint.and_then(|checkpoint| (self.read)(&checkpoint));
        Ok(kept.insert(compiler.map_err(|cause| format!("a worker cannot read the tokenizer: {cause}"))?).clone())
    }
}

/// A grammar may fail its own request, and nothing else.
pub(super) fn without_panic<T>(job: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(job)).unwrap_or_else(|_| Err("the grammar engine panicked".into()))
}
