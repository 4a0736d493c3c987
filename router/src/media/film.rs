//! A video's file, read by `ffprobe` and `ffmpeg`. They get it on standard input, and can open nothing else.

use std::{env, io, process::Stdio};

use bytes::Bytes;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStdout, Command},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    picture::{self, Pixels},
    sizing::Size,
};
use crate::error::excerpt;

/// Containers that hold their own frames. Playlists, which name other files, are not among them.
const FORMATS: &str = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif,apng";
/// `cache` lets them seek, which an MP4 file with its index at the end needs.
const PROTOCOLS: &str = "cache,pipe";
/// Six hours at 60 frames a second.
const MOST_FRAMES: usize = 1_296_000;
/// How many frames a decoder holds at once, as references and in its threads, in units of one RGB8 frame.
const FRAMES_HELD: usize = 12;
const COMPLAINT_BYTES: u64 = 4096;
/// For a file that does not say when its frames are shown.
const USUAL_RATE: f64 = 25.0;

pub struct Film {
    pub file: Bytes,
    /// Upright.
    pub size: Size,
    /// When each frame is shown, in seconds from the first.
    pub times: Vec<f64>,
    max_pixels: u64,
}

/// `count` frames, evenly spread from the first to the last of `total`.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub total: usize,
    pub count: usize,
}

impl Sample {
    pub fn indices(self) -> impl Iterator<Item = usize> {
        (0..self.count).map(move |index| (index as f64 * self.step()).round_ties_even() as usize)
    }

    fn step(self) -> f64 {
        (self.total - 1) as f64 / (self.count - 1).max(1) as f64
    }

    /// The same frames, in the language of `ffmpeg`'s filters, whose own rounding takes ties upwards.
    fn filter(self) -> String {
        let exact = format!("st(0,selected_n*{});st(1,floor(ld(0)+0.5))", self.step());
        format!("select='{exact};gte(n,ld(1)-eq(ld(1)-ld(0),0.5)*mod(ld(1),2))'")
    }
}

impl Film {
    /// An error completes a sentence about the video.
    pub async fn open(file: Bytes, max_pixels: u64) -> Result<Self, String> {
        let entries = "packet=pts_time,flags:stream=width,height:stream_side_data=rotation";
        let arguments = ["-select_streams", "V:0", "-show_entries", entries, "-of", "default=noprint_wrappers=1"];
        let mut run = Run::start("ffprobe", &file, max_pixels, &arguments)?;
        let (mut size, mut is_sideways) = (Size { width: 0, height: 0 }, false);
        let (mut times, mut time, mut line) = (Vec::new(), None, String::new());
        while run.output.read_line(&mut line).await.map_err(unreadable)? > 0 {
            match line.trim().split_once('=').unwrap_or_default() {
                ("pts_time", value) => time = value.parse().ok().filter(|time: &f64| time.is_finite()),
                // A frame to discard lies before the start of a trimmed video.
                ("flags", flags) if !flags.contains('D') => times.push(time.take()),
                ("width", value) => size.width = value.parse().unwrap_or(0),
                ("height", value) => size.height = value.parse().unwrap_or(0),
                ("rotation", value) => is_sideways = value.parse().is_ok_and(|angle: i64| angle.rem_euclid(180) == 90),
                _ => {}
            }
            if times.len() > MOST_FRAMES {
                return Err(format!("has more than {MOST_FRAMES} frames. Send a shorter video"));
            }
            line.clear();
        }
        if times.is_empty() || size.width == 0 {
            return Err(run.failure("it has no frames").await);
        }
        picture::check_size(size, max_pixels)?;
        let size = if is_sideways { Size { width: size.height, height: size.width } } else { size };
        Ok(Self { file, size, times: in_order(&times), max_pixels })
    }

    pub fn seconds(&self) -> f64 {
        match self.times[..] {
            [_, .., last] => last / (self.times.len() - 1) as f64 * self.times.len() as f64,
            _ => 1.0 / USUAL_RATE,
        }
    }

    pub fn decoding_bytes(&self) -> usize {
        3 * self.size.area() * FRAMES_HELD
    }

