//! Files as people have them, good and bad, through every way in.

use std::time::{Duration, Instant};

use base64::{Engine, prelude::BASE64_STANDARD};
use flotilla_proto::v1::{self, content_part::Kind, media_file::Source};
use flotilla_tests::{
    CHAT, Checkpoint, Hub, REPOSITORY, Reference, Server, assert_names, data_url, fixture_file, flotilla, run, serve,
};
use image::{ImageFormat, Rgb, RgbImage};
use serde_json::json;

use super::{ask, assert_alike, at, noise, picture, saved, text};
use crate::grpc::{connect, greedy, joined};

fn exact() -> Vec<u8> {
    fixture_file("checkpoints/qwen2_vl/images/exact.png")
}

/// The router's own tests compare the pixels of many more.
#[tokio::test]
async fn a_file_is_what_a_viewer_shows() {
    let server = Server::of("qwen2_vl", "").await;
    let answer = async |path: String| server.choice(ask(&[picture(&fixture_file(&path))], json!({}))).await;
    for name in ["orientation_6.png", "portrait.webp", "alpha.png", "grey_16.png", "clear.gif", "animated.webp"] {
        let shown = answer(format!("pictures/shown/{name}.png")).await;
        assert_alike(&answer(format!("pictures/saved/{name}")).await, &shown, name);
    }
    for name in ["portrait.jpg", "cmyk.jpg"] {
        let shown = answer(format!("pictures/shown/{name}.png")).await;
        assert_eq!(answer(format!("pictures/saved/{name}")).await.prompt_ids, shown.prompt_ids, "{name}");
    }
}

#[tokio::test]
async fn a_bad_picture_is_refused_by_its_position_without_being_decoded() {
    let server = Server::of("qwen2_vl", "--max-pictures 3").await;
    let good = picture(&exact());
    let small = RgbImage::from_pixel(64, 64, Rgb([9, 99, 199]));
    let (png, jpeg, gif) = (noise(64, 64, 0), saved(&small, ImageFormat::Jpeg), saved(&small, ImageFormat::Gif));
    let patched =
        |file: &[u8], at: usize, bytes: &[u8]| picture(&[&file[..at], bytes, &file[at + bytes.len()..]].concat());
    let jpeg_size = jpeg.windows(2).position(|marker| marker == [0xFF, 0xC0]).unwrap() + 5;
    let sides = |side: u16| [side.to_be_bytes(); 2].concat();
    server.choice(ask(std::slice::from_ref(&good), json!({}))).await;

    let before = server.process.peak_bytes();
    for (part, cause) in [
        (picture(&fixture_file("pictures/huge.png")), "12000 x 12000 pixels"),
        (patched(&jpeg, jpeg_size, &sides(60_000)), "--max-source-pixels"),
        (patched(&gif, 6, &[0xFF; 4]), "65535 x 65535"),
        (picture(&fixture_file("pictures/large.png")[..9000]), "damaged PNG"),
        (patched(&jpeg, jpeg_size, &sides(9000)), "damaged JPEG"),
        (picture(&jpeg[..jpeg.len() - 9]), "damaged JPEG"),
        (picture(&gif[..gif.len() / 2]), "damaged GIF"),
        (picture(&fixture_file("pictures/saved/lossy.webp")[..99]), "damaged WebP"),
        (patched(&png, png.len() / 2, b"flipped"), "damaged PNG"),
        (picture(b"%PDF-1.7"), "PDF"),
        (picture(b"II*\0\x08\0\0\0"), "TIFF"),
        (picture(b""), "empty"),
        (picture(&noise(1, 300, 0)), "200 times"),
        (at("data:image/png;base64,?"), "base64"),
        (json!({"type": "image_url"}), "`url`"),
        (json!({"type": "image_url", "image_url": {"url": 0}}), "`url`"),
    ] {
        let start = Instant::now();
        let reply = server.post(CHAT, ask(&[good.clone(), text("and"), part], json!({}))).await;
        reply.assert_error(400, &["messages[0].content[2]", cause]);
        assert!(start.elapsed() < Duration::from_secs(10), "{cause}: {:?}", start.elapsed());
    }
    // The smallest of the large ones has 81 MB of pixels.
    let growth = server.process.peak_bytes() - before;
    assert!(growth < 30 << 20, "the router grew by {growth} bytes");

    server.post(CHAT, ask(&vec![good; 4], json!({}))).await.assert_error(400, &["content[3]", "--max-pictures"]);
    let case = Reference::of("qwen2_vl").case("two_images");
    case.check(&server.choice(case.chat(json!({}))).await, "after bad pictures");
}

#[tokio::test]
async fn a_model_that_cannot_see_says_so() {
    let video = json!({"type": "video", "video": [data_url(&exact())]});
    for (fixture, flags, part, cause) in [
        ("qwen2", "", picture(&exact()), "only text"),
        ("qwen2_vl", "--language-only", picture(&exact()), "--language-only"),
        ("dots_ocr", "", video, "only pictures"),
    ] {
        let server = Server::of(fixture, flags).await;
        server.post(CHAT, ask(&[part], json!({}))).await.assert_error(400, &["content[0]", cause]);
    }
}

