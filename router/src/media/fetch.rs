//! Downloads files from the hosts that the operator allows.

use std::{error::Error, iter};

use bytes::Bytes;
use reqwest::{Client, Response, Url, header::LOCATION, redirect::Policy};
use tokio::sync::OnceCell;

use super::MediaLimits;
use crate::{
    error::{ApiError, ApiResult, ErrorKind, excerpt},
    service::off_loop,
    waiting::Reservation,
};

const AGENT: &str = concat!("flotilla/", env!("CARGO_PKG_VERSION"));

/// The client is made when first needed, since that reads the system's certificates.
#[derive(Default)]
pub struct Fetcher(OnceCell<Client>);

/// Completes a sentence about a part, if the URL may not be fetched.
pub fn check(url: &Url, limits: &MediaLimits) -> Result<(), String> {
    if !matches!(url.scheme(), "http" | "https") {
        return Err(format!("a URL of the scheme `{}`. Send the file as a `data:` URL", excerpt(url.scheme())));
    }
    if limits.allowed_domains.iter().any(|domain| domain.admits(url)) {
        return Ok(());
    }
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    Err(format!(
        "the host `{}{port}`, which is not among this server's --allowed-media-domains. Send the file as a `data:` URL",
        excerpt(url.host_str().unwrap_or_default())
    ))
}

impl Fetcher {
    /// `url` has passed [`check`]. The reservation grows with the file.
    pub async fn get(&self, url: Url, field: &str, limits: &MediaLimits, room: &mut Reservation) -> ApiResult<Bytes> {
        let mut response = self.follow(url, field, limits).await?;
        let check_size = |bytes: u64| match bytes > limits.max_fetch_bytes as u64 {
            true => Err(ApiError::field(
                field,
                format!("has at least {bytes} bytes, and the limit is {} (--max-fetch-bytes)", limits.max_fetch_bytes),
            )),
            false => Ok(()),
        };
        check_size(response.content_length().unwrap_or(0))?;
        let mut file = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| failed(field, error))? {
            check_size((file.len() + chunk.len()) as u64)?;
            room.grow(chunk.len())?;
            file.extend_from_slice(&chunk);
        }
        file.shrink_to_fit();
        Ok(file.into())
    }

    async fn follow(&self, mut url: Url, field: &str, limits: &MediaLimits) -> ApiResult<Response> {
        let build = || {
            let built = Client::builder().user_agent(AGENT).redirect(Policy::none()).build();
            built.map_err(|error| ErrorKind::Internal.because(format!("this server cannot fetch: {error}")))
        };
        let client = self.0.get_or_try_init(|| off_loop(build)).await?;
        for _ in 0..=limits.max_redirects {
            let response = client.get(url.clone()).send().await.map_err(|error| failed(field, error))?;
            let status = response.status();
            if status.is_success() {
                return Ok(response);
            }
            let location = response.headers().get(LOCATION).filter(|_| status.is_redirection());
            let next = location.and_then(|location| url.join(&String::from_utf8_lossy(location.as_bytes())).ok());
            url =
                next.ok_or_else(|| ApiError::field(field, format!("cannot be fetched: its host answered {status}")))?;
            check(&url, limits).map_err(|target| ApiError::field(field, format!("redirects to {target}")))?;
        }
        Err(ApiError::field(
            field,
            format!("redirects more than {} times (--max-fetch-redirects)", limits.max_redirects),
        ))
    }
}

/// Without the URL, whose query may be a signature.
fn failed(field: &str, error: reqwest::Error) -> ApiError {
    let error = error.without_url();
    let cause = iter::successors(Some(&error as &dyn Error), |&error| error.source()).last().unwrap_or(&error);
    ApiError::field(field, format!("cannot be fetched: {cause}"))
}
