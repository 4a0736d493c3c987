use std::{fs, path::Path};

use serde_json::json;

use super::*;

fn config(source: &str) -> TokenizerConfig {
    let pair = |name: &str, value: &str| (name.to_owned(), value.to_owned());
    TokenizerConfig {
        chat_templates: [pair("default", source)].into(),
        special_tokens: [pair("bos_token", "<s>"), pair("eos_token", "</s>")].into(),
        ..TokenizerConfig::default()
    }
}

fn render(source: &str, messages: Value) -> Result<String, String> {
    let messages = messages.as_array().unwrap().clone();
    ChatTemplate::new(&config(source))?.render(Conversation { messages, ..Conversation::default() })
}

#[test]
fn every_recorded_case_equals_transformers_whatever_the_files_line_ends() {
    let read = |name: &str| fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("templates").join(name));
    let cases: Vec<Value> = serde_json::from_str(&read("cases.json").unwrap()).unwrap();
    assert!(!cases.is_empty());
    for (case, line_end) in cases.iter().flat_map(|case| [(case, "\n"), (case, "\r\n")]) {
        let source = read(case["template"].as_str().unwrap()).unwrap().replace('\n', line_end);
        let conversation = Conversation {
            messages: case["messages"].as_array().unwrap().clone(),
            tools: case.get("tools").cloned(),
            variables: case["variables"].as_object().cloned().unwrap_or_default(),
            ending: match case["ending"].as_str().unwrap() {
                "generation_prompt" => Ending::GenerationPrompt,
                "final_message" => Ending::FinalMessage,
                _ => Ending::Closed,
            },
        };
        let text = ChatTemplate::new(&config(&source)).unwrap().render(conversation).unwrap();
        assert_eq!(text, case["expected"].as_str().unwrap());
    }
}

#[test]
fn text_parts_reach_each_kind_of_template_in_the_form_it_reads() {
    let parts = json!([{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]);
    let reads_parts = "{% for part in messages[0].content %}[{{ part.text }}]{% endfor %}";
    assert_eq!(render(reads_parts, parts.clone()).unwrap(), "[a][b]");
    assert_eq!(render(reads_parts, json!([{"role": "user", "content": "ab"}])).unwrap(), "[ab]");
    assert_eq!(render("{{ messages[0].content | trim }}", parts.clone()).unwrap(), "a\nb");
    assert_eq!(render("{{ '>' + messages[0].content }}", parts).unwrap(), ">a\nb");
}

#[test]
fn a_turn_with_only_tool_calls_shows_its_calls_and_never_none() {
    let messages = json!([{"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "f"}}]}]);
    let calls = "{% for call in message.tool_calls %}{{ call.function.name }}(){% endfor %}";
    let each = |body: String| format!("{{% for message in messages %}}{body}{{% endfor %}}");
    assert_eq!(render(&each(format!("{{{{ message.content }}}}{calls}")), messages.clone()).unwrap(), "f()");
    let only_if_null = each(format!("{{% if message.content is none %}}{calls}{{% endif %}}"));
    assert_eq!(render(&only_if_null, messages).unwrap(), "f()");
}

#[test]
fn a_developer_message_that_would_be_dropped_becomes_the_system_message() {
    let source = "{% for m in messages if m.role in ['system', 'user'] %}{{ m.role }}:{{ m.content }}{% endfor %}";
    assert_eq!(render(source, json!([{"role": "developer", "content": "a"}])).unwrap(), "system:a");
}

#[test]
fn a_conversation_that_a_familys_template_would_refuse_is_put_in_its_terms() {
    let render = |name: &str, messages: &Value| {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("templates/families");
        render(&fs::read_to_string(folder.join(name)).unwrap(), messages.clone()).unwrap()
    };
    let say = |role: &str, content: &str| json!({"role": role, "content": content});
    let call = |name: &str| {
        json!({"id": format!("call_{name}"), "type": "function", "function": {"name": name,
        "arguments": "{ }"}})
    };
    let result = |name: &str| json!({"role": "tool", "tool_call_id": format!("call_{name}"), "content": name});
    let turn = json!({"role": "assistant", "content": null, "tool_calls": [call("f"), call("g")]});
    let messages = json!([say("system", "A"), say("developer", "B"), say("user", "C"), turn, result("g"), result("f")]);

    assert!(render("thinking_xml.jinja", &messages).starts_with("<|im_start|>system\nA\n\nB<|im_end|>"));
    assert!(render("text_arguments.jinja", &messages).contains("function g\n```json\n{ }\n```"));
    let pair = |name: &str| format!(r#"[assistant] {{"name": "{name}", "parameters": {{}}}}[ipython] "{name}""#);
    let single = render("single_calls.jinja", &messages).replace('\n', "");
    assert!(single.ends_with(&format!("{}{}[assistant]", pair("f"), pair("g"))), "{single}");
    let short = render("short_ids.jinja", &messages);
    for name in ["f", "g"] {
        let id = &short.split_once(&format!(r#""{name}", "arguments": {{}}, "id": ""#)).unwrap().1[..9];
        assert!(short.contains(&format!("[RESULT {id}]{name}")), "{short}");
    }
}

#[test]
fn the_tool_use_template_is_for_conversations_with_tools() {
    let mut config = config("plain");
    config.chat_templates.insert("tool_use".into(), "tools".into());
    let template = ChatTemplate::new(&config).unwrap();
    assert_eq!(template.render(Conversation::default()).unwrap(), "plain");
    assert_eq!(template.render(Conversation { tools: Some(json!([{}])), ..Conversation::default() }).unwrap(), "tools");
}

#[test]
fn a_template_that_fails_says_why() {
    for (source, cause) in [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "is not valid"),
        ("{{ strftime_now('%') }}", "refused"),
        (
            "{% if not messages %}{% for i in range(999) %}{% set s = 'x' * 9999999 %}{% endfor %}{% endif %}",
            "too much",
        ),
    ] {
        let error = render(source, json!([])).unwrap_err();
        assert!(error.contains(cause), "{source}: {error}");
    }
    assert!(ChatTemplate::new(&TokenizerConfig::default()).is_err_and(|error| error.contains("no chat template")));
}
