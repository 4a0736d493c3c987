//! However experts are split, placed or moved, the answer is the same.

use std::fs::{self, File};
use std::path::Path;

use flotilla_models::Tensor;
use flotilla_proto::internal::*;
use safetensors::Dtype;
use serde_json::{Value, json};

use super::checkpoint::{LAYERS, saved};
use super::replica::{Layout, Replica, Stream, admission, batch, greedy, load, start_worker, start_workers};

pub const EXPERTS: u32 = 8;
const CHOSEN: u64 = 2;
const PROMPT_LENGTHS: [u32; 3] = [21, 2, 9];

/// Latent attention, a dense first layer, grouped routing and a shared expert.
pub fn deepseek() -> Value {
    json!({
        "model_type": "deepseek_v3", "first_k_dense_replace": 1, "n_routed_experts": EXPERTS, "n_group": 2,
        "topk_group": 1, "num_experts_per_tok": CHOSEN, "moe_intermediate_size": 10, "num_key_value_heads": 6,
        "q_lora_rank": 12, "kv_lora_rank": 20, "qk_nope_head_dim": 6, "qk_rope_head_dim": 8, "v_head_dim": 10,
    })
}

/// Norms across all heads, and a clip.
fn olmoe() -> Value {
    json!({"model_type": "olmoe", "num_experts": EXPERTS, "num_experts_per_tok": CHOSEN, "clip_qkv": 1.5})
}

/// Fused and transposed experts in every layer but the second.
fn llama4() -> Value {
    json!({
        "model_type": "llama4_text", "num_local_experts": EXPERTS, "num_experts_per_tok": CHOSEN, "moe_layers": [0, 2],
        "intermediate_size_mlp": 40, "attention_chunk_size": 8, "no_rope_layer_interval": 2, "floor_scale": 4,
    })
}

/// Deals the experts out from rank `shift` on. With a `spare`, every rank has a copy of that one.
pub fn placement(layer: u32, ranks: u32, shift: u32, spare: Option<u32>) -> LayerPlacement {
    let holds = |rank: u32, expert: u32| (expert + shift) % ranks == rank || spare == Some(expert);
    let of_rank = |rank| RankExperts { experts: (0..EXPERTS).filter(|&expert| holds(rank, expert)).collect() };
    LayerPlacement { layer, ranks: (0..ranks).map(of_rank).collect() }
}

pub fn placed(folder: &Path, layers: &[u32], ranks: u32, shift: u32) -> Load {
    let experts = layers.iter().filter(|_| ranks > 1).map(|&layer| placement(layer, ranks, shift, Some(3)));
    Load { experts: experts.collect(), redundant_experts: 2 * (ranks - 1), ..load(folder) }
}

/// Runs the prompts, dealt out to the attention groups, and then decodes each for as many steps as its number.
/// Returns each sequence's tokens with their logprobs.
async fn answers(replica: &mut Replica, mut between: impl AsyncFnMut(&mut Replica)) -> Vec<Vec<(u32, f32)>> {
    let groups = replica.layout.attention_groups as usize;
    let mut answers = vec![Vec::new(); PROMPT_LENGTHS.len()];
    for step in 0..=PROMPT_LENGTHS.len() as u32 {
        let mut batches = vec![Batch::default(); groups];
        for (slot, length) in (0..).zip(PROMPT_LENGTHS) {
            let own = &mut batches[slot as usize % groups];
            if step == slot + 1 {
                own.dropped_slots.push(slot);
            } else if step == 0 {
                let prompt: Vec<u32> = (0..length).map(|index| (index * 37 + slot) % 101).collect();
                own.admitted.push(admission(slot, &prompt, Sampling { logprobs: Some(0), ..greedy() }));
            } else if let Some(&(token, _)) =
                answers[slot as usize].last().filter(|_| replica.stages > 1 && step <= slot)
            {
                own.accepted_slots.push(slot);
                own.accepted_tokens.push(token);
            }
            if step <= slot {
                own.run_slots.push(slot);
                own.run_counts.push(if step == 0 { length } else { 1 });
            }
        }
        for done in replica.run_groups(batches).await {
            for (&token, entry) in done.tokens.iter().zip(done.logprobs) {
                answers[entry.slot as usize].push((token, entry.sampled[0].logprob));
            }
        }
        between(replica).await;
    }
    answers
}

