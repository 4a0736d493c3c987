//! Any configs are either refused, or describe a model that can be sized, split and served. An input is a JSON object
//! from the names of a checkpoint's files to their content.

#![no_main]

use std::fs;

use flotilla_fuzz::{CHECKPOINTS, mutate_json};
use flotilla_models::{Checkpoint, Dtype, Shard, StageLayout};
use flotilla_router::fuzzing::Validator;
use serde_json::Value;

const FILES: [&str; 9] = [
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "1_Pooling/config.json",
];

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Ok(files) = serde_json::from_slice::<Value>(data) else { return };
    let folder = std::env::temp_dir().join(format!("flotilla-fuzz-{}", std::process::id()));
    fs::create_dir_all(folder.join("1_Pooling")).unwrap();
    for name in FILES.into_iter().filter(|name| !files[name].is_null()) {
        fs::write(folder.join(name), files[name].to_string()).unwrap();
    }
    // Reading a tokenizer is slow, and only a tower's settings wait for one.
    if files["config.json"].get("vision_config").is_some() {
        fs::copy(format!("{CHECKPOINTS}/qwen2_vl/tokenizer.json"), folder.join("tokenizer.json")).unwrap();
    }
    check(&Checkpoint::open(folder.to_str().unwrap(), "").unwrap());
    fs::remove_dir_all(folder).unwrap();
});

fn check(checkpoint: &Checkpoint) {
    let Ok(architecture) = checkpoint.architecture() else { return };
    assert!(architecture.parameters() > 0 && architecture.default_context_length() > 0);
    for layout in [(1, 1), (3, 1), (2, 2)].map(|(tp, ep)| StageLayout::new(tp, ep, false).unwrap()) {
        for rank in layout.ranks().filter(|_| architecture.check_layout(layout).is_ok()) {
            let shard = Shard { layers: 0..architecture.layers.len(), rank };
            assert!(architecture.weight_bytes(&shard, Dtype::F32) > 0);
            assert!(architecture.kv_bytes_per_token(&shard, Dtype::F32) + architecture.state_bytes(&shard) > 0);
        }
    }
    if let Some(validator) = Validator::new(checkpoint) {
        validator.check(br#"{"prompt": [0], "input": [0], "messages": [{"role": "user", "content": "Hi"}]}"#);
    }
}

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate_json(data, size, max_size, seed)
});
