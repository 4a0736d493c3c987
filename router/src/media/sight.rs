//! How one model wants its pictures and videos, given the operator's and the client's wishes.

use std::{error::Error, sync::Arc};

use flotilla_cluster::ModelOptions;
use flotilla_models::{Checkpoint, Cutting, Processor, VideoStyle, Vision};

use super::{
    film::{Film, Sample},
    layout::Layout,
    markup::Markup,
    sizing::{Grid, Size, Tiling},
    wishes::Wishes,
};
use crate::{catalog::Model, text::Tokenizer};

/// What `"detail": "low"` means at OpenAI.
const LOW_DETAIL_PIXELS: usize = 512 * 512;
/// Unless told otherwise, a file gives no more frames than one for so many tokens of the context.
const CONTEXT_PER_FRAME: usize = 32;

pub struct Sight {
    pub vision: Vision,
    pub processor: Processor,
    pub markup: Markup,
}

impl Sight {
    pub fn read(vision: &Vision, checkpoint: &Checkpoint, tokenizer: &Tokenizer) -> Result<Self, Box<dyn Error>> {
        let (processor, markup) = (checkpoint.processor(vision)?, Markup::new(vision, tokenizer)?);
        Ok(Self { vision: vision.clone(), processor, markup })
    }
}

/// The version of a model that a request is prepared for.
#[derive(Clone)]
pub struct Target {
    pub model: Arc<Model>,
    pub context: u32,
    pub policy: Policy,
}

impl Target {
    /// An error completes "this model ...".
    pub(super) fn sight(&self) -> Result<&Sight, &str> {
        match &self.model.sight {
            Ok(_) if self.policy.language_only => Err("is served with --language-only"),
            sight => sight.as_ref().map_err(String::as_str),
        }
    }
}

/// What the operator says about a model's pictures.
#[derive(Clone, Copy, Debug, Default)]
pub struct Policy {
    language_only: bool,
    min_pixels: Option<usize>,
    max_pixels: Option<usize>,
    /// The least among its replicas. It lags behind a `max_pixels` that was raised, until that has rolled out.
    pixel_room: Option<u32>,
}

impl Policy {
    pub fn new(options: &ModelOptions, pixel_room: Option<u32>) -> Self {
        let [min_pixels, max_pixels] = [options.min_pixels, options.max_pixels].map(|pixels| Some(pixels? as usize));
        Self { language_only: options.language_only, min_pixels, max_pixels, pixel_room }
    }
}

/// Sizes one part. Errors complete a sentence about it.
pub(super) struct Sizer<'a> {
    pub sight: &'a Sight,
    pub policy: Policy,
    pub wishes: Wishes,
    pub context: usize,
}

