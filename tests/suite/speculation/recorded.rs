//! Each draft fixture's recorded tokens and acceptance.

use std::collections::BTreeMap;

use flotilla_tests::{Reference, TOLERANCE, fixture_file};
use futures::future::join_all;
use serde_json::{Value, json};

use super::{FIXED, Pair, counts};

for_each_draft!(one_worker: check(""));
for_each_draft!(tp2: check("--tp 2"));
for_each_draft!(pp2: check("--pp 2"));
// Each tap is on a stage of its own, and the last stage has none.
for_fixtures!([] pp5_in_chunks: check("--pp 5 --max-num-batched-tokens 16"); llama_eagle3 "llama_eagle3");

/// A draft's pair, its target's answers, and its own record.
pub fn fixture(draft: &str) -> (Pair, Reference, Value) {
    let mut expected: Value =
        serde_json::from_slice(&fixture_file(&format!("checkpoints/{draft}/expected.json"))).unwrap();
    let record = expected["speculation"].take();
    let target = record["target"].as_str().unwrap();
    (Pair::new(target, if target == draft { "mtp" } else { draft }), Reference::of(target), record)
}

/// Tokens with their margins, by the position of a draft's first.
pub fn drafts_in(log: &str) -> BTreeMap<u64, Vec<(u64, f64)>> {
    let mut drafts = BTreeMap::<_, Vec<_>>::new();
    let lines = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    for line in lines.filter(|line| line["message"] == "drafted") {
        let [position, depth, token] = ["position", "depth", "token"].map(|key| line[key].as_u64().unwrap());
        drafts.entry(position - depth).or_default().push((token, line["margin"].as_f64().unwrap()));
    }
    drafts
}

pub const TRACED: &str = "--log-level trace --log-format json";

async fn check(draft: &str, layout: &str) {
    let (pair, reference, record) = fixture(draft);
    let server = pair.serve(&format!("{FIXED} {TRACED} {layout}")).await;
    for recorded in record["cases"].as_array().unwrap() {
        let (case, logged) = (reference.case(recorded["name"].as_str().unwrap()), server.log().len());
        // Drafts get shorter just before `max_tokens`, and a page from the cache may end with another's token.
        let request = case.completion(json!({"max_tokens": case.greedy.len() + 12, "cache_salt": case.name}));
        assert_eq!(server.choice(request).await.ids[..case.greedy.len()], case.greedy_ids());

        let drafts = drafts_in(&server.log()[logged..]);
        let (rounds, starts) = (recorded["rounds"].as_array().unwrap(), drafts.keys().collect::<Vec<_>>());
        assert!(starts.len() > rounds.len());
        for ((round, (&start, found)), next) in rounds.iter().zip(&drafts).zip(&starts[1..]) {
            let context = format!("{}: {found:?} for {round}", case.name);
            assert_eq!(round["emitted"], start - case.prompt_ids.len() as u64, "{context}");
            assert_eq!(round["accepted"], **next - start - 1, "{context}");
            assert_eq!(round["draft_ids"], json!(found.iter().map(|it| it.0).collect::<Vec<_>>()), "{context}");
            for ((_, margin), recorded) in found.iter().zip(round["margins"].as_array().unwrap()) {
                assert!((margin - recorded.as_f64().unwrap()).abs() <= 2.0 * TOLERANCE, "{context}");
            }
        }
    }

    let before = counts(&server).await;
    let answers = join_all(reference.cases.iter().map(|case| server.choice(case.completion(json!({}))))).await;
    reference.cases.iter().zip(&answers).for_each(|(case, answer)| case.check(answer, "together"));
    let [drafts, _, accepted] = counts(&server).await;
    let (mean, recorded) = ((accepted - before[2]) / (drafts - before[0]), record["mean_accepted"].as_f64().unwrap());
    println!("{draft} {layout}: {mean:.2} accepted on average, where {recorded:.2} were recorded");
    // A small budget for a step has room for only short drafts of five sequences.
    assert!(mean > if layout.contains("batched") { 0.5 } else { recorded - 0.3 }, "{mean} for {recorded}");
}
