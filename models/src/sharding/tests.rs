use serde_json::json;

use std::ops::Range;

use crate::{Architecture, Dtype, FeedForward, Mixer, Shard, StageLayout, TensorRank};

fn model(query_heads: usize, kv_heads: usize, intermediate: usize, vocabulary: usize) -> Architecture {
    let config = json!({
        "model_type": "qwen2", "hidden_size": 896, "head_dim": 64, "num_hidden_layers": 24,
        "num_attention_heads": query_heads, "num_key_value_heads": kv_heads, "intermediate_size": intermediate,
        "vocab_size": vocabulary, "tie_word_embeddings": true,
    });
    Architecture::from_config_json(&config.to_string()).unwrap()
}

fn each<T>(ranks: usize, share: impl Fn(TensorRank) -> T) -> Vec<T> {
    (0..ranks).map(|rank| share(TensorRank::new(rank, ranks).unwrap())).collect()
}

fn assert_tiles(ranges: &[Range<usize>], total: usize) {
    assert!(ranges.iter().all(|range| !range.is_empty()), "{ranges:?}");
    assert!(ranges.iter().cloned().flatten().eq(0..total), "{ranges:?} of {total}");
}

#[test]
fn every_accepted_split_covers_the_model_once() {
    for (query, kv, intermediate, vocabulary) in
        [(4, 2, 128, 544), (14, 2, 4864, 1001), (9, 3, 200, 50), (32, 8, 1001, 999), (6, 6, 5, 64), (12, 1, 96, 320)]
    {
        let model = model(query, kv, intermediate, vocabulary);
        let Mixer::Attention(attention) = &model.layers[0].mixer else { panic!("it has plain attention") };
        let FeedForward::Dense(dense) = &model.layers[0].feed_forward else { panic!("it is dense") };
        assert!(model.tensor_rank_counts().starts_with(&[1, 2, 3, 4]));
        for ranks in model.tensor_rank_counts() {
            assert_tiles(&each(ranks, |rank| rank.heads(attention).query), query);
            assert_tiles(&each(ranks, |rank| rank.intermediate(dense.intermediate_size)), intermediate);
            assert_tiles(&each(ranks, |rank| rank.vocabulary(vocabulary)), vocabulary);
            for heads in each(ranks, |rank| rank.heads(attention)) {
                let ratio = heads.query.len() / heads.kv.len();
                for (local, head) in heads.query.enumerate() {
                    assert_eq!(heads.kv.start + local / ratio, head / (query / kv));
                }
            }
        }
    }
}

#[test]
fn fourteen_heads_over_four_ranks() {
    let model = model(14, 2, 4864, 151_936);
    let Mixer::Attention(attention) = &model.layers[0].mixer else { panic!("it has plain attention") };
    let FeedForward::Dense(dense) = &model.layers[0].feed_forward else { panic!("it is dense") };
    assert_eq!(each(4, |rank| rank.heads(attention).query), [0..4, 4..7, 7..11, 11..14]);
    assert_eq!(each(4, |rank| rank.heads(attention).kv), [0..1, 0..1, 1..2, 1..2]);
    assert_eq!(each(3, |rank| rank.intermediate(dense.intermediate_size).len()), [1664, 1600, 1600]);
    assert_eq!(each(3, |rank| rank.vocabulary(544)), [0..184, 184..368, 368..544]);
}

#[test]
fn an_impossible_split_is_refused_with_those_that_work() {
    let refusal = |model: Architecture, ranks| model.check_tensor_ranks(ranks).unwrap_err().to_string();
    assert!(refusal(model(4, 2, 128, 544), 5).ends_with("work: 1, 2, 3, 4"));
    assert!(refusal(model(14, 2, 4864, 151_936), 0).ends_with("work: 1 to 14"));
    assert!(TensorRank::new(2, 2).is_err());
}

