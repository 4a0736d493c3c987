//! What the targets in `fuzz/` call. Each function panics if its input shows a fault.

use std::sync::Arc;

use flotilla_models::Checkpoint;
use prost::Message;

use crate::{
    Limits,
    catalog::Model,
    error::{ApiResult, ErrorKind},
    grpc,
    http::{embeddings, input},
    media::{Policy, Target},
    request::{Request, ValidRequest},
    tensor,
    text::{StopMatcher, StopStrings},
};

const CONTEXT: u32 = 2048;

/// All that a router does with a request before it looks for a replica, short of fetching pictures.
pub struct Validator(Target);

impl Validator {
    pub fn new(checkpoint: &Checkpoint) -> Option<Self> {
        let model = Arc::new(Model::read("fuzzed", checkpoint).ok()?);
        Some(Self(Target { model, context: CONTEXT, policy: Policy::default() }))
    }

    /// Reads `data` as the body of each route, as each gRPC message and as a saved tensor. Returns how many took it.
    pub fn check(&self, data: &[u8]) -> usize {
        let routes: [fn(&mut input::Fields) -> ApiResult<Request>; 5] = [
            input::chat,
            input::completion,
            |fields| Ok(input::responses(fields)?.0),
            |fields| Ok(input::generate(fields)?.0),
            |fields| Ok(embeddings::read(fields)?.0),
        ];
        let bodies = routes.map(|read| Some(read(&mut input::parse(data, &Limits::default()).ok()?)));
        let messages = [
            Message::decode(data).ok().map(grpc::input::chat),
            Message::decode(data).ok().map(grpc::input::completion),
            Message::decode(data).ok().map(grpc::input::embedding),
        ];
        let outcomes = bodies.into_iter().chain(messages).flatten().map(|request| self.validate(request?));
        let is_taken = |outcome: &ApiResult<()>| {
            let Err(error) = outcome else { return true };
            assert!(matches!(error.kind, ErrorKind::Invalid | ErrorKind::ContextExceeded), "{error:?}");
            false
        };
        outcomes.filter(is_taken).count()
            + usize::from(tensor::read_saved(data).is_ok_and(|it| it.into_features().is_ok()))
    }

    /// What passes must be safe to hand to a worker.
    fn validate(&self, mut request: Request) -> ApiResult<()> {
        let (Target { model, .. }, limits) = (&self.0, Limits::default());
        if !request.input.take_parts(&self.0, &limits.media)?.is_empty() {
            return Ok(());
        }
        let valid = ValidRequest::new(request, &[], model.clone(), CONTEXT, &limits)?;
        assert!(valid.choices() > 0 && valid.sampling.temperature.is_finite() && valid.sampling.top_p > 0.0);
        for prompt in &valid.prompts {
            assert!(!prompt.tokens.is_empty() && prompt.tokens.len() + prompt.max_tokens as usize <= CONTEXT as usize);
            let ids = [&prompt.tokens, &valid.sampling.stop_tokens, &valid.sampling.forced_tokens];
            assert!(ids.into_iter().flatten().all(|&id| (id as usize) < model.vocabulary));
        }
        Ok(())
    }
}

/// The first line of `data` holds stop strings and the rest the pieces of an answer, each parted by commas. Pushing
/// the pieces must give what a plain search of the whole answer does.
pub fn check_stop_strings(data: &[u8]) {
    let data = String::from_utf8_lossy(data);
    let Some((stops, pieces)) = data.split_once('\n') else { return };
    let (stops, text): (Vec<_>, _) =
        (stops.split(',').filter(|stop| !stop.is_empty()).collect(), pieces.replace(',', ""));
    let found = stops.iter().filter_map(|&stop| text.find(stop).map(|start| (start + stop.len(), start, stop))).min();
    let expected = found.map_or((&text[..], None), |(_, start, stop)| (&text[..start], Some(stop)));

    let stops = StopStrings::new(stops.into_iter().map(str::to_owned).collect());
    let (mut matcher, mut released) = (StopMatcher::new(&stops), String::new());
    let stop = pieces.split(',').find_map(|piece| matcher.push(&stops, piece, true, &mut released));
    if stop.is_none() {
        matcher.flush(&mut released);
    }
    assert_eq!((&released[..], stop), expected);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A seed that is refused would leave the fuzzer at the door.
    #[test]
    fn every_seed_is_a_valid_request() {
        let root = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
        let checkpoint = Checkpoint::open(&format!("{root}/tests/fixtures/checkpoints/llama"), "").unwrap();
        let validator = Validator::new(&checkpoint).unwrap();
        for seed in std::fs::read_to_string(format!("{root}/fuzz/seeds/requests.jsonl")).unwrap().lines() {
            assert!(validator.check(seed.as_bytes()) > 0, "{seed}");
        }
        check_stop_strings(b"EF,FG\nDE,FG");
    }
}
