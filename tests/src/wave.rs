//! The load under which faults are injected: 32 concurrent streams whose undisturbed answers are known.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use flotilla_kernels::noise;
use futures::future::join_all;
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use tokio::task::JoinHandle;

use crate::{Api, Choice, OVERLAP_TRIES, Server, TOLERANCE, eventually, merged};

pub const STREAMS: usize = 32;
/// The choices of all the streams.
pub const SEQUENCES: usize = STREAMS + STREAMS / 4;
const USUAL_FIXTURE: &str = "llama";
const TOKENS: usize = 128;
/// A stream is under way once it has had this many tokens, so that a resume has some to carry over.
const UNDER_WAY: usize = 8;

/// The request of one stream.
#[derive(Clone, Copy)]
pub struct Lane(pub usize);

impl Lane {
    fn prompt(self) -> Vec<usize> {
        (0..8 + self.0).map(|position| (37 * self.0 + 11 * position * position + 3) % 500).collect()
    }

    fn temperature(self) -> f64 {
        [0.0, 1.0, 0.8, 0.0][self.0 % 4]
    }

    fn choices(self) -> usize {
        [1, 1, 2, 1][self.0 % 4]
    }

    /// A penalty shows whether a resume tells generated tokens from the prompt.
    fn frequency_penalty(self) -> f64 {
        [0.0, 0.0, 0.0, 0.5][self.0 % 4]
    }

    fn seed(self) -> u64 {
        1000 + self.0 as u64
    }

    pub fn request(self) -> Value {
        json!({
            "prompt": self.prompt(),
            "temperature": self.temperature(),
            "n": self.choices(),
            "frequency_penalty": self.frequency_penalty(),
            "seed": self.seed(),
            "max_tokens": TOKENS,
            "ignore_eos": true,
            "return_token_ids": true,
        })
    }

    /// What the sampler maximises, for the last of `tokens` after those before it.
    async fn score(self, api: &Api, choice: usize, tokens: &[u32]) -> f64 {
        let request = json!({
            "prompt": self.prompt(), "forced_token_ids": tokens, "max_tokens": tokens.len(), "ignore_eos": true, "logprobs": 0,
        });
        let (&token, earlier) = tokens.split_last().unwrap();
        let repeats = earlier.iter().filter(|&&other| other == token).count();
        let score =
            api.choice(request).await.logprobs[earlier.len()].logprob - self.frequency_penalty() * repeats as f64;
        if self.temperature() == 0.0 {
            return score;
        }
        let key = noise::key(self.seed(), choice as u32, (self.prompt().len() + earlier.len()) as u32);
        score / self.temperature() + f64::from(noise::gumbel(key, token))
    }

    /// How far `found` scores below `expected` at the first token in which they differ.
    pub async fn shortfall(self, api: &Api, choice: usize, found: &[u32], expected: &[u32]) -> f64 {
        let fork = found.iter().zip(expected).position(|(one, other)| one != other).expect("the answers differ");
        self.score(api, choice, &expected[..=fork]).await - self.score(api, choice, &found[..=fork]).await
    }

    /// Asserts the same tokens, up to one that recomputing may have changed because it was all but a tie.
    pub async fn check(self, api: &Api, found: &[Choice], expected: &[Choice]) {
        assert_eq!(found.len(), self.choices());
        for (choice, (found, expected)) in found.iter().zip(expected).enumerate() {
            let context = format!("stream {}, choice {choice}:\n{:?}\nfor\n{:?}", self.0, found.ids, expected.ids);
            assert_eq!((found.ids.len(), &*found.finish_reason), (expected.ids.len(), "length"), "{context}");
            assert_eq!(found.usage["prompt_tokens"], self.prompt().len(), "{context}");
            assert_eq!(found.usage["completion_tokens"], expected.ids.len() * self.choices(), "{context}");
            if found.ids == expected.ids {
                assert_eq!(found.text, expected.text, "{context}");
            } else {
                let shortfall = self.shortfall(api, choice, &found.ids, &expected.ids).await;
                assert!(shortfall.abs() <= 2.0 * TOLERANCE, "the scores are {shortfall} apart in {context}");
            }
        }
    }
}

/// What one worker, left in peace, answers to each lane.
async fn undisturbed(fixture: &'static str) -> &'static [Vec<Choice>] {
    static ANSWERS: Mutex<BTreeMap<&str, &OnceCell<Vec<Vec<Choice>>>>> = Mutex::new(BTreeMap::new());
    let answers = *ANSWERS.lock().unwrap().entry(fixture).or_insert_with(|| Box::leak(Box::default()));
    let record = async || {
        let server = Server::of(fixture, "").await;
        let answers = join_all((0..STREAMS).map(|lane| server.choices(Lane(lane).request()))).await;
        assert!(answers.iter().flatten().all(|choice| choice.ids.len() == TOKENS));
        answers
    };
    answers.get_or_init(record).await
}

struct Stream {
    tokens_read: Arc<AtomicUsize>,
    /// Gives the choices, and the longest wait for the next token.
    reader: JoinHandle<(Vec<Choice>, Duration)>,
}

impl Stream {
    async fn open(api: &Api, request: Value) -> Self {
        let mut events = api.stream(request).await;
        let tokens_read = Arc::new(AtomicUsize::new(0));
        let count = tokens_read.clone();
        let reader = tokio::spawn(async move {
            let (mut chunks, mut last_token, mut pause) = (Vec::new(), None, Duration::ZERO);
            while let Some(chunk) = events.next().await {
                if let Some(tokens) = chunk["choices"][0]["token_ids"].as_array().filter(|tokens| !tokens.is_empty()) {
                    count.fetch_add(tokens.len(), Ordering::Relaxed);
                    pause = pause.max(last_token.replace(Instant::now()).map_or(Duration::ZERO, |last| last.elapsed()));
                }
                chunks.push(chunk);
            }
            (Choice::all_in(&chunks), pause)
        });
        Self { tokens_read, reader }
    }

    fn is_under_way(&self) -> bool {
        self.tokens_read.load(Ordering::Relaxed) >= UNDER_WAY
    }
}

/// One stream for each lane, against a server or cluster that has a fixture, `llama` unless told otherwise, as
/// [`crate::MODEL`].
#[must_use = "only `finish` checks the answers"]
pub struct Wave {
    fixture: &'static str,
    api: Api,
    streams: Vec<Stream>,
    resumes_before: usize,
}

/// What a wave went through.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    /// The longest that a client waited between two tokens.
    pub pause: Duration,
    /// Sequences that the router sent again.
    pub resumes: usize,
}

