//! A part of a prompt that is not text. Its content goes to a replica only when that asks for it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use flotilla_proto::internal::{Media, TokenRange};
use sha2::{Digest, Sha256};

use super::Planned;
use crate::error::ApiResult;

pub struct Attached {
    pub description: Media,
    content: Content,
}

enum Content {
    Held(Bytes),
    /// A stream keeps only the file, which is much smaller, and decodes it again for a resume.
    Made {
        planned: Arc<Planned>,
        kept: Mutex<Option<Bytes>>,
    },
}

impl Attached {
    /// For content that needs no decoding. It hashes the content, so it may take a while.
    pub fn held(description: Media, content: Bytes) -> Self {
        let hash = Sha256::new_with_prefix([description.kind as u8, description.form as u8]).chain_update(&content);
        let description = Media { hash: hash.finalize().to_vec(), content_bytes: content.len() as u64, ..description };
        Self { description, content: Content::Held(content) }
    }

    /// It has no hash until [`Self::identify`].
    pub(super) fn planned(planned: Arc<Planned>, ranges: Vec<TokenRange>) -> Self {
        let description = Media { ranges, ..planned.description.clone() };
        Self { description, content: Content::Made { planned, kept: Mutex::default() } }
    }

    /// Fails if it cannot be decoded.
    pub async fn identify(&mut self) -> ApiResult<()> {
        if let Content::Made { planned, kept } = &mut self.content {
            let (hash, content) = planned.darkroom.identify(planned).await?;
            (self.description.hash, *kept) = (hash.into(), content.into());
        }
        Ok(())
    }

    pub async fn content(&self) -> ApiResult<Bytes> {
        match &self.content {
            Content::Held(content) => Ok(content.clone()),
            Content::Made { planned, kept } => {
                let kept = lock(kept).take();
                if let Some(content) = kept { Ok(content) } else { planned.darkroom.content(planned).await }
            }
        }
    }

    /// Drops what can be made again.
    pub fn lighten(&self) {
        if let Content::Made { kept, .. } = &self.content {
            lock(kept).take();
        }
    }

    /// What it holds for as long as it lives.
    pub fn bytes(&self) -> usize {
        match &self.content {
            Content::Held(content) => content.len(),
            Content::Made { planned, .. } => planned.recipe.files().iter().map(|file| file.len()).sum(),
        }
    }
}

fn lock(kept: &Mutex<Option<Bytes>>) -> MutexGuard<'_, Option<Bytes>> {
    kept.lock().unwrap_or_else(PoisonError::into_inner)
}
