//! Checks the descriptions of a request's media, so that a faulty router cannot take a replica down.

use flotilla_proto::internal::{Form, Media, MediaKind, PAGE_TOKENS};

use super::attachments::cross_pages;

/// What one gRPC message holds, less room for its other fields.
const MOST_CONTENT_BYTES: u64 = (1 << 31) - (1 << 20);

#[derive(Clone, Copy, Debug, Default)]
pub struct MediaRules {
    pub takes_pictures: bool,
    /// The size of the cross-attention pool; 0 for a model that has none.
    pub cross_pages: u32,
    /// In a picture or a frame, if `--max-pixels` lowered the tower's room.
    pub pixel_room: Option<u32>,
}

impl MediaRules {
    pub fn is_cross_attended(self) -> bool {
        self.cross_pages > 0
    }

    pub fn check(self, all: &[Media], prompt_tokens: usize) -> Result<(), String> {
        let mut end = 0;
        for (index, media) in all.iter().enumerate() {
            let checked = self.check_one(media, &mut end, prompt_tokens);
            checked.map_err(|problem| format!("picture, video or embedding {} of the prompt {problem}", index + 1))?;
        }
        let (needed, pool) = (cross_pages(all.iter()) * PAGE_TOKENS, self.cross_pages as usize * PAGE_TOKENS);
        if self.is_cross_attended() && needed > pool {
            return Err(format!(
                "the pictures have {needed} rows of features, and the replica's cross-attention pool holds {pool}; \
                 each has as many whatever its size, so send fewer, or give the replica more memory"
            ));
        }
        Ok(())
    }

    /// `end` is where the media before it end.
    fn check_one(self, media: &Media, end: &mut u32, prompt_tokens: usize) -> Result<(), String> {
        let is_picture = media.kind() != MediaKind::PromptEmbeddings;
        if is_picture && !self.takes_pictures {
            return Err("cannot be read: the model has no vision tower, or is served with --language-only".into());
        }
        let mut tokens = 0;
        for range in &media.ranges {
            if range.start < *end || range.end <= range.start || range.end as usize > prompt_tokens {
                let (start, end) = (range.start, range.end);
                return Err(format!("has tokens {start} to {end}, out of order in a prompt of {prompt_tokens}"));
            }
            (tokens, *end) = (tokens + (range.end - range.start), range.end);
        }
        let (rows, bytes) = (media.rows, media.content_bytes);
        if tokens == 0 || rows == 0 || (rows != tokens && !(is_picture && self.is_cross_attended())) {
            return Err(format!("has {rows} rows of features for {tokens} tokens"));
        }
        let pixels = [media.frames, media.height, media.width].into_iter().map(u128::from).product::<u128>();
        let area = u64::from(media.height) * u64::from(media.width);
        if let Some(room) = self.pixel_room.filter(|&room| media.form() == Form::Pixels && area > room.into()) {
            return Err(format!(
                "has {area} pixels, and the replica has room for {room}: --max-pixels has changed. Send the request again"
            ));
        }
        let is_whole = match media.form() {
            Form::Pixels => is_picture && pixels > 0 && u128::from(bytes) >= 3 * pixels,
            Form::Float32 => bytes > 0 && bytes % (4 * u64::from(rows)) == 0,
            Form::Bfloat16 | Form::Float16 => bytes > 0 && bytes % (2 * u64::from(rows)) == 0,
        };
        match bytes {
            _ if !is_whole => Err(format!("has {bytes} bytes, which do not fit its shape")),
            MOST_CONTENT_BYTES.. => Err(format!("has {bytes} bytes once resized; the most is {MOST_CONTENT_BYTES}")),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scheduler::tests::picture;

    #[test]
    fn each_refusal_names_the_medium_and_its_cause() {
        let rules = MediaRules { takes_pictures: true, ..MediaRules::default() };
        let second = |change: fn(&mut Media)| {
            let mut media = [picture(1, 2..6), picture(2, 6..10)];
            change(&mut media[1]);
            rules.check(&media, 10)
        };
        second(|_| {}).unwrap();
        type Change = fn(&mut Media);
        let cases: [(Change, &str); 6] = [
            (|it| it.ranges[0].start = 5, "tokens 5 to 10"),
            (|it| it.ranges[0].end = 11, "tokens 6 to 11"),
            (|it| it.ranges.clear(), "4 rows of features for 0 tokens"),
            (|it| it.height = u32::MAX, "do not fit its shape"),
            (|it| (it.form, it.content_bytes) = (Form::Float32.into(), 20), "20 bytes"),
            (|it| it.content_bytes = 1 << 31, "the most is"),
        ];
        for (change, cause) in cases {
            let refusal = second(change).unwrap_err();
            assert!(refusal.contains("2 of the prompt") && refusal.contains(cause), "{refusal} should say {cause}");
        }
        let refusal = |rules: MediaRules| rules.check(&[picture(1, 0..17)], 20).unwrap_err();
        assert!(refusal(MediaRules::default()).contains("--language-only"));
        assert!(refusal(MediaRules { cross_pages: 1, ..rules }).contains("pool holds 16"));
        assert!(
            refusal(MediaRules { pixel_room: Some(16), ..rules })
                .contains("17 pixels, and the replica has room for 16")
        );
        MediaRules { pixel_room: Some(17), ..rules }.check(&[picture(1, 0..17)], 20).unwrap();
    }
}
