//! The Responses API's body and events. The output is always the reasoning, then the message, then the calls.

use axum::response::Response;
use serde_json::{Map, Value, json};

use super::{Batch, Shape, TokenNames, json, logprobs::Speller};
use crate::{
    error::{ApiError, ErrorKind},
    generation::{Delta, Finish, Generation, ScoredToken},
    reading::ToolCall,
};

pub struct Responder {
    is_streamed: bool,
    /// What every copy of the response object repeats.
    head: Map<String, Value>,
    events: u64,
    answer: Delta,
    /// The items that are done, and the kind of the one that is open.
    output: Vec<Value>,
    open: Option<Prose>,
    /// How many of the answer's logprobs have been streamed or passed over.
    scored: usize,
}

/// The two kinds of item whose text comes in pieces.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Prose {
    Reasoning,
    Message,
}

/// Where events go. An unstreamed answer is built in the same way, with nowhere for them.
type Sink<'a, 'b> = &'a mut Option<&'b mut Batch>;

impl Responder {
    /// `settings` are the request's fields that a response gives back.
    pub fn new(settings: Map<String, Value>, is_streamed: bool) -> Self {
        let (answer, output) = (Delta::default(), Vec::new());
        Self { is_streamed, head: settings, events: 0, answer, output, open: None, scored: 0 }
    }

    fn emit(&mut self, sink: Sink, kind: &str, fields: impl FnOnce(&Self) -> Value) {
        let Some(batch) = sink else { return };
        let event = with(json!({"type": kind, "sequence_number": self.events}), fields(self));
        batch.named(kind, &event);
        self.events += 1;
    }

    fn response(&self, status: &str, fields: Value) -> Value {
        let state =
            json!({"status": status, "output": self.output, "error": null, "incomplete_details": null, "usage": null});
        with(with(Value::Object(self.head.clone()), state), fields)
    }

    fn absorb(&mut self, generation: &Generation, delta: Delta, sink: Sink) {
        if delta.opening.is_some() {
            self.begin(generation, sink);
        }
        let (reasoning, text) = (delta.aside.reasoning.clone(), delta.text.clone());
        self.answer.append(delta);
        for (prose, piece) in [(Prose::Reasoning, reasoning), (Prose::Message, text)] {
            if !piece.is_empty() {
                self.open(prose, sink);
                let fresh = if prose == Prose::Message { self.fresh_logprobs(generation) } else { Value::Null };
                self.emit(sink, &format!("{}.delta", prose.text_event()), |this| {
                    this.in_part(prose, with(json!({"delta": piece}), fresh))
                });
            }
        }
    }

    fn begin(&mut self, generation: &Generation, sink: Sink) {
        let (identity, sampling) = (&generation.identity, &generation.request.sampling);
        // By way of the shortest digits, so that 0.7 stays 0.7.
        let decimal = |value: f32| value.to_string().parse::<f64>().ok();
        let head = json!({"id": identity.id, "object": "response", "created_at": identity.created,
            "model": identity.model,
            "temperature": decimal(sampling.temperature), "top_p": decimal(sampling.top_p), "store": false});
        if let Value::Object(head) = with(head, Value::Object(std::mem::take(&mut self.head))) {
            self.head = head;
        }
        for kind in ["response.created", "response.in_progress"] {
            self.emit(sink, kind, |this| json!({"response": this.response("in_progress", Value::Null)}));
        }
    }

    fn item_id(&self, prose: Prose) -> String {
        let id = self.head.get("id").and_then(Value::as_str).unwrap_or_default();
        format!("{}_{}", if prose == Prose::Message { "msg" } else { "rs" }, id.trim_start_matches("resp-"))
    }

    fn in_part(&self, prose: Prose, fields: Value) -> Value {
        with(json!({"item_id": self.item_id(prose), "output_index": self.output.len(), "content_index": 0}), fields)
    }

    fn item(&self, prose: Prose, status: &str, parts: &[Value]) -> Value {
        let kind = match prose {
            Prose::Reasoning => json!({"type": "reasoning", "summary": []}),
            Prose::Message => json!({"type": "message", "role": "assistant"}),
        };
        with(kind, json!({"id": self.item_id(prose), "status": status, "content": parts}))
    }

    fn add_item(&mut self, item: Value, sink: Sink) {
        self.emit(sink, "response.output_item.added", |this| json!({"output_index": this.output.len(), "item": item}));
    }

    fn finish_item(&mut self, item: Value, sink: Sink) {
        self.emit(sink, "response.output_item.done", |this| json!({"output_index": this.output.len(), "item": item}));
        self.output.push(item);
    }

    fn open(&mut self, prose: Prose, sink: Sink) {
        if self.open == Some(prose) {
            return;
        }
        self.close("completed", Value::Null, sink);
        self.open = Some(prose);
        self.add_item(self.item(prose, "in_progress", &[]), sink);
        let part = prose.part("", json!({"logprobs": []}));
        self.emit(sink, "response.content_part.added", |this| this.in_part(prose, json!({"part": part})));
    }

