//! However a model or a prompt is cut up, the answer is the same.

use flotilla_proto::internal::{Admission, Batch, Load, Logprobs, Sampling, StepDone, TokenBias};

use super::checkpoint::tiny;
use super::replica::{Replica, admission, batch, greedy, load};

const GENERATED: usize = 8;

#[derive(Default)]
struct Answer {
    tokens: Vec<u32>,
    prompt: Vec<Logprobs>,
    sampled: Vec<Logprobs>,
}

fn prompt() -> Vec<u32> {
    (0..21).map(|index| (index * 37 + 100) % 101).collect()
}

fn sampling() -> Sampling {
    let logprobs = Some(2);
    Sampling { temperature: 0.8, seed: 5, frequency_penalty: 2.0, logprobs, prompt_logprobs: logprobs, ..greedy() }
}

/// Runs a sequence in slot 1, in chunks, behind a neighbour that decodes in slot 0.
async fn answer(replica: &mut Replica, sequence: Admission, chunk: usize) -> Answer {
    let mut answer = Answer { tokens: sequence.generated.clone(), ..Answer::default() };
    let mut to_compute = sequence.prompt.len() + sequence.generated.len() - sequence.cached_tokens as usize;
    let (mut admitted, mut last) = (vec![admission(0, &[7], greedy()), sequence], StepDone::default());
    while answer.tokens.len() < GENERATED {
        let count = to_compute.clamp(1, chunk);
        to_compute = to_compute.saturating_sub(count);
        let mut batch = batch(std::mem::take(&mut admitted), &[(1, count as u32), (0, 1)]);
        if replica.stages > 1 {
            (batch.accepted_slots, batch.accepted_tokens) = (last.slots, last.tokens);
        }
        last = replica.run(batch).await;
        assert_eq!(last.slots, if to_compute == 0 { vec![1, 0] } else { vec![0] });
        answer.tokens.extend(&last.tokens[..last.slots.len() - 1]);
        for entry in last.logprobs.drain(..) {
            assert_eq!(entry.slot, 1);
            answer.prompt.extend(entry.prompt);
            answer.sampled.extend(entry.sampled);
        }
    }
    replica.run(Batch { dropped_slots: vec![0, 1], ..Batch::default() }).await;
    answer
}

#[track_caller]
fn assert_same(actual: &[Logprobs], expected: &[Logprobs]) {
    assert_eq!(actual.len(), expected.len());
    for (actual, expected) in actual.iter().zip(expected) {
        let values = |logprobs: &Logprobs| [logprobs.logprob, logprobs.top_logprobs[0], logprobs.top_logprobs[1]];
        let close =
            values(actual).iter().zip(values(expected)).all(|(actual, expected)| (actual - expected).abs() < 1e-4);
        assert!(close, "{actual:?} is not {expected:?}");
    }
}

#[tokio::test]
async fn every_layout_and_chunk_size_gives_the_answer_of_one_worker() {
    for (tied, dummy_weights) in [(false, false), (true, false), (false, true)] {
        let folder = tiny(tied);
        let load = Load { dummy_weights, ..load(folder.path()) };
        let sequence = || admission(1, &prompt(), sampling());
        let expected = answer(&mut Replica::start(&load, 1, 1).await, sequence(), 47).await;
        assert_eq!((expected.prompt.len(), expected.sampled.len()), (20, GENERATED));
        for (stages, tensor_ranks, chunk) in [(1, 1, 1), (3, 1, 16), (1, 2, 20), (1, 3, 5), (1, 4, 47), (2, 2, 7)] {
            let actual = answer(&mut Replica::start(&load, stages, tensor_ranks).await, sequence(), chunk).await;
            assert_eq!(actual.tokens, expected.tokens, "pp={stages} tp={tensor_ranks}");
            assert_same(&actual.prompt, &expected.prompt);
            assert_same(&actual.sampled, &expected.sampled);
        }
    }
}

#[tokio::test]
async fn a_resumed_sequence_continues_from_cached_pages_as_it_would_have() {
    let folder = tiny(false);
    let mut replica = Replica::start(&load(folder.path()), 1, 1).await;
    let sequence = admission(1, &prompt(), sampling());
    let whole = answer(&mut replica, sequence.clone(), 47).await;
    let resumed = Admission { generated: whole.tokens[..3].into(), cached_tokens: 16, ..sequence };
    let resumed = answer(&mut replica, resumed, 47).await;
    assert_eq!(resumed.tokens, whole.tokens);
    assert_same(&resumed.prompt, &whole.prompt[16..]);
    assert_same(&resumed.sampled, &whole.sampled[3..]);
}

#[tokio::test]
async fn forced_tokens_score_as_they_do_in_a_prompt() {
    let folder = tiny(false);
    let mut replica = Replica::start(&load(folder.path()), 1, 1).await;
    let prompt = prompt();
    let (start, rest) = prompt.split_at(prompt.len() - GENERATED);
    let forced =
        answer(&mut replica, admission(1, start, Sampling { forced_tokens: rest.into(), ..sampling() }), 47).await;
    let scored = answer(&mut replica, admission(1, &prompt, sampling()), 47).await;
    assert_eq!(forced.tokens, rest);
    assert_same(&forced.sampled, &scored.prompt[start.len() - 1..]);
}

#[tokio::test]
async fn a_stop_token_is_banned_until_min_tokens() {
    let folder = tiny(false);
    let mut replica = Replica::start(&load(folder.path()), 1, 1).await;
    let logit_bias = vec![TokenBias { token: 9, bias: 100.0 }, TokenBias { token: 4, bias: 50.0 }];
    let sampling = Sampling { logit_bias, min_tokens: 3, stop_tokens: vec![9, 5000], ..greedy() };
    assert_eq!(answer(&mut replica, admission(1, &[1], sampling), 1).await.tokens, [4, 4, 4, 9, 9, 9, 9, 9]);
}
