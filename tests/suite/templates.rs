//! Chat templates: where they are found, and that they render as in `transformers`.

use flotilla_tests::{CHAT, Checkpoint, Reference, Server};
use serde_json::{Value, json};

const TEMPLATE: &str = "chat_template.jinja";
const TOKENIZER: &str = "tokenizer_config.json";

async fn rendered(server: &Server, request: Value) -> String {
    server.detokenize(&server.tokenize(request).await).await
}

async fn serve_template(template: &str) -> Server {
    let checkpoint = Checkpoint::of("llama");
    checkpoint.write(TEMPLATE, template);
    Server::start(&checkpoint, "").await
}

#[tokio::test]
async fn a_template_is_found_wherever_it_is_kept() {
    let case = Reference::of("llama").case("chat");
    let template = String::from_utf8(Checkpoint::of("llama").read(TEMPLATE)).unwrap();
    let named = json!([{"name": "tool_use", "template": "wrong"}, {"name": "default", "template": template}]);
    for (file, value) in [("chat_template.json", json!(template)), (TOKENIZER, json!(template)), (TOKENIZER, named)] {
        let checkpoint = Checkpoint::of("llama");
        checkpoint.remove(TEMPLATE);
        checkpoint.write("chat_template.json", "{}");
        checkpoint.set(file, json!({"chat_template": value}));
        if file == TOKENIZER {
            checkpoint.remove("chat_template.json");
        }
        let server = Server::start(&checkpoint, "").await;
        assert_eq!(Some(rendered(&server, json!({"messages": case.messages})).await), case.prompt_text, "{file}");
    }
}

#[tokio::test]
async fn no_template_is_ever_substituted() {
    let checkpoint = Checkpoint::of("llama");
    checkpoint.remove(TEMPLATE);
    let server = Server::start(&checkpoint, "").await;
    server.post(CHAT, Reference::of("llama").case("chat").chat(json!({}))).await.assert_error(400, &["template"]);
    server.assert_answers_of("llama").await;
}

#[tokio::test]
async fn a_prompt_has_one_bos_and_only_where_the_tokenizer_wants_it() {
    let case = Reference::of("llama").case("chat");
    let server = Server::of("llama", "").await;
    assert_eq!(server.tokenize(json!({"messages": case.messages})).await, case.prompt_ids);
    assert_eq!(server.tokenize(json!({"prompt": "A"})).await, [512, 32]);
    assert_eq!(server.tokenize(json!({"prompt": "A", "add_special_tokens": false})).await, [32]);
    assert_eq!(server.choice(json!({"prompt": "A", "return_token_ids": true})).await.prompt_ids, [512, 32]);

    // This one has a `bos_token_id` in its config.
    assert_eq!(Server::of("qwen2.published", "").await.tokenize(json!({"prompt": "A"})).await, [32]);
}

#[tokio::test]
async fn the_idioms_of_real_templates_render_byte_for_byte() {
    let server = serve_template(
        r#"{% for message in messages[::-1] %}
    {% if message.role == 'assistant' %}
{% generation %}{{ message.content.strip().split('</think>')[-1].lstrip('\n') }}{% endgeneration %}|
    {% elif message.content.startswith('skip') %}
        {% continue %}
    {% else %}
{{ message | tojson(ensure_ascii=False) }}
    {% endif %}
{% endfor %}
{% if tools is defined and tools is not none %}tools{% endif %}
{% if tools is iterable and tools | length > 0 %}tools{% endif %}
{{ {'a': [1, 2.0, none], 'b': true} | tojson(indent=1) }}
{{ enable_thinking }} {{ none }} {{ strftime_now('%%Y') }} {{ strftime_now('%d %b %Y') | length }}{{ eos_token }}
"#,
    )
    .await;
    let messages = json!([
        {"role": "user", "content": "<é & \"今天\">\n"},
        {"role": "user", "content": "skip me"},
        {"role": "assistant", "content": " <think>hm</think>\n\nYes. "},
    ]);
    let expected = r#"Yes.|
{"role": "user", "content": "<é & \"今天\">\n"}
{
 "a": [
  1,
  2.0,
  null
 ],
 "b": true
}
False None %Y 11<|eot_id|>"#;
    let request = json!({"messages": messages, "chat_template_kwargs": {"enable_thinking": false}});
    assert_eq!(rendered(&server, request).await, expected);
}

#[tokio::test]
async fn text_parts_reach_a_template_that_expects_a_string() {
    let server = serve_template("{% for message in messages %}{{ '[' + message['content'] + ']' }}{% endfor %}").await;
    let messages = json!([{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]);
    assert_eq!(rendered(&server, json!({"messages": messages})).await, "[Hello]");
}

#[tokio::test]
async fn replayed_tool_calls_reach_the_template_as_objects() {
    let server = serve_template(
        "{% for message in messages %}{% for call in message.tool_calls or [] %}\
         {{ call.function.name }}({{ call.function.arguments.city }}){% endfor %}\
         {{ message.tool_call_id }};{% endfor %}",
    )
    .await;
    let function = json!({"name": "weather", "arguments": r#"{"city": "Oslo"}"#});
    let messages = json!([
        {"role": "user", "content": "Is it raining?"},
        {"role": "assistant", "tool_calls": [{"id": "call_1", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Yes"},
    ]);
    assert_eq!(rendered(&server, json!({"messages": messages})).await, ";weather(Oslo);call_1;");
}

#[tokio::test]
async fn a_template_that_objects_or_runs_away_fails_only_its_request() {
    let server = serve_template(
        "{% if messages[0].role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}\
         {% if messages[0].content == 'spin' %}\
         {% for i in range(9999) %}{% for j in range(9999) %}{% for k in range(9999) %}\
         {% endfor %}{% endfor %}{% endfor %}{% endif %}fine",
    )
    .await;
    let chat = |role: &str, content: &str| json!({"messages": [{"role": role, "content": content}], "max_tokens": 1});
    server.post(CHAT, chat("system", "Hi")).await.assert_error(400, &["System role not supported"]);
    server.post(CHAT, chat("user", "spin")).await.assert_error(400, &["template"]);
    server.post(CHAT, chat("user", "Hi")).await.ok();
}