impl Sizer<'_> {
    pub fn picture(&self, size: Size) -> Result<Layout, String> {
        let Sight { vision, processor, .. } = self.sight;
        let filter = processor.pictures.filter;
        let Some(tile) = vision.tile_size() else {
            let least = self.policy.min_pixels.unwrap_or(processor.pictures.min_pixels);
            let most = self.policy.max_pixels.unwrap_or(processor.pictures.max_pixels.max(least));
            let picture = self.within_room(self.grid(least, most, 1)?.fit(size)?);
            return Ok(Layout { canvas: picture, picture, thumbnail: None, filter });
        };
        if self.wishes.min_pixels.is_some() {
            return Err(
                "cannot have `min_pixels`: this model cuts pictures into tiles of one size. Leave it out".into()
            );
        }
        let caps = [self.wishes.max_pixels, self.policy.max_pixels, self.wishes.low_detail.then_some(1)];
        let most_tiles =
            caps.into_iter().flatten().map(|pixels| pixels / (tile * tile)).fold(processor.most_tiles, usize::min);
        let tiling = Tiling { tile, most_tiles: most_tiles.max(1), fills_canvas: processor.fills_canvas };
        let (canvas, picture) = tiling.fit(size, |tiles| match &vision.cutting {
            Cutting::Canvas { arrangements, .. } => arrangements.contains(&tiles),
            _ => true,
        });
        let has_thumbnail = matches!(vision.cutting, Cutting::Tiles { .. }) && canvas.area() > tile * tile;
        Ok(Layout { canvas, picture, thumbnail: has_thumbnail.then_some(Size { width: tile, height: tile }), filter })
    }

    /// A video that could never fit the context is made to fill half of it.
    pub fn video(&self, size: Size, frames: usize) -> Result<Layout, String> {
        let Sight { vision, processor, .. } = self.sight;
        let (least, most, group) =
            (processor.videos.min_pixels, processor.videos.max_pixels, vision.temporal_patch_size);
        let grid = self.grid(least, most, if processor.bounds_whole_video { frames.max(group) } else { 1 })?;
        let fitted = if processor.bounds_whole_video { grid.fit_video(size, frames, group) } else { grid.fit(size) };
        let mut picture = self.within_room(fitted?);
        let pixels_in_context = self.context * grid.cell.pow(2) / frames.div_ceil(group);
        if picture.area() >= pixels_in_context && self.wishes.min_pixels.is_none() {
            picture = grid.shrink(size, 2.0 * size.area() as f64 / pixels_in_context.max(1) as f64);
        }
        Ok(Layout { canvas: picture, picture, thumbnail: None, filter: processor.videos.filter })
    }

    /// `limit` is the router's.
    pub fn sample(&self, film: &Film, limit: usize) -> Result<Sample, String> {
        let (Sight { vision, processor, .. }, wishes, total) = (self.sight, self.wishes, film.times.len());
        if let Some(asked) = wishes.num_frames.filter(|&asked| asked > limit) {
            return Err(format!("cannot give {asked} frames: the limit is {limit} (--max-video-frames)"));
        }
        let fitting = (self.context / CONTEXT_PER_FRAME).max(processor.fewest_frames);
        let most = wishes.max_frames.unwrap_or(processor.most_frames.min(fitting)).min(limit);
        // Containers round their times, often to a millisecond.
        let at_rate = (film.seconds() * wishes.fps.unwrap_or(processor.frames_per_second) + 0.01) as usize;
        let mut count = wishes.num_frames.unwrap_or(at_rate.max(processor.fewest_frames).min(most)).min(total);
        if matches!(vision.video, Some(VideoStyle::Run { .. })) && count > vision.temporal_patch_size {
            count -= count % vision.temporal_patch_size;
        }
        Ok(Sample { total, count })
    }

    /// `least` and `most` hold unless the client says otherwise. They bound the sum over `frames`.
    fn grid(&self, least: usize, most: usize, frames: usize) -> Result<Grid, String> {
        let room = self.room();
        let cap = self.policy.max_pixels.map_or(room, |cap| cap.min(room));
        if let Some(asked) = self.wishes.min_pixels.filter(|&asked| asked > cap) {
            return Err(format!("has a `min_pixels` of {asked}, and this server gives a picture at most {cap}"));
        }
        let asked_least = self.wishes.min_pixels.map(|pixels| pixels * frames);
        let most = if self.wishes.low_detail { most.min(LOW_DETAIL_PIXELS * frames) } else { most };
        let most = self.wishes.max_pixels.map_or(most.max(asked_least.unwrap_or(0)), |pixels| pixels * frames);
        let max_pixels = most.min(cap * frames);
        Ok(Grid {
            cell: self.sight.vision.cell_size(),
            min_pixels: asked_least.unwrap_or(least).min(max_pixels),
            max_pixels,
        })
    }

    /// What workers reserve for a picture or a frame.
    fn room(&self) -> usize {
        self.sight.vision.most_pixels(self.context, self.policy.pixel_room)
    }

    /// Rounding to whole cells may pass the bounds, which the reference allows.
    fn within_room(&self, size: Size) -> Size {
        let grid = Grid { cell: self.sight.vision.cell_size(), min_pixels: 1, max_pixels: self.room() };
        if size.area() > grid.max_pixels {
            grid.shrink(size, size.area() as f64 / grid.max_pixels as f64)
        } else {
            size
        }
    }
}
