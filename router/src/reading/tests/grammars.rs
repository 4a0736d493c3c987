use llguidance::{Matcher, api::TopLevelGrammar};
use rand::{Rng, SeedableRng, seq::IndexedRandom};

use super::*;
use crate::{tests::tools::model_with, text::Overflow};

/// With byte tokens only, and with each marker as a token of its own.
fn models(format: Format) -> [Model; 2] {
    [model_with(&[]), model_with(&[format.markers(), &["<think>", "</think>"]].concat())]
}

fn accepts(model: &Model, reading: &Reading, constraint: Option<&str>, text: &str) -> bool {
    let lark = reading.grammar(constraint.map(str::to_owned), model).unwrap().unwrap();
    let parser = model.grammars().unwrap().create_parser(TopLevelGrammar::from_lark(lark.clone()));
    let mut matcher = Matcher::new(Ok(parser.unwrap_or_else(|error| panic!("{error}\n{lark}"))));
    let tokens = model.tokenizer.as_ref().unwrap().encode(text, false, Overflow::Refuse(usize::MAX)).unwrap();
    let mut takes = |token| {
        matcher.compute_mask_or_eos().is_ok_and(|mask| mask.is_allowed(token)) && matcher.consume_token(token).is_ok()
    };
    tokens.into_iter().all(&mut takes) && matcher.is_accepting().unwrap()
}

#[test]
fn a_grammar_allows_a_familys_own_calls_and_no_wrong_ones() {
    for format in Format::ALL {
        let (good, bad) =
            (written(format, &json!({"city": "<a>", "unit": "7"})), written(format, &json!({"unit": "K"})));
        let thought = format!("<think>Use {}?</think>\n\n", format.openers().first().unwrap_or(&"{"));
        for model in models(format) {
            let check = |duty, is_open, constraint, allowed: &[&str], refused: &[&str]| {
                let reading = sample_reading(format, duty, is_open);
                for (text, is_allowed) in
                    allowed.iter().map(|it| (it, true)).chain(refused.iter().map(|it| (it, false)))
                {
                    assert_eq!(accepts(&model, &reading, constraint, text), is_allowed, "{format:?}: {text}");
                }
            };
            let (thoughtful, no) = (format!("{thought}{good}"), format!("{thought}no"));
            check(Duty::Calls, None, None, &[&good], &[&bad, "Hi", "", &thoughtful]);
            check(Duty::Calls, Some(false), None, &[&good, &thoughtful], &[&thought, &no]);
            check(Duty::Calls, Some(true), None, &[&thoughtful["<think>".len()..]], &[&good]);
            check(Duty::ValidCalls, Some(false), None, &["Hi", &good, &thoughtful, &no], &[&bad]);
            check(Duty::CallsOrConstraint, Some(false), Some("start: \"no\""), &[&good, "no", &no], &[&bad, "Hi"]);
        }
    }
}

#[test]
fn granites_misspelt_marker_is_held_to_the_grammar_and_read() {
    let reading = sample_reading(Granite, Duty::ValidCalls, None);
    let misspelt = |arguments| format!("So: {}", written(Granite, &arguments).replace("<|tool_call|>", "<tool_call>"));
    let (good, bad) = (misspelt(json!({"city": "Oslo"})), misspelt(json!({})));
    for model in [model_with(&[]), model_with(&["<|tool_call|>"])] {
        assert!(accepts(&model, &reading, None, &good) && !accepts(&model, &reading, None, &bad));
    }
    assert_eq!(everywhere(&reading, &good), (String::new(), "So:".into(), calls(&[("weather", OSLO), ("now", "{}")])));
}

#[test]
fn whatever_a_grammar_lets_a_model_write_is_read_as_valid_calls() {
    let (mut random, mut finished) = (rand::rngs::StdRng::seed_from_u64(7), 0);
    for (format, model) in Format::ALL.into_iter().flat_map(|format| models(format).map(|model| (format, model))) {
        // A walk that favours these soon closes what it opens.
        let closers: Vec<u32> = "\"\n}]".bytes().map(u32::from).collect();
        let reading = sample_reading(format, Duty::Calls, None);
        let lark = reading.grammar(None, &model).unwrap().unwrap();
        for _ in 0..6 {
            let mut matcher =
                Matcher::new(model.grammars().unwrap().create_parser(TopLevelGrammar::from_lark(lark.clone())));
            let mut bytes = Vec::new();
            let has_ended = (0..600).any(|_| {
                if matcher.is_accepting().unwrap() && (matcher.is_stopped() || random.random_bool(0.7)) {
                    return true;
                }
                let mut allowed = matcher.compute_mask().unwrap().to_list();
                allowed.retain(|&token| token < model.sampled_vocabulary());
                let begun = (1..13).rev().find(|&length| bytes.ends_with(&b"\n</parameter>"[..length]));
                let next =
                    begun.map(|length| u32::from(b"\n</parameter>"[length])).filter(|next| allowed.contains(next));
                let favoured: Vec<_> = closers.iter().copied().filter(|token| allowed.contains(token)).collect();
                let pool = if favoured.is_empty() || random.random_bool(0.5) { &allowed } else { &favoured };
                let token = next.filter(|_| allowed.len() > 100).unwrap_or(*pool.choose(&mut random).unwrap());
                bytes.extend(model.token_bytes(token));
                matcher.consume_token(token).unwrap();
                false
            });
            if has_ended {
                let text = String::from_utf8(bytes).unwrap();
                let (_, content, found) = check_splits(&reading, &text, []);
                assert!(content.is_empty() && !found.is_empty(), "{text}");
                for (name, arguments) in found {
                    let arguments: Value = arguments.parse().unwrap();
                    assert!(
                        if name == "now" { arguments == json!({}) } else { arguments["city"].is_string() },
                        "{text}"
                    );
                    assert!(arguments.get("days").is_none_or(Value::is_number), "{text}");
                    assert!(arguments.get("tags").is_none_or(Value::is_array), "{text}");
                }
                finished += 1;
            }
        }
    }
    assert!(finished > 72, "{finished} of 96");
}
