use serde_json::{Value, json};

use crate::Architecture;

/// For each scaling, the last row of the table for a sequence of `length` tokens, as `LlamaRotaryEmbedding` of
/// transformers 5.17.0 computes it with a head size of 16.
const RECORDED: &str = include_str!("transformers.json");

fn cases() -> Vec<(Value, Architecture)> {
    let model = |case: Value| {
        let config = json!({
            "model_type": "llama", "head_dim": 16,
            "max_position_embeddings": case["max_position_embeddings"], "rope_parameters": case["rope_parameters"],
        });
        (case, Architecture::from_config_json(&config.to_string()).unwrap())
    };
    serde_json::from_str::<Vec<Value>>(RECORDED).unwrap().into_iter().map(model).collect()
}

/// At these positions, a frequency that is off by one float32 step fails.
#[test]
fn every_scaling_matches_transformers() {
    for (case, model) in cases() {
        let length = case["length"].as_u64().unwrap() as usize;
        let table = model.rope.table(length);
        assert_eq!(table.len(), length * 16);
        let expected: [f32; 16] = serde_json::from_value(case["last_row"].clone()).unwrap();
        let row = &table[(length - 1) * 16..];
        let close = row.iter().zip(expected).all(|(ours, theirs)| (ours - theirs).abs() < 1e-6);
        assert!(close, "{}: {row:?} is not {expected:?}", case["name"]);
    }
}

#[test]
fn scalings_stretch_the_context() {
    let cases = cases();
    let lengths = |name: &str| {
        let (_, model) = cases.iter().find(|(case, _)| case["name"] == name).unwrap();
        (model.default_context_length(), model.context_length)
    };
    assert_eq!(lengths("default"), (4096, 4096));
    assert_eq!(lengths("linear"), (12_288, 12_288));
    assert_eq!(lengths("llama3"), (131_072, 131_072));
    assert_eq!(lengths("yarn"), (131_072, 131_072));
    assert_eq!(lengths("yarn with betas and mscale"), (8192, 8192));
    assert_eq!(lengths("dynamic, past the trained length"), (2048, 4096));
    assert_eq!(lengths("longrope, long"), (256, 8192));
}

#[test]
fn the_default_context_leaves_short_sequences_as_transformers_runs_them() {
    for (case, model) in cases() {
        assert_eq!(
            model.rope.frequencies(model.default_context_length()),
            model.rope.frequencies(1),
            "{}",
            case["name"]
        );
    }
}