async fn undisturbed(replica: &mut Replica) -> Vec<Vec<(u32, f32)>> {
    answers(replica, async |_| {}).await
}

#[track_caller]
fn assert_same(actual: &[Vec<(u32, f32)>], expected: &[Vec<(u32, f32)>], layout: Layout) {
    let (actual, expected) = (actual.concat(), expected.concat());
    let same = actual.iter().zip(&expected).all(|(one, other)| one.0 == other.0 && (one.1 - other.1).abs() < 1e-4);
    assert!(same && actual.len() == 6, "under {layout:?}, {actual:?} is not {expected:?}");
}

const fn layout(tensor_ranks: u32, attention_groups: u32, expert_ranks: u32) -> Layout {
    Layout { tensor_ranks, attention_groups, expert_ranks }
}

#[tokio::test]
async fn every_split_of_experts_gives_the_answer_of_one_worker() {
    let workers = start_workers(6).await;
    let mut revisions = 1..;
    let splits = [
        (1, layout(3, 1, 1)),
        (1, layout(3, 1, 3)),
        (1, layout(4, 1, 2)),
        (3, layout(2, 1, 2)),
        (1, layout(1, 4, 4)),
        (1, layout(2, 2, 4)),
        (3, layout(1, 2, 2)),
    ];
    for (config, layers, dummy_weights) in [
        (deepseek(), &[1, 2][..], false),
        (olmoe(), &[0, 1, 2], false),
        (llama4(), &[0, 2], false),
        (llama4(), &[0, 2], true),
    ] {
        let folder = saved(config, |_| {});
        let mut answers_under = async |stages, layout: Layout| {
            let load = Load { dummy_weights, ..placed(folder.path(), layers, layout.expert_ranks, 0) };
            undisturbed(&mut Replica::form_as(&workers, revisions.next().unwrap(), &load, stages, layout).await).await
        };
        let expected = answers_under(1, layout(1, 1, 1)).await;
        for (stages, layout) in splits {
            assert_same(&answers_under(stages, layout).await, &expected, layout);
        }
    }
}

#[tokio::test]
async fn experts_move_between_steps_and_between_epochs_even_after_the_checkpoint_is_deleted() {
    for (stages, layout) in [(1, layout(3, 1, 3)), (3, layout(1, 2, 2)), (1, layout(4, 1, 2))] {
        let (folder, workers, ranks) = (saved(llama4(), |_| {}), start_workers(6).await, layout.expert_ranks);
        let load = |shift| placed(folder.path(), &[0, 2], ranks, shift);
        let mut replica = Replica::form_as(&workers, 1, &load(0), stages, layout).await;
        let expected = undisturbed(&mut replica).await;
        fs::remove_dir_all(folder.path()).unwrap();

        // A step runs between each preparation and its switch.
        let mut number = 0;
        let moving = answers(&mut replica, async |replica| {
            if number > 0 {
                replica.broadcast(&command::Kind::SwitchExperts(SwitchExperts { number }));
            }
            number += 1;
            let moved = placement(2 * (number as u32 % 2), ranks, number.div_ceil(2) as u32, Some(number as u32));
            replica.prepare(number, vec![moved]).await;
        });
        assert_same(&moving.await, &expected, layout);

        let mut replica = Replica::form_as(&workers, 2, &load(1), stages, layout).await;
        assert_same(&undisturbed(&mut replica).await, &expected, layout);
    }
}

