//! Compiles grammars within bounds on size, time and stack.

use std::{
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use flotilla_models::Checkpoint;
use llguidance::{
    Matcher, ParserFactory,
    api::TopLevelGrammar,
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use tokio::sync::Semaphore;

use super::expansion::expanded_bytes;
use crate::{
    catalog::{Model, read_tokens},
    error::{ApiError, ApiResult, ErrorKind},
    text::Tokenizer,
};

const MAX_GRAMMAR_BYTES: usize = 512 << 10;
const MAX_EXPANDED_BYTES: u64 = 4 << 20;
/// llguidance's own limits count work, and refuse nearly all costly grammars long before this.
const COMPILE_TIME: Duration = Duration::from_secs(5);
/// Each takes a kilobyte or two, in every sequence that has the grammar.
const MAX_LEXER_STATES: usize = 50_000;
/// llguidance recurses along chains of rules and of `$ref`s, so its stack must grow with the grammar.
const STACK_BYTES: usize = 8 << 20;
const STACK_BYTES_PER_BYTE: usize = 1 << 10;
const MAX_FAULT_BYTES: usize = 400;

/// A compilation cannot be stopped, so it keeps its turn even once its request has been refused.
static TURNS: Semaphore = Semaphore::const_new(64);

/// Special tokens and end tokens are not text: a grammar has to name them.
pub fn factory(tokenizer: &Tokenizer, end_tokens: &[u32]) -> Result<Arc<ParserFactory>, String> {
    const MARK: u8 = TokTrie::SPECIAL_TOKEN_MARKER;
    let word = |id: u32| match tokenizer.bytes(id) {
        bytes if tokenizer.is_special(id) || end_tokens.contains(&id) => [&[MARK], bytes].concat(),
        // No UTF-8 has this byte, and here it would pass for the mark.
        bytes if bytes.contains(&MARK) => Vec::new(),
        bytes => bytes.to_vec(),
    };
    // llguidance gets an end token that is never sampled, since the real ones differ from request to request.
    let end = tokenizer.size() as u32;
    let words: Vec<_> = (0..end).map(word).chain([[&[MARK], &b"<|end of grammar|>"[..]].concat()]).collect();
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(TokTrie::from(&TokRxInfo::new(end + 1, end), &words)));
    let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
    let limits = factory.quiet().limits_mut();
    (limits.verbose_errors, limits.max_lexer_states) = (false, MAX_LEXER_STATES);
    Ok(Arc::new(factory))
}

/// Compiles Lark for a checkpoint's tokens exactly as its routers do. Workers have no tokenizer of their own.
pub fn worker_compiler(checkpoint: &Checkpoint) -> Result<impl Fn(&str) -> Result<Matcher, String> + use<>, String> {
    let (tokenizer, end_tokens) = read_tokens(checkpoint).map_err(|error| error.to_string())?;
    let factory = factory(&tokenizer.ok_or("the checkpoint has no tokenizer")?, &end_tokens)?;
    Ok(move |lark: &str| start(&factory, lark, ())?.recv().map_err(|error| error.to_string())?)
}

pub fn check_size(text: &str, field: &str) -> ApiResult<()> {
    check_bytes(text.len(), field)
}

pub(super) fn check_bytes(bytes: usize, field: &str) -> ApiResult<()> {
    if bytes > MAX_GRAMMAR_BYTES {
        let complaint = format!("makes a grammar of {bytes} bytes or more, and the limit is {MAX_GRAMMAR_BYTES}");
        return Err(ApiError::field(field, complaint));
    }
    Ok(())
}

/// Blocks until the grammar has compiled and given its first mask.
pub fn check(lark: &str, field: &str, model: &Model) -> ApiResult<()> {
    check_size(lark, field)?;
    model.tokenizer_for(field)?;
    if expanded_bytes(lark).is_none_or(|bytes| bytes > MAX_EXPANDED_BYTES) {
        let complaint = format!("has terminals that come to more than {MAX_EXPANDED_BYTES} bytes when written out");
        return Err(ApiError::field(
            field,
            complaint + ", or that use each other in a circle. Make some of them rules",
        ));
    }
    let busy = |cause| ErrorKind::Overloaded.because(format!("no grammar can be compiled now: {cause}"));
    let turn = TURNS.try_acquire().map_err(|_| busy("too many are being compiled".to_owned()))?;
    match start(model.grammars()?, lark, turn).map_err(busy)?.recv_timeout(COMPILE_TIME) {
        Ok(Ok(_)) => Ok(()),
        Ok(Err(fault)) => Err(ApiError::field(field, format!("cannot be enforced: {fault}"))),
        Err(_) => Err(ApiError::field(field, format!("did not compile within {COMPILE_TIME:?}. Simplify it"))),
    }
}

fn start(
    factory: &Arc<ParserFactory>,
    lark: &str,
    held: impl Send + 'static,
) -> Result<mpsc::Receiver<Result<Matcher, String>>, String> {
    let (factory, grammar) = (factory.clone(), TopLevelGrammar::from_lark(lark.to_owned()));
    let (sender, receiver) = mpsc::channel();
    let builder = thread::Builder::new().name("grammar".into());
    let spawned = builder.stack_size(STACK_BYTES + lark.len() * STACK_BYTES_PER_BYTE).spawn(move || {
        let _held = held;
        let mut matcher = Matcher::new(factory.create_parser(grammar));
        let compiled = matcher.compute_mask_or_eos().map(|_| matcher);
        // Whoever asked may have stopped waiting.
        let _ = sender.send(compiled.map_err(|error| summary(&error.to_string())));
    });
    spawned.map(|_| receiver).map_err(|error| format!("no thread can be started: {error}"))
}

/// One line, without the listing of the grammar or the backtrace that llguidance appends.
fn summary(fault: &str) -> String {
    let is_listing = |line: &str| line.split_once(" | ").is_some_and(|(number, _)| number.parse::<u32>().is_ok());
    let lines = fault.lines().map(str::trim).take_while(|line| !is_listing(line) && *line != "<backtrace>");
    let line = lines.collect::<Vec<_>>().join(" ");
    line[..line.floor_char_boundary(MAX_FAULT_BYTES)].to_owned()
}
