//! Brings one file into the cache: resumably, and checked before anything can read it.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use futures::StreamExt;
use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressStyle};
use sha2::{Digest, Sha256};
use tokio::io::{AsyncWriteExt, BufWriter};

use super::cache::{Cache, unwritable};
use super::remote::{Failure, Remote, RemoteFile, Transfer};
use crate::Result;

/// Attempts in a row that may fail without getting further into the file.
const ATTEMPTS: u32 = 4;

pub(super) async fn download(
    remote: &Remote<'_>,
    cache: &Cache,
    file: &RemoteFile,
    bars: &MultiProgress,
) -> Result<()> {
    let is_whole = |path: &Path| length(path).is_some_and(|length| file.size.is_none_or(|size| size == length));
    if is_whole(&cache.snapshot(&file.commit).join(&file.name)) {
        return Ok(());
    }
    let _lock = cache.lock(&file.name, &file.etag).await?;
    let blob = cache.blob(&file.etag);
    if !is_whole(&blob) {
        let partial = partial(&blob);
        let bar = progress_bar(bars, file);
        let outcome = complete(remote, file, &partial, &bar).await;
        bar.abandon();
        outcome.map_err(|failure| remote.give_up(&file.name, failure))?;
        std::fs::rename(&partial, &blob).map_err(|error| unwritable(&blob, &error))?;
    }
    cache.link(&file.commit, &file.name, &file.etag)
}

pub(super) fn partial(blob: &Path) -> PathBuf {
    blob.with_added_extension("incomplete")
}

pub(super) fn length(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|metadata| metadata.len())
}

fn progress_bar(bars: &MultiProgress, file: &RemoteFile) -> ProgressBar {
    if bars.is_hidden() {
        tracing::info!(file = file.name, size = file.size.map(|size| HumanBytes(size).to_string()), "downloading");
    }
    let template = "{msg:34!} {wide_bar} {bytes:>10}/{total_bytes:10} {bytes_per_sec:>12} {eta:>4}";
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = bars.add(file.size.map_or_else(ProgressBar::no_length, ProgressBar::new));
    bar.with_style(style).with_message(file.name.clone())
}

async fn complete(remote: &Remote<'_>, file: &RemoteFile, partial: &Path, bar: &ProgressBar) -> Result<(), Failure> {
    let mut use_xet = file.in_xet && remote.settings.use_xet;
    let (mut failures, mut furthest) = (0, 0);
    loop {
        let offset = length(partial).filter(|&length| file.size.is_some_and(|size| length < size)).unwrap_or(0);
        let attempt = async {
            let transfer = match use_xet && offset == 0 {
                true => remote.over_xet(file).await?,
                false => remote.over_http(file, offset).await?,
            };
            receive(remote, transfer, partial, bar).await?;
            verify(file, partial).await
        };
        let cause = match attempt.await {
            Err(Failure::Passing(cause)) => cause,
            settled => return settled,
        };
        // Plain HTTP passes more firewalls.
        use_xet = false;
        let reached = length(partial).unwrap_or(0);
        if reached > furthest && file.size.is_some_and(|size| reached < size) {
            (failures, furthest) = (0, reached);
        }
        failures += 1;
        if failures == ATTEMPTS {
            return Err(Failure::Passing(cause));
        }
        bar.suspend(|| tracing::warn!(file = file.name, cause, "the download failed; trying again"));
        tokio::time::sleep(remote.settings.retry_delay * (1 << (failures - 1))).await;
    }
}

async fn receive(remote: &Remote<'_>, mut transfer: Transfer, path: &Path, bar: &ProgressBar) -> Result<(), Failure> {
    let disk = |error| Failure::Lasting(unwritable(path, &error));
    let output = tokio::fs::File::options().create(true).append(true).open(path).await.map_err(disk)?;
    output.set_len(transfer.offset).await.map_err(disk)?;
    let mut output = BufWriter::with_capacity(1 << 20, output);
    bar.set_position(transfer.offset);
    bar.reset_eta();

    let patience = remote.settings.download_timeout;
    let outcome = loop {
        match tokio::time::timeout(patience, transfer.chunks.next()).await {
            Ok(Some(Ok(chunk))) => {
                output.write_all(&chunk).await.map_err(disk)?;
                bar.inc(chunk.len() as u64);
            }
            Ok(Some(Err(cause))) => break Err(Failure::Passing(cause)),
            Ok(None) => break Ok(()),
            Err(_) => break Err(Failure::Passing(format!("no data for {patience:?}"))),
        }
    };
    // What did arrive is kept for the next attempt.
    output.flush().await.map_err(disk)?;
    outcome
}

async fn verify(file: &RemoteFile, path: &Path) -> Result<(), Failure> {
    let disk = |error| Failure::Lasting(unwritable(path, &error));
    let received = length(path).unwrap_or(0);
    if let Some(size) = file.size.filter(|&size| size != received) {
        return Err(Failure::Passing(format!("{received} bytes came, and it has {size}")));
    }
    let Some(expected) = &file.sha256 else { return Ok(()) };
    let owned = path.to_owned();
    let digest = tokio::task::spawn_blocking(|| sha256(owned)).await.unwrap_or_else(|error| Err(error.into()));
    if digest.map_err(disk)? != *expected {
        std::fs::remove_file(path).map_err(disk)?;
        return Err(Failure::Passing("its content does not match its SHA-256 digest".to_owned()));
    }
    Ok(())
}

fn sha256(path: PathBuf) -> io::Result<String> {
    let mut file = std::fs::File::open(path)?;
    let (mut hasher, mut buffer) = (Sha256::new(), vec![0; 1 << 20]);
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect()),
            count => hasher.update(&buffer[..count]),
        }
    }
}
