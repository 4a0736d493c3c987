//! Checks a request again, so that a faulty router cannot take a replica down.

use flotilla_proto::internal::{
    AdapterRoom, GenerateRequest, MAX_LOGIT_BIASES, MAX_STOP_TOKENS, MAX_TOP_LOGPROBS, Sampling,
};
use tonic::Status;

use crate::media::MediaRules;

/// What a replica accepts.
#[derive(Clone, Debug, Default)]
pub struct Limits {
    pub commit: String,
    pub vocabulary: usize,
    pub context_length: usize,
    /// Running and waiting sequences together.
    pub sequences: usize,
    /// Beyond `vocabulary`: they have an embedding and no logit.
    pub input_only_tokens: usize,
    pub media: MediaRules,
    pub adapter_room: Option<AdapterRoom>,
}

impl Limits {
    pub fn check(&self, request: &GenerateRequest) -> Result<(), Status> {
        if request.commit != self.commit {
            return Err(Status::failed_precondition(format!(
                "the request is for commit {:?}, but this replica serves {:?}",
                request.commit, self.commit
            )));
        }
        self.check_adapter(request)?;
        let sampling = request.sampling.as_ref().ok_or_else(|| Status::invalid_argument("`sampling` is missing"))?;
        self.check_lengths(request)
            .and_then(|()| self.check_ids(request, sampling))
            .and_then(|()| check_sampling(sampling))
            .and_then(|()| self.media.check(&request.media, request.prompt.len()))
            .map_err(Status::invalid_argument)
    }

    /// In a rollout that makes room for an adapter, other replicas have it first. The router tries those.
    fn check_adapter(&self, request: &GenerateRequest) -> Result<(), Status> {
        let Some(adapter) = &request.adapter else { return Ok(()) };
        if adapter.digest.is_empty() {
            return Err(Status::invalid_argument("`adapter` has no digest"));
        }
        if self.adapter_room.is_some_and(|room| adapter.rank <= room.rank) {
            return Ok(());
        }
        let cause = format!("the replica has no room for `{}` until its model has been updated", adapter.name);
        Err(Status::resource_exhausted(cause))
    }

    fn check_lengths(&self, request: &GenerateRequest) -> Result<(), String> {
        let (prompt, generated, max_tokens) = (request.prompt.len(), request.generated.len(), request.max_tokens);
        if prompt == 0 {
            Err("the prompt is empty; it needs at least one token".into())
        } else if generated > max_tokens as usize {
            Err(format!("{generated} tokens are already generated, but max_tokens is {max_tokens}"))
        } else if prompt + max_tokens as usize > self.context_length {
            Err(format!(
                "{prompt} prompt tokens and {max_tokens} output tokens exceed the context of {} tokens",
                self.context_length
            ))
        } else {
            Ok(())
        }
    }

    fn check_ids(&self, request: &GenerateRequest, sampling: &Sampling) -> Result<(), String> {
        let biased: Vec<_> = sampling.logit_bias.iter().map(|entry| entry.token).collect();
        for (field, ids) in [
            ("prompt", &request.prompt),
            ("generated", &request.generated),
            ("stop_tokens", &sampling.stop_tokens),
            ("forced_tokens", &sampling.forced_tokens),
            ("logit_bias", &biased),
        ] {
            let end = self.vocabulary + if field == "prompt" { self.input_only_tokens } else { 0 };
            if let Some(id) = ids.iter().find(|&&id| id as usize >= end) {
                return Err(format!("`{field}` has token id {id}, but the model has {} tokens", self.vocabulary));
            }
        }
        if sampling.grammar != 0 {
            return Err("`sampling.grammar` is the coordinator's to set".into());
        }
        if sampling.vocabulary_size == 0 || sampling.vocabulary_size as usize > self.vocabulary {
            let size = sampling.vocabulary_size;
            return Err(format!("`vocabulary_size` is {size}; it must be from 1 to {}", self.vocabulary));
        }
        Ok(())
    }
}

