//! Asks the Hub about a model's files and streams them. It needs only `/resolve/`, which every mirror serves.
//!
//! `hf-hub` does the Xet transfers. Its plain requests will not do: they lose the commit and digest on the way
//! through a redirect, and do not tell whether the server honoured a range.

use std::error::Error as _;
use std::time::Duration;

use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use reqwest::header::{ACCEPT_ENCODING, CONTENT_LENGTH, ETAG, HeaderMap, HeaderValue, LOCATION, RANGE};
use reqwest::{Client, RequestBuilder, Response, StatusCode, Url, redirect};

use super::Settings;
use super::cache::is_commit;
use crate::checkpoint::weights::is_inside;
use crate::{Error, Result};

const MAX_REDIRECTS: usize = 10;

pub(super) struct Remote<'a> {
    pub settings: &'a Settings,
    pub model: &'a str,
    endpoint: Url,
    /// Stops at redirects, because they carry the metadata.
    asking: Client,
    downloading: Client,
}

pub(super) struct RemoteFile {
    pub name: String,
    pub commit: String,
    /// Names the content in the cache.
    pub etag: String,
    /// Only files in large-file storage have one.
    pub sha256: Option<String>,
    pub size: Option<u64>,
    pub in_xet: bool,
}

pub(super) enum Failure {
    /// Trying again may help.
    Passing(String),
    Lasting(Error),
}

/// A file's bytes from `offset` on.
pub(super) struct Transfer {
    pub offset: u64,
    pub chunks: BoxStream<'static, Result<Vec<u8>, String>>,
}

