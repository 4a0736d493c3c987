//! Makes the pixels of a planned picture or video, and remembers their hash.

use std::{
    mem,
    sync::{Arc, PoisonError},
};

use bytes::Bytes;
use tokio::sync::OwnedSemaphorePermit;

use super::{
    Darkroom, Planned,
    budget::in_turn,
    film::{Film, Sample},
    layout::Layout,
    parts::frame_field,
    picture::Pixels,
    recipe::{Hash, Recipe},
};
use crate::error::{ApiError, ApiResult};

/// In each of two generations.
const HASHES_REMEMBERED: usize = 1 << 15;

/// Pixels, and the part of a budget that is theirs.
struct Print {
    pixels: Vec<u8>,
    share: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Print {
    fn as_ref(&self) -> &[u8] {
        &self.pixels
    }
}

impl Darkroom {
    /// Decodes it, unless it has been seen, for its hash. The content comes too if there is room to keep it.
    pub(super) async fn identify(&self, planned: &Arc<Planned>) -> ApiResult<(Hash, Option<Bytes>)> {
        let hashed = planned.clone();
        let key = in_turn(&self.threads, move || Ok(hashed.recipe_hash())).await?;
        let known = if matches!(planned.recipe, Recipe::Features(_)) { Some(key) } else { self.recall(&key) };
        if let Some(hash) = known {
            return Ok((hash, None));
        }
        let (hashed, print) = (planned.clone(), self.develop(planned).await?);
        let (hash, Print { pixels, .. }) =
            in_turn(&self.threads, move || Ok((hashed.content_hash(&print.pixels), print))).await?;
        self.remember(key, hash);
        Ok((hash, self.keeping.spare(pixels.len()).map(|share| Bytes::from_owner(Print { pixels, share }))))
    }

    pub(super) async fn content(&self, planned: &Planned) -> ApiResult<Bytes> {
        match &planned.recipe {
            Recipe::Features(features) => Ok(features.rows.clone()),
            _ => self.develop(planned).await.map(Bytes::from_owner),
        }
    }

    fn recall(&self, key: &Hash) -> Option<Hash> {
        let hashes = self.hashes.lock().unwrap_or_else(PoisonError::into_inner);
        hashes.iter().find_map(|generation| generation.get(key)).copied()
    }

    fn remember(&self, key: Hash, hash: Hash) {
        let [young, old] = &mut *self.hashes.lock().unwrap_or_else(PoisonError::into_inner);
        if young.len() == HASHES_REMEMBERED {
            *old = mem::take(young);
        }
        young.insert(key, hash);
    }

    async fn develop(&self, Planned { field, description, recipe, .. }: &Planned) -> ApiResult<Print> {
        let bytes = description.content_bytes as usize;
        let share = self.decoding.wait_for(bytes + recipe.working_bytes()).await?;
        let mut print = Print { pixels: Vec::with_capacity(bytes), share };
        match recipe {
            Recipe::Picture(picture, layout) => {
                let picture = picture.clone();
                print = self.draw(print, *layout, field.clone(), move || picture.decode()).await?;
            }
            Recipe::Frames(frames, layout) => {
                for (index, frame) in frames.clone().into_iter().enumerate() {
                    print = self.draw(print, *layout, frame_field(field, index), move || frame.decode()).await?;
                }
            }
            Recipe::Film(film, sample, layout) => {
                print = self.with_program(field, self.draw_film(print, film, *sample, *layout, field)).await?;
            }
            Recipe::Features(features) => print.pixels.extend_from_slice(&features.rows),
        }
        let for_work = print.share.num_permits().saturating_sub(bytes.div_ceil(1 << 10));
        drop(print.share.split(for_work));
        Ok(print)
    }

    async fn draw_film(
        &self,
        mut print: Print,
        film: &Film,
        sample: Sample,
        layout: Layout,
        field: &str,
    ) -> ApiResult<Print> {
        let mut frames = film.play(sample).map_err(|why| ApiError::field(field, why))?;
        for drawn in 0..sample.count {
            match frames.next().await {
                Some(pixels) => print = self.draw(print, layout, field.to_owned(), || Ok(pixels)).await?,
                // A video that was cut between key frames has a few that cannot be decoded.
                None if drawn > 0 && sample.count - drawn <= sample.count.div_ceil(8) => {
                    print.pixels.extend_from_within((drawn - 1) * layout.bytes()..);
                }
                None => return Err(ApiError::field(field, frames.failure().await)),
            }
        }
        Ok(print)
    }

    async fn draw(
        &self,
        mut print: Print,
        layout: Layout,
        field: String,
        decode: impl FnOnce() -> Result<Pixels, String> + Send + 'static,
    ) -> ApiResult<Print> {
        in_turn(&self.threads, move || {
            let drawn = decode().and_then(|pixels| layout.draw(&pixels, &mut print.pixels));
            drawn.map(|()| print).map_err(|why| ApiError::field(field, why))
        })
        .await
    }
}
