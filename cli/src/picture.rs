//! A picture that the user names, as a part of a chat message.

use std::{fs, path::Path};

use anyhow::{Result, anyhow};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

const SIGNATURES: [(&[u8], &str); 4] =
    [(b"\x89PNG", "image/png"), (b"\xFF\xD8", "image/jpeg"), (b"GIF8", "image/gif"), (b"RIFF", "image/webp")];

/// A URL is left for the server to fetch.
pub fn part(name: &Path) -> Result<Value> {
    let url = match name.to_str().filter(|name| ["http://", "https://", "data:"].iter().any(|it| name.starts_with(it)))
    {
        Some(url) => url.to_owned(),
        None => {
            // Not as an I/O error, which would end a conversation.
            let file = fs::read(name).map_err(|error| anyhow!("cannot read the picture {name:?}: {error}"))?;
            let known = SIGNATURES.iter().find(|(start, _)| file.starts_with(start));
            let media_type = known.map_or("application/octet-stream", |(_, media_type)| media_type);
            format!("data:{media_type};base64,{}", BASE64_STANDARD.encode(file))
        }
    };
    Ok(json!({"type": "image_url", "image_url": {"url": url}}))
}

/// A terminal quotes or escapes the name of a file that is dropped on it, and no shell expands `~` here.
pub fn typed_part(name: &str) -> Result<Value> {
    let words = shlex::split(name).filter(|words| words.len() == 1 && !Path::new(name).exists());
    let name = words.as_ref().map_or(name, |words| &words[0]);
    match name.strip_prefix("~/").zip(std::env::home_dir()) {
        Some((rest, home)) => part(&home.join(rest)),
        None => part(Path::new(name)),
    }
}
