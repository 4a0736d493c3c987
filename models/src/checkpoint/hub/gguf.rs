//! GGUF files on the Hub: how users name one, and how its header is fetched without its weights.

use std::io::ErrorKind;

use futures::StreamExt;

use super::remote::{Failure, RemoteFile};
use super::{Fetch, RETRIES, cache, find};
use crate::checkpoint::gguf::{self, Header, Lists};
use crate::checkpoint::weights::is_inside;
use crate::{Error, Files, Result};

/// The repository, and the names that the file may have, of `owner/name/FILE.gguf` or `owner/name:TYPE`.
pub(super) fn split_name(model: &str) -> Option<(&str, Vec<String>)> {
    if let Some((repository, kind)) = model.split_once(':').filter(|(_, kind)| !gguf::is_gguf(kind)) {
        let name = repository.split_once('/')?.1;
        let stem = ["-GGUF", "-gguf"].iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(name);
        let usual = ['-', '.'].map(|joint| format!("{stem}{joint}{}.gguf", kind.to_uppercase()));
        let lower = usual.clone().map(|name| name.to_lowercase());
        let is_type =
            !kind.is_empty() && kind.chars().all(|letter| letter.is_ascii_alphanumeric() || "_-".contains(letter));
        return is_type.then(|| (repository, [usual, lower].concat()));
    }
    let (cut, _) = model.match_indices(['/', ':']).nth(1)?;
    let file = &model[cut + 1..];
    (gguf::is_gguf(file) && is_inside(file)).then(|| (&model[..cut], vec![gguf::parts(file).swap_remove(0)]))
}

impl Fetch<'_> {
    /// A model that we cannot run is refused by its header, before its weights are downloaded.
    pub(super) async fn gguf(&self, name: &str, files: Files) -> Result<()> {
        let parts = gguf::parts(name);
        for part in &parts {
            let path = self.checkpoint.folder.join(part);
            if path.exists() || gguf::header_copy(&path).exists() {
                continue;
            }
            let file = find(&self.remote, &self.checkpoint.commit, part, RETRIES).await?;
            let file = file.ok_or_else(|| Error::unavailable(self.remote.model, format!("the Hub lacks {part}")))?;
            let header = self.header(&file).await.map_err(|failure| self.remote.give_up(part, failure))?;
            cache::replace(&gguf::header_copy(&path), |draft| std::fs::write(draft, header))?;
        }
        self.checkpoint.architecture()?;
        if files == Files::WithWeights {
            self.get_all(parts.iter().map(String::as_str)).await?;
        }
        Ok(())
    }

    /// A header does not give its length, so it is parsed again whenever twice as much has arrived.
    async fn header(&self, file: &RemoteFile) -> Result<Vec<u8>, Failure> {
        let (mut chunks, mut bytes, mut tried) = (self.remote.over_http(file, 0).await?.chunks, Vec::new(), 0);
        loop {
            let next = tokio::time::timeout(self.remote.settings.download_timeout, chunks.next()).await;
            let chunk =
                next.unwrap_or_else(|_| Some(Err("it stalled".into()))).transpose().map_err(Failure::Passing)?;
            bytes.extend(chunk.iter().flatten());
            if chunk.is_some() && bytes.len() < 2 * tried {
                continue;
            }
            tried = bytes.len();
            match Header::read(&bytes[..], Lists::Skipped) {
                Ok(header) => return Ok(bytes[..header.length as usize].into()),
                Err(error) if error.kind() != ErrorKind::UnexpectedEof => {
                    return Err(Failure::Lasting(Error::unavailable(
                        self.remote.model,
                        format!("{} {error}", file.name),
                    )));
                }
                Err(_) if chunk.is_none() => return Err(Failure::Passing("it ended inside its header".into())),
                Err(_) => {}
            }
        }
    }
}