    pub fn play(&self, sample: Sample) -> Result<Frames, String> {
        let Size { width, height } = self.size;
        // At one frame a second on both sides, no version repeats or drops one.
        let filters = format!("{},setpts=N/TB,scale={width}:{height}", sample.filter());
        let count = sample.count.to_string();
        let choice = ["-map", "0:V:0", "-filter_threads", "1", "-vf", &filters, "-r", "1", "-frames:v", &count];
        let arguments = [&choice[..], &["-pix_fmt", "rgb24", "-f", "rawvideo", "pipe:1"]].concat();
        Ok(Frames { run: Run::start("ffmpeg", &self.file, self.max_pixels, &arguments)?, size: self.size })
    }
}

/// Packets come in the order of decoding, and in some containers not all have a time.
fn in_order(stamps: &[Option<f64>]) -> Vec<f64> {
    let mut times: Vec<_> = stamps.iter().flatten().copied().collect();
    times.sort_by(f64::total_cmp);
    let step = match times[..] {
        [first, .., last] if last > first && times.len() == stamps.len() => {
            return times.iter().map(|time| time - first).collect();
        }
        [first, .., last] if last > first => (last - first) / (stamps.len() - 1) as f64,
        _ => 1.0 / USUAL_RATE,
    };
    (0..stamps.len()).map(|index| index as f64 * step).collect()
}

pub struct Frames {
    run: Run,
    size: Size,
}

impl Frames {
    pub async fn next(&mut self) -> Option<Pixels> {
        let mut bytes = vec![0; 3 * self.size.area()];
        self.run.output.read_exact(&mut bytes).await.ok()?;
        Some(Pixels::rgb(bytes, self.size))
    }

    /// Why there were too few.
    pub async fn failure(self) -> String {
        self.run.failure("it ends early").await
    }
}

/// Dropping it kills the program.
struct Run {
    output: BufReader<ChildStdout>,
    complaints: AbortOnDropHandle<String>,
    _feeder: AbortOnDropHandle<io::Result<()>>,
    _child: Child,
}

impl Run {
    fn start(program: &str, file: &Bytes, max_pixels: u64, arguments: &[&str]) -> Result<Self, String> {
        let mut command = Command::new(program);
        let needed =
            ["PATH", "LD_LIBRARY_PATH", "TMPDIR"].into_iter().filter_map(|name| Some((name, env::var_os(name)?)));
        command.env_clear().envs(needed).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.args(["-v", "error", "-protocol_whitelist", PROTOCOLS, "-format_whitelist", FORMATS, "-threads", "2"]);
        command.args(["-max_pixels", &max_pixels.min(i32::MAX as u64).to_string(), "-read_ahead_limit", "-1"]);
        let spawned = command.args(["-i", "cache:pipe:0"]).args(arguments).kill_on_drop(true).spawn();
        let mut child = spawned.map_err(|error| {
            format!(
                "is a video file, and this server cannot run `{program}`: {error}. Send its frames as a `video` part"
            )
        })?;
        let (Some(mut input), Some(output), Some(mut errors)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(unreadable(io::ErrorKind::BrokenPipe.into()));
        };
        let file = file.clone();
        let complaints = async move {
            let mut first = Vec::new();
            (&mut errors).take(COMPLAINT_BYTES).read_to_end(&mut first).await.ok();
            tokio::io::copy(&mut errors, &mut tokio::io::sink()).await.ok();
            String::from_utf8_lossy(&first).into_owned()
        };
        Ok(Self {
            output: BufReader::new(output),
            complaints: AbortOnDropHandle::new(tokio::spawn(complaints)),
            _feeder: AbortOnDropHandle::new(tokio::spawn(async move { input.write_all(&file).await })),
            _child: child,
        })
    }

    async fn failure(self, otherwise: &str) -> String {
        let complaints = self.complaints.await.unwrap_or_default();
        // A line starts with the name and address of the part that wrote it.
        let mut lines = complaints.lines().filter(|line| !line.starts_with("[cache") && !line.starts_with(' '));
        let first = lines.next().and_then(|line| line.rsplit("] ").next()).unwrap_or(otherwise);
        format!("cannot be read as a video: {}. Send a whole MP4, WebM, Matroska, AVI or GIF file", excerpt(first))
    }
}

fn unreadable(error: io::Error) -> String {
    format!("cannot be read as a video: {error}")
}
