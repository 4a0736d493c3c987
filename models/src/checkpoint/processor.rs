//! How pictures and video are sized and normalised, as the checkpoint's authors set it.

use serde_json::Value;

use super::Checkpoint;
use crate::json::{Document, Fields, as_integer};
use crate::{Cutting, Result, VideoStyle, Vision};

/// Holds the settings of both others, since `transformers` 5.
const COMBINED: &str = "processor_config.json";
const PICTURES: &str = "preprocessor_config.json";
const VIDEOS: &str = "video_preprocessor_config.json";
pub(super) const FILES: [&str; 3] = [COMBINED, PICTURES, VIDEOS];

const CLIP_MEAN: [f64; 3] = [0.481_454_66, 0.457_827_5, 0.408_210_73];
const CLIP_STD: [f64; 3] = [0.268_629_54, 0.261_302_58, 0.275_777_11];
const MOST_PIXELS: usize = 1 << 32;

#[derive(Clone, Debug, PartialEq)]
pub struct Processor {
    pub pictures: Treatment,
    pub videos: Treatment,
    /// The bounds of `videos` are on all the frames together, and not on each.
    pub bounds_whole_video: bool,
    pub most_tiles: usize,
    /// A small picture is enlarged to as many tiles as it may have.
    pub fills_canvas: bool,
    /// How frames are taken from a file.
    pub frames_per_second: f64,
    pub fewest_frames: usize,
    pub most_frames: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Treatment {
    /// Bounds on the area after resizing. Tiled families have no use for them.
    pub min_pixels: usize,
    pub max_pixels: usize,
    pub filter: Filter,
    /// For each channel, the tower reads (byte - mean) / std.
    pub mean: [f32; 3],
    pub std: [f32; 3],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    Nearest,
    Lanczos,
    Bilinear,
    Bicubic,
}

/// What stands in for missing keys.
#[derive(Clone, Copy)]
struct Defaults {
    pixels: [usize; 2],
    filter: Filter,
    mean: [f64; 3],
    std: [f64; 3],
}

impl Checkpoint {
    pub fn processor(&self, vision: &Vision) -> Result<Processor> {
        let read = |name| Document::read(&self.folder.join(name));
        let (combined, pictures, videos) = (read(COMBINED)?, read(PICTURES)?, read(VIDEOS)?);
        let nested = |key| combined.as_ref().map_or(Ok(None), |document| document.fields().object(key));
        let pictures = nested("image_processor")?.or(pictures.as_ref().map(Document::fields));
        let videos = nested("video_processor")?.or(videos.as_ref().map(Document::fields)).or(pictures.clone());

        let mut processor = Processor::of_family(vision);
        let [for_pictures, for_videos] = Defaults::of_family(vision);
        if let Some(fields) = &pictures {
            processor.pictures = for_pictures.overridden(fields)?;
            let tiles = fields.count("max_image_tiles", 1..=1024)?.or(fields.count("max_patches", 1..=1024)?);
            processor.most_tiles = tiles.unwrap_or(processor.most_tiles);
            processor.fills_canvas = fields.flag("resize_to_max_canvas")?.unwrap_or(false);
        }
        if let Some(fields) = videos.as_ref().filter(|_| vision.video.is_some()) {
            processor.videos = for_videos.overridden(fields)?;
            processor.frames_per_second = fields.number("fps", 1e-3..=1e3)?.unwrap_or(processor.frames_per_second);
            processor.fewest_frames = fields.count("min_frames", 1..=1 << 20)?.unwrap_or(processor.fewest_frames);
            processor.most_frames = fields.count("max_frames", 1..=1 << 20)?.unwrap_or(processor.most_frames);
        }
        Ok(processor)
    }
}

impl Processor {
    /// As the family's published checkpoints have it.
    fn of_family(vision: &Vision) -> Self {
        let [pictures, videos] = Defaults::of_family(vision).map(|defaults| defaults.treatment(1.0 / 255.0));
        Self {
            pictures,
            videos,
            bounds_whole_video: vision.video == Some(VideoStyle::Timestamped),
            most_tiles: if let Cutting::Canvas { most, .. } = vision.cutting { most } else { 16 },
            fills_canvas: false,
            frames_per_second: 2.0,
            fewest_frames: 4,
            most_frames: 768,
        }
    }
}

impl Defaults {
    /// For pictures, and for videos.
    fn of_family(vision: &Vision) -> [Self; 2] {
        let clip = |pixels, filter| Self { pixels, filter, mean: CLIP_MEAN, std: CLIP_STD };
        let halves = |pixels, filter| Self { pixels, filter, mean: [0.5; 3], std: [0.5; 3] };
        match (&vision.cutting, vision.video) {
            (Cutting::Canvas { .. }, _) => [clip([1, 1], Filter::Bilinear); 2],
            (Cutting::Tiles { .. }, _) => [halves([1, 1], Filter::Bilinear); 2],
            (_, Some(VideoStyle::Timestamped)) => {
                [[65_536, 16_777_216], [4096, 25_165_824]].map(|pixels| halves(pixels, Filter::Bicubic))
            }
            (_, Some(VideoStyle::Run { .. })) => {
                [[3136, 12_845_056], [100_352, 602_112]].map(|pixels| clip(pixels, Filter::Bicubic))
            }
            (_, None) => [[3136, 11_289_600], [1, 1]].map(|pixels| clip(pixels, Filter::Bicubic)),
        }
    }

