//! Gives pictures and videos their tokens, and keeps placeholders that a user typed from being taken for them.
//!
//! A placeholder first becomes text with one feature token for each run of them, so that the text around it is
//! tokenised as the reference does it. The runs are then filled in among the tokens.

mod messages;

use std::{ops::Range, sync::Arc};

use flotilla_models::{Cutting, VideoStyle, Vision};
use flotilla_proto::internal::{MediaKind, TokenRange};

use super::{Attached, Planned};
use crate::{
    error::{ApiError, ApiResult},
    text::{Overflow, Tokenizer},
};

/// Stands in for a typed token while the template runs, with the token's index and a semicolon.
const TYPED: &str = "FLOTILLA_TYPED_TOKEN_";
/// What surrounds a picture, for configs that do not say.
const WRAPPERS: [[&str; 2]; 2] = [["<|vision_start|>", "<|vision_end|>"], ["<|img|>", "<|endofimg|>"]];
const TILED_PLACEHOLDER: &str = "<|image|>";

pub struct Markup {
    /// The placeholders and the feature tokens.
    tokens: Vec<Special>,
    /// Indices into `tokens`.
    picture_placeholder: usize,
    picture_feature: usize,
    video: Option<usize>,
    /// Empty where a template writes none.
    wrapper: [String; 2],
    vision: Vision,
}

struct Special {
    id: u32,
    spelling: String,
    /// Ordinary tokens that read the same.
    as_text: Vec<u32>,
}

/// What becomes of one of the special tokens in a text.
enum Slot {
    Typed,
    Kept,
    Run { media: usize, tokens: usize },
}

/// A prompt's text, and what its tokens still need.
struct Expanded<'a> {
    text: String,
    markup: &'a Markup,
    planned: &'a [Arc<Planned>],
    slots: Vec<Slot>,
}

impl Markup {
    pub fn new(vision: &Vision, tokenizer: &Tokenizer) -> Result<Self, String> {
        let spell =
            |id| tokenizer.spelling(id).ok_or(format!("its tokenizer lacks the token {id}, which its config names"));
        let mut tokens = Vec::new();
        let mut add = |id| -> Result<usize, String> {
            let spelling = spell(id)?;
            let encode = |piece| tokenizer.encode(piece, false, Overflow::Refuse(usize::MAX)).unwrap_or_default();
            let (start, rest) = spelling.split_at(spelling.ceil_char_boundary(1));
            let as_text = [encode(start), encode(rest)].concat();
            tokens.push(Special { id, spelling, as_text });
            Ok(tokens.len() - 1)
        };
        let picture_feature = add(vision.tokens.image)?;
        let video = vision.video.and(vision.tokens.video).map(&mut add).transpose()?;
        let picture_placeholder = match vision.cutting {
            Cutting::Tiles { .. } => add(tokenizer.id(TILED_PLACEHOLDER).ok_or("its tokenizer lacks <|image|>")?)?,
            _ => picture_feature,
        };
        let known = WRAPPERS.into_iter().find(|pair| pair.iter().all(|token| tokenizer.id(token).is_some()));
        let wrapper = match (&vision.cutting, vision.tokens.start.zip(vision.tokens.end)) {
            (Cutting::Grid { .. }, Some((start, end))) => [spell(start)?, spell(end)?],
            (Cutting::Grid { .. }, None) => known.unwrap_or_default().map(str::to_owned),
            _ => Default::default(),
        };
        Ok(Self { tokens, picture_placeholder, picture_feature, video, wrapper, vision: vision.clone() })
    }

    /// Whether it is a placeholder or stands for features. The head may have no row for it.
    pub fn is_special(&self, id: u32) -> bool {
        self.tokens.iter().any(|token| token.id == id)
    }

    fn placeholder(&self, kind: MediaKind) -> usize {
        self.video.filter(|_| kind == MediaKind::Video).unwrap_or(self.picture_placeholder)
    }

    /// As a template writes it.
    fn wrapped(&self, kind: MediaKind) -> String {
        let [start, end] = &self.wrapper;
        format!("{start}{}{end}", self.tokens[self.placeholder(kind)].spelling)
    }

    /// Spells the tokens that a user typed as they were.
    pub fn undisguise(&self, rendered: String) -> String {
        self.expand(&rendered, &[]).map_or(rendered, |expanded| expanded.text)
    }

    /// The tokens of a rendered prompt, or the last so many, and the pictures among them.
    pub fn encode(
        &self,
        rendered: &str,
        planned: &[Arc<Planned>],
        keep_last: Option<usize>,
        field: &str,
        tokenize: impl FnOnce(&str) -> ApiResult<Vec<u32>>,
    ) -> ApiResult<(Vec<u32>, Vec<Attached>)> {
        let expanded = self.expand(rendered, planned).map_err(|why| ApiError::field(field, why))?;
        let encoded = tokenize(&expanded.text)?;
        expanded.fill(&encoded, keep_last).map_err(|why| ApiError::field(field, why))
    }

