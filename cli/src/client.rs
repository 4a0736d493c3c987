//! A small streaming client for any OpenAI-compatible server.

use std::error::Error as _;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use flotilla_cluster::security::{ClientTls, HTTP1, Secret};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{RequestBuilder, Response, StatusCode, Url};
use serde_json::Value;

#[derive(Debug, clap::Args)]
pub struct ServerArgs {
    /// The server, with or without /v1
    #[arg(long, env = "FLOTILLA_URL", default_value = "http://127.0.0.1:8000", visible_alias = "base-url")]
    url: String,
    /// The model to ask [default: the first that the server lists]
    #[arg(long, env = "FLOTILLA_MODEL", alias = "model-name")]
    model: Option<String>,
    /// Sent as a bearer token
    #[arg(long, env = "FLOTILLA_API_KEY", hide_env_values = true, allow_hyphen_values = true)]
    api_key: Option<Secret>,
    /// The authorities to trust for https://, in PEM, or the server's self-signed certificate [default: this machine's]
    #[arg(long, env = "FLOTILLA_CA_FILE", value_name = "FILE", alias = "cacert")]
    ca_file: Option<PathBuf>,
    /// Give up on a request after this many seconds of silence
    #[arg(long, env = "FLOTILLA_TIMEOUT", default_value_t = 600, value_name = "SECONDS")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
}

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    /// Ends in `/v1/`.
    base: Url,
    pub model: String,
}

impl Client {
    pub async fn connect(args: ServerArgs) -> Result<Self> {
        let base = base_url(&args.url)?;
        let mut headers = HeaderMap::new();
        if let Some(key) = args.api_key.as_ref().map(Secret::expose).filter(|key| !key.is_empty()) {
            let mut value =
                HeaderValue::try_from(format!("Bearer {key}")).context("--api-key cannot be sent in a header")?;
            value.set_sensitive(true);
            headers.insert(AUTHORIZATION, value);
        }
        let mut builder = reqwest::Client::builder()
            .default_headers(headers)
            .connect_timeout(Duration::from_secs(10))
            .read_timeout(Duration::from_secs(args.timeout.into()));
        if let Some(authorities) = args.ca_file {
            ensure!(base.scheme() == "https", "--ca-file is for TLS, so --url must start with https://");
            let tls = ClientTls::load("--ca-file", Some(authorities), None)?;
            builder = builder.tls_backend_preconfigured(tls.config_for(HTTP1));
        } else if base.scheme() == "http" {
            // Otherwise a machine without CA certificates could not even speak plain HTTP.
            builder = builder.tls_certs_only([]);
        }
        if matches!(base.host_str(), Some("localhost" | "127.0.0.1" | "[::1]" | "0.0.0.0")) {
            builder = builder.no_proxy();
        }
        let http = builder.build().context("cannot set up an HTTP client")?;
        let mut client = Self { http, base, model: args.model.unwrap_or_default() };
        if client.model.is_empty() {
            client.model = client.first_model().await?;
        }
        Ok(client)
    }

    /// Posts JSON to a route below `/v1/`.
    pub async fn stream(&self, route: &str, body: Vec<u8>) -> Result<Events> {
        let request = self.http.post(self.base.join(route)?).header(CONTENT_TYPE, "application/json").body(body);
        Ok(Events { response: self.send(request).await?, parser: EventParser::default() })
    }

