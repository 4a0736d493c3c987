//! Chooses tokens from logits, as [`Choice`] defines it.

use std::borrow::Cow;
use std::collections::HashMap;

use super::elementwise::{exp, exponentiate, maximum};
use crate::{Choice, Filters, Output, Penalties, Sampled, Slot, noise};

/// No draw of [`noise::gumbel`] reaches this.
const NOISE_BOUND: f32 = 23.0;

/// An [`Output`] that owns its data.
pub struct Request {
    method: Method,
    slot: Option<Slot>,
    logprobs: Option<usize>,
    tentative: Option<Vec<u32>>,
}

enum Method {
    Forced(u32),
    Draw(Draw),
}

struct Draw {
    vocabulary_size: usize,
    biases: Vec<(u32, f32)>,
    banned: Vec<u32>,
    /// A bit for each token that may be chosen.
    allowed: Option<Vec<u32>>,
    penalties: Option<Penalties>,
    temperature: f32,
    filters: Filters,
    noise_key: u64,
}

#[derive(Clone, Default)]
struct History {
    last_chosen: u32,
    /// How often each token was generated; 0 for one that is only in the prompt.
    counts: HashMap<u32, u32>,
}

impl History {
    fn count(&mut self, generated: &[u32]) {
        generated.iter().for_each(|&token| *self.counts.entry(token).or_default() += 1);
    }
}

pub struct Sampler {
    slots: Vec<History>,
}

impl Sampler {
    pub fn new(slots: usize) -> Self {
        Self { slots: vec![History::default(); slots] }
    }

    pub fn last_chosen(&self, slot: Slot) -> u32 {
        self.slots[slot.0 as usize].last_chosen
    }

    pub fn reset_counts(&mut self, slot: Slot, prompt: &[u32], generated: &[u32]) {
        self.slots[slot.0 as usize].counts = prompt.iter().map(|&token| (token, 0)).collect();
        self.add_counts(slot, generated);
    }

    pub fn add_counts(&mut self, slot: Slot, generated: &[u32]) {
        self.slots[slot.0 as usize].count(generated);
    }

    pub fn choose(&self, request: &Request, logits: &[f32]) -> Sampled {
        let token = match &request.method {
            Method::Forced(token) => *token,
            Method::Draw(draw) => {
                let mut history = request.slot.map(|slot| Cow::Borrowed(&self.slots[slot.0 as usize]));
                if let (Some(history), Some(uncounted), Some(_)) = (&mut history, &request.tentative, draw.penalties) {
                    history.to_mut().count(uncounted);
                }
                draw.winner(&draw.scores(logits, history.as_deref()))
            }
        };
        match request.logprobs {
            Some(alternatives) => with_logprobs(token, logits, alternatives),
            None => Sampled { token, ..Sampled::default() },
        }
    }

    pub fn record(&mut self, request: &Request, token: u32) {
        if let Some(slot) = request.slot.filter(|_| request.tentative.is_none()) {
            let history = &mut self.slots[slot.0 as usize];
            history.last_chosen = token;
            history.count(&[token]);
        }
    }
}

impl Request {
    pub fn new(output: &Output<'_>) -> Self {
        let method = match output.choice {
            Choice::Forced(token) => Method::Forced(token),
            Choice::Sample { vocabulary_size, biases, banned, penalties, temperature, filters, noise_key } => {
                let (biases, banned) = (biases.to_vec(), banned.to_vec());
                Method::Draw(Draw {
                    vocabulary_size,
                    biases,
                    banned,
                    allowed: None,
                    penalties,
                    temperature,
                    filters,
                    noise_key,
                })
            }
        };
        Self { method, slot: output.slot, logprobs: output.logprobs, tentative: output.tentative.map(<[u32]>::to_vec) }
    }

    pub fn allow(&mut self, mask: &[u32]) {
        if let Method::Draw(draw) = &mut self.method {
            draw.allowed = Some(mask.to_vec());
        }
    }
}

