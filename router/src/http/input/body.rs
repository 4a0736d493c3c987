//! Reads a body within the limits, and parses it as JSON whatever its content type says.

use std::{borrow::Cow, time::Duration};

use axum::{
    body::{BodyDataStream, HttpBody},
    extract::Request,
    http::header::CONTENT_ENCODING,
};
use futures::StreamExt;
use serde_json::Value;
use tokio::time::timeout;

use super::Fields;
use crate::{
    Limits,
    error::{ApiError, ApiResult, ErrorKind, excerpt},
    service::Service,
    waiting::Reservation,
};

/// Parsed, a value takes up to 36 times the bytes of its text.
const MAX_JSON_VALUES: usize = 1 << 22;
/// How long the rest of a refused body is read and thrown away.
const DISCARD_TIME: Duration = Duration::from_secs(10);

pub async fn read_body(request: Request, service: &Service) -> ApiResult<(Vec<u8>, Reservation)> {
    // Some clients put the character set in this header.
    let is_plain = |name: &[u8]| name.eq_ignore_ascii_case(b"identity") || name.eq_ignore_ascii_case(b"utf-8");
    let compression = request.headers().get(CONTENT_ENCODING).filter(|name| !is_plain(name.as_bytes())).cloned();
    let declared = usize::try_from(request.body().size_hint().lower()).unwrap_or(usize::MAX);
    let mut chunks = request.into_body().into_data_stream();
    let body = match compression {
        Some(name) => Err(invalid(format!("has the Content-Encoding {name:?}. Send it uncompressed"))),
        None => gather(&mut chunks, declared, service).await,
    };
    if body.is_err() {
        // Most clients read the answer only once they have sent everything, and would otherwise see a reset.
        tokio::spawn(timeout(DISCARD_TIME, async move { while let Some(Ok(_)) = chunks.next().await {} }));
    }
    body
}

async fn gather(chunks: &mut BodyDataStream, declared: usize, service: &Service) -> ApiResult<(Vec<u8>, Reservation)> {
    let Limits { max_body_bytes, stalled_reader_timeout: patience, .. } = service.limits;
    let check_size = |bytes: usize| match bytes > max_body_bytes {
        true => Err(ErrorKind::TooLarge.because(format!(
            "the body has at least {bytes} bytes, and the limit is {max_body_bytes} (--max-body-bytes)"
        ))),
        false => Ok(()),
    };
    let stalled = |_| ErrorKind::Stalled.because(format!("no more of the body came for {patience:?}"));
    check_size(declared)?;
    let (mut body, mut reservation) = (Vec::new(), service.waiting_room.reserve(0)?);
    while let Some(chunk) = timeout(patience, chunks.next()).await.map_err(stalled)? {
        let chunk = chunk.map_err(|error| invalid(format!("cannot be read: {error}")))?;
        check_size(body.len() + chunk.len())?;
        reservation.grow(chunk.len())?;
        body.extend_from_slice(&chunk);
    }
    Ok((body, reservation))
}

pub fn parse(body: &[u8], limits: &Limits) -> ApiResult<Fields> {
    let text = decode(body)?;
    check_shape(&text, limits.max_json_depth)?;
    match serde_json::from_str(&text) {
        Ok(Value::Object(fields)) => Ok(Fields::new(fields)),
        Ok(_) => Err(invalid("must be a JSON object")),
        Err(error) => Err(invalid(format!("is not valid JSON{}: {error}", place_of_fault(&text)))),
    }
}

fn invalid(complaint: impl AsRef<str>) -> ApiError {
    ErrorKind::Invalid.because(format!("the body {}", complaint.as_ref()))
}

/// Files saved on Windows start with a byte order mark, and PowerShell's are UTF-16.
fn decode(body: &[u8]) -> ApiResult<Cow<'_, str>> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).map(Cow::Owned).map_err(|_| invalid("is not valid UTF-16. Send it as UTF-8"))
    };
    match body {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => {
            str::from_utf8(rest).map(Cow::Borrowed).map_err(|error| invalid(format!("is not UTF-8: {error}")))
        }
    }
}

/// Bounds the nesting and the number of values before anything is built.
fn check_shape(text: &str, max_depth: usize) -> ApiResult<()> {
    let (mut depth, mut values, mut bytes) = (0_usize, 0, text.bytes());
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => {
                while bytes.find(|byte| matches!(byte, b'"' | b'\\')) == Some(b'\\') {
                    bytes.next();
                }
            }
            b'[' | b'{' => (depth, values) = (depth + 1, values + 1),
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' => values += 1,
            _ => continue,
        }
        if depth > max_depth {
            return Err(invalid(format!("nests deeper than {max_depth} levels (--max-json-depth)")));
        }
        if values > MAX_JSON_VALUES {
            return Err(invalid(format!("has more than {MAX_JSON_VALUES} JSON values. Split the request")));
        }
    }
    Ok(())
}

/// Parses again, this time tracking the path, which is too slow to do for every body.
fn place_of_fault(text: &str) -> String {
    let parsed = serde_path_to_error::deserialize::<_, Value>(&mut serde_json::Deserializer::from_str(text));
    let path = parsed.err().map(|error| error.path().to_string()).unwrap_or_default();
    match path.trim_end_matches(['.', '?']) {
        "" => String::new(),
        path => format!(" at `{}`", excerpt(path)),
    }
}