/// It comes from a Hub, which shows that the processor's files are downloaded.
#[tokio::test]
async fn every_way_in_gives_the_recorded_answers() {
    let (hub, home) = (Hub::start().await, tempfile::tempdir().unwrap());
    hub.publish("main", &Checkpoint::of("qwen2_vl"));
    let server =
        Server::launch(serve(REPOSITORY, "").env("HF_ENDPOINT", &hub.endpoint).env("HF_HUB_CACHE", home.path())).await;
    let reference = Reference::of("qwen2_vl");
    let resized = reference.case("image_resized");
    resized.check(&server.choice(resized.chat(json!({}))).await, "from a Hub");

    let (case, url, question) = (reference.case("image_exact"), data_url(&exact()), "What is in this picture?");
    let tensor = |name: &str| BASE64_STANDARD.encode(fixture_file(&format!("pictures/{name}.pt")));
    let embeds = |grid| json!({"type": "image_embeds", "image_embeds": {"image_embeds": tensor("image_embeds"), "image_grid_thw": grid}});
    let chat = |part| case.chat(json!({"messages": [{"role": "user", "content": [part, text(question)]}]}));
    for part in [
        json!({"type": "image_url", "image_url": url}),
        json!({"type": "image", "image": url}),
        json!({"type": "input_image", "image_url": url, "detail": "auto"}),
        at(&BASE64_STANDARD.encode(exact())),
        embeds(json!(tensor("image_grid_thw"))),
        embeds(json!([1, 6, 10])),
    ] {
        case.check(&server.choice(chat(part)).await, "in another form");
    }
    server
        .post(CHAT, chat(embeds(json!([1, 6, 12]))))
        .await
        .assert_error(400, &["content[0]", "[15, 256]", "[18, 256]"]);
    server.post(CHAT, chat(embeds(json!(null)))).await.assert_error(400, &["content[0]", "image_grid_thw"]);
    assert_eq!(server.tokenize(json!({"messages": case.messages})).await, case.prompt_ids);

    let options = json!({"temperature": 0, "max_new_tokens": case.greedy.len(), "ignore_eos": true});
    let generate = |images| json!({"text": case.prompt_text, "image_data": images, "sampling_params": options});
    assert_eq!(server.post("/generate", generate(json!(url))).await.ok()["output_ids"], json!(case.greedy_ids()));
    server.post("/generate", generate(json!([url, url]))).await.assert_error(400, &["image_data[1]", "placeholder"]);

    let path = home.path().join("my photo.png");
    std::fs::write(&path, exact()).unwrap();
    let mut command = flotilla(&format!("chat --url {} --temperature 0 --max-tokens 24 --image", server.url));
    assert_eq!(run(command.arg(&path), question).await.success(), format!("{}\n", case.greedy_text));
    assert_names(&run(command.args(["--image", "missing.png"]), question).await.failure(), &["missing.png"]);
}

#[tokio::test]
async fn grpc_takes_bytes_frames_and_embeddings() {
    let (server, reference) = (Server::of("qwen2_vl", "").await, Reference::of("qwen2_vl"));
    let client = connect(&server).await;
    let file = |data| v1::MediaFile { source: Some(Source::Data(data)) };
    let image = |file| Kind::Image(v1::Image { file: Some(file), ..Default::default() });
    let chat = async |kind, question: &str, name| {
        let parts = [kind, Kind::Text(question.into())].map(|kind| v1::ContentPart { kind: Some(kind) });
        let messages = vec![v1::Message { role: "user".into(), parts: parts.into(), ..Default::default() }];
        let case = reference.case(name);
        let request = v1::ChatRequest { messages, options: Some(greedy(&case)), ..Default::default() };
        let reply = client.clone().chat(request).await?;
        case.check(&joined(reply.into_inner().choices), "over gRPC");
        Ok::<_, tonic::Status>(())
    };

    // `torch.save` stores the values as they are, after the name of their entry and padding to 64 bytes.
    let archive = fixture_file("pictures/image_embeds.pt");
    let name = archive.windows(7).position(|name| name == b"/data/0").unwrap();
    let values = archive[(name + 11).next_multiple_of(64)..][..15 * 256 * 4].to_vec();
    let embeds = Kind::ImageEmbeds(v1::ImageEmbeds { values, bfloat16: false, rows: 6, columns: 10 });
    let by_url = image(v1::MediaFile { source: Some(Source::Url(data_url(&exact()))) });
    for kind in [image(file(exact())), by_url, embeds] {
        chat(kind, "What is in this picture?", "image_exact").await.unwrap();
    }
    let frames = (0..4).map(|index| file(fixture_file(&format!("checkpoints/qwen2_vl/images/frame_{index}.png"))));
    let video = Kind::Video(v1::Video { frames: frames.collect(), ..Default::default() });
    chat(video, "What happens in the video?", "video").await.unwrap();

    let status = chat(image(file(exact()[..500].into())), "?", "image_exact").await.unwrap_err();
    assert_eq!(status.code(), tonic::Code::InvalidArgument);
    assert_names(status.message(), &["messages[0]", "[0]", "damaged PNG"]);
}
