//! ModelOpt keeps Llama 4's experts in one tensor, and packs it along the middle axis.

use flotilla_tests::{Checkpoint, Server, TOLERANCE, Tensor};
use safetensors::Dtype;
use serde_json::json;

const LEVELS: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
/// E4M3 codes, with their values.
const SCALES: [(u8, f32); 3] = [(0x30, 0.5), (0x38, 1.0), (0x3C, 1.5)];
const OUTER_SCALE: f32 = 0.03125;

fn floats(shape: &[usize], values: impl Iterator<Item = f32>) -> Tensor {
    Tensor { dtype: Dtype::F32, shape: shape.into(), bytes: values.flat_map(f32::to_le_bytes).collect() }
}

/// Codes and scales that the bytes of `noise` pick, each with the end of its name, and the weights that they stand for.
fn drawn(noise: &Tensor) -> ([(&'static str, Tensor); 3], Tensor) {
    let [experts, inputs, outputs] = noise.shape[..] else { panic!("{:?} is no stack", noise.shape) };
    let count = experts * inputs * outputs;
    let codes: Vec<u8> = noise.bytes.iter().step_by(2).take(count / 2).copied().collect();
    let scales: Vec<_> = codes.iter().rev().take(count / 16).map(|&byte| SCALES[usize::from(byte) % 3]).collect();
    let weights = (0..count).map(|index| {
        let (input, output) = (index / outputs, index % outputs);
        let code = usize::from(codes[input / 2 * outputs + output] >> (input % 2 * 4));
        let sign = if code & 8 == 0 { 1.0 } else { -1.0 };
        sign * LEVELS[code & 7] * scales[input / 16 * outputs + output].1 * OUTER_SCALE
    });
    let weights = floats(&noise.shape, weights);
    let stack = |dtype, size: usize, bytes| Tensor { dtype, shape: vec![experts, inputs / size, outputs], bytes };
    let scales = stack(Dtype::F8_E4M3, 16, scales.iter().map(|scale| scale.0).collect());
    let outer = floats(&[], [OUTER_SCALE].into_iter());
    ([("", stack(Dtype::U8, 2, codes)), ("_weight_scale", scales), ("_weight_scale_2", outer)], weights)
}

#[tokio::test]
async fn stacked_nvfp4_experts_answer_as_their_weights_do() {
    let logprobs = async |is_packed: bool, flags: &str| {
        let checkpoint = Checkpoint::of("llama4_text");
        checkpoint.write("hf_quant_config.json", json!({"quantization": {"quant_algo": "NVFP4"}}).to_string());
        checkpoint.edit_tensors(|tensors| {
            let stacks: Vec<_> = tensors.extract_if(.., |_, tensor| tensor.shape.len() == 3).collect();
            assert!(!stacks.is_empty());
            for (name, noise) in stacks {
                let (parts, weights) = drawn(&noise);
                match is_packed {
                    true => tensors.extend(parts.map(|(ending, part)| (format!("{name}{ending}"), part))),
                    false => tensors.extend([(name, weights)]),
                }
            }
        });
        super::forced_logprobs(&Server::start(&checkpoint, flags).await).await
    };
    let (packed, plain) = (logprobs(true, "--tp 2").await, logprobs(false, "").await);
    assert!(super::distance(&packed, &plain) < TOLERANCE, "{packed:?} and {plain:?}");
}
