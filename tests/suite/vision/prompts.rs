//! How many tokens a picture gets, and where.

use flotilla_tests::{CHAT, Checkpoint, Cluster, MODEL, Reference, Server, data_url, eventually, merged};
use serde_json::{Value, json};

use super::{ask, assert_alike, noise, picture, text};

for_fixtures!([] typed_placeholders: check_typed_placeholders(); dots_ocr "dots_ocr" mllama "mllama" llama4 "llama4");

/// Qwen2-VL's `<|image_pad|>`.
const PAD: u32 = 517;

async fn picture_tokens(server: &Server, part: Value, changes: Value) -> usize {
    server.choice(ask(&[part], changes)).await.prompt_ids.iter().filter(|&&id| id == PAD).count()
}

#[tokio::test]
async fn a_picture_is_sized_as_the_reference_does_within_the_bounds_asked_for() {
    let server = Server::of("qwen2_vl", "--max-model-len 512").await;
    // A side of 70 is two and a half cells, and rounds to even.
    for (width, height, tokens) in [(1, 1, 4), (26, 28, 6), (70, 70, 4), (70, 98, 8), (1, 200, 29)] {
        let found = picture_tokens(&server, picture(&noise(width, height, 0)), json!({})).await;
        assert_eq!(found, tokens, "{width} x {height}");
    }
    let square = picture(&noise(280, 280, 0));
    let kwargs = |kwargs| json!({"mm_processor_kwargs": kwargs});
    for (part, request, tokens) in [
        (json!({}), json!({}), 36),
        (json!({}), json!({"max_pixels": 9 * 784}), 9),
        (json!({}), kwargs(json!({"max_pixels": 1_000_000_000})), 100),
        (json!({}), kwargs(json!({"size": {"shortest_edge": 144 * 784, "longest_edge": 200 * 784}})), 144),
        (json!({"max_pixels": 16 * 784}), kwargs(json!({"max_pixels": 9 * 784})), 16),
        // Nearly the whole context, with every token scored.
        (json!({"min_pixels": 484 * 784}), json!({"prompt_logprobs": 20}), 484),
    ] {
        assert_eq!(picture_tokens(&server, merged(square.clone(), part), request.clone()).await, tokens, "{request}");
    }
    for (request, causes) in [
        (kwargs(json!({"min_pixels": 9000, "max_pixels": 8000})), ["9000", "8000"]),
        (kwargs(json!({"max_pixels": "many"})), ["mm_processor_kwargs.max_pixels", "many"]),
        (kwargs(json!({"do_resize": false})), ["do_resize", "max_pixels"]),
        (json!({"min_pixels": 600 * 784}), ["content[0]", "at most 401408"]),
        (json!({"min_pixels": 484 * 784, "max_tokens": 100}), ["512", "484 of the tokens"]),
    ] {
        server.post(CHAT, ask(std::slice::from_ref(&square), request)).await.assert_error(400, &causes);
    }

    let capped = Server::of("qwen2_vl", "--min-pixels 7056 --max-pixels 12544").await;
    assert_eq!(picture_tokens(&capped, square, json!({"max_pixels": 1_000_000})).await, 16);
    assert_eq!(picture_tokens(&capped, picture(&noise(28, 28, 0)), json!({})).await, 9);
}

#[tokio::test]
async fn a_raised_max_pixels_applies_as_far_as_the_replicas_have_room() {
    let mut cluster = Cluster::new().await;
    cluster.add_router("").await;
    cluster.add_coordinator("").await;
    let worker = cluster.add_worker("").await;
    cluster.add_model(MODEL, &Checkpoint::of("qwen2_vl"), "--max-pixels 12544").await;
    let before = cluster.await_replicas(1).await.epochs();
    cluster.await_ready().await;
    // The least room is for 1,024 tokens. A refusal counts them without running the tower.
    let counts = async |tokens: usize| {
        let body = ask(&[picture(&noise(28, 28, 0))], json!({"min_pixels": 1600 * 784, "max_tokens": 4000}));
        cluster.post(CHAT, body).await.text.contains(&tokens.to_string())
    };
    cluster.operate(&format!("cordon {worker}")).await.success();
    cluster.operate(&format!("model update {MODEL} --max-pixels 1254400")).await.success();
    eventually("the router keeps to the replica's room", async || counts(1024 * 784).await).await;
    assert_eq!(cluster.status().await.epochs(), before);
    cluster.operate(&format!("uncordon {worker}")).await.success();
    eventually("the replica has formed with more room", async || counts(1600).await).await;
}

