//! Where a file's bytes are: in the request, or behind a URL.

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use bytes::Bytes;
use reqwest::Url;

use super::{MediaLimits, fetch};
use crate::error::excerpt;

const LENIENT: GeneralPurposeConfig = GeneralPurposeConfig::new()
    .with_decode_padding_mode(DecodePaddingMode::Indifferent)
    .with_decode_allow_trailing_bits(true);
const BASE64: GeneralPurpose = GeneralPurpose::new(&alphabet::STANDARD, LENIENT);

pub enum Source {
    Given(Bytes),
    Remote(Url),
}

impl Source {
    /// An error completes a sentence about the part.
    pub fn parse(text: &str, limits: &MediaLimits) -> Result<Self, String> {
        let text = text.trim();
        if let Some(rest) = after(text, "data:") {
            let (header, data) = rest.split_once(',').ok_or("is a `data:` URL without a comma before its content")?;
            let is_base64 = header.split(';').any(|parameter| parameter.trim().eq_ignore_ascii_case("base64"));
            return Ok(Self::Given(if is_base64 { from_base64(data)? } else { unescape(data) }.into()));
        }
        if let Ok(url) = Url::parse(text) {
            fetch::check(&url, limits).map_err(|target| format!("names {target}"))?;
            return Ok(Self::Remote(url));
        }
        // SGLang's clients send bare base64.
        let file = from_base64(text).ok().filter(|file| image::guess_format(file).is_ok());
        let advice = "Send the file as a URL such as `data:image/png;base64,...`";
        file.map(|file| Self::Given(file.into())).ok_or_else(|| format!("is `{}`, not a URL. {advice}", excerpt(text)))
    }

    /// Empty if it has not been fetched.
    pub fn into_file(self) -> Bytes {
        if let Self::Given(file) = self { file } else { Bytes::new() }
    }
}

/// vLLM's way to send a video as pictures is one URL with commas between them.
pub fn frames_of(text: &str) -> Option<impl Iterator<Item = Result<Source, String>>> {
    let frames = after(text.trim(), "data:video/jpeg;base64,")?.split(',');
    Some(frames.map(|frame| Ok(Source::Given(from_base64(frame)?.into()))))
}

fn after<'a>(text: &'a str, prefix: &str) -> Option<&'a str> {
    text.split_at_checked(prefix.len()).filter(|(start, _)| start.eq_ignore_ascii_case(prefix)).map(|(_, rest)| rest)
}

/// In either alphabet, padded or not, and wrapped into lines or escaped for a URL.
fn from_base64(text: &str) -> Result<Vec<u8>, String> {
    BASE64.decode(text).or_else(|_| {
        let mut plain = unescape(text);
        plain.retain(|byte| !byte.is_ascii_whitespace());
        for byte in &mut plain {
            match byte {
                b'-' => *byte = b'+',
                b'_' => *byte = b'/',
                _ => {}
            }
        }
        BASE64.decode(plain).map_err(|error| format!("is not valid base64: {error}"))
    })
}

fn unescape(text: &str) -> Vec<u8> {
    let mut pieces = text.split('%');
    let mut bytes = pieces.next().unwrap_or_default().as_bytes().to_vec();
    for piece in pieces {
        match piece.split_at_checked(2).and_then(|(digits, rest)| Some((u8::from_str_radix(digits, 16).ok()?, rest))) {
            Some((byte, rest)) => bytes.extend([byte].iter().chain(rest.as_bytes())),
            None => bytes.extend(b"%".iter().chain(piece.as_bytes())),
        }
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_urls_are_read_as_clients_write_them() {
        for url in [
            "data:image/png;base64,+/8AQQ==",
            " DATA:;charset=utf-8;BASE64,+/8AQQ\n",
            "data:image/jpg;base64,-_8A\r\nQQ==",
            "data:application/octet-stream;base64,%2B%2F8AQQ%3D%3D",
            "data:image/png,%FB%ff%00A",
        ] {
            let source = Source::parse(url, &MediaLimits::default());
            assert!(matches!(source, Ok(Source::Given(file)) if file[..] == [0xFB, 0xFF, 0, b'A']), "{url}");
        }
    }

    #[test]
    fn what_is_no_file_says_why() {
        for (url, cause) in [
            ("data:image/png;base64", "without a comma"),
            ("data:image/png;base64,b'iVBO'", "not valid base64"),
            ("photos/cat", "not a URL"),
            ("", "not a URL"),
            ("file:///photos/cat.png", "scheme `file`"),
            ("https://pictures.test/cat.png", "--allowed-media-domains"),
        ] {
            let error = Source::parse(url, &MediaLimits::default()).err().unwrap();
            assert!(error.contains(cause), "{url}: {error}");
        }
    }
}