    fn overridden(mut self, fields: &Fields<'_>) -> Result<Treatment> {
        // A bare number is a side, which the model's own config gives too.
        let size = if fields.get("size").is_some_and(Value::is_object) { fields.object("size")? } else { None };
        for (bound, keys) in
            self.pixels.iter_mut().zip([["min_pixels", "shortest_edge"], ["max_pixels", "longest_edge"]])
        {
            let inner = |key| size.as_ref().map_or(Ok(None), |size| size.count(key, 1..=MOST_PIXELS));
            let given = fields.count(keys[0], 1..=MOST_PIXELS)?.or(inner(keys[1])?).or(inner(keys[0])?);
            *bound = given.unwrap_or(*bound);
        }
        let filter = fields.typed("resample", "0 (nearest), 1 (Lanczos), 2 (bilinear) or 3 (bicubic)", |value| {
            let filters = [Filter::Nearest, Filter::Lanczos, Filter::Bilinear, Filter::Bicubic];
            filters.get(usize::try_from(as_integer(value)?).ok()?).copied()
        })?;
        self.filter = filter.unwrap_or(self.filter);
        self.mean = channels(fields, "image_mean", -1e6)?.unwrap_or(self.mean);
        self.std = channels(fields, "image_std", 1e-6)?.unwrap_or(self.std);
        if fields.flag("do_normalize")? == Some(false) {
            (self.mean, self.std) = ([0.0; 3], [1.0; 3]);
        }
        let scale = fields.number("rescale_factor", 1e-6..=1e6)?.unwrap_or(1.0 / 255.0);
        Ok(self.treatment(if fields.flag("do_rescale")? == Some(false) { 1.0 } else { scale }))
    }

    fn treatment(self, scale: f64) -> Treatment {
        let [mean, std] = [self.mean, self.std].map(|values| values.map(|value| (value / scale) as f32));
        let [least, most] = self.pixels;
        Treatment { min_pixels: least.min(most), max_pixels: most, filter: self.filter, mean, std }
    }
}

fn channels(fields: &Fields<'_>, key: &str, least: f64) -> Result<Option<[f64; 3]>> {
    let number = |value: &Value| value.as_f64().filter(|number| (least..=1e6).contains(number));
    fields.typed(key, &format!("one number or three, each at least {least:?}"), |value| match value {
        Value::Array(values) => values.iter().map(number).collect::<Option<Vec<_>>>()?.try_into().ok(),
        value => Some([number(value)?; 3]),
    })
}