impl Wave {
    /// Opens the streams, and returns when every one is under way and none has ended.
    pub async fn start(api: &Api) -> Self {
        Self::start_until(api, STREAMS).await
    }

    /// For replicas that cannot run them all at once: returns when `under_way` of the streams are.
    pub async fn start_until(api: &Api, under_way: usize) -> Self {
        Self::start_of_until(USUAL_FIXTURE, api, under_way).await
    }

    pub async fn start_of(fixture: &'static str, api: &Api) -> Self {
        Self::start_of_until(fixture, api, STREAMS).await
    }

    async fn start_of_until(fixture: &'static str, api: &Api, under_way: usize) -> Self {
        undisturbed(fixture).await;
        for _ in 0..OVERLAP_TRIES {
            let wave = Self { fixture, ..Self::open(api).await };
            if wave.gets_under_way(under_way).await {
                return wave;
            }
            wave.finish().await;
        }
        panic!("in every wave, a stream ended before the others were under way");
    }

    pub async fn await_under_way(&self, streams: usize) {
        assert!(self.gets_under_way(streams).await, "a stream ended before the others were under way");
    }

    /// False if a stream ends first.
    async fn gets_under_way(&self, streams: usize) -> bool {
        let under_way = || self.streams.iter().filter(|stream| stream.is_under_way()).count();
        eventually("the streams are under way", async || self.in_flight() < STREAMS || under_way() >= streams).await;
        self.in_flight() == STREAMS
    }

    /// Returns as soon as the streams are accepted.
    pub async fn open(api: &Api) -> Self {
        static WAVES: AtomicUsize = AtomicUsize::new(0);
        // With a salt of its own, a resume finds nothing of an earlier wave in the prefix cache.
        let salt = WAVES.fetch_add(1, Ordering::Relaxed).to_string();
        let extras = json!({"cache_salt": salt, "stream_options": {"include_usage": true}});
        let resumes_before = api.resumes().await;
        let streams = (0..STREAMS).map(|lane| Stream::open(api, merged(Lane(lane).request(), extras.clone())));
        Self { fixture: USUAL_FIXTURE, api: api.clone(), streams: join_all(streams).await, resumes_before }
    }

    pub fn in_flight(&self) -> usize {
        self.streams.iter().filter(|stream| !stream.reader.is_finished()).count()
    }

    /// Reads the streams to their ends, and asserts that each is the undisturbed answer.
    pub async fn finish(self) -> Outcome {
        let (api, resumes_before) = (self.api.clone(), self.resumes_before);
        let pause = self.finish_with(&api).await;
        Outcome { pause, resumes: api.resumes().await - resumes_before }
    }

    /// The same where the router or the model may be gone by then, so that `scorer` must judge any near-tie.
    pub async fn finish_with(self, scorer: &Api) -> Duration {
        let mut pause = Duration::ZERO;
        for (lane, (stream, expected)) in self.streams.into_iter().zip(undisturbed(self.fixture).await).enumerate() {
            let (choices, longest_wait) = stream.reader.await.unwrap_or_else(|_| panic!("stream {lane} was lost"));
            Lane(lane).check(scorer, &choices, expected).await;
            pause = pause.max(longest_wait);
        }
        pause
    }

    /// Finishes a wave whose only replica broke, so that every sequence must have been resumed.
    pub async fn finish_resumed(self) -> Outcome {
        let outcome = self.finish().await;
        assert!(outcome.resumes >= SEQUENCES, "not every sequence was resumed: {outcome:?}");
        outcome
    }
}

/// Begins `work` in the middle of a wave, and sends wave after wave until it is done. Returns the resumes too.
pub async fn under_load<T>(api: Api, work: impl Future<Output = T>) -> (T, usize) {
    under_load_of(USUAL_FIXTURE, api, work).await
}

pub async fn under_load_of<T>(fixture: &'static str, api: Api, work: impl Future<Output = T>) -> (T, usize) {
    let (mut wave, is_done) = (Wave::start_of(fixture, &api).await, Cell::new(false));
    let waves = async {
        let mut resumes = 0;
        loop {
            resumes += wave.finish().await.resumes;
            if is_done.get() {
                return resumes;
            }
            wave = Wave { fixture, ..Wave::open(&api).await };
        }
    };
    let work = async {
        let result = work.await;
        is_done.set(true);
        result
    };
    tokio::join!(work, waves)
}