impl<'a> Remote<'a> {
    pub fn new(settings: &'a Settings, model: &'a str) -> Result<Self> {
        let fail = |problem| Error::unavailable(model, problem);
        let endpoint = Url::parse(&settings.endpoint).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let endpoint = endpoint
            .ok_or_else(|| fail(format!("HF_ENDPOINT is {:?}; it must be an http(s) URL", settings.endpoint)))?;
        if settings.token.as_ref().is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(fail("the Hub token has characters that no token has; check HF_TOKEN".to_owned()));
        }
        let client = |redirects| {
            let builder = Client::builder()
                .user_agent(concat!("flotilla/", env!("CARGO_PKG_VERSION")))
                .default_headers(HeaderMap::from_iter([(ACCEPT_ENCODING, HeaderValue::from_static("identity"))]))
                .connect_timeout(Duration::from_secs(10));
            builder.redirect(redirects).build().map_err(|error| {
                fail(format!("cannot set up HTTPS: {}; install the system's CA certificates", describe(&error)))
            })
        };
        let (asking, downloading) =
            (client(redirect::Policy::none())?, client(redirect::Policy::limited(MAX_REDIRECTS))?);
        Ok(Self { settings, model, endpoint, asking, downloading })
    }

    /// None if the revision has no such file.
    pub async fn find(&self, revision: &str, name: &str) -> Result<Option<RemoteFile>, Failure> {
        let mut url = self.url(revision, name);
        // From all the answers on the way; the first to give a header wins.
        let mut headers = HeaderMap::new();
        for _ in 0..MAX_REDIRECTS {
            let response = self.send(&url, self.asking.head(url.clone()), self.settings.metadata_timeout).await?;
            let status = response.status();
            let code = header(response.headers(), "x-error-code");
            if status == StatusCode::NOT_FOUND && matches!(code, None | Some("EntryNotFound")) {
                return Ok(None);
            }
            if !status.is_success() && !status.is_redirection() {
                return Err(self.refusal(&response, revision, name));
            }
            for (key, value) in response.headers() {
                if status.is_success() || key.as_str().starts_with("x-") {
                    headers.entry(key).or_insert(value.clone());
                }
            }
            if status.is_success() || headers.contains_key("x-linked-etag") && headers.contains_key("x-linked-size") {
                return self.describe_file(&headers, revision, name).map(Some);
            }
            match header(response.headers(), LOCATION.as_str()).and_then(|location| url.join(location).ok()) {
                Some(next) => url = next,
                None => break,
            }
        }
        Err(self.lasting(format!("the redirects for {name} lead nowhere; check HF_ENDPOINT")))
    }

    /// The names of a revision's files. Empty if the Hub does not tell, as a mirror may not.
    pub async fn list(&self, revision: &str) -> Vec<String> {
        let (mut url, patience) = (self.endpoint.clone(), self.settings.metadata_timeout);
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(["api", "models"]).extend(self.model.split('/')).extend(["revision", revision]);
        }
        let names = async {
            let response = self.send(&url, self.downloading.get(url.clone()), patience).await.ok()?;
            let body = tokio::time::timeout(patience, response.error_for_status().ok()?.bytes()).await.ok()?.ok()?;
            let answer: serde_json::Value = serde_json::from_slice(&body).ok()?;
            let names = answer["siblings"].as_array()?.iter().filter_map(|file| file["rfilename"].as_str());
            Some(names.filter(|name| is_inside(name)).map(str::to_owned).collect())
        };
        names.await.unwrap_or_default()
    }

    pub async fn over_http(&self, file: &RemoteFile, offset: u64) -> Result<Transfer, Failure> {
        let url = self.url(&file.commit, &file.name);
        let mut request = self.downloading.get(url.clone());
        if offset > 0 {
            request = request.header(RANGE, format!("bytes={offset}-"));
        }
        let response = self.send(&url, request, self.settings.download_timeout).await?;
        let offset = match response.status() {
            StatusCode::PARTIAL_CONTENT => offset,
            StatusCode::OK => 0,
            _ => return Err(self.refusal(&response, &file.commit, &file.name)),
        };
        Ok(Transfer { offset, chunks: response.bytes_stream().map_ok(Vec::from).map_err(describe_request).boxed() })
    }

    pub async fn over_xet(&self, file: &RemoteFile) -> Result<Transfer, Failure> {
        let start = async {
            let mut builder = hf_hub::HFClient::builder().endpoint(&self.settings.endpoint).retry_max_attempts(1);
            if let Some(token) = &self.settings.token {
                builder = builder.token(token);
            }
            let (owner, name) = hf_hub::split_id(self.model);
            let repository = builder.build()?.model(owner, name);
            repository.download_file_stream().filename(&file.name).revision(&file.commit).send().await
        };
        match tokio::time::timeout(self.settings.download_timeout, start).await {
            Ok(Ok((_, chunks))) => {
                Ok(Transfer { offset: 0, chunks: chunks.map_ok(Vec::from).map_err(|error| error.to_string()).boxed() })
            }
            Ok(Err(error)) => Err(Failure::Passing(error.to_string())),
            Err(_) => Err(Failure::Passing("Xet storage did not answer".to_owned())),
        }
    }

    /// The failure as an error, once there will be no more attempts.
    pub fn give_up(&self, name: &str, failure: Failure) -> Error {
        match failure {
            Failure::Lasting(error) => error,
            Failure::Passing(cause) => {
                let host = self.endpoint.origin().ascii_serialization();
                let cure = "check the network and HF_ENDPOINT, then try again";
                Error::unavailable(self.model, format!("{name} did not arrive from {host}: {cause}; {cure}"))
            }
        }
    }

    fn url(&self, revision: &str, name: &str) -> Url {
        let mut url = self.endpoint.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(self.model.split('/')).extend(["resolve", revision]).extend(name.split('/'));
        }
        url
    }

    async fn send(&self, url: &Url, mut request: RequestBuilder, patience: Duration) -> Result<Response, Failure> {
        // The token is for the Hub alone. reqwest drops it likewise when a redirect leaves the host.
        if let Some(token) = self.settings.token.as_ref().filter(|_| url.origin() == self.endpoint.origin()) {
            request = request.bearer_auth(token);
        }
        match tokio::time::timeout(patience, request.send()).await {
            Ok(response) => response.map_err(|error| Failure::Passing(describe_request(error))),
            Err(_) => Err(Failure::Passing(format!("no answer within {patience:?}"))),
        }
    }

    fn describe_file(&self, headers: &HeaderMap, revision: &str, name: &str) -> Result<RemoteFile, Failure> {
        let tag = |key| header(headers, key).map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
        let commit = header(headers, "x-repo-commit").into_iter().chain([revision]).find(|commit| is_commit(commit));
        // The tag becomes a file name.
        let is_plain =
            |tag: &&str| !tag.is_empty() && tag.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b));
        let (Some(commit), Some(etag)) = (commit, tag("x-linked-etag").or(tag(ETAG.as_str())).filter(is_plain)) else {
            let problem =
                format!("the answer for {name} has no usable X-Repo-Commit and ETag, so it is not from a Hub");
            return Err(self.lasting(format!("{problem}; check HF_ENDPOINT and any proxy")));
        };
        let size = header(headers, "x-linked-size").or(header(headers, CONTENT_LENGTH.as_str()));
        Ok(RemoteFile {
            name: name.to_owned(),
            commit: commit.to_owned(),
            etag: etag.to_owned(),
            sha256: tag("x-linked-etag").filter(|tag| tag.len() == 64).map(str::to_lowercase),
            size: size.and_then(|size| size.parse().ok()).filter(|&size| size > 0),
            in_xet: headers.contains_key("x-xet-hash"),
        })
    }

    fn refusal(&self, response: &Response, revision: &str, name: &str) -> Failure {
        let status = response.status();
        let token = match self.settings.token {
            Some(_) => "check that HF_TOKEN is valid and has access",
            None => "set HF_TOKEN to a token that has access",
        };
        let page = format!("{}/{}", self.endpoint.origin().ascii_serialization(), self.model);
        self.lasting(match (status.as_u16(), header(response.headers(), "x-error-code")) {
            (408 | 429 | 500.., _) => return Failure::Passing(format!("HTTP {status}")),
            (_, Some("GatedRepo")) => {
                format!("{name} is in a gated repository; accept its terms at {page}, and {token}")
            }
            (_, Some("RevisionNotFound")) => format!("it has no revision {revision:?}; name a branch, tag or commit"),
            (401 | 403 | 404, _) => format!(
                "there is no such folder, and the Hub refuses {name} (HTTP {status}); check the name, and if the \
                 repository is private or gated, {token}"
            ),
            _ => format!("the Hub answers HTTP {status} for {name}; check the name and HF_ENDPOINT"),
        })
    }

    fn lasting(&self, problem: String) -> Failure {
        Failure::Lasting(Error::unavailable(self.model, problem))
    }
}

fn header<'h>(headers: &'h HeaderMap, key: &str) -> Option<&'h str> {
    headers.get(key)?.to_str().ok()
}

/// The URL is left out, since that of a redirect is signed.
fn describe_request(error: reqwest::Error) -> String {
    describe(&error.without_url())
}

/// reqwest's own message says only that a request failed. The root cause says why.
fn describe(error: &reqwest::Error) -> String {
    std::iter::successors(error.source(), |&cause| cause.source()).last().unwrap_or(error).to_string()
}
