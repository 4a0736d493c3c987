use llguidance::{Matcher, api::TopLevelGrammar};
use serde_json::json;

use super::*;
use crate::text::{
    Tokenizer,
    samples::{self, BOS, EOS, WORD},
};

fn matcher(tokenizer: &Tokenizer, form: Form) -> Matcher {
    let grammar = TopLevelGrammar::from_lark(Constraint::new("field", form).lark().unwrap());
    let matcher = Matcher::new(factory(tokenizer, &[EOS]).unwrap().create_parser(grammar));
    assert_eq!(matcher.get_error(), None);
    matcher
}

/// Each byte must be in its mask, as it must when a model writes it.
#[track_caller]
fn assert_language(form: Form, accepted: &[&str], refused: &[&str]) {
    let start = matcher(&samples::byte_level(), form);
    let accepts = |text: &str| {
        let mut matcher = start.deep_clone();
        let mut takes = |id| matcher.compute_mask_or_eos().unwrap().is_allowed(id) && matcher.consume_token(id).is_ok();
        text.bytes().all(|byte| takes(byte.into())) && matcher.is_accepting().unwrap()
    };
    accepted.iter().for_each(|text| assert!(accepts(text), "{text:?} is refused"));
    refused.iter().for_each(|text| assert!(!accepts(text), "{text:?} is accepted"));
}

#[test]
fn choices_are_plain_text() {
    let choices = ["a", "ab", "", "x|y/\"z\"\\", "é\n\u{7f}\u{1}😀"];
    assert_language(Form::Choice(choices.map(str::to_owned).into()), &choices, &["b", "abc", "x"]);
}

#[test]
fn a_regex_covers_the_whole_answer() {
    assert_language(Form::Regex(r"^\d{2}/\w+$".into()), &["12/a_"], &["12/", " 12/a", "१२/a"]);
    assert_language(Form::Regex(r"a|b\$".into()), &["a", "b$"], &["a$", "b"]);
    assert_language(Form::Regex(r"https?:\/\/x\\".into()), &[r"http://x\"], &[r"http:\/\/x\"]);
    assert_language(Form::Regex("(?i)^ok$|^fine$".into()), &["OK", "fine"], &["okay"]);
}

#[test]
fn whitespace_in_json_is_bounded_or_as_asked() {
    let schema = || json!({"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]});
    let wide = format!("{{{}\"a\":1}}", " ".repeat(41));
    assert_language(Form::Json(schema(), Layout::default()), &["{\n  \"a\": 1\n}", r#"{"a":1,"b":2}"#], &[&wide, "{}"]);
    let strict = Layout { whitespace: Some(String::new()), closes_objects: true };
    assert_language(Form::Json(schema(), strict), &[r#"{"a":1}"#], &[r#"{"a": 1}"#, r#"{"a":1,"b":2}"#]);
}

#[test]
fn pydantics_tagged_unions_compile() {
    let pet = |kind| json!({"type": "object", "properties": {"kind": {"const": kind}}, "required": ["kind"]});
    let schema = json!({"$defs": {"Cat": pet("cat"), "Dog": pet("dog")}, "type": "array", "items": {
        "discriminator": {"propertyName": "kind"}, "oneOf": [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}]}});
    assert_language(Form::Json(schema, Layout::default()), &[r#"[{"kind":"dog"}]"#], &[r#"[{"kind":"cow"}]"#]);
}

#[test]
fn gbnf_and_lark_are_told_apart() {
    let gbnf = "\u{feff}# Sums.\r\nroot ::= term (ws [-+] ws term)*\r\nterm ::= num-ber |\r\n  \"(\" root \")\" # Nested.\r\n\
        num-ber ::= [1-9] [0-9]{0,2} | \"\\u03c0\"\r\nws ::= | \" \"";
    let lark = "start: term (/ ?[-+] ?/ term)*\nterm: /[1-9][0-9]{0,2}/ | \"π\" | \"(\" start \")\"";
    for grammar in [gbnf, lark] {
        assert_language(Form::Grammar(grammar.into()), &["7", "(12 + π)-(3)"], &["", "1234", "(1", "1  +2"]);
    }
    let quoted = r#"root ::= ("a" "bc" | "ab" "d") "\"" [^"\\\]\x00-\x1F]* "\"" . ("x"{2,})?"#;
    assert_language(Form::Grammar(quoted.into()), &["abc\"é\"\n", "abd\"\".xxx"], &["abc\"]\".", "abd\"\".x"]);
}

#[test]
fn faults_in_gbnf_are_placed() {
    let deep = format!("root ::= {}", "(".repeat(100_000));
    for (grammar, cause) in [
        ("root ::= a", "no rule `a`"),
        ("a ::= \"a\"", "`root`"),
        ("root ::= \"a\"\nroot ::= \"b\"", "twice"),
        ("root ::= a\na ::= \"open", "line 2 needs a closing quote"),
        ("root ::= [a-", "`]`"),
        ("root ::= \"\\ud800\"", "hex code"),
        ("root ::= \"a\"{x}", "a count"),
        ("root ::= \"a\")", "a rule"),
        (&deep, "levels"),
    ] {
        let error = Constraint::new("ebnf", Form::Grammar(grammar.into())).lark().unwrap_err();
        assert!(error.message.starts_with("`ebnf`") && error.message.contains(cause), "{}", error.message);
    }
}

#[test]
fn masks_go_by_the_bytes_of_tokens_and_keep_special_ones_out_of_text() {
    for tokenizer in [samples::byte_level(), samples::sentencepiece()] {
        let mask = matcher(&tokenizer, Form::Regex(" word|<.?s>".into())).compute_mask().unwrap();
        assert!([WORD, b' '.into(), b'<'.into()].into_iter().all(|id| mask.is_allowed(id)));
        assert!([BOS, EOS, 0xFF, b'w'.into()].into_iter().all(|id| !mask.is_allowed(id)));
        let named = matcher(&tokenizer, Form::Grammar("start: <s>".into())).compute_mask().unwrap();
        assert_eq!(named.to_list(), [BOS]);
    }
}

#[test]
fn terminals_are_measured_as_llguidance_writes_them_out() {
    let doubling = |uses: &str| {
        let link = |link: usize| format!("T{link} : {}\n", uses.replace('@', &format!("T{}", link + 1)));
        expansion::expanded_bytes(&format!(
            "start: %lark {{ {} T40: \"a\"\nstart: T0 }}",
            (0..40).map(link).collect::<String>()
        ))
    };
    for uses in ["@ @", "\"\\\"#\"i @ /\\/\"/ @", "@ # one\n\n  | @", "%regex {\n\"substring_chars\": \"#\"\n} @ @"] {
        assert!(doubling(uses).unwrap() > 1 << 40, "{uses}");
    }
    for uses in ["@", "@ \"@\" /@/ // @ @", "@\n%ignore @"] {
        assert!(doubling(uses).unwrap() < 1 << 16, "{uses}");
    }
    assert_eq!(expansion::expanded_bytes("start: A\nA: B\nB: \"é\" A"), None);
}