    /// An error completes a sentence about the prompt.
    fn expand<'a>(&'a self, rendered: &str, planned: &'a [Arc<Planned>]) -> Result<Expanded<'a>, String> {
        let mut found = Vec::new();
        for (index, token) in self.tokens.iter().enumerate() {
            for (spelling, is_typed) in [(&token.spelling, false), (&format!("{TYPED}{index};"), true)] {
                found.extend(rendered.match_indices(spelling).map(|(at, text)| (at, at + text.len(), index, is_typed)));
            }
        }
        found.sort_unstable();
        let mut out = Expanded { text: String::new(), markup: self, planned, slots: Vec::new() };
        let (mut done, mut placed) = (0, vec![false; planned.len()]);
        for (start, end, index, is_typed) in found {
            let Some(before) = rendered.get(done..start) else { continue };
            out.text += before;
            done = end;
            let is_placeholder = index == self.picture_placeholder || Some(index) == self.video;
            if is_typed || planned.is_empty() || !is_placeholder {
                out.push(index, Slot::Typed);
                continue;
            }
            let is_next =
                |&media: &usize| !placed[media] && self.placeholder(planned[media].description.kind()) == index;
            let media = (0..planned.len()).find(is_next).ok_or_else(|| {
                format!("has more of the placeholder `{}` than there is media for it", self.tokens[index].spelling)
            })?;
            placed[media] = true;
            done += out.place(media, &rendered[end..]);
        }
        out.text += &rendered[done..];
        match planned.iter().zip(placed).find(|(_, is_placed)| !is_placed) {
            Some((lost, _)) => {
                let placeholder = self.wrapped(lost.description.kind());
                Err(format!("becomes a prompt with no placeholder `{placeholder}` for `{}`", lost.field))
            }
            None => Ok(out),
        }
    }
}

impl Expanded<'_> {
    fn push(&mut self, token: usize, slot: Slot) {
        self.text += &self.markup.tokens[token].spelling;
        self.slots.push(slot);
    }

    /// Gives how much of the text that follows it has replaced too.
    fn place(&mut self, media: usize, following: &str) -> usize {
        let (markup, Planned { description, times, .. }) = (self.markup, &*self.planned[media]);
        let (vision, rows, [start, end]) = (&markup.vision, description.rows as usize, &markup.wrapper);
        let token = markup.placeholder(description.kind());
        match vision.cutting {
            Cutting::Canvas { .. } => self.push(token, Slot::Run { media, tokens: 1 }),
            Cutting::Tiles { size } => self.place_tiles(media, size),
            Cutting::Grid { .. } if times.is_empty() || vision.video != Some(VideoStyle::Timestamped) => {
                self.push(token, Slot::Run { media, tokens: rows });
            }
            Cutting::Grid { .. } => {
                // Each group of frames has a wrapper of its own, in place of the template's.
                let is_wrapped = self.text.ends_with(start) && following.starts_with(end);
                self.text.truncate(self.text.len() - if is_wrapped { start.len() } else { 0 });
                let groups = times.chunks(vision.temporal_patch_size);
                let tokens = rows / groups.len();
                for group in groups {
                    self.text += &format!("<{:.1} seconds>{start}", (group[0] + group[group.len() - 1]) / 2.0);
                    self.push(token, Slot::Run { media, tokens });
                    self.text += end;
                }
                return if is_wrapped { end.len() } else { 0 };
            }
        }
        0
    }

    fn place_tiles(&mut self, media: usize, size: usize) {
        let (markup, description) = (self.markup, &self.planned[media].description);
        let (rows, columns) = (description.height as usize / size, description.width as usize / size);
        let tokens = (size / markup.vision.cell_size()).pow(2);
        self.text += "<|image_start|>";
        for tile in (1..=rows * columns).filter(|_| rows * columns > 1) {
            self.push(markup.picture_feature, Slot::Run { media, tokens });
            self.text += if tile % columns == 0 { "<|tile_y_separator|>" } else { "<|tile_x_separator|>" };
        }
        self.push(markup.picture_placeholder, Slot::Kept);
        self.push(markup.picture_feature, Slot::Run { media, tokens });
        self.text += "<|image_end|>";
    }

    /// `encoded` has the tokens of the text, or of its end if only the last so many are to be kept. A picture that
    /// would be cut goes altogether. An error completes a sentence about the prompt.
    fn fill(self, encoded: &[u32], keep_last: Option<usize>) -> Result<(Vec<u32>, Vec<Attached>), String> {
        let Self { markup, planned, slots, .. } = self;
        let count = encoded.iter().filter(|&&id| markup.is_special(id)).count();
        let lost = slots.len().checked_sub(count).filter(|&lost| lost == 0 || keep_last.is_some());
        let (lost, slots) = slots.split_at(lost.ok_or("has a placeholder that the tokenizer does not keep whole")?);
        let (mut slots, mut tokens) = (slots.iter(), Vec::with_capacity(encoded.len()));
        let mut runs = vec![Vec::new(); planned.len()];
        for &id in encoded {
            match markup.tokens.iter().find(|token| token.id == id).and_then(|token| Some((token, slots.next()?))) {
                Some((token, Slot::Typed)) => tokens.extend(&token.as_text),
                Some((_, &Slot::Run { media, tokens: count })) => {
                    runs[media].push(tokens.len()..tokens.len() + count);
                    tokens.resize(tokens.len() + count, id);
                }
                Some((_, Slot::Kept)) | None => tokens.push(id),
            }
        }
        let mut cut = keep_last.map_or(0, |kept| tokens.len().saturating_sub(kept));
        for (index, runs) in runs.iter_mut().enumerate() {
            let began_earlier = lost.iter().any(|slot| matches!(slot, &Slot::Run { media, .. } if media == index));
            if began_earlier || runs.first().is_some_and(|first| first.start < cut) {
                cut = runs.drain(..).fold(cut, |cut, run| cut.max(run.end));
            }
        }
        tokens.drain(..cut);
        let attach = |(planned, runs): (&Arc<Planned>, Vec<Range<usize>>)| {
            let ranges =
                runs.into_iter().map(|run| TokenRange { start: (run.start - cut) as u32, end: (run.end - cut) as u32 });
            Attached::planned(planned.clone(), ranges.collect())
        };
        let mut attached: Vec<_> = planned.iter().zip(runs).filter(|(_, runs)| !runs.is_empty()).map(attach).collect();
        attached.sort_by_key(|media| media.description.ranges[0].start);
        Ok((tokens, attached))
    }
}
