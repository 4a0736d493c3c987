//! Quantised models need fewer workers.

use flotilla_cluster::{ModelOptions, Quantization};
use flotilla_models::Architecture;

use super::{GIB, llama};
use crate::planner::*;

fn in_fp8_blocks(config: &str) -> Architecture {
    let settings = r#""quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}"#;
    Architecture::from_config_json(&format!("{{{config}, {settings}}}")).unwrap()
}

/// Of one replica on eight GPUs.
fn workers(model: &Architecture, options: &ModelOptions, gibibytes: u64) -> Option<u32> {
    let layout = for_machine(&Demand::new(model, options).unwrap(), None, &Devices::AnyOf(vec![gibibytes * GIB; 8]));
    layout.ok().map(|layout| layout.split.width() as u32 * layout.pp)
}

#[test]
fn rounding_a_model_as_it_loads_takes_fewer_workers() {
    let counts = [None, Some(Quantization::Fp8), Some(Quantization::Int4)]
        .map(|quantization| workers(&llama(80, 64), &ModelOptions { quantization, ..ModelOptions::default() }, 48));
    assert_eq!(counts, [Some(4), Some(2), Some(1)]);
}

#[test]
fn deepseek_v3_fits_one_host_only_in_fp8() {
    let config = r#""model_type": "deepseek_v3""#;
    let plain = Architecture::from_config_json(&format!("{{{config}}}")).unwrap();
    assert_eq!(workers(&plain, &ModelOptions::default(), 141), None);
    assert!(workers(&in_fp8_blocks(config), &ModelOptions::default(), 141).is_some());
}

#[test]
fn experts_with_fewer_blocks_than_ranks_still_get_a_plan() {
    let model = in_fp8_blocks(r#""model_type": "qwen3_moe", "moe_intermediate_size": 768"#);
    assert_eq!(workers(&model, &ModelOptions { tp: Some(8), ..ModelOptions::default() }, 24), Some(8));
}
