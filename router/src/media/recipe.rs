//! A picture or a video whose size is settled, and how to make its pixels whenever they are wanted.

use std::sync::Arc;

use flotilla_models::{MediaShape, VideoStyle};
use flotilla_proto::internal::{Form, Media, MediaKind};
use sha2::{Digest, Sha256};

use super::{
    Darkroom,
    features::Features,
    film::{Film, Sample},
    layout::Layout,
    picture::Picture,
    sight::Sizer,
};

/// One message between the roles holds no more.
const MOST_CONTENT_BYTES: usize = 1 << 30;
/// Of a list of frames that names no rate.
const USUAL_FRAME_RATE: f64 = 2.0;

pub type Hash = [u8; 32];

pub struct Planned {
    /// Its place in the request.
    pub(super) field: String,
    /// Without its hash and its tokens.
    pub(super) description: Media,
    /// When each frame is shown, in seconds.
    pub(super) times: Vec<f64>,
    pub(super) recipe: Recipe,
    pub(super) darkroom: Arc<Darkroom>,
}

pub(super) enum Recipe {
    Picture(Picture, Layout),
    Frames(Vec<Picture>, Layout),
    Film(Film, Sample, Layout),
    Features(Features),
}

impl Recipe {
    /// Gives its description, and the times of its frames. An error completes a sentence about it.
    pub fn describe(&self, sizer: &Sizer) -> Result<(Media, Vec<f64>), String> {
        let (vision, processor) = (&sizer.sight.vision, &sizer.sight.processor);
        let (times, seconds_per_frame): (Vec<_>, _) = match self {
            Self::Picture(..) | Self::Features(_) => (Vec::new(), 0.0),
            Self::Frames(frames, _) => {
                let rate = sizer.wishes.fps.unwrap_or(USUAL_FRAME_RATE);
                ((0..frames.len()).map(|index| index as f64 / rate).collect(), 1.0 / rate)
            }
            Self::Film(film, sample, _) => {
                (sample.indices().map(|index| film.times[index]).collect(), film.seconds() / sample.count as f64)
            }
        };
        let (size, form) = match self {
            Self::Picture(_, layout) | Self::Frames(_, layout) | Self::Film(.., layout) => {
                (layout.canvas, Form::Pixels)
            }
            Self::Features(features) => (features.size, features.form),
        };
        let shape = MediaShape { frames: times.len().max(1), height: size.height, width: size.width };
        vision.check(shape).map_err(|why| format!("cannot be used: {why}"))?;
        let bytes = if let Self::Features(features) = self { features.rows.len() } else { vision.pixel_bytes(shape) };
        if bytes > MOST_CONTENT_BYTES {
            return Err(format!(
                "needs {bytes} bytes, and the limit is {MOST_CONTENT_BYTES}. Lower `max_pixels` or `fps`"
            ));
        }
        let (kind, treatment) = match times.is_empty() {
            true => (MediaKind::Picture, processor.pictures),
            false => (MediaKind::Video, processor.videos),
        };
        let rows = vision.feature_rows(shape);
        let longest_frame = match vision.video {
            // Its time takes positions, of which rope has only the context's worth.
            Some(VideoStyle::Run { positions_per_second: Some(rate) }) => {
                rows.max(sizer.context / 2) as f32 / (rate * shape.frames as f32)
            }
            // Time changes nothing there, and must not keep equal frames apart in the caches.
            _ => 0.0,
        };
        let description = Media {
            kind: kind.into(),
            form: form.into(),
            content_bytes: bytes as u64,
            rows: rows as u32,
            frames: shape.frames as u32,
            height: shape.height as u32,
            width: shape.width as u32,
            mean: treatment.mean.into(),
            std: treatment.std.into(),
            seconds_per_frame: (seconds_per_frame as f32).min(longest_frame),
            ..Media::default()
        };
        Ok((description, times))
    }

    pub fn files(&self) -> Vec<&[u8]> {
        match self {
            Self::Picture(picture, _) => vec![&picture.file],
            Self::Frames(frames, _) => frames.iter().map(|frame| &frame.file[..]).collect(),
            Self::Film(film, ..) => vec![&film.file],
            Self::Features(features) => vec![&features.rows],
        }
    }

    /// The most that making its pixels needs at once, beside them.
    pub fn working_bytes(&self) -> usize {
        let of_picture =
            |picture: &Picture, layout: &Layout| picture.decoding_bytes() + layout.working_bytes(picture.size());
        match self {
            Self::Picture(picture, layout) => of_picture(picture, layout),
            Self::Frames(frames, layout) => frames.iter().map(|frame| of_picture(frame, layout)).max().unwrap_or(0),
            Self::Film(film, _, layout) => film.decoding_bytes() + layout.working_bytes(film.size),
            Self::Features(_) => 0,
        }
    }
}

impl Planned {
    /// Of its content and everything else that its features and positions depend on.
    pub(super) fn content_hash(&self, content: &[u8]) -> Hash {
        self.hasher().chain_update(content).finalize().into()
    }

    /// Equal only where the content's hash is, and needs no decoding.
    pub(super) fn recipe_hash(&self) -> Hash {
        let mut hasher = self.hasher();
        match &self.recipe {
            Recipe::Picture(_, layout) | Recipe::Frames(_, layout) | Recipe::Film(.., layout) => {
                hasher.update(format!("{layout:?}"));
            }
            Recipe::Features(_) => {}
        }
        for file in self.recipe.files() {
            hasher.update(file.len().to_le_bytes());
            hasher.update(file);
        }
        hasher.finalize().into()
    }

    fn hasher(&self) -> Sha256 {
        Sha256::new_with_prefix(prost::Message::encode_length_delimited_to_vec(&self.description))
    }
}
