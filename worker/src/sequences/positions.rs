//! Where a prompt's tokens lie on rope's axes of time, height and width.

use std::ops::Range;

use flotilla_kernels::RopePositions;
use flotilla_models::{MediaShape, VideoStyle, Vision};

use crate::error::{Result, require};

/// Keeps the sums of many videos' times within 32 bits.
const LATEST_TIME: u32 = 1 << 20;

/// Text advances on all three axes at once. A picture starts where the text has got to, and the text resumes after
/// the picture's furthest position.
#[derive(Default)]
pub struct Positions {
    listed: Vec<[u32; 3]>,
    /// The tokens from here on are all text.
    text_from: usize,
    next: u32,
}

impl Positions {
    /// `tokens` come after those placed so far, and hold some whole pieces of a picture or a video.
    pub fn place(
        &mut self,
        vision: &Vision,
        shape: MediaShape,
        frame_seconds: f32,
        tokens: Range<usize>,
    ) -> Result<()> {
        let [height, width] = [shape.height, shape.width].map(|side| (side / vision.cell_size()) as u32);
        let (count, cells) = (tokens.len(), height as usize * width as usize);
        require!(count.is_multiple_of(cells), "a run of {count} tokens is not whole frames of {cells}");
        let pace = match vision.video {
            Some(VideoStyle::Run { positions_per_second: Some(rate) }) => {
                vision.temporal_patch_size as f32 * frame_seconds * rate
            }
            _ => 1.0,
        };
        self.list_text(tokens.start);
        let first = self.next;
        for piece in 0..count / cells {
            let time = ((piece as f32 * pace) as u32).min(LATEST_TIME);
            let cells = (0..height).flat_map(|y| (0..width).map(move |x| [time, y, x]));
            self.listed.extend(cells.map(|place| place.map(|offset| first.saturating_add(offset))));
            self.next = first.saturating_add(height.max(width).max(time + 1));
        }
        self.text_from = tokens.end;
        Ok(())
    }

    /// Lists text up to this length, so that a span may start in a picture and end anywhere before it.
    pub fn list_text(&mut self, length: usize) {
        for _ in self.listed.len()..length {
            self.listed.push([self.next; 3]);
            self.next = self.next.saturating_add(1);
        }
    }

    pub fn of(&self, tokens: Range<usize>) -> RopePositions<'_> {
        match self.listed.get(tokens.clone()) {
            Some(listed) if tokens.start < self.text_from => RopePositions::Listed(listed),
            _ => RopePositions::Shifted((i64::from(self.next) - self.listed.len() as i64) as i32),
        }
    }
}

#[cfg(test)]
mod tests {
    use flotilla_models::Architecture;

    use super::*;

    #[test]
    fn text_resumes_after_the_end_of_a_video_that_is_longer_than_it_is_wide() {
        let config = r#"{"model_type": "qwen2_5_vl", "vision_config": {"tokens_per_second": 2}}"#;
        let vision = Architecture::from_config_json(config).unwrap().vision.unwrap();
        let mut positions = Positions::default();
        // Three pairs of frames, 1.25 s apart, of two cells each.
        positions.place(&vision, MediaShape { frames: 6, height: 28, width: 56 }, 0.625, 1..7).unwrap();
        positions.list_text(8);
        let at = |tokens: Range<usize>, index| positions.of(tokens.clone()).of(tokens.start, index);
        let all: Vec<_> = (0..8).map(|index| at(0..8, index)).collect();
        assert_eq!(all, [[0; 3], [1; 3], [1, 1, 2], [3, 1, 1], [3, 1, 2], [6, 1, 1], [6, 1, 2], [7; 3]]);
        assert_eq!([at(4..6, 1), at(7..8, 0), at(9..10, 0)], [[6, 1, 1], [7; 3], [9; 3]]);
    }
}
