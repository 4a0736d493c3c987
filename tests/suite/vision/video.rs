//! Video files, which need `ffmpeg` and `ffprobe` on `PATH`.

use std::fs;

use flotilla_tests::{CHAT, Checkpoint, Reference, Server, data_url, fixture_file, merged, run, serve};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::Command;

use super::{ask, assert_alike, is_alike, noise, text};

struct Studio(TempDir);

impl Studio {
    /// Holds `frame_0.png` and so on.
    fn with(frames: &[Vec<u8>]) -> Self {
        let studio = Self(tempfile::tempdir().unwrap());
        for (index, frame) in frames.iter().enumerate() {
            fs::write(studio.0.path().join(format!("frame_{index}.png")), frame).unwrap();
        }
        studio
    }

    async fn make(&self, arguments: &str, name: &str) -> Vec<u8> {
        let mut ffmpeg = Command::new("ffmpeg");
        run(ffmpeg.current_dir(self.0.path()).args(arguments.split_whitespace()).arg(name), "").await.success();
        fs::read(self.0.path().join(name)).unwrap()
    }
}

fn film(file: &[u8]) -> Value {
    json!({"type": "video_url", "video_url": {"url": data_url(file)}})
}

#[tokio::test]
async fn a_lossless_file_gives_the_recorded_answer_of_its_frames() {
    for fixture in ["qwen2_5_vl", "qwen3_vl"] {
        let (server, case) = (Server::of(fixture, "").await, Reference::of(fixture).case("video"));
        let frames = [0, 1, 2, 3].map(|index| fixture_file(&format!("checkpoints/{fixture}/images/frame_{index}.png")));
        let file = Studio::with(&frames).make("-framerate 2 -i frame_%d.png -c:v ffv1", "clip.mkv").await;
        let as_vllm_sends_frames = frames.map(|frame| data_url(&frame).split_once(',').unwrap().1.to_owned()).join(",");
        let list = json!({"type": "video_url", "video_url": {"url": format!("data:video/jpeg;base64,{as_vllm_sends_frames}")}});
        for part in [film(&file), list] {
            let content = [part, text("What happens in the video?")];
            case.check(
                &server.choice(case.chat(json!({"messages": [{"role": "user", "content": content}]}))).await,
                fixture,
            );
        }
    }
}

/// At two positions a second, four frames of 256 s take half of the context.
#[tokio::test]
async fn a_videos_time_stays_within_the_context() {
    let server = Server::of("qwen2_5_vl", "").await;
    let frames = [1, 2, 3, 4].map(|seed| data_url(&noise(56, 56, seed)));
    let lasting = async |seconds: f64| {
        server.choice(ask(&[json!({"type": "video", "video": frames, "fps": 1.0 / seconds})], json!({}))).await
    };
    let longest = lasting(256.0).await;
    assert_alike(&lasting(1000.0).await, &longest, "sped up");
    assert!(!is_alike(&lasting(128.0).await, &longest));
}

/// Halfway through its resizing, the tall frame would be 5,600 x 20,000 pixels.
#[tokio::test]
async fn frames_take_the_shape_of_the_first_unless_that_would_blow_them_up() {
    let server = Server::of("qwen2_vl", "").await;
    let video = |height| {
        let frames = [noise(5600, 28, 1), noise(1, height, 2)].map(|frame| data_url(&frame));
        ask(&[json!({"type": "video", "video": frames, "max_pixels": 5600 * 28})], json!({}))
    };
    assert!(server.choice(video(100)).await.prompt_ids.len() > 200);
    server.post(CHAT, video(20_000)).await.assert_error(400, &["content[0].video[1]", "1 x 20000", "first frame"]);
}

#[tokio::test]
async fn files_are_sampled_and_turned_upright_and_bad_ones_refused() {
    let server = Server::of("qwen2_vl", "--max-model-len 256").await;
    let frames: Vec<_> = (0..22).map(|seed| noise(112, 56, seed * 1000)).collect();
    let studio = Studio::with(&frames);
    let answer = async |part| server.choice(ask(&[part], json!({}))).await;
    let list = |frames: Vec<&Vec<u8>>| json!({"type": "video", "video": frames.into_iter().map(|it| data_url(it)).collect::<Value>()});

    // Its index is at the end, beyond what a pipe's buffer holds.
    let lossless = studio.make("-framerate 10 -i frame_%d.png -c:v rawvideo -pix_fmt rgb24", "clip.mov").await;
    for (wish, indices) in [(json!({}), &[0, 7, 14, 21][..]), (json!({"fps": 3}), &[0, 4, 8, 13, 17, 21])] {
        let chosen = answer(list(indices.iter().map(|&index| &frames[index]).collect())).await;
        assert_alike(&answer(merged(film(&lossless), wish)).await, &chosen, "sampled");
    }
    let turned = studio.make("-display_rotation 90 -i clip.mov -c copy", "phone.mov").await;
    let upright = studio.make("-i clip.mov -vf transpose=cclock -c:v rawvideo", "upright.mov").await;
    assert_alike(&answer(film(&turned)).await, &answer(film(&upright)).await, "filmed upright");

    let prompt = answer(film(&lossless)).await.prompt_ids;
    for (codec, name) in [
        ("-c:v mpeg4 -bf 2", "clip.mp4"),
        ("-c:v libvpx", "clip.webm"),
        ("-c:v mpeg4 -bf 2", "clip.avi"),
        ("", "clip.gif"),
    ] {
        let file = studio.make(&format!("-i clip.mov {codec}"), name).await;
        assert_eq!(answer(film(&file)).await.prompt_ids, prompt, "{name}");
    }
    // 352 tokens could never fit, so the frames shrink.
    assert!((88..=140).contains(&answer(list(frames.iter().cycle().take(88).collect())).await.prompt_ids.len()));

    // Both name a video that is there to be read.
    let segment = studio.0.path().join("clip.ts");
    studio.make("-i clip.mov -c:v mpeg4", "clip.ts").await;
    let playlist =
        format!("#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:2.2,\nfile://{}\n#EXT-X-ENDLIST\n", segment.display());
    let script = format!("ffconcat version 1.0\nfile '{}'\n", segment.display());
    for file in [playlist.as_bytes(), script.as_bytes(), &lossless[..9000], b""] {
        server
            .post(CHAT, ask(&[film(file)], json!({})))
            .await
            .assert_error(400, &["content[0]", "cannot be read as a video"]);
    }
    let broken = list(vec![&frames[0], &frames[1][..99].to_vec()]);
    server.post(CHAT, ask(&[broken], json!({}))).await.assert_error(400, &["content[0].video[1]", "damaged"]);
    server.post(CHAT, ask(&[list(vec![])], json!({}))).await.assert_error(400, &["content[0]", "--max-video-frames"]);

    let checkpoint = Checkpoint::of("qwen2_vl");
    let bare = Server::launch(serve(checkpoint.path(), "").env("PATH", checkpoint.path())).await;
    bare.post(CHAT, ask(&[film(&lossless)], json!({}))).await.assert_error(400, &["ffprobe", "frames"]);
}
