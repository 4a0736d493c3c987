//! Takes the pictures and videos out of a request, and leaves what a template expects in their place.

use bytes::Bytes;
use flotilla_proto::internal::MediaKind;
use serde_json::{Map, Value, json};

use super::{
    MediaLimits, Sight, Target,
    features::Features,
    source::{self, Source},
    wishes::Wishes,
};
use crate::{
    error::{ApiError, ApiResult},
    request::Chat,
};

const PICTURE_KEYS: [&str; 4] = ["image_url", "image", "input_image", "image_embeds"];
const VIDEO_KEYS: [&str; 3] = ["video_url", "video", "input_video"];

/// What a request has for its pictures, beside its messages.
#[derive(Default)]
pub struct MediaInput {
    /// Files that came as bytes. A part names one by its index, in place of a URL.
    pub uploads: Vec<Bytes>,
    /// vLLM's `mm_processor_kwargs`.
    pub kwargs: Map<String, Value>,
}

/// In the order of their placeholders.
#[derive(Default)]
pub struct Parts(pub(super) Vec<Part>);

pub(super) struct Part {
    /// Its place in the request.
    pub field: String,
    pub wishes: Wishes,
    pub content: Content,
}

pub(super) enum Content {
    Picture(Source),
    Frames(Vec<Source>),
    Film(Source),
    Features(Features),
}

struct Reader<'a> {
    uploads: &'a [Bytes],
    wishes: Wishes,
    sight: Result<&'a Sight, &'a str>,
    limits: &'a MediaLimits,
    parts: Vec<Part>,
}

impl Parts {
    pub fn of_chat(chat: &mut Chat, target: &Target, limits: &MediaLimits) -> ApiResult<Self> {
        let input = std::mem::take(&mut chat.media);
        let mut reader = Reader::new(&input, target, limits)?;
        for (index, message) in chat.messages.iter_mut().enumerate() {
            let parts = message.get_mut("content").and_then(Value::as_array_mut).into_iter().flatten();
            for (place, part) in parts.enumerate() {
                if let Some(kind) = kind_of(part) {
                    reader.read(part, kind, format!("messages[{index}].content[{place}]"))?;
                    *part = json!({"type": if kind == MediaKind::Video { "video" } else { "image" }});
                }
            }
            if let (Ok(sight), Ok(template)) = (&target.model.sight, &target.model.template) {
                sight.markup.adapt(message, template);
            }
        }
        Ok(Self(reader.parts))
    }

    /// For a text whose placeholders the client wrote.
    pub fn of_list(parts: &[Value], field: &str, target: &Target, limits: &MediaLimits) -> ApiResult<Self> {
        let input = MediaInput::default();
        let mut reader = Reader::new(&input, target, limits)?;
        for (index, part) in parts.iter().enumerate() {
            let field = format!("{field}[{index}]");
            let kind = kind_of(part).ok_or_else(|| ApiError::field(&field, "must be a picture or a video"))?;
            reader.read(part, kind, field)?;
        }
        Ok(Self(reader.parts))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

pub(super) fn kind_of(part: &Value) -> Option<MediaKind> {
    let is_any = |names: &[&str]| match part["type"].as_str() {
        Some(kind) => names.contains(&kind),
        None => names.iter().any(|&name| !part[name].is_null()),
    };
    (is_any(&PICTURE_KEYS).then_some(MediaKind::Picture)).or_else(|| is_any(&VIDEO_KEYS).then_some(MediaKind::Video))
}

impl<'a> Reader<'a> {
    fn new(input: &'a MediaInput, target: &'a Target, limits: &'a MediaLimits) -> ApiResult<Self> {
        let (sight, wishes) = (target.sight(), Wishes::of_kwargs(&input.kwargs)?);
        if let Some(why) = sight.err().filter(|_| !input.kwargs.values().all(Value::is_null)) {
            return Err(ApiError::field("mm_processor_kwargs", format!("has no use, since this model {why}")));
        }
        Ok(Self { uploads: &input.uploads, wishes, sight, limits, parts: Vec::new() })
    }

    fn read(&mut self, part: &Value, kind: MediaKind, field: String) -> ApiResult<()> {
        let (name, keys) =
            if kind == MediaKind::Video { ("a video", &VIDEO_KEYS[..]) } else { ("an image", &PICTURE_KEYS[..]) };
        let refuse = |complaint: String| ApiError::field(&field, complaint);
        let sight = self.sight.map_err(|why| refuse(format!("is {name}, but this model {why}")))?;
        if kind == MediaKind::Video && sight.vision.video.is_none() {
            return Err(refuse("is a video, but this model takes only pictures".to_owned()));
        }
        if self.parts.len() == self.limits.max_pictures {
            let limit = self.limits.max_pictures;
            return Err(refuse(format!(
                "is one too many: a request may have {limit} pictures and videos (--max-pictures)"
            )));
        }
        let given = keys.iter().chain(&["url"]).map(|&key| (key, &part[key])).find(|(_, value)| !value.is_null());
        let (key, value) = given.ok_or_else(|| refuse(format!("must have `{}`, with a `url`", keys[0])))?;
        let mut wishes = self.wishes;
        for (fields, path) in [(part, field.clone()), (value, format!("{field}.{key}"))] {
            wishes = fields.as_object().map_or(Ok(wishes), |fields| wishes.with(fields, &path))?;
        }
        let url = value.get("url").unwrap_or(value);
        let content = match (kind, url) {
            _ if key == "image_embeds" => Features::read(value, self.uploads, &sight.vision).map(Content::Features),
            (MediaKind::Video, Value::Array(urls)) => Ok(self.frames(urls.iter().map(|url| self.source(url)), &field)?),
            (MediaKind::Video, url) => match url.as_str().and_then(source::frames_of) {
                Some(frames) => Ok(self.frames(frames, &field)?),
                None => self.source(url).map(Content::Film),
            },
            (_, url) => self.source(url).map(Content::Picture),
        };
        let content = content.map_err(refuse)?;
        self.parts.push(Part { field, wishes, content });
        Ok(())
    }

    fn frames(&self, frames: impl Iterator<Item = Result<Source, String>>, field: &str) -> ApiResult<Content> {
        let limit = self.limits.max_video_frames;
        let named = |(index, frame): (usize, Result<_, _>)| {
            frame.map_err(|why| ApiError::field(frame_field(field, index), why))
        };
        let frames: Vec<_> = frames.take(limit + 1).enumerate().map(named).collect::<ApiResult<_>>()?;
        if !(1..=limit).contains(&frames.len()) {
            return Err(ApiError::field(field, format!("must have from 1 to {limit} frames (--max-video-frames)")));
        }
        Ok(Content::Frames(frames))
    }

    fn source(&self, url: &Value) -> Result<Source, String> {
        if let Some(file) = upload(url, self.uploads) {
            return Ok(Source::Given(file));
        }
        Source::parse(url.get("url").unwrap_or(url).as_str().ok_or("must have a string as its `url`")?, self.limits)
    }
}

pub(super) fn upload(value: &Value, uploads: &[Bytes]) -> Option<Bytes> {
    uploads.get(value.as_u64()? as usize).cloned()
}

pub(super) fn frame_field(field: &str, index: usize) -> String {
    format!("{field}.video[{index}]")
}
