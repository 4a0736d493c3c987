//! Turns one sequence's tokens into the deltas of its answer.

use std::{iter, sync::Arc};

use flotilla_proto::internal::{self, GenerateUpdate, Logprobs};

use super::{Delta, Finish, Opening, ScoredToken};
use crate::{
    media::Attached,
    reading::Reader,
    request::ValidRequest,
    text::{Detokenizer, StopMatcher},
};

pub struct Choice {
    request: Arc<ValidRequest>,
    index: u32,
    /// Gathered until the first token, and `None` from then on.
    prompt_scores: Option<Vec<Logprobs>>,
    /// All that the client has been given, from which a resume goes on.
    generated: Vec<u32>,
    characters: usize,
    detokenizer: Detokenizer,
    matcher: StopMatcher,
    /// The text of the token in hand, kept to save an allocation a token.
    piece: String,
    reader: Option<Box<Reader>>,
    reasoning_tokens: usize,
}

impl Choice {
    pub fn new(request: Arc<ValidRequest>, index: u32) -> Self {
        Self {
            index,
            prompt_scores: Some(Vec::new()),
            generated: Vec::new(),
            characters: 0,
            detokenizer: Detokenizer::continuing(request.special_tokens),
            matcher: StopMatcher::new(&request.stops),
            piece: String::new(),
            reader: request.reading.reader().map(Box::new),
            reasoning_tokens: 0,
            request,
        }
    }

    pub fn generated(&self) -> &[u32] {
        &self.generated
    }

    /// Prepares for another replica, which scores the prompt from its start unless the client already has the scores.
    pub fn rewind(&mut self) {
        if let Some(scores) = &mut self.prompt_scores {
            scores.clear();
        }
    }

    /// `None` while there is nothing for the client. A delta with a finish is the last, whatever the update says.
    pub fn absorb(&mut self, mut update: GenerateUpdate) -> Option<Delta> {
        let ending = update.finish();
        if let Some(scores) = &mut self.prompt_scores {
            scores.append(&mut update.prompt_logprobs);
        }
        if update.tokens.is_empty() && ending == internal::Finish::Unspecified {
            return None;
        }
        let mut delta = Delta { index: self.index, ..Delta::default() };
        if let Some(scores) = self.prompt_scores.take() {
            self.open(&scores, &mut update, &mut delta);
        }
        let mut taken = 0;
        while let (Some(&id), None) = (update.tokens.get(taken), &delta.finish) {
            if let Some(alternatives) = self.request.sampling.logprobs {
                delta.logprobs.push(ScoredToken::new(id, self.characters, update.logprobs.get(taken), alternatives));
            }
            taken += 1;
            self.generated.push(id);
            let is_stop_token = ending == internal::Finish::StopToken && taken == update.tokens.len();
            if let Some(tokenizer) = &self.request.model.tokenizer
                && (!is_stop_token || self.request.include_stop_text)
            {
                match self.request.reading.is_marker(id) {
                    true => self.detokenizer.keep(tokenizer, id, &mut self.piece),
                    false => self.detokenizer.push(tokenizer, id, &mut self.piece),
                }
                self.release_piece(&mut delta);
            }
        }
        update.tokens.truncate(taken);
        delta.tokens = update.tokens;
        if delta.finish.is_none() && ending != internal::Finish::Unspecified {
            self.close(ending, &mut delta);
        }
        if let Some(finish) = &delta.finish
            && self.reader.is_some()
        {
            let is_cut = *finish == Finish::Length;
            self.sort(delta.text.len(), true, &mut delta);
            if !is_cut && self.reader.as_ref().is_some_and(|reader| reader.has_called()) {
                delta.finish = Some(Finish::ToolCalls);
            }
        }
        Some(delta)
    }

    /// Takes the reasoning and the calls out of the text from `start` on.
    fn sort(&mut self, start: usize, is_last: bool, delta: &mut Delta) {
        let Some(reader) = &mut self.reader else { return };
        self.piece.extend(delta.text.drain(start..));
        reader.push(&self.request.reading, &self.piece, is_last, &mut delta.text, &mut delta.aside);
        self.piece.clear();
        if reader.was_thinking() {
            delta.reasoning_tokens += (self.generated.len() - self.reasoning_tokens) as u32;
            self.reasoning_tokens = self.generated.len();
        }
    }

    fn open(&mut self, scores: &[Logprobs], update: &mut GenerateUpdate, delta: &mut Delta) {
        let prompt = self.request.prompt_of(self.index);
        prompt.media.iter().for_each(Attached::lighten);
        let is_scored = |id| !self.request.model.is_picture_beyond_head(id);
        let scored = |alternatives: Option<u32>| {
            let Some(alternatives) = alternatives else { return Vec::new() };
            let offsets = prompt.echo.iter().flat_map(|echo| echo.offsets.iter().copied()).chain(iter::repeat(0));
            let tokens = prompt.tokens.iter().zip(offsets).zip(iter::once(None).chain(scores.iter().map(Some)));
            tokens
                .map(|((&id, offset), scores)| {
                    ScoredToken::new(id, offset, scores.filter(|_| is_scored(id)), alternatives)
                })
                .collect()
        };
        delta.opening = Some(Opening {
            cached_tokens: update.cached_tokens,
            row_sum: std::mem::take(&mut update.row_sum),
            prompt_logprobs: scored(self.request.prompt_logprobs),
        });
        if let Some(echo) = &prompt.echo {
            delta.text.push_str(&echo.text);
            delta.logprobs = scored(self.request.sampling.logprobs);
            self.characters = echo.characters;
        }
    }

    fn release_piece(&mut self, delta: &mut Delta) {
        self.characters += self.piece.chars().count();
        let (start, may_stop) = (delta.text.len(), self.generated.len() > self.request.sampling.min_tokens as usize);
        if let Some(stop) = self.matcher.push(&self.request.stops, &self.piece, may_stop, &mut delta.text) {
            if self.request.include_stop_text {
                delta.text.push_str(stop);
            }
            delta.finish = Some(Finish::StopString(stop.to_owned()));
        }
        self.piece.clear();
        self.sort(start, false, delta);
    }

    fn close(&mut self, ending: internal::Finish, delta: &mut Delta) {
        if let Some(tokenizer) = &self.request.model.tokenizer {
            self.detokenizer.finish(tokenizer, &mut self.piece);
            self.release_piece(delta);
            let start = delta.text.len();
            self.matcher.flush(&mut delta.text);
            self.sort(start, false, delta);
        }
        delta.finish.get_or_insert(match (ending, delta.tokens.last()) {
            (internal::Finish::Length, _) => Finish::Length,
            (_, Some(&id)) if !self.request.model.eos_tokens.contains(&id) => Finish::StopToken(id),
            _ => Finish::EndToken,
        });
    }
}
