//! Drafts as people fetch and save them, and those that cannot work.

use flotilla_tests::{Checkpoint, Hub, REPOSITORY, Reference, Server, assert_names, serve};
use serde_json::json;

use super::{FIXED, Pair, counts};

const TARGET: &str = "llama_eagle3_target";

#[tokio::test]
async fn what_cannot_draft_is_named() {
    let altered = |alter: fn(&Checkpoint)| {
        let pair = Pair::new(TARGET, "llama_eagle3");
        pair.draft.iter().for_each(alter);
        pair
    };
    let beyond = |draft: &Checkpoint| draft.edit_tensors(|tensors| tensors.get_mut("d2t").unwrap().bytes[3] = 1);
    for (pair, causes) in [
        (Pair::new("llama", "mtp"), ["no head", "ngram"]),
        (Pair::new(TARGET, "qwen2_eagle"), ["hidden_size", "the model has 64"]),
        (Pair::new("llama", TARGET), ["num_hidden_layers", "not a whole model"]),
        (Pair::new("qwen2", "llama"), ["fc.weight", "lack"]),
        (
            altered(|it| it.set("config.json", json!({"eagle_aux_hidden_state_layer_ids": [1, 2, 10]}))),
            ["10 layers", "[1, 2, 10]"],
        ),
        (altered(|it| it.remove("model.safetensors")), ["model.safetensors", "download"]),
        (altered(beyond), ["d2t", "vocabulary of 544"]),
    ] {
        assert_names(&Server::refusal(&mut pair.command("")).await, &causes);
    }
}

#[tokio::test]
async fn a_draft_comes_from_the_hub_in_the_form_of_the_speculators_library() {
    let (target, draft, hub) = (Checkpoint::of(TARGET), Checkpoint::of("llama_eagle3"), Hub::start().await);
    let config = json!({"draft_vocab_size": draft.take("config.json", "draft_vocab_size"), "transformer_layer_config": draft.json("config.json")});
    draft.write("config.json", config.to_string());
    draft.edit_tensors(|all| {
        *all = all.iter().map(|(name, it)| (name.replace("midlayer", "layers.0"), it.clone())).collect()
    });
    hub.publish("main", &draft);

    let home = tempfile::TempDir::new().unwrap();
    let mut command = serve(target.path(), &format!("{FIXED} --pp 2 --speculative {REPOSITORY}"));
    command.env("HF_ENDPOINT", &hub.endpoint).env("HF_HUB_CACHE", home.path()).env_remove("HF_HUB_OFFLINE");
    let (server, case) = (Server::launch(&mut command).await, Reference::of(TARGET).case("chat"));
    case.check(&server.choice(case.completion(json!({}))).await, "");
    let [drafts, _, accepted] = counts(&server).await;
    assert!(accepted > 2.0 * drafts, "{accepted} in {drafts} drafts");
}
