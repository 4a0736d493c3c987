//! Tool calls from real workers, and pictures on the routes that are not chats.

use flotilla_tests::{CHAT, Checkpoint, Server, data_url, merged};
use serde_json::{Value, json};

const CHOICES: usize = 6;

/// Random weights write whatever the grammar lets them.
async fn assert_valid_calls(parser: &str, layout: &str) {
    let checkpoint = Checkpoint::of("qwen2");
    let server = Server::start(&checkpoint, &format!("--tool-call-parser {parser} {layout}")).await;
    let properties =
        json!({"city": {"type": "string", "maxLength": 3}, "days": {"type": "integer", "minimum": 1, "maximum": 9}});
    let parameters = json!({"type": "object", "properties": properties, "required": ["city", "days"]});
    let tool = |function: Value| json!({"type": "function", "function": function});
    let request = json!({
        "messages": [{"role": "user", "content": "Is it cold?"}],
        "tools": [tool(json!({"name": "now"})), tool(json!({"name": "weather", "parameters": parameters}))],
        "parallel_tool_calls": false,
        "n": CHOICES,
        "seed": 7,
        "max_tokens": 400,
    });
    for tool_choice in [json!("required"), tool(json!({"name": "weather"}))] {
        let reply = server.post(CHAT, merged(request.clone(), json!({"tool_choice": tool_choice}))).await.ok();
        for choice in (0..CHOICES).map(|index| &reply["choices"][index]) {
            let (message, function) = (&choice["message"], &choice["message"]["tool_calls"][0]["function"]);
            assert!(choice["finish_reason"] == "tool_calls" && message["content"].is_null(), "{choice}");
            assert!(message["tool_calls"][1].is_null(), "{choice}");
            let arguments: Value = function["arguments"].as_str().unwrap().parse().unwrap();
            if function["name"] == "now" {
                assert_eq!((arguments, &tool_choice), (json!({}), &json!("required")));
            } else {
                assert!(arguments["city"].as_str().unwrap().chars().count() <= 3, "{choice}");
                assert!((1..=9).contains(&arguments["days"].as_u64().unwrap()), "{choice}");
            }
        }
    }
}

#[tokio::test]
async fn enforced_calls_are_valid_over_stages() {
    assert_valid_calls("qwen3_coder", "--pp 2").await;
}

#[tokio::test]
async fn enforced_calls_are_valid_over_a_tensor_group() {
    assert_valid_calls("deepseek_v3", "--tp 2").await;
}

#[tokio::test]
async fn a_picture_is_the_same_in_a_response_and_in_generate_as_in_a_chat() {
    let server = Server::of("qwen2_vl", "").await;
    let mut file = std::io::Cursor::new(Vec::new());
    let picture = image::RgbImage::from_fn(56, 84, |x, y| [(4 * x) as u8, (3 * y) as u8, 9].into());
    picture.write_to(&mut file, image::ImageFormat::Png).unwrap();
    let url = data_url(file.get_ref());
    let greedy = json!({"temperature": 0, "max_tokens": 4, "ignore_eos": true});
    let turn = |part: Value| json!([{"role": "user", "content": [part]}]);

    let messages = turn(json!({"type": "image_url", "image_url": {"url": url}}));
    let chat = server
        .choice(merged(greedy.clone(), json!({"messages": messages, "logprobs": true, "return_token_ids": true})))
        .await;
    let check = |route: &str, prompt_tokens: &Value, first_logprob: &Value| {
        assert_eq!(prompt_tokens, chat.prompt_ids.len(), "{route}");
        assert!((first_logprob.as_f64().unwrap() - chat.logprobs[0].logprob).abs() < 1e-4, "{route}");
    };

    let input = turn(json!({"type": "input_image", "image_url": url, "detail": "auto"}));
    let response =
        server.post("/v1/responses", merged(greedy.clone(), json!({"input": input, "top_logprobs": 1}))).await.ok();
    check(
        "responses",
        &response["usage"]["input_tokens"],
        &response["output"][0]["content"][0]["logprobs"][0]["logprob"],
    );

    let mut ids = chat.prompt_ids.clone();
    ids.dedup();
    let (text, bare) = (server.detokenize(&ids).await, url.split_once(',').unwrap().1);
    let request = json!({"text": text, "image_data": bare, "sampling_params": greedy, "return_logprob": true});
    let meta_info = &server.post("/generate", request).await.ok()["meta_info"];
    check("generate", &meta_info["prompt_tokens"], &meta_info["output_token_logprobs"][0][0]);
}
