mod grammars;

use proptest::{collection::vec, prelude::*, sample::select};
use serde_json::{Value, json};

use super::{
    calls::Duty,
    formats::Format::{self, *},
    splits::{Sorted, check_splits, sample_reading, sort},
    *,
};

const OSLO: &str = r#"{"city": "Oslo"}"#;

fn everywhere(reading: &Reading, text: &str) -> Sorted {
    check_splits(reading, text, 0..=text.len())
}

fn read(format: Format, text: &str) -> (String, Vec<(String, String)>) {
    let (_, content, calls) = everywhere(&sample_reading(format, Duty::Free, None), text);
    (content, calls)
}

fn calls(calls: &[(&str, &str)]) -> Vec<(String, String)> {
    calls.iter().map(|&(name, arguments)| (name.to_owned(), arguments.to_owned())).collect()
}

/// `weather` with these string arguments, and then `now`, as each family's models write them.
fn written(format: Format, arguments: &Value) -> String {
    let members = arguments.as_object().unwrap();
    let json = python::object(members.iter().map(|(key, value)| (key.as_str(), value.to_string())).collect());
    let object = |key: &str| {
        [format!(r#"{{"name": "weather", "{key}": {json}}}"#), format!(r#"{{"name": "now", "{key}": {{}}}}"#)]
    };
    let tagged = |calls: [String; 2]| calls.map(|call| format!("<tool_call>\n{call}\n</tool_call>")).join("\n");
    let deepseek = |calls: [String; 2], between: &str| {
        let calls = calls.map(|call| format!("<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>")).join(between);
        format!("<｜tool▁calls▁begin｜>{calls}<｜tool▁calls▁end｜>")
    };
    let both = [("weather", json.as_str()), ("now", "{}")];
    match format {
        Hermes => tagged(object("arguments")),
        QwenXml => {
            let parameter = |(key, value): (&String, &Value)| {
                format!("<parameter={key}>\n{}\n</parameter>\n", value.as_str().unwrap())
            };
            let parameters: String = members.iter().map(parameter).collect();
            tagged([format!("<function=weather>\n{parameters}</function>"), "<function=now>\n</function>".to_owned()])
        }
        Llama => object("parameters").join("; "),
        MistralList => format!("[TOOL_CALLS] [{}]", object("arguments").join(", ")),
        MistralNamed => both.map(|(name, json)| format!("[TOOL_CALLS]{name}[ARGS]{json}")).concat(),
        DeepSeekV3 => {
            deepseek(both.map(|(name, json)| format!("function<｜tool▁sep｜>{name}\n```json\n{json}\n```")), "\n")
        }
        DeepSeekV31 => deepseek(both.map(|(name, json)| format!("{name}<｜tool▁sep｜>{json}")), ""),
        Granite => format!("<|tool_call|>[{}]", object("arguments").join(", ")),
    }
}

fn fragment() -> impl Strategy<Value = String> {
    let markers: Vec<_> = Format::ALL.iter().flat_map(|format| format.markers().iter().copied()).collect();
    let others = "<think>|</think>|<function=weather>|<parameter=days>|</parameter>|</function>|{|}|[|]|(|)|,|:|;\
        |=|\"|'|\\|\n| |\"name\"|\"weather\"|\"arguments\"|weather|now|function|```json|```|true|None|1.5e3|-|é|<\
        |{\"name\": \"now\", \"arguments\": {}}";
    prop_oneof![1 => select(markers), 3 => select(others.split('|').collect::<Vec<_>>())].prop_map(str::to_owned)
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(96))]

    #[test]
    fn any_calls_come_back_as_written_however_they_are_split(
        format in select(&Format::ALL[..]),
        thought in "[a-z<]([a-z <>/\n]{0,12}[a-z>])?",
        city in "[a-z0-9\"'\\\\{}\\[\\]<>/,\né😀 ]{0,12}",
    ) {
        let text = format!("<think>\n{thought}\n</think>\n\n{}", written(format, &json!({"city": city})));
        let arguments = format!(r#"{{"city": {}}}"#, Value::from(city));
        let expected = (thought, String::new(), calls(&[("weather", &arguments), ("now", "{}")]));
        prop_assert_eq!(everywhere(&sample_reading(format, Duty::Free, Some(false)), &text), expected);
    }

    #[test]
    fn damaged_calls_read_the_same_however_they_are_split(
        choice: u8,
        damage in vec((0..200_usize, 0..9_usize, fragment()), 1..4),
    ) {
        let mut text = written(Format::ALL[usize::from(choice) % 8], &json!({"city": "Oslo", "days": "3"}));
        for (at, length, fragment) in damage {
            text.replace_range(text.floor_char_boundary(at)..text.floor_char_boundary(at + length), &fragment);
        }
        everywhere(&sample_reading(Format::ALL[usize::from(choice) % 8], Duty::Free, None), &text);
        check_any_split(&[&[choice, 9], text.as_bytes()].concat());
    }

    #[test]
    fn a_jumble_of_markers_reads_the_same_however_it_is_split(
        fragments in vec(fragment(), 0..14),
        is_open: Option<bool>,
    ) {
        for format in Format::ALL {
            everywhere(&sample_reading(format, Duty::Free, is_open), &fragments.concat());
        }
    }
}

#[test]
fn an_answer_cut_anywhere_keeps_its_whole_calls_and_loses_no_text() {
    for format in Format::ALL {
        let (text, reading) = (written(format, &json!({"city": "Oslo"})), sample_reading(format, Duty::Free, None));
        for (end, _) in text.char_indices() {
            let (_, _, found) = check_splits(&reading, &text[..end], []);
            assert!(calls(&[("weather", OSLO), ("now", "{}")]).starts_with(&found), "{:?}", &text[..end]);
        }
    }
}

#[test]
fn the_other_spellings_of_a_call_are_read() {
    for (format, text) in [
        (Hermes, r#"<tool_call>{"arguments": {"city": "Oslo"}, "name": "weather"}"#),
        (Hermes, r#" <tool_call>[{"name": "weather", "arguments": "{\"city\": \"Oslo\"}"}]</tool_call> "#),
        (QwenXml, "<function=weather><parameter=city>Oslo</parameter></function>\n</tool_call>"),
        (QwenXml, r#"<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>"#),
        (Llama, r#"<|python_tag|>{"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}"#),
        (Llama, r#"<|python_start|>{"name": "weather", "parameters": {"city": "Oslo"}}<|python_end|>"#),
        (Llama, "<|python_start|>[weather(city='Oslo')]<|python_end|>"),
        (Llama, r#"[weather(city="Oslo",)]"#),
        (MistralList, r#"[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "abcdefghi"}]"#),
        (MistralList, r#"[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{"city": "Oslo"}"#),
        (MistralList, r#"[TOOL_CALLS]weather{"city": "Oslo"}"#),
        (Granite, r#"<tool_call>[{"arguments": {"city": "Oslo"}, "name": "weather"}]"#),
        (Granite, r#"[{"name": "weather", "arguments": {"city": "Oslo"}}]"#),
    ] {
        assert_eq!(read(format, text), (String::new(), calls(&[("weather", OSLO)])), "{text}");
    }
}

#[test]
fn what_is_no_call_is_content_letter_for_letter() {
    for (format, text) in [
        (Hermes, " a < b, [c] <tool_ \n"),
        (Hermes, "<tool_call>\n{\"name\": \"weather\", \"arguments\": {city}}\n</tool_call>"),
        (Hermes, r#"<tool_call>{"name": "weather", "arguments": [1]}</tool_call>"#),
        (QwenXml, "<tool_call>\n<function=weather>\n<parameter=city>\nOs"),
        (Llama, r#"{"name": "Ada", "parameters": {}}"#),
        (Llama, r#"{"name": "weather"}"#),
        (Llama, r#"Write {"name": "now", "parameters": {}} to call it"#),
        (Llama, "[1, 2] or [print(x=1)]"),
        (MistralList, "[TOOL_CALLS][]"),
        (DeepSeekV3, "<｜tool▁calls▁begin｜>nothing"),
        (Granite, "[]"),
    ] {
        assert_eq!(read(format, text), (text.to_owned(), Vec::new()));
    }
}

#[test]
fn content_around_calls_is_kept_and_so_is_a_broken_call_before_a_good_one() {
    let text = "Let me see.\n\n<tool_call>{oops}</tool_call>\n<tool_call>{\"name\": \"other\"}</tool_call>\nDone.";
    assert_eq!(
        read(Hermes, text),
        ("Let me see.\n\n<tool_call>{oops}</tool_call>\nDone.".into(), calls(&[("other", "{}")]))
    );
}

#[test]
fn bare_text_takes_its_parameters_type() {
    for (key, text, json) in [
        ("city", "42", r#""42""#),
        ("city", "null", r#""null""#),
        ("city", "\n \"a\"\n", r#""\n \"a\"\n""#),
        ("days", "123456789012345678901234567890", "123456789012345678901234567890"),
        ("days", "many", r#""many""#),
        ("unit", "7", r#""7""#),
        ("note", "None", "null"),
        ("note", "true", r#""true""#),
        ("exact", "True", "true"),
        ("tags", "['C', \"F\"]", r#"["C", "F"]"#),
        ("zip", "1234", r#""1234""#),
        ("zip", "\"1234\"", r#""1234""#),
        ("unlisted", "{\"a\": 1}", "{\"a\": 1}"),
    ] {
        let (_, found) = read(QwenXml, &written(QwenXml, &json!({key: text})));
        assert_eq!(found[0].1, format!(r#"{{"{key}": {json}}}"#));
    }
}

#[test]
fn pythons_literals_become_json() {
    let text =
        r#"[weather(a=-1.5, b=.5, c=(True, None), d={'k': [1], 2: '\x41\ud83d\ude00\'\d'}, e="""x"y"""), now()]"#;
    let arguments = r#"{"a": -1.5, "b": 0.5, "c": [true, null], "d": {"k": [1], "2": "A😀'\\d"}, "e": "x\"y"}"#;
    assert_eq!(read(Llama, text).1, calls(&[("weather", arguments), ("now", "{}")]));
}

#[test]
fn reasoning_is_only_what_a_leading_block_holds() {
    for (is_open, text, reasoning, content) in [
        (false, "\n<think>\na\n\nb\n</think>\n\n  c\n", "a\n\nb", "  c\n"),
        (false, " <thin c <think>a</think>", "", " <thin c <think>a</think>"),
        (false, "<think>a</thi", "a</thi", ""),
        (true, "a</think>b</think>", "a", "b</think>"),
        (true, "<think>a</think>b", "a", "b"),
        (true, "<tool_call>{\"name\": \"now\"}</tool_call></think>", "<tool_call>{\"name\": \"now\"}</tool_call>", ""),
    ] {
        let sorted = everywhere(&sample_reading(Hermes, Duty::Free, Some(is_open)), text);
        assert_eq!(sorted, (reasoning.into(), content.into(), Vec::new()), "{text:?}");
    }
}

#[test]
fn calls_are_found_after_reasoning_that_is_left_in_the_content() {
    let duties = [Duty::Free, Duty::ValidCalls, Duty::CallsOrConstraint, Duty::Calls];
    for (format, duty) in Format::ALL.into_iter().flat_map(|format| duties.map(|duty| (format, duty))) {
        for (is_open, block) in [(false, "\n<think>\na <tool_call> b\n</think>"), (true, "a\n</think>")] {
            let mut reading = sample_reading(format, duty, Some(is_open));
            reading.thinking.as_mut().unwrap().fate = Fate::LeftInContent;
            let text = format!("{block}\n\n{}", written(format, &json!({"city": "Oslo"})));
            let expected = (String::new(), block.to_owned(), calls(&[("weather", OSLO), ("now", "{}")]));
            assert_eq!(check_splits(&reading, &text, []), expected, "{text:?}");
            for text in [format!("{block}\n\nc\n"), block[..block.len() - 2].to_owned()] {
                assert_eq!(everywhere(&reading, &text), (String::new(), text.clone(), Vec::new()));
            }
        }
    }
}

#[test]
fn content_is_not_held_and_a_call_is_released_at_its_end() {
    let reading = sample_reading(Hermes, Duty::Free, Some(false));
    let (mut reader, mut content, mut aside) = (reading.reader().unwrap(), String::new(), Aside::default());
    for (piece, so_far, count) in
        [("Hi <b>", "Hi <b>", 0), ("<tool_call>{\"name\": \"now\"}", "Hi <b>", 0), ("</tool_call>", "Hi <b>", 1)]
    {
        reader.push(&reading, piece, false, &mut content, &mut aside);
        assert_eq!((content.as_str(), aside.calls.len()), (so_far, count));
    }
}

/// Work that grew with the square of the length would take hours here.
#[test]
fn long_answers_are_read_in_linear_time() {
    let long = written(Hermes, &json!({"city": "a}".repeat(100_000)}));
    for (format, text, count) in [(Hermes, long, 2), (QwenXml, "<function=f><parameter=a>".repeat(20_000), 0)] {
        let reading = sample_reading(format, Duty::Free, Some(false));
        assert_eq!(sort(&reading, text.split_inclusive(['}', '>']), "").unwrap().2.len(), count);
    }
}

#[test]
fn a_template_says_more_than_a_family() {
    for (family, template, format) in [
        ("qwen2", "<tool_call>", Hermes),
        ("qwen3_moe", "<tool_call><function=<parameter=", QwenXml),
        ("qwen3_5", "", QwenXml),
        ("llama", "ipython", Llama),
        ("llama", "<|im_start|>", Hermes),
        ("llama4_text", "", Llama),
        ("llama", "<｜tool▁calls▁begin｜>```json", DeepSeekV3),
        ("deepseek_v3", "<｜tool▁calls▁begin｜>", DeepSeekV31),
        ("mistral", "[TOOL_CALLS][ARGS]", MistralNamed),
        ("mixtral", "", MistralList),
        ("granitemoe", "<|tool_call|>", Granite),
        ("granitemoe", "<tool_call>", Hermes),
    ] {
        let dialect = Dialect::observe(family, |text| template.contains(text));
        assert_eq!(dialect.format(None), format, "{family} {template}");
        assert_eq!(dialect.format("deepseek-v31".parse().ok()), DeepSeekV31);
    }
}