    /// `logprobs` are those of a message.
    fn close(&mut self, status: &str, logprobs: Value, sink: Sink) {
        let Some(prose) = self.open.take() else { return };
        let text = if prose == Prose::Message { &self.answer.text } else { &self.answer.aside.reasoning };
        let logprobs = if prose == Prose::Message { logprobs } else { Value::Null };
        let (part, done) = (prose.part(text, logprobs.clone()), with(json!({"text": text}), logprobs));
        self.emit(sink, &format!("{}.done", prose.text_event()), |this| this.in_part(prose, done));
        self.emit(sink, "response.content_part.done", |this| this.in_part(prose, json!({"part": part})));
        self.finish_item(self.item(prose, status, &[part]), sink);
    }

    fn call(&mut self, ToolCall { id, name, arguments, .. }: ToolCall, sink: Sink) {
        let item_id = format!("fc_{}", id.trim_start_matches("call_"));
        let item = |status, arguments| {
            json!({"type": "function_call", "id": item_id, "call_id": id, "name": name,
            "arguments": arguments, "status": status})
        };
        let place = json!({"item_id": item_id, "output_index": self.output.len()});
        self.add_item(item("in_progress", ""), sink);
        self.emit(sink, "response.function_call_arguments.delta", |_| with(place.clone(), json!({"delta": arguments})));
        let done = json!({"name": name, "arguments": arguments});
        self.emit(sink, "response.function_call_arguments.done", |_| with(place, done));
        self.finish_item(item("completed", arguments.as_str()), sink);
    }

    fn fresh_logprobs(&mut self, generation: &Generation) -> Value {
        let from = self.scored.max(self.answer.reasoning_tokens as usize);
        self.scored = self.answer.logprobs.len();
        logprobs(generation, self.answer.logprobs.get(from..))
    }

    /// Gives the final response.
    fn conclude(&mut self, generation: &Generation, sink: Sink) -> Value {
        let is_cut = self.answer.finish == Some(Finish::Length);
        let (status, calls) =
            (if is_cut { "incomplete" } else { "completed" }, std::mem::take(&mut self.answer.aside.calls));
        if self.open.is_none() && calls.is_empty() {
            self.open(Prose::Message, sink);
        }
        let scores = logprobs(generation, self.answer.logprobs.get(self.answer.reasoning_tokens as usize..));
        self.close(if calls.is_empty() { status } else { "completed" }, scores, sink);
        calls.into_iter().for_each(|call| self.call(call, sink));
        let usage = generation.usage;
        let usage = json!({
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.total_tokens(),
        });
        let details = is_cut.then(|| json!({"reason": "max_output_tokens"}));
        let response = self.response(status, json!({"incomplete_details": details, "usage": usage}));
        self.emit(sink, &format!("response.{status}"), |_| json!({"response": response}));
        response
    }
}

impl Shape for Responder {
    const FIELD_NAMES: &[(&str, &str)] = &[
        ("messages", "input"),
        ("max_tokens", "max_output_tokens"),
        ("reasoning_effort", "reasoning.effort"),
        ("response_format", "text.format"),
    ];

    fn is_streamed(&self) -> bool {
        self.is_streamed
    }

    fn whole(mut self, generation: &Generation, choices: Vec<Delta>) -> Response {
        choices.into_iter().for_each(|delta| self.absorb(generation, delta, &mut None));
        json(&self.conclude(generation, &mut None))
    }

    fn advance(&mut self, generation: &Generation, delta: Delta, batch: &mut Batch) {
        self.absorb(generation, delta, &mut Some(batch));
    }

    fn end(&mut self, generation: &Generation, batch: &mut Batch) {
        self.conclude(generation, &mut Some(batch));
    }

    fn fail(&mut self, failure: &ApiError, batch: &mut Batch) {
        let (sink, message) = (&mut Some(batch), &failure.message);
        if self.events == 0 {
            let fields = json!({"code": failure.kind.code(), "message": message, "param": failure.param});
            return self.emit(sink, "error", |_| fields);
        }
        let code = if failure.kind == ErrorKind::Overloaded { "rate_limit_exceeded" } else { "server_error" };
        let response = self.response("failed", json!({"error": {"code": code, "message": message}}));
        self.emit(sink, "response.failed", |_| json!({"response": response}));
    }
}

impl Prose {
    fn text_event(self) -> &'static str {
        match self {
            Self::Reasoning => "response.reasoning_text",
            Self::Message => "response.output_text",
        }
    }

    fn part(self, text: &str, logprobs: Value) -> Value {
        match self {
            Self::Reasoning => json!({"type": "reasoning_text", "text": text}),
            Self::Message => with(json!({"type": "output_text", "text": text, "annotations": []}), logprobs),
        }
    }
}

fn logprobs(generation: &Generation, tokens: Option<&[ScoredToken]>) -> Value {
    let speller = Speller { model: &generation.request.model, names: TokenNames::Text };
    json!({"logprobs": tokens.unwrap_or_default().iter().map(|token| speller.chat_token(token)).collect::<Vec<_>>()})
}

/// An object with more fields, if `more` has any.
fn with(mut object: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, more) {
        fields.extend(more);
    }
    object
}