    async fn first_model(&self) -> Result<String> {
        let response = self.send(self.http.get(self.base.join("models")?)).await?;
        let listing: Value = response.json().await.context("the answer to /v1/models is not JSON; check --url")?;
        let model = listing["data"][0]["id"].as_str();
        Ok(model.context("the server lists no model; wait until it is ready, or pass --model")?.to_owned())
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let response = request.send().await.map_err(|error| {
            let server = self.base.origin().ascii_serialization();
            match root_cause(&error) {
                cause if cause.contains("certificate") => anyhow!("cannot trust {server}: {cause}; check --ca-file"),
                cause => anyhow!("no answer from {server}: {cause}; start one with `flotilla serve`, or pass --url"),
            }
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let route = response.url().path().to_owned();
        let body = response.text().await.unwrap_or_default();
        let message = match serde_json::from_str::<Value>(&body) {
            Ok(body) => error_message(body.get("error").unwrap_or(&body)),
            Err(_) => body.chars().take(300).collect(),
        };
        let advice = if status == StatusCode::UNAUTHORIZED { " (see --api-key)" } else { "" };
        bail!("the server answered {route} with {status}: {}{advice}", message.trim())
    }
}

/// The text of an OpenAI error object.
pub fn error_message(error: &Value) -> String {
    error["message"].as_str().or(error.as_str()).map_or_else(|| error.to_string(), str::to_owned)
}

fn root_cause(error: &reqwest::Error) -> String {
    match error.is_timeout() {
        true => "it timed out".to_owned(),
        false => std::iter::successors(error.source(), |&cause| cause.source()).last().unwrap_or(error).to_string(),
    }
}

fn base_url(text: &str) -> Result<Url> {
    let text = text.trim();
    let url = if text.contains("://") { Url::parse(text) } else { Url::parse(&format!("http://{text}")) };
    let mut url = url.with_context(|| format!("--url {text:?} is not a URL"))?;
    ensure!(matches!(url.scheme(), "http" | "https"), "--url {text:?} must start with http:// or https://");
    let path = url.path().trim_end_matches('/');
    url.set_path(&format!("{}/v1/", path.strip_suffix("/v1").unwrap_or(path)));
    Ok(url)
}

/// A response of server-sent events.
pub struct Events {
    response: Response,
    parser: EventParser,
}

impl Events {
    /// The next event's data, or None at the end of the answer.
    pub async fn next(&mut self) -> Result<Option<&[u8]>> {
        loop {
            // Reading on past [DONE] lets the connection be used again.
            while self.parser.advance() {
                if self.parser.data != b"[DONE]" {
                    return Ok(Some(&self.parser.data));
                }
            }
            match self.response.chunk().await.map_err(|error| anyhow!("the stream broke: {}", root_cause(&error)))? {
                Some(chunk) => self.parser.feed(&chunk),
                None => return Ok(None),
            }
        }
    }
}

/// Reuses its buffers, so that a benchmark allocates nothing for each token.
#[derive(Default)]
struct EventParser {
    input: Vec<u8>,
    consumed: usize,
    partial: Vec<u8>,
    data: Vec<u8>,
}

impl EventParser {
    fn feed(&mut self, chunk: &[u8]) {
        self.input.drain(..std::mem::take(&mut self.consumed));
        self.input.extend_from_slice(chunk);
    }

    /// Puts the next whole event in `data`, if one has arrived.
    fn advance(&mut self) -> bool {
        while let Some(length) = self.input[self.consumed..].iter().position(|&byte| byte == b'\n') {
            let line = self.input[self.consumed..][..length].trim_ascii_end();
            self.consumed += length + 1;
            if let Some(data) = line.strip_prefix(b"data:") {
                if !self.partial.is_empty() {
                    self.partial.push(b'\n');
                }
                self.partial.extend_from_slice(data.trim_ascii_start());
            } else if line.is_empty() && !self.partial.is_empty() {
                std::mem::swap(&mut self.data, &mut self.partial);
                self.partial.clear();
                return true;
            }
        }
        false
    }
}

#[cfg(test)]
pub mod mock {
    //! A server on loopback that streams whatever a test tells it to.

    use std::sync::{Arc, Mutex};

    use axum::Json;
    use axum::routing::{get, post};
    use serde_json::{Value, json};

    use super::{Client, ServerArgs};

    pub type Requests = Arc<Mutex<Vec<Value>>>;

    pub async fn serve(answer: fn(&Value) -> Vec<Value>) -> (Client, Requests) {
        let requests = Requests::default();
        let seen = requests.clone();
        let generate = post(async move |Json(request): Json<Value>| {
            let events: String = answer(&request).iter().map(|event| format!("data: {event}\n\n")).collect();
            seen.lock().unwrap().push(request);
            events + "data: [DONE]\n\n"
        });
        let routes = axum::Router::new()
            .route("/v1/models", get(async || Json(json!({"data": [{"id": "first"}, {"id": "second"}]}))))
            .route("/v1/completions", generate.clone())
            .route("/v1/chat/completions", generate);
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let args = ServerArgs {
            url: listener.local_addr().unwrap().to_string(),
            model: None,
            api_key: None,
            ca_file: None,
            timeout: 60,
        };
        tokio::spawn(async { axum::serve(listener, routes).await });
        (Client::connect(args).await.unwrap(), requests)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_work_as_people_type_them() {
        for url in ["host:8000", "http://host:8000", "http://host:8000/", " http://host:8000/v1", "host:8000/v1/"] {
            assert_eq!(base_url(url).unwrap().as_str(), "http://host:8000/v1/");
        }
        assert_eq!(base_url("https://host/proxy").unwrap().as_str(), "https://host/proxy/v1/");
        assert!(base_url("grpc://host").is_err());
    }

    #[test]
    fn events_survive_any_split() {
        let stream = ": keep-alive\n\ndata: é\r\n\r\nevent: x\ndata:two\ndata: lines\n\n".as_bytes();
        for size in 1..=stream.len() {
            let (mut parser, mut events) = (EventParser::default(), Vec::new());
            for chunk in stream.chunks(size) {
                parser.feed(chunk);
                while parser.advance() {
                    events.push(String::from_utf8(parser.data.clone()).unwrap());
                }
            }
            assert_eq!(events, ["é", "two\nlines"]);
        }
    }
}