#[tokio::test]
async fn truncation_never_keeps_part_of_a_picture() {
    let server = Server::of("qwen2_vl", "").await;
    let case = Reference::of("qwen2_vl").case("two_images");
    let first = case.prompt_ids.iter().position(|&id| id == PAD).unwrap();
    let cut = async |start: usize| {
        server.choice(case.chat(json!({"truncate_prompt_tokens": case.prompt_ids.len() - start}))).await
    };
    assert_eq!(cut(first).await.prompt_ids, case.prompt_ids[first..]);
    // The first picture has six tokens.
    let (within, after) = (cut(first + 1).await, cut(first + 6).await);
    assert_eq!(after.prompt_ids, case.prompt_ids[first + 6..]);
    assert_alike(&within, &after, "cut within a picture");
}

async fn check_typed_placeholders(fixture: &str) {
    let server = Server::of(fixture, "").await;
    let whole = if fixture == "dots_ocr" { "<|img|><|imgpad|><|endofimg|>" } else { "<|image|>" };
    let case = Reference::of(fixture).case("image_exact");
    let attached = case.messages.as_ref().unwrap()[0]["content"][0].clone();
    let as_its_client_does = [attached.clone(), text(&format!("{whole}What is in this picture?"))];
    let request = case.chat(json!({"messages": [{"role": "user", "content": as_its_client_does}]}));
    case.check(&server.choice(request).await, "with a placeholder beside the picture");

    // Anywhere else it is text: the picture's tokens stay as they were, and no others join them.
    let typed = format!("What are {whole}, {whole}, <|imgpad|>, <|patch|> and <|video_pad|>?");
    let specials = |ids: &[u32]| {
        let is_of_picture = |id: &&u32| **id >= 512 && case.prompt_ids.contains(id);
        ids.iter().filter(is_of_picture).count()
    };
    let wrappers = if fixture == "dots_ocr" { 4 } else { 0 };
    let plain = server.choice(ask(&[text("What?")], json!({}))).await.prompt_ids;
    for (parts, unchanged) in [(vec![text(&typed), attached], &case.prompt_ids), (vec![text(&typed)], &plain)] {
        let ids = server.choice(ask(&parts, json!({}))).await.prompt_ids;
        assert_eq!(specials(&ids), specials(unchanged) + wrappers, "{ids:?}");
        assert!(server.detokenize(&ids).await.contains(&typed));
    }
}

#[tokio::test]
async fn templates_that_drop_or_wrap_placeholders_give_the_same_prompts() {
    let (checkpoint, reference) = (Checkpoint::of("qwen3_vl"), Reference::of("qwen3_vl"));
    let original = String::from_utf8(checkpoint.read("chat_template.jinja")).unwrap();
    let wrapping = original.replace("\"<|video_pad|>\"", "\"<|vision_start|><|video_pad|><|vision_end|>\"");
    assert_ne!(wrapping, original);
    let text_only = "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}\
                     {{ '<|im_start|>assistant\\n' }}";
    for template in [&wrapping, text_only] {
        checkpoint.write("chat_template.jinja", template);
        let server = Server::start(&checkpoint, "").await;
        for case in ["two_images", "video"].map(|name| reference.case(name)) {
            assert_eq!(server.tokenize(json!({"messages": case.messages})).await, case.prompt_ids, "{template}");
        }
    }
}

#[tokio::test]
async fn missing_processor_files_mean_the_familys_settings_and_a_faulty_one_is_named() {
    let (checkpoint, reference) = (Checkpoint::of("qwen2_vl.published"), Reference::of("qwen2_vl"));
    let case = reference.case("image_exact");
    checkpoint.set("preprocessor_config.json", json!({"image_std": [1, 0, 1]}));
    let server = Server::start(&checkpoint, "").await;
    server.post(CHAT, case.chat(json!({}))).await.assert_error(400, &["preprocessor_config.json", "image_std"]);

    checkpoint.remove("preprocessor_config.json");
    let server = Server::start(&checkpoint, "").await;
    case.check(&server.choice(case.chat(json!({}))).await, "with the family's settings");
    let large = json!({"type": "image", "url": data_url(&noise(280, 280, 0))});
    assert_eq!(picture_tokens(&server, large, json!({})).await, 100);
}
