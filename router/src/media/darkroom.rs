//! Fetches, inspects and decodes for all of a router's requests, in bounded memory and on a bounded number of threads.

use std::{
    collections::HashMap,
    num::NonZero,
    sync::{Arc, Mutex},
    thread::available_parallelism,
};

use futures::{StreamExt, TryStreamExt, stream};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout, timeout_at},
};

use super::{
    MediaLimits, Parts, Planned, Target,
    budget::{Budget, in_turn, take},
    fetch::Fetcher,
    film::Film,
    parts::{Content, Part, frame_field},
    picture::Picture,
    recipe::{Hash, Recipe},
    sight::Sizer,
    source::Source,
};
use crate::{
    error::{ApiError, ApiResult},
    waiting::{Reservation, WaitingRoom},
};

const FETCHES_A_REQUEST: usize = 8;

pub struct Darkroom {
    limits: MediaLimits,
    fetcher: Fetcher,
    pub(super) threads: Arc<Semaphore>,
    /// Reading headers has turns of its own, so that a bad file is refused without waiting behind good ones.
    inspectors: Arc<Semaphore>,
    programs: Arc<Semaphore>,
    pub(super) decoding: Budget,
    pub(super) keeping: Budget,
    /// Content hashes by recipe, young and old. Every turn of a conversation sends its pictures again.
    pub(super) hashes: Mutex<[HashMap<Hash, Hash>; 2]>,
}

impl Darkroom {
    pub fn new(limits: MediaLimits) -> Arc<Self> {
        let cores = available_parallelism().map_or(1, NonZero::get);
        let turns = |share: usize| Arc::new(Semaphore::new((cores / share).max(2)));
        Arc::new(Self {
            fetcher: Fetcher::default(),
            threads: turns(2),
            inspectors: turns(4),
            programs: turns(4),
            decoding: Budget::new(limits.memory_bytes / 2),
            keeping: Budget::new(limits.memory_bytes / 2),
            hashes: Mutex::default(),
            limits,
        })
    }

    /// Settles each part's size from its header. The reservations are for the files that it fetched.
    pub async fn plan(
        self: &Arc<Self>,
        Parts(mut parts): Parts,
        target: &Target,
        room: &Arc<WaitingRoom>,
    ) -> ApiResult<(Vec<Arc<Planned>>, Vec<Reservation>)> {
        let fetched = self.fetch(&mut parts, room).await?;
        let (mut planned, mut source_pixels) = (Vec::new(), 0);
        let most_source_pixels = self.limits.max_source_pixels.saturating_mul(self.limits.max_pictures as u64);
        for Part { field, wishes, content } in parts {
            let sight =
                target.sight().map_err(|why| ApiError::field(&field, format!("is of no use: this model {why}")))?;
            let sizer = Sizer { sight, policy: target.policy, wishes, context: target.context as usize };
            let recipe = self.inspect(content, &field, &sizer).await?;
            if let Recipe::Frames(frames, _) = &recipe {
                source_pixels += frames.iter().map(|frame| frame.size().area() as u64).sum::<u64>();
            }
            if source_pixels > most_source_pixels {
                let limit = format!("{most_source_pixels} (--max-pictures times --max-source-pixels)");
                return Err(ApiError::field(field, format!("brings the pixels of all frames past {limit}")));
            }
            let (description, times) = recipe.describe(&sizer).map_err(|why| ApiError::field(&field, why))?;
            planned.push(Arc::new(Planned { field, description, times, recipe, darkroom: self.clone() }));
        }
        Ok((planned, fetched))
    }

    async fn fetch(&self, parts: &mut [Part], room: &Arc<WaitingRoom>) -> ApiResult<Vec<Reservation>> {
        let deadline = Instant::now() + self.limits.fetch_timeout;
        let mut downloads = Vec::new();
        for Part { field, content, .. } in parts {
            let sources: Vec<_> = match content {
                Content::Picture(source) | Content::Film(source) => vec![(field.clone(), source)],
                Content::Frames(frames) => (0..).map(|index| frame_field(field, index)).zip(frames).collect(),
                Content::Features(_) => Vec::new(),
            };
            downloads.extend(sources.into_iter().map(|(field, source)| self.download(field, source, room, deadline)));
        }
        stream::iter(downloads).buffer_unordered(FETCHES_A_REQUEST).try_collect().await
    }

    async fn download(
        &self,
        field: String,
        source: &mut Source,
        room: &Arc<WaitingRoom>,
        deadline: Instant,
    ) -> ApiResult<Reservation> {
        let mut reservation = room.reserve(0)?;
        if let Source::Remote(url) = source {
            let file =
                timeout_at(deadline, self.fetcher.get(url.clone(), &field, &self.limits, &mut reservation)).await;
            let late = format!("did not arrive within {:?} (--fetch-timeout)", self.limits.fetch_timeout);
            *source = Source::Given(file.map_err(|_| ApiError::field(&field, late))??);
        }
        Ok(reservation)
    }

    async fn inspect(&self, content: Content, field: &str, sizer: &Sizer<'_>) -> ApiResult<Recipe> {
        let (refuse, max_pixels) = (|why: String| ApiError::field(field, why), self.limits.max_source_pixels);
        let open = |source: Source, field: String| {
            let job = move || Picture::open(source.into_file(), max_pixels).map_err(|why| ApiError::field(field, why));
            in_turn(&self.inspectors, job)
        };
        Ok(match content {
            Content::Picture(source) => {
                let picture = open(source, field.to_owned()).await?;
                let layout = sizer.picture(picture.size()).map_err(refuse)?;
                Recipe::Picture(picture, layout)
            }
            Content::Frames(sources) => {
                let mut frames = Vec::new();
                for (index, source) in sources.into_iter().enumerate() {
                    frames.push(open(source, frame_field(field, index)).await?);
                }
                let layout = sizer.video(frames[0].size(), frames.len()).map_err(refuse)?;
                for (index, frame) in frames.iter().enumerate() {
                    layout.check_shape(frame.size()).map_err(|why| ApiError::field(frame_field(field, index), why))?;
                }
                Recipe::Frames(frames, layout)
            }
            Content::Film(source) => {
                let probe = async { Film::open(source.into_file(), max_pixels).await.map_err(refuse) };
                let film = self.with_program(field, probe).await?;
                let sample = sizer.sample(&film, self.limits.max_video_frames).map_err(refuse)?;
                let layout = sizer.video(film.size, sample.count).map_err(refuse)?;
                Recipe::Film(film, sample, layout)
            }
            Content::Features(features) => Recipe::Features(features),
        })
    }

    pub(super) async fn with_program<T>(&self, field: &str, work: impl Future<Output = ApiResult<T>>) -> ApiResult<T> {
        let (_turn, limit) = (take(&self.programs, 1).await?, self.limits.video_timeout);
        let slow =
            |_| ApiError::field(field, format!("takes more than {limit:?} to read (--video-timeout). Shorten it"));
        timeout(limit, work).await.map_err(slow)?
    }
}
