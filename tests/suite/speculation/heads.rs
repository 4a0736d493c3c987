//! Heads for multi-token prediction that have experts. They are random, so they are seldom right, but their guesses
//! depend on all their experts and pages.

use std::collections::BTreeMap;

use flotilla_tests::{Reference, TOLERANCE, fixture_file};
use futures::future::join_all;
use serde_json::json;

use super::recorded::{TRACED, drafts_in};
use super::{FIXED, Pair};

/// Tokens with their margins, by the position of a draft's first.
type Drafts = BTreeMap<u64, Vec<(u64, f64)>>;

/// Without a record, the first layout's drafts are what the others must make.
async fn check(fixture: &str, pair: Pair, mut expected: Option<Drafts>, layouts: &[&str]) {
    let reference = Reference::of(fixture);
    for layout in layouts {
        let server = pair.serve(&format!("{FIXED} {TRACED} {layout}")).await;
        server.choice(reference.case("tokens_70").completion(json!({"max_tokens": 20}))).await;
        let drafts: Drafts = drafts_in(&server.log()).into_iter().take(6).collect();
        let expected = expected.get_or_insert_with(|| drafts.clone());
        assert!(drafts.keys().eq(expected.keys()), "{layout}: {drafts:?}");
        let (found, expected) = (drafts.values().flatten(), expected.values().flatten());
        assert_eq!(found.clone().count(), 6 * 3);
        for (found, expected) in found.zip(expected) {
            let is_same = found.0 == expected.0 && (found.1 - expected.1).abs() < 2.0 * TOLERANCE;
            assert!(is_same, "{layout}: {found:?} is not {expected:?}");
        }
        let texts = reference.cases.iter().filter(|case| case.media.is_none());
        join_all(texts.map(async |case| case.check(&server.choice(case.completion(json!({}))).await, layout))).await;
    }
}

fn recorded(fixture: &str) -> Drafts {
    let mut records: BTreeMap<String, Drafts> = serde_json::from_slice(&fixture_file("deepseek_head.json")).unwrap();
    records.remove(fixture).unwrap()
}

#[tokio::test]
async fn deepseeks_makes_the_recorded_drafts_under_every_layout() {
    let fixture = "deepseek_v3.published";
    let layouts = ["", "--tp 2 --pp 2", "--ep 2 --redundant-experts 2", "--ep 2 --dp-attention"];
    check(fixture, Pair::new(fixture, "mtp"), Some(recorded(fixture)), &layouts).await;
}

/// As published: its layer is in FP8 blocks, and its projection is plain.
#[tokio::test]
async fn deepseeks_makes_the_recorded_drafts_in_fp8() {
    let pair = Pair::new("fp8_block", "mtp");
    pair.target.set("config.json", json!({"num_nextn_predict_layers": 1}));
    pair.target.edit_tensors(|tensors| {
        let last = tensors.iter().filter_map(|(name, it)| Some((name.strip_prefix("model.layers.1.")?, it.clone())));
        let mut head: Vec<_> = last.map(|(name, tensor)| (name.to_owned(), tensor)).collect();
        for (name, source) in [("enorm", "0.input"), ("hnorm", "0.post_attention"), ("shared_head.norm", "1.input")] {
            head.push((format!("{name}.weight"), tensors[&format!("model.layers.{source}_layernorm.weight")].clone()));
        }
        let table = &tensors["lm_head.weight"];
        head.push(("eh_proj.weight".into(), table.pieces(&[table.shape[1], 2 * table.shape[1]]).swap_remove(0)));
        tensors.extend(head.into_iter().map(|(name, tensor)| (format!("model.layers.2.{name}"), tensor)));
    });
    check("fp8_block", pair, Some(recorded("fp8_block")), &["", "--tp 2"]).await;
}

#[tokio::test]
async fn qwen3_5s_drafts_alike_under_attention_groups() {
    let fixture = "qwen3_5_moe.published";
    check(fixture, Pair::new(fixture, "mtp"), None, &["", "--ep 4 --tp 2 --dp-attention"]).await;
}
