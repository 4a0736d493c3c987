//! Talks to a server's HTTP API.

use futures::future::join_all;
use reqwest::{RequestBuilder, Response};
use serde_json::{Value, json};

use crate::{Choice, MODEL, Reference, assert_names, eventually, in_time, merged};

pub const COMPLETIONS: &str = "/v1/completions";
pub const CHAT: &str = "/v1/chat/completions";

/// A whole response.
#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: reqwest::header::HeaderMap,
    pub text: String,
}

impl Reply {
    pub async fn to(request: RequestBuilder) -> Self {
        let response = in_time("a response", request.send()).await.unwrap();
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        Self { status, headers, text: in_time("a response's body", response.text()).await.unwrap() }
    }

    #[track_caller]
    fn json(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.text);
        serde_json::from_str(&self.text).unwrap_or_else(|error| panic!("{error}: {}", self.text))
    }

    #[track_caller]
    pub fn ok(&self) -> Value {
        self.json(200)
    }

    /// Asserts an error in OpenAI's shape whose message names `causes`.
    #[track_caller]
    pub fn assert_error(&self, status: u16, causes: &[&str]) {
        let error = &self.json(status)["error"];
        let has_shape = error["type"].is_string() && error.get("param").is_some() && error.get("code").is_some();
        assert!(has_shape, "not OpenAI's error shape: {}", self.text);
        assert_names(error["message"].as_str().unwrap(), causes);
    }
}

/// A stream of server-sent events. Dropping it hangs up.
pub struct Events {
    response: Response,
    buffer: Vec<u8>,
}

impl Events {
    /// The next event's data, or `None` once the connection has ended.
    async fn next_data(&mut self) -> Option<String> {
        loop {
            while let Some(end) = self.buffer.iter().position(|&byte| byte == b'\n') {
                let line = String::from_utf8(self.buffer.drain(..=end).collect()).unwrap();
                if let Some(data) = line.strip_prefix("data:") {
                    return Some(data.trim().to_owned());
                }
            }
            self.buffer.extend(self.response.chunk().await.ok()??);
        }
    }

    /// The next chunk, or `None` at `[DONE]`.
    pub async fn next(&mut self) -> Option<Value> {
        let data = in_time("an event", self.next_data()).await.expect("the stream ended without [DONE]");
        let chunk: Value = (data != "[DONE]").then(|| serde_json::from_str(&data).unwrap())?;
        assert!(chunk.get("error").is_none(), "the stream failed: {chunk}");
        Some(chunk)
    }

    /// The remaining chunks of a stream that must end well.
    pub async fn rest(mut self) -> Vec<Value> {
        let mut chunks = Vec::new();
        while let Some(chunk) = self.next().await {
            chunks.push(chunk);
        }
        assert_eq!(in_time("the stream's end", self.next_data()).await, None, "an event followed [DONE]");
        chunks
    }

    /// Reads on to the stream's end, and returns the message of its error event if it had one.
    pub async fn error(mut self) -> Option<String> {
        in_time("the stream's end", async {
            while let Some(data) = self.next_data().await {
                if let Some(message) = serde_json::from_str::<Value>(&data).ok()?["error"]["message"].as_str() {
                    return Some(message.to_owned());
                }
            }
            None
        })
        .await
    }
}

/// The HTTP port of a process.
#[derive(Clone)]
pub struct Api {
    /// `http://HOST:PORT`.
    pub url: String,
    model: String,
    client: reqwest::Client,
}

impl Api {
    pub(crate) fn at(url: &str) -> Self {
        let builder = reqwest::Client::builder().no_proxy().pool_max_idle_per_host(0);
        // With no certificates to read, a client costs next to nothing.
        Self { url: url.to_owned(), model: MODEL.to_owned(), client: builder.tls_certs_only([]).build().unwrap() }
    }

    /// A copy that borrows nothing from its server or cluster.
    pub fn api(&self) -> Self {
        self.clone()
    }

    /// A copy whose requests name another model.
    pub fn for_model(&self, model: &str) -> Self {
        Self { model: model.to_owned(), ..self.clone() }
    }

    /// Whether a GET gives 200. A closed port is a no.
    pub(crate) async fn answers(&self, path: &str) -> bool {
        let response = in_time(path, self.client.get(format!("{}{path}", self.url)).send()).await;
        response.is_ok_and(|response| response.status() == 200)
    }

    pub async fn is_ready(&self) -> bool {
        self.answers("/ready").await
    }

    pub async fn await_ready(&self) {
        eventually(&format!("{} is ready", self.url), async || self.is_ready().await).await;
    }

    pub async fn await_unready(&self) {
        eventually(&format!("{} is not ready", self.url), async || !self.is_ready().await).await;
    }

    pub async fn get(&self, path: &str) -> Reply {
        Reply::to(self.client.get(format!("{}{path}", self.url))).await
    }

    /// A POST with no body or content type yet.
    pub fn request(&self, path: &str) -> RequestBuilder {
        self.client.post(format!("{}{path}", self.url))
    }

    /// A POST of `body`, with the model's name filled in.
    pub fn request_with(&self, path: &str, body: Value) -> RequestBuilder {
        self.request(path).json(&merged(json!({"model": self.model}), body))
    }

    pub async fn post(&self, path: &str, body: Value) -> Reply {
        Reply::to(self.request_with(path, body)).await
    }

    /// The choices for a request that must succeed: a chat if it has `messages`, streamed if it says so.
    pub async fn choices(&self, body: Value) -> Vec<Choice> {
        if body["stream"] == true {
            Choice::all_in(&self.stream(body).await.rest().await)
        } else {
            Choice::all_in(&[self.post(route(&body), body).await.ok()])
        }
    }

    pub async fn choice(&self, body: Value) -> Choice {
        let [choice] = self.choices(body).await.try_into().expect("one choice");
        choice
    }

    pub async fn stream(&self, body: Value) -> Events {
        let request = self.request_with(route(&body), merged(body, json!({"stream": true})));
        let response = in_time("a stream", request.send()).await.unwrap();
        assert_eq!(response.status(), 200, "{:?}", response.text().await);
        assert!(response.headers()["content-type"].as_bytes().starts_with(b"text/event-stream"));
        Events { response, buffer: Vec::new() }
    }

    /// A stream that is decoding and will not end by itself. The checkpoint must have a long context.
    pub async fn endless_stream(&self) -> Events {
        let mut events = self.stream(json!({"prompt": [1, 2, 3], "max_tokens": 120_000, "ignore_eos": true})).await;
        events.next().await.unwrap();
        events
    }

    /// Asserts that the checkpoint being served gives `fixture`'s recorded answers.
    pub async fn assert_answers_of(&self, fixture: &str) {
        let cases = Reference::of(fixture).cases;
        join_all(cases.iter().map(async |case| case.check(&self.choice(case.completion(json!({}))).await, fixture)))
            .await;
    }

    pub async fn tokenize(&self, body: Value) -> Vec<u32> {
        serde_json::from_value(self.post("/tokenize", body).await.ok()["tokens"].take()).unwrap()
    }

    pub async fn detokenize(&self, tokens: &[u32]) -> String {
        self.post("/detokenize", json!({"tokens": tokens})).await.ok()["prompt"].as_str().unwrap().to_owned()
    }
}

fn route(body: &Value) -> &'static str {
    if body.get("messages").is_some() { CHAT } else { COMPLETIONS }
}
