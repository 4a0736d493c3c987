//! What a router allows of pictures and videos.

use std::time::Duration;

use flotilla_router::{MediaDomain, MediaLimits};

use super::values::{bytes, count, duration};

#[derive(clap::Args)]
#[command(next_help_heading = "Pictures and video")]
pub struct MediaFlags {
    /// The hosts from which pictures and videos may be fetched: example.com, *.example.com or host:port [default: none]
    #[arg(long, env = "FLOTILLA_ALLOWED_MEDIA_DOMAINS", value_name = "HOST,...", value_parser = domains, num_args = 1..)]
    allowed_media_domains: Vec<Domains>,

    /// The most pictures and videos in one request
    #[arg(long, env = "FLOTILLA_MAX_PICTURES", value_name = "N", value_parser = count::<0, 4096>)]
    #[arg(default_value_t = MediaLimits::default().max_pictures as u32)]
    max_pictures: u32,

    /// The most pixels in a picture or a frame as it is sent
    #[arg(long, env = "FLOTILLA_MAX_SOURCE_PIXELS", value_name = "N", value_parser = count::<1, { u32::MAX }>)]
    #[arg(default_value_t = MediaLimits::default().max_source_pixels as u32)]
    max_source_pixels: u32,

    /// The most frames in a list, or taken from a file
    #[arg(long, env = "FLOTILLA_MAX_VIDEO_FRAMES", value_name = "N", value_parser = count::<1, 65_536>)]
    #[arg(default_value_t = MediaLimits::default().max_video_frames as u32)]
    max_video_frames: u32,

    /// Memory for decoding pictures and for their pixels; work waits for its share
    #[arg(long, env = "FLOTILLA_DECODING_MEMORY", value_name = "SIZE", value_parser = bytes)]
    #[arg(default_value_t = MediaLimits::default().memory_bytes)]
    decoding_memory: usize,

    /// The largest file that is fetched
    #[arg(long, env = "FLOTILLA_MAX_FETCH_BYTES", value_name = "SIZE", value_parser = bytes)]
    #[arg(default_value_t = MediaLimits::default().max_fetch_bytes)]
    max_fetch_bytes: usize,

    /// The most redirects that a fetch follows, each to an allowed host
    #[arg(long, env = "FLOTILLA_MAX_FETCH_REDIRECTS", value_name = "N", value_parser = count::<0, 32>)]
    #[arg(default_value_t = MediaLimits::default().max_redirects as u32)]
    max_fetch_redirects: u32,

    /// How long fetching all the files of a request may take
    #[arg(long, env = "FLOTILLA_FETCH_TIMEOUT", value_name = "TIME", value_parser = duration, default_value = "30s")]
    fetch_timeout: Duration,

    /// How long ffmpeg may take over a video
    #[arg(long, env = "FLOTILLA_VIDEO_TIMEOUT", value_name = "TIME", value_parser = duration, default_value = "120s")]
    video_timeout: Duration,
}

type Domains = Vec<MediaDomain>;

fn domains(text: &str) -> Result<Domains, String> {
    text.split(|letter: char| letter == ',' || letter.is_whitespace())
        .filter(|it| !it.is_empty())
        .map(str::parse)
        .collect()
}

impl MediaFlags {
    pub fn limits(&self) -> MediaLimits {
        MediaLimits {
            max_pictures: self.max_pictures as usize,
            max_source_pixels: self.max_source_pixels.into(),
            max_video_frames: self.max_video_frames as usize,
            memory_bytes: self.decoding_memory,
            allowed_domains: self.allowed_media_domains.concat(),
            max_fetch_bytes: self.max_fetch_bytes,
            fetch_timeout: self.fetch_timeout,
            max_redirects: self.max_fetch_redirects as usize,
            video_timeout: self.video_timeout,
        }
    }
}
