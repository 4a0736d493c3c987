//! What a GPU is asked to do in a step with drafts. The recorder samples 0, so each draft token is right.

use flotilla_proto::internal::{Drafter, Load, Sampling, Speculation, Step, Verdict, command};
use serde_json::json;

use super::checkpoint::{VOCABULARY, tiny};
use super::device_schedule::start;
use super::replica::{Replica, admission, batch, greedy, load};

#[tokio::test]
async fn a_step_replays_the_targets_graph_and_then_the_drafts_for_each_token() {
    let (folder, draft, (workers, recorders)) = (tiny(false), tempfile::TempDir::new().unwrap(), start(2).await);
    let config = json!({
        "model_type": "llama", "hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 6,
        "vocab_size": VOCABULARY, "draft_vocab_size": 40, "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
    });
    std::fs::write(draft.path().join("config.json"), config.to_string()).unwrap();
    let speculation = Speculation {
        drafter: Drafter::Checkpoint.into(),
        draft: draft.path().display().to_string(),
        tokens: 3,
        shortest_match: 1,
        uses_graphs: true,
        ..Speculation::default()
    };
    let load = Load { speculation: Some(speculation), dummy_weights: true, ..load(folder.path()) };
    let mut replica = Replica::form(&workers, 1, &load, 2).await;
    // For each of two sizes: the target with and without drafts, and in the last stage three parts of the draft.
    assert_eq!([0, 1].map(|stage| recorders[stage].count("{")), [2 * 2, 2 * 5]);

    let mut run = async |number, batch, graph_size, drafts| {
        recorders.iter().for_each(|recorder| drop(recorder.take_log()));
        let step = Step { number, batches: vec![batch], graph_size, drafts, ..Step::default() };
        replica.broadcast(&command::Kind::Step(step));
        replica.done().await.verdicts
    };
    let penalised = Sampling { presence_penalty: 1.0, ..greedy() };
    let verdicts = run(1, batch(vec![admission(2, &[1; 5], penalised)], &[(2, 5)]), 0, 3).await;
    assert_eq!(verdicts, [Verdict { slot: 2, tokens: vec![0], verified: 0, drafts: vec![0; 3] }]);
    assert_eq!(recorders[1].count("receive"), 2, "the taps cross with the hidden state");

    let decode = |verdicts, count| flotilla_proto::internal::Batch { verdicts, ..batch(vec![], &[(2, count)]) };
    let verdicts = run(2, decode(verdicts, 4), 4, 3).await;
    assert_eq!(verdicts, [Verdict { slot: 2, tokens: vec![0; 4], verified: 3, drafts: vec![0; 3] }]);
    let pass = |span, row, size| format!(" begin([{span}], [{row}], {size}) replay replay sample(0..1) finish");
    let verify = "begin([4], [0, 1, 2, 3], 4) replay sample(0..4) finish add_counts(2)";
    assert_eq!(recorders[1].take_log(), format!("{verify}{}{}", pass(4, 3, 4), pass(1, 0, 1).repeat(2)));

    // Without drafts, the draft's pages still keep up.
    let verdicts = run(3, decode(verdicts, 1), 1, 0).await;
    assert_eq!(verdicts, [Verdict { slot: 2, tokens: vec![0], verified: 0, drafts: Vec::new() }]);
    assert_eq!(
        recorders[1].take_log(),
        "begin([1], [0], 1) replay sample(0..1) finish begin([1], [], 1) replay finish"
    );
}
