//! Any request is either refused as the client's fault, or safe to run.

#![no_main]

use std::sync::LazyLock;

use flotilla_fuzz::{CHECKPOINTS, mutate_json};
use flotilla_models::Checkpoint;
use flotilla_router::fuzzing::Validator;

static VALIDATORS: LazyLock<[Validator; 2]> = LazyLock::new(|| {
    ["llama", "qwen2_vl"].map(|name| {
        let checkpoint = Checkpoint::open(&format!("{CHECKPOINTS}/{name}"), "").expect("the fixture is there");
        Validator::new(&checkpoint).expect("the fixture is sound")
    })
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    VALIDATORS[data.len() % VALIDATORS.len()].check(data);
});

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate_json(data, size, max_size, seed)
});