fn without_nans(logits: &[f32]) -> Vec<f32> {
    logits.iter().map(|&logit| if logit.is_nan() { f32::NEG_INFINITY } else { logit }).collect()
}

impl Draw {
    fn scores(&self, logits: &[f32], history: Option<&History>) -> Vec<f32> {
        let mut scores = without_nans(&logits[..logits.len().min(self.vocabulary_size)]);
        if let Some(mask) = &self.allowed {
            for (token, score) in scores.iter_mut().enumerate() {
                if mask.get(token / 32).is_none_or(|word| word >> (token % 32) & 1 == 0) {
                    *score = f32::NEG_INFINITY;
                }
            }
        }
        let mut adjust = |token: u32, change: &dyn Fn(f32) -> f32| {
            if let Some(score) = scores.get_mut(token as usize) {
                // `max` turns a NaN into a ban.
                *score = change(*score).max(f32::NEG_INFINITY);
            }
        };
        self.biases.iter().for_each(|&(token, bias)| adjust(token, &|score| score + bias));
        self.banned.iter().for_each(|&token| adjust(token, &|_| f32::NEG_INFINITY));
        if let (Some(Penalties { repetition, presence, frequency }), Some(history)) = (self.penalties, history) {
            for (&token, &count) in &history.counts {
                let cost = if count > 0 { presence + frequency * count as f32 } else { 0.0 };
                adjust(token, &|score| if score > 0.0 { score / repetition } else { score * repetition } - cost);
            }
        }
        scores
    }

    fn winner(&self, scores: &[f32]) -> u32 {
        let best = maximum(scores);
        let favourite = scores.iter().position(|&score| score == best).unwrap_or(0) as u32;
        if self.temperature == 0.0 || !best.is_finite() {
            return favourite;
        }
        let floor = self.lowest_kept(scores, best);
        let (mut winner, mut record) = (favourite, noise::gumbel(self.noise_key, favourite));
        for (token, &score) in (0..).zip(scores) {
            // Measured from the best, a tiny temperature cannot overflow or drown the noise.
            let scaled = (score - best) / self.temperature;
            if score >= floor && scaled + NOISE_BOUND > record {
                let value = scaled + noise::gumbel(self.noise_key, token);
                if value > record || (value == record && token < winner) {
                    (winner, record) = (token, value);
                }
            }
        }
        winner
    }

    /// Every filter keeps the scores from some value up.
    fn lowest_kept(&self, scores: &[f32], best: f32) -> f32 {
        if self.filters == Filters::NONE {
            return f32::MIN;
        }
        let Filters { min_p, top_k, top_p } = self.filters;
        let weight = |score: f32| exp((score - best) / self.temperature);
        let descending = |one: &f32, other: &f32| other.total_cmp(one);

        let mut kept = scores.to_vec();
        if min_p > 0.0 {
            kept.retain(|&score| weight(score) >= min_p);
        }
        if (1..kept.len()).contains(&top_k) {
            let last = *kept.select_nth_unstable_by(top_k - 1, descending).1;
            kept.retain(|&score| score >= last);
        }
        if top_p < 1.0 {
            let total: f64 = kept.iter().map(|&score| f64::from(weight(score))).sum();
            // Even all together, tokens this light hold less than the share that is cut: they need no sorting.
            let negligible = (1.0 - f64::from(top_p)) * total / kept.len() as f64 / 2.0;
            kept.retain(|&score| f64::from(weight(score)) >= negligible);
            kept.sort_unstable_by(descending);
            let mut held = 0.0;
            let last = kept.iter().position(|&score| {
                held += f64::from(weight(score));
                held >= f64::from(top_p) * total
            });
            kept.truncate(last.map_or(kept.len(), |last| last + 1));
        }
        kept.into_iter().fold(best, f32::min)
    }
}

