//! GGUF files on the Hub: how users name one, and how its header is fetched without its weights.

use std::io::ErrorKind;
use std::path::Path;

use futures::StreamExt;

use super::remote::{Failure, Remote, RemoteFile};
use super::{Fetch, RETRIES, cache, find};
use crate::checkpoint::gguf::{self, Header, Lists};
use crate::checkpoint::weights::is_inside;
use crate::{Error, Files, Result};

/// The repository and the type, of `owner/name:TYPE`.
fn split_type(model: &str) -> Option<(&str, &str)> {
    let is_letter = |letter: char| letter.is_ascii_alphanumeric() || "_-".contains(letter);
    model.split_once(':').filter(|(_, kind)| !kind.is_empty() && kind.chars().all(is_letter))
}

/// The repository, and the likeliest names of the file, of `owner/name/FILE.gguf` or `owner/name:TYPE`.
pub(super) fn split_name(model: &str) -> Option<(&str, Vec<String>)> {
    if let Some((repository, kind)) = split_type(model) {
        let name = repository.split_once('/')?.1;
        let stem = ["-GGUF", "-gguf"].iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(name);
        let usual = ['-', '.'].map(|joint| format!("{stem}{joint}{}.gguf", kind.to_uppercase()));
        let lower = usual.clone().map(|name| name.to_lowercase());
        return Some((repository, [usual, lower].concat()));
    }
    let (cut, _) = model.match_indices(['/', ':']).nth(1)?;
    let file = &model[cut + 1..];
    (gguf::is_gguf(file) && is_inside(file)).then(|| (&model[..cut], vec![gguf::parts(file).swap_remove(0)]))
}

/// The one whose name has this type as a word. Of several, the plainest, if the others only add to its name.
fn of_type<'a>(models: &'a [String], kind: &str) -> Option<&'a String> {
    let kind = kind.to_ascii_lowercase();
    let with_stem = |path: &'a String| {
        let name = path.rsplit('/').next()?.to_ascii_lowercase();
        let is_word = |&start: &usize| {
            (start == 0 || name[..start].ends_with(['-', '.', '_']))
                && name[start + kind.len()..].starts_with(['-', '.'])
        };
        let start = name.rmatch_indices(&kind).map(|(start, _)| start).find(is_word)?;
        Some((name[..start].to_owned(), path))
    };
    let matches: Vec<_> = models.iter().filter_map(with_stem).collect();
    let (stem, plainest) = matches.iter().min_by_key(|(stem, path)| (stem.len(), path.len(), *path))?;
    matches.iter().all(|(other, _)| other.starts_with(stem)).then_some(*plainest)
}

/// The file that `owner/name:TYPE` stands for, among those of which a snapshot has all or the header.
pub(super) fn cached_of_type(model: &str, snapshot: &Path) -> Option<String> {
    let (_, kind) = split_type(model)?;
    let (mut names, mut folders) = (Vec::new(), vec![snapshot.to_owned()]);
    while let Some(folder) = folders.pop() {
        for entry in folder.read_dir().into_iter().flatten().flatten() {
            let path = entry.path();
            let name = path.strip_prefix(snapshot).ok().and_then(Path::to_str);
            names.extend(name.map(|name| name.trim_end_matches(".header").to_owned()));
            folders.extend(entry.file_type().is_ok_and(|kind| kind.is_dir()).then_some(path));
        }
    }
    of_type(&gguf::models_among(names), kind).cloned()
}

/// Looks through the repository for a model that is not under the name that was `expected`.
pub(super) async fn find_listed(
    remote: &Remote<'_>,
    model: &str,
    revision: &str,
    expected: &str,
    retries: u32,
) -> Result<RemoteFile> {
    let models = gguf::models_among(remote.list(revision).await);
    if let Some(name) = split_type(model).and_then(|(_, kind)| of_type(&models, kind))
        && let Some(file) = find(remote, revision, name, retries).await?
    {
        return Ok(file);
    }
    let problem = format!(
        "there is no such folder or file, and the Hub has no {expected} for it at revision {revision:?}; check the \
         name, and that the model is in the Hugging Face format. {}",
        how_to_name(remote.model, &models)
    );
    Err(Error::unavailable(model, problem))
}

fn how_to_name(repository: &str, models: &[String]) -> String {
    let choice = if models.is_empty() { String::new() } else { format!("; it has {}", models.join(", ")) };
    format!("Name a GGUF file as {repository}/FILE.gguf{choice}")
}

impl Fetch<'_> {
    /// A repository of GGUF files often has a config too, and so passes for one that lacks its other files.
    pub(super) async fn pointing_to_gguf(&self, error: Error) -> Error {
        if !self.remote.model.to_ascii_lowercase().contains("gguf") {
            return error;
        }
        let models = gguf::models_among(self.remote.list(&self.checkpoint.commit).await);
        error.with_note(&how_to_name(self.remote.model, &models))
    }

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_type_picks_its_file_as_each_publisher_names_it() {
        for (kind, wanted, others) in [
            ("Q4_K_M", "llama-2-7b.Q4_K_M.gguf", "llama-2-7b.Q4_K_S.gguf"),
            ("q4_k_m", "Small.i1-Q4_K_M.gguf", "Small.imatrix.gguf"),
            ("Q4_K_M", "a-q4_k_m-00001-of-00002.gguf", "a-q4_k_m-00002-of-00002.gguf"),
            ("Q4_K_M", "a-q4_k_m.gguf", "a-q4_k_m-00001-of-00002.gguf a-UD-Q4_K_M.gguf a-Q4_K_M-imat.gguf"),
            ("Q6_K", "Q6_K/a-Q6_K-00001-of-00002.gguf", "a-Q6_K_L.gguf"),
            ("F16", "a-f16.gguf", "a-bf16.gguf mmproj-F16.gguf"),
            ("Q8_0", "", "a-3B-Q8_0.gguf a-7B-Q8_0.gguf"),
            ("Q4_K", "", "a-Q4_K_M.gguf"),
        ] {
            let models = gguf::models_among(others.split(' ').chain([wanted]).map(str::to_owned));
            assert_eq!(of_type(&models, kind).map_or("", String::as_str), wanted, "{kind} among {models:?}");
        }
    }
}