#[test]
fn sizes_match_qwen2_5_half_a_billion() {
    let model = model(14, 2, 4864, 151_936);
    let shard = |layers, ranks| Shard { layers, rank: StageLayout::new(ranks, 1, false).unwrap().rank(0).unwrap() };
    assert_eq!(model.parameters(), 494_032_768);
    assert_eq!(model.weight_bytes(&shard(0..24, 1), Dtype::Bf16), 2 * 494_032_768);
    // Both end stages hold the tied table.
    let stages = [0..8, 8..16, 16..24].map(|layers| model.weight_bytes(&shard(layers, 1), Dtype::F32));
    assert_eq!(stages.iter().sum::<u64>(), 4 * (494_032_768 + 151_936 * 896));
    // Two ranks hold half each, but both hold the 49 norms.
    assert_eq!(model.weight_bytes(&shard(0..24, 2), Dtype::Bf16), 494_032_768 + 49 * 896);
    assert_eq!([1, 2, 4].map(|n| model.kv_bytes_per_token(&shard(0..24, n), Dtype::Bf16)), [12_288, 6144, 6144]);
}

fn deepseek_v3() -> Architecture {
    Architecture::from_config_json(r#"{"model_type": "deepseek_v3"}"#).unwrap()
}

#[test]
fn flags_place_each_rank_in_an_attention_group_and_an_expert_rank() {
    let places = |tp, ep, dp_attention| {
        let ranks = StageLayout::new(tp, ep, dp_attention).unwrap().ranks();
        ranks
            .map(|it| [it.attention_group(), it.tensor().rank(), it.expert_rank(), it.expert_slice().rank()])
            .collect::<Vec<_>>()
    };
    assert_eq!(places(2, 1, false), [[0, 0, 0, 0], [0, 1, 0, 1]]);
    assert_eq!(places(1, 2, false), [[0, 0, 0, 0], [0, 1, 1, 0]]);
    assert_eq!(places(4, 2, false), [[0, 0, 0, 0], [0, 1, 0, 1], [0, 2, 1, 0], [0, 3, 1, 1]]);
    assert_eq!(places(2, 1, true), [[0, 0, 0, 0], [1, 0, 1, 0]]);
    assert_eq!(places(2, 4, true), [[0, 0, 0, 0], [0, 1, 1, 0], [1, 0, 2, 0], [1, 1, 3, 0]]);
    assert!(StageLayout::new(2, 3, false).is_err() && StageLayout::new(0, 1, false).is_err());
}

#[test]
fn a_rank_counts_its_own_experts_its_spare_slots_and_the_whole_latent() {
    let (model, expert) = (deepseek_v3(), 3 * 7168 * 2048);
    let shard = |layout: StageLayout, layers| Shard { layers, rank: layout.rank(0).unwrap() };
    let bytes = |layout| model.weight_bytes(&shard(layout, 0..61), Dtype::Bf16);
    let apart = StageLayout::new(1, 32, true).unwrap();
    assert_eq!(bytes(apart), 2 * (model.parameters() - 58 * 256 * expert + 59 * 8 * expert));
    assert_eq!(bytes(apart.with_redundant_experts(1)) - bytes(apart), 2 * 59 * expert);
    assert_eq!([0..3, 0..4].map(|layers| model.expert_slots(&shard(apart, layers))), [0, 16]);

    let sliced = StageLayout::new(8, 1, false).unwrap();
    assert_eq!(model.expert_slots(&shard(sliced, 0..61)), 58 * 256);
    for layout in [apart, sliced] {
        assert_eq!(model.kv_bytes_per_token(&shard(layout, 0..61), Dtype::Bf16), 61 * 576 * 2);
    }
}

#[test]
fn a_layout_that_leaves_a_rank_nothing_is_refused() {
    let refusal = |model: Architecture, ep, dp_attention, redundant| {
        let layout = StageLayout::new(1, ep, dp_attention).unwrap().with_redundant_experts(redundant);
        model.check_layout(layout).err().map_or_else(String::new, |error| error.to_string())
    };
    assert!(refusal(model(4, 2, 128, 544), 2, false, 0).contains("has none"));
    assert!(refusal(deepseek_v3(), 257, true, 0).contains("1 to 256"));
    assert!(refusal(deepseek_v3(), 256, false, 0).contains("--dp-attention"));
    assert!(refusal(deepseek_v3(), 2, false, 257).contains("room for 256"));
    assert_eq!(refusal(deepseek_v3(), 256, true, 64), "");
}