fn with_logprobs(token: u32, logits: &[f32], alternatives: usize) -> Sampled {
    let mut scores = without_nans(logits);
    let mut top: Vec<(u32, f32)> = Vec::with_capacity(alternatives + 1);
    for (candidate, &score) in (0..).zip(&scores) {
        if top.len() < alternatives || top.last().is_some_and(|&(_, worst)| score > worst) {
            top.insert(top.partition_point(|&(_, other)| other >= score), (candidate, score));
            top.truncate(alternatives);
        }
    }
    let (best, chosen) = (maximum(&scores), scores.get(token as usize).copied().unwrap_or(f32::NEG_INFINITY));
    let log_total = exponentiate(&mut scores, 1.0).ln();
    top.iter_mut().for_each(|(_, score)| *score = *score - best - log_total);
    Sampled { token, logprob: chosen - best - log_total, top }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::tests::assert_close;

    const DRAWS: u32 = 40_000;

    fn draw(temperature: f32, filters: Filters) -> Draw {
        let (biases, banned) = (Vec::new(), Vec::new());
        Draw {
            vocabulary_size: usize::MAX,
            biases,
            banned,
            allowed: None,
            penalties: None,
            temperature,
            filters,
            noise_key: 0,
        }
    }

    fn greedy() -> Draw {
        draw(0.0, Filters::NONE)
    }

    fn choose(sampler: &Sampler, draw: Draw, logits: &[f32]) -> u32 {
        sampler
            .choose(
                &Request { method: Method::Draw(draw), slot: Some(Slot(0)), logprobs: None, tentative: None },
                logits,
            )
            .token
    }

    /// Requires each count to lie within 4.5 standard deviations of its expectation.
    fn assert_distributed(outcomes: impl Iterator<Item = u32>, weights: &[f32]) {
        let mut counts = vec![0.0; weights.len()];
        outcomes.for_each(|outcome| counts[outcome as usize] += 1.0);
        let (draws, total): (f32, f32) = (counts.iter().sum(), weights.iter().sum());
        for (count, weight) in counts.iter().zip(weights) {
            let share = weight / total;
            assert!((count - draws * share).abs() <= 4.5 * (draws * share * (1.0 - share)).sqrt(), "{counts:?}");
        }
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        let probabilities = [0.1, 0.4, 0.05, 0.25, 0.1, 0.07, 0.03f32];
        let none = Filters::NONE;
        let cases = [
            (1.0, none, probabilities),
            (0.5, none, probabilities.map(|p| p * p)),
            (1.0, Filters { top_k: 99, ..none }, probabilities),
            (1.0, Filters { top_k: 2, ..none }, [0.0, 0.4, 0.0, 0.25, 0.0, 0.0, 0.0]),
            (1.0, Filters { top_k: 3, ..none }, [0.1, 0.4, 0.0, 0.25, 0.1, 0.0, 0.0]),
            (1.0, Filters { top_p: 0.7, ..none }, [0.1, 0.4, 0.0, 0.25, 0.1, 0.0, 0.0]),
            (1.0, Filters { min_p: 0.15, ..none }, [0.1, 0.4, 0.0, 0.25, 0.1, 0.07, 0.0]),
            (1.0, Filters { top_k: 2, top_p: 0.6, ..none }, [0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0]),
            (1.0, Filters { top_p: 1e-4, ..none }, [0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0]),
            (1e-40, none, [0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0]),
        ];
        let logits = probabilities.map(|p| p.ln() + 9.0);
        for (temperature, filters, expected) in cases {
            let keys = (0..DRAWS).map(|position| noise::key(7, 0, position));
            assert_distributed(
                keys.map(|key| Draw { noise_key: key, ..draw(temperature, filters) }.winner(&logits)),
                &expected,
            );
        }
    }

    #[test]
    fn neighbouring_seeds_choices_and_positions_are_independent() {
        let roll = |noise_key| Draw { noise_key, ..draw(1.0, Filters::NONE) }.winner(&[0.0; 4]);
        for (seed, choice, position) in [(1, 0, 0), (0, 1, 0), (0, 0, 1)] {
            let pair = |n| roll(noise::key(2 * n, 0, 5)) * 4 + roll(noise::key(2 * n + seed, choice, 5 + position));
            assert_distributed((0..u64::from(DRAWS)).map(pair), &[1.0; 16]);
        }
    }

    #[test]
    fn a_long_tail_keeps_its_share() {
        let mut logits = vec![0.0; 2001];
        logits[0] = 2000f32.ln();
        let winner = |seed| Draw { noise_key: noise::key(seed, 0, 0), ..draw(1.0, Filters::NONE) }.winner(&logits);
        assert_distributed((0..4000).map(|seed| winner(seed).div_ceil(1000)), &[2.0, 1.0, 1.0]);
    }

    #[test]
    fn bans_biases_nans_and_the_tokenizer_limit_the_choice() {
        let sampler = Sampler::new(1);
        let logits = [f32::NAN, 2.0, 2.0, 1.0, 9.0];
        let short = || Draw { vocabulary_size: 4, ..greedy() };
        assert_eq!(choose(&sampler, greedy(), &logits), 4);
        assert_eq!(choose(&sampler, short(), &logits), 1);
        assert_eq!(choose(&sampler, Draw { banned: vec![1, 77], ..short() }, &logits), 2);
        assert_eq!(choose(&sampler, Draw { biases: vec![(3, 1.5), (4, 9.0)], ..short() }, &logits), 3);
        assert_eq!(choose(&sampler, Draw { banned: vec![1, 2, 3], temperature: 1.0, ..short() }, &logits), 0);
        assert_eq!(choose(&sampler, draw(1.0, Filters::NONE), &[0.0, f32::INFINITY]), 1);
    }

    #[test]
    fn a_mask_bans_all_but_its_tokens_before_the_filters() {
        let sampler = Sampler::new(1);
        let logits: Vec<f32> = (0..70).map(|token| token as f32).collect();
        let masked = |draw| Draw { allowed: Some(vec![1 << 31, 0b101]), ..draw };
        assert_eq!(choose(&sampler, masked(greedy()), &logits), 34);
        assert_eq!(choose(&sampler, masked(Draw { banned: vec![32, 34], ..greedy() }), &logits), 31);
        assert_eq!(choose(&sampler, masked(Draw { biases: vec![(33, f32::INFINITY)], ..greedy() }), &logits), 34);
        assert_eq!(choose(&sampler, masked(draw(9.0, Filters { top_k: 1, ..Filters::NONE })), &logits), 34);
    }

    #[test]
    fn penalties_tell_the_prompt_from_what_was_generated() {
        let mut sampler = Sampler::new(1);
        sampler.reset_counts(Slot(0), &[4], &[4]);
        sampler.reset_counts(Slot(0), &[0, 1, 2], &[2, 3]);
        sampler.record(&Request { method: Method::Forced(3), slot: Some(Slot(0)), logprobs: None, tentative: None }, 3);
        let penalties = Some(Penalties { repetition: 2.0, presence: 0.5, frequency: 0.25 });
        let scores = Draw { penalties, ..greedy() }.scores(&[4.0, -4.0, 4.0, 4.0, 4.0], Some(&sampler.slots[0]));
        assert_eq!(scores, [2.0, -8.0, 1.25, 1.0, 4.0]);
        assert_eq!(sampler.last_chosen(Slot(0)), 3);
    }

    #[test]
    fn logprobs_cover_the_whole_head_unmodified() {
        let method = Method::Draw(Draw { vocabulary_size: 3, biases: vec![(0, 9.0)], ..greedy() });
        let logits = [0.1, 0.2, 0.2, 0.5f32].map(|p| p.ln() + 3.0);
        let sampled =
            Sampler::new(0).choose(&Request { method, slot: None, logprobs: Some(3), tentative: None }, &logits);
        let (tokens, logprobs): (Vec<u32>, Vec<f32>) = sampled.top.into_iter().unzip();
        assert_eq!((sampled.token, tokens), (0, vec![3, 1, 2]));
        assert_close(&logprobs, &[0.5, 0.2, 0.2].map(f32::ln), 1e-6);
        assert_close(&[sampled.logprob], &[0.1f32.ln()], 1e-6);
    }
}
