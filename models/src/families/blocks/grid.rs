//! The tower of Qwen2-VL and its descendants, which takes frames of any size and merges squares of patches.

use super::Bias;
use super::tower::{convolution, linear, patch_rope, token, width_and_heads};
use crate::json::Fields;
use crate::{
    Activation, Cutting, PatchRope, Projection, ReadoutPart, Result, Tower, TowerStep, VideoStyle, Vision, VisionTokens,
};

pub struct Grid {
    pub width: usize,
    pub patch_size: usize,
    pub merge_size: usize,
    pub temporal_patch_size: usize,
    pub tokens: VisionTokens,
    heads: usize,
    rope: PatchRope,
    hidden_size: usize,
}

/// Each pair is a key and its default.
pub struct GridDefaults {
    pub width: (&'static str, usize),
    pub heads: (&'static str, usize),
    pub patch_size: usize,
    pub temporal_patch_size: usize,
    /// Of a picture, a video, their start and their end.
    pub tokens: [u32; 4],
}

impl Grid {
    pub fn read(config: &Fields<'_>, tower: &Fields<'_>, hidden_size: usize, defaults: &GridDefaults) -> Result<Self> {
        let [width, heads] = width_and_heads(tower, defaults.width, defaults.heads)?;
        let token = |name, index: usize| token(config, name).map(|token| token.unwrap_or(defaults.tokens[index]));
        Ok(Self {
            width,
            heads,
            patch_size: tower.count("patch_size", 1..=64)?.unwrap_or(defaults.patch_size),
            merge_size: tower.count("spatial_merge_size", 1..=8)?.unwrap_or(2),
            temporal_patch_size: tower.count("temporal_patch_size", 1..=8)?.unwrap_or(defaults.temporal_patch_size),
            tokens: VisionTokens {
                image: token("image", 0)?,
                video: Some(token("video", 1)?),
                start: Some(token("vision_start", 2)?),
                end: Some(token("vision_end", 3)?),
            },
            rope: patch_rope(tower)?,
            hidden_size,
        })
    }

    pub fn merged_width(&self) -> usize {
        self.width * self.merge_size.pow(2)
    }

    /// A convolution over frames, rows and columns.
    pub fn patches(&self, name: &str, bias: Bias) -> Projection {
        convolution(name, &[self.width, 3, self.temporal_patch_size, self.patch_size, self.patch_size], bias)
    }

    /// The two projections of merged rows, by their names under `merger`.
    pub fn merger(&self, merger: &str, [first, second]: [&str; 2]) -> [ReadoutPart; 3] {
        let project = |name, outputs| {
            ReadoutPart::Project(linear(&format!("{merger}.{name}"), [outputs, self.merged_width()], Bias::Present))
        };
        [
            project(first, self.merged_width()),
            ReadoutPart::Activate(Activation::Gelu),
            project(second, self.hidden_size),
        ]
    }

    pub fn assemble(&self, patches: Projection, steps: Vec<TowerStep>, video: Option<VideoStyle>) -> Vision {
        let tower =
            Tower { width: self.width, heads: self.heads, patches, rope: Some(self.rope), steps, kept_width: 0 };
        Vision {
            tokens: self.tokens,
            patch_size: self.patch_size,
            merge_size: self.merge_size,
            temporal_patch_size: self.temporal_patch_size,
            cutting: Cutting::Grid { window: None },
            video,
            rounds_pixels: false,
            hidden_size: self.hidden_size,
            deepstack_layers: tower.readouts().count() - 1,
            tower,
            prefixes: &[],
        }
    }
}
