//! From a gRPC content part to OpenAI's JSON. Files are set aside, and the JSON has their indices for URLs.

use bytes::Bytes;
use flotilla_proto::v1::{self, content_part::Kind, media_file::Source};
use serde_json::{Value, json};

/// None for a video that has both a file and frames.
pub fn part(part: v1::ContentPart, uploads: &mut Vec<Bytes>) -> Option<Value> {
    Some(match part.kind {
        None => json!({"type": "text"}),
        Some(Kind::Text(text)) => json!({"type": "text", "text": text}),
        Some(Kind::Image(v1::Image { file, min_pixels, max_pixels })) => {
            json!({"type": "image_url", "image_url": url(file, uploads), "min_pixels": min_pixels, "max_pixels": max_pixels})
        }
        Some(Kind::Video(v1::Video { file, frames, fps, num_frames, min_pixels, max_pixels })) => {
            let video = match (file, frames) {
                (None, frames) => frames.into_iter().map(|frame| url(Some(frame), uploads)).collect(),
                (file, frames) if frames.is_empty() => url(file, uploads),
                _ => return None,
            };
            json!({"type": "video", "video": video, "fps": fps, "num_frames": num_frames, "min_pixels": min_pixels, "max_pixels": max_pixels})
        }
        Some(Kind::ImageEmbeds(v1::ImageEmbeds { values, bfloat16, rows, columns })) => {
            let (values, layout) = (set_aside(values, uploads), [rows, columns]);
            let embeds = json!({"image_embeds": values, "bfloat16": bfloat16, "image_grid_thw": layout, "aspect_ratios": layout});
            json!({"type": "image_embeds", "image_embeds": embeds})
        }
    })
}

fn url(file: Option<v1::MediaFile>, uploads: &mut Vec<Bytes>) -> Value {
    match file.and_then(|file| file.source) {
        Some(Source::Url(url)) => url.into(),
        Some(Source::Data(data)) => set_aside(data, uploads),
        None => set_aside(Vec::new(), uploads),
    }
}

fn set_aside(data: Vec<u8>, uploads: &mut Vec<Bytes>) -> Value {
    uploads.push(data.into());
    (uploads.len() - 1).into()
}