fn check_sampling(sampling: &Sampling) -> Result<(), String> {
    for (field, count, most) in [
        ("logit_bias", sampling.logit_bias.len(), MAX_LOGIT_BIASES),
        ("stop_tokens", sampling.stop_tokens.len(), MAX_STOP_TOKENS),
        ("logprobs", sampling.logprobs() as usize, MAX_TOP_LOGPROBS),
        ("prompt_logprobs", sampling.prompt_logprobs() as usize, MAX_TOP_LOGPROBS),
    ] {
        if count > most {
            return Err(format!("`{field}` has {count} entries; the most is {most}"));
        }
    }
    let any = f32::MIN..=f32::MAX;
    let biases = sampling.logit_bias.iter().map(|entry| ("logit_bias", entry.bias, any.clone()));
    let mut numbers = [
        ("temperature", sampling.temperature, 0.0..=f32::MAX),
        ("top_p", sampling.top_p, 0.0..=1.0),
        ("min_p", sampling.min_p, 0.0..=1.0),
        ("repetition_penalty", sampling.repetition_penalty, 0_f32.next_up()..=f32::MAX),
        ("presence_penalty", sampling.presence_penalty, any.clone()),
        ("frequency_penalty", sampling.frequency_penalty, any.clone()),
    ]
    .into_iter()
    .chain(biases);
    match numbers.find(|(_, value, range)| !range.contains(value)) {
        Some((field, value, _)) => Err(format!("`{field}` cannot be {value}")),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use flotilla_proto::internal::{Adapter, TokenBias};
    use tonic::Code;

    use super::*;
    use crate::scheduler::tests::request;

    fn check(change: impl FnOnce(&mut GenerateRequest)) -> Result<(), Status> {
        let mut request = request(vec![1, 2, 3], 5);
        change(&mut request);
        Limits { vocabulary: 1000, context_length: 8, sequences: 1, ..Limits::default() }.check(&request)
    }

    fn sampling(request: &mut GenerateRequest) -> &mut Sampling {
        request.sampling.as_mut().unwrap()
    }

    #[test]
    fn a_request_that_exactly_fills_the_context_passes() {
        check(|_| {}).unwrap();
    }

    #[test]
    fn an_adapter_without_room_is_sent_elsewhere_whether_or_not_it_is_a_resume() {
        let adapter = Adapter { name: "sql".into(), digest: "1".into(), rank: 32, ..Adapter::default() };
        for resumed in [false, true] {
            let request = GenerateRequest { adapter: Some(adapter.clone()), resumed, ..request(vec![1], 1) };
            let codes = [None, Some(16), Some(32)].map(|rank| {
                let adapter_room = rank.map(|rank| AdapterRoom { slots: 1, rank });
                Limits { adapter_room, ..Limits::default() }.check_adapter(&request).map_err(|status| status.code())
            });
            assert_eq!(codes, [Err(Code::ResourceExhausted), Err(Code::ResourceExhausted), Ok(())]);
        }
    }

    #[test]
    fn each_refusal_names_its_cause() {
        type Change = fn(&mut GenerateRequest);
        let cases: [(Change, &str); 11] = [
            (|it| it.prompt.clear(), "empty"),
            (|it| it.max_tokens = 6, "3 prompt tokens and 6 output tokens exceed the context of 8"),
            (|it| it.max_tokens = u32::MAX, "exceed the context"),
            (|it| it.generated = vec![0; 6], "6 tokens are already generated"),
            (|it| it.prompt[1] = 1000, "`prompt` has token id 1000"),
            (|it| it.sampling = None, "`sampling` is missing"),
            (|it| sampling(it).forced_tokens = vec![4000], "`forced_tokens` has token id 4000"),
            (|it| sampling(it).logit_bias = vec![TokenBias { token: 1, bias: f32::INFINITY }], "cannot be inf"),
            (|it| sampling(it).logprobs = Some(129), "the most is 128"),
            (|it| sampling(it).temperature = f32::NAN, "`temperature` cannot be NaN"),
            (|it| sampling(it).vocabulary_size = 1001, "from 1 to 1000"),
        ];
        for (change, cause) in cases {
            let status = check(change).unwrap_err();
            assert_eq!(status.code(), Code::InvalidArgument);
            assert!(status.message().contains(cause), "{status} should say {cause}");
        }
        assert_eq!(check(|it| it.commit = "abc".into()).unwrap_err().code(), Code::FailedPrecondition);
    }
}