#[tokio::test]
async fn each_token_is_counted_once_and_the_warm_up_not_at_all() {
    let (folder, workers, layout) = (saved(deepseek(), |_| {}), start_workers(4).await, layout(2, 2, 4));
    let load = placed(folder.path(), &[1, 2], 4, 0);
    for revision in [1, 2] {
        let mut replica = Replica::form_as(&workers, revision, &load, 1, layout).await;
        undisturbed(&mut replica).await;
        let mut tokens = 0;
        for stream in &mut replica.streams {
            tokens += stream.use_of_layer(2, 3).await.iter().flat_map(|used| &used.tokens).sum::<u64>();
        }
        assert_eq!(tokens, CHOSEN * u64::from(PROMPT_LENGTHS.iter().sum::<u32>() + 3));
    }
}

#[tokio::test]
async fn a_bad_placement_or_a_missing_expert_names_its_cause() {
    let mut stream = Stream::open(&start_worker().await, 1).await;
    let (folder, good) = (saved(deepseek(), |_| {}), placement(1, 2, 0, None));
    let mut refuses = async |folder: &Path, experts, words: &str| {
        let placement = Some(layout(2, 1, 2).placement(0, 1));
        stream.send(command::Kind::Load(Box::new(Load { placement, experts, ..load(folder) })));
        stream.expect_fault(words).await;
    };
    let with = |lists: &[&[u32]]| {
        let ranks = lists.iter().map(|experts| RankExperts { experts: experts.to_vec() }).collect();
        vec![good.clone(), LayerPlacement { layer: 2, ranks }]
    };
    for (experts, words) in [
        (vec![good.clone()], "all of its layers"),
        (vec![good.clone(), good.clone()], "layer 1 is placed twice"),
        (vec![placement(0, 2, 0, None)], "layer 0 has no experts"),
        (vec![placement(LAYERS, 2, 0, None)], "layer 3 has no experts"),
        (with(&[&[0, 1, 2, 3]]), "on 1 of 2 ranks"),
        (with(&[&[0, 1, 2, 3], &[4, 5, 6]]), "no rank holds expert 7"),
        (with(&[&[0, 1, 2, 3], &[4, 5, 6, 8]]), "[4, 5, 6, 8] are not"),
        (with(&[&[0, 1, 2, 2], &[4, 5, 6, 7]]), "[0, 1, 2, 2] are not"),
        (with(&[&[0, 1, 2, 3, 4], &[5, 6, 7]]), "not up to 4"),
    ] {
        refuses(folder.path(), experts, words).await;
    }
    let name = "model.layers.2.mlp.experts.7.up_proj.weight";
    let lacking = saved(deepseek(), |tensors: &mut Vec<(Tensor, Dtype)>| tensors.retain(|(it, _)| it.name != name));
    refuses(lacking.path(), with(&[&[0, 1, 2, 3], &[4, 5, 6, 7]]), &format!("lack tensor {name:?}")).await;
}

#[tokio::test]
async fn a_move_that_cannot_work_is_a_fault() {
    let (folder, workers) = (saved(olmoe(), |_| {}), start_workers(2).await);
    let load = placed(folder.path(), &[0, 1, 2], 2, 0);
    let prepare = |layers: &[u32]| {
        let layers = layers.iter().map(|&layer| placement(layer, 2, 1, None)).collect();
        command::Kind::PrepareExperts(PrepareExperts { number: 1, layers })
    };
    let faults = async |revision, command, words| {
        let mut replica = Replica::form_as(&workers, revision, &load, 1, layout(2, 1, 2)).await;
        replica.submit(batch(vec![], &[]), 0);
        replica.done().await;
        replica.broadcast(&command);
        replica.streams[1].expect_fault(words).await;
    };
    faults(1, command::Kind::SwitchExperts(SwitchExperts { number: 1 }), "placement 1 has not been prepared").await;
    faults(2, prepare(&[0, 1, 2]), "brings 12 experts for 8 slots").await;
    let file = File::options().write(true).open(folder.path().join("model-0.safetensors")).unwrap();
    file.set_len(0).unwrap();
    faults(3, prepare(&[0]), "model-0.safetensors: cannot be read").await;
}
