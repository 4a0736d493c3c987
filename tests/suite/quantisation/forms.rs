//! The other forms in which quantisers save the same weights, and those that are refused.

use std::collections::BTreeMap;

use flotilla_tests::{Checkpoint, Server, TOLERANCE, Tensor, assert_names, serve};
use safetensors::Dtype;
use serde_json::json;

use super::{assert_recorded, distance, forced_logprobs};

const CONFIG: &str = "config.json";
const SETTINGS: &str = "quantization_config";

type Tensors = BTreeMap<String, Tensor>;

fn modules_with(tensors: &Tensors, part: &str) -> Vec<String> {
    let modules: Vec<_> = tensors.keys().filter_map(|name| name.strip_suffix(part)).map(str::to_owned).collect();
    assert!(!modules.is_empty(), "no tensor ends in {part}");
    modules
}

fn words(values: impl Iterator<Item = u32>) -> Tensor {
    let bytes: Vec<u8> = values.flat_map(u32::to_le_bytes).collect();
    Tensor { dtype: Dtype::I32, shape: vec![bytes.len() / 4], bytes }
}

/// Each matrix of `fp8_block`'s four experts is one block.
#[tokio::test]
async fn fp8_experts_may_be_fused_in_either_axis_order() {
    const PREFIX: &str = "model.layers.1.mlp.experts";
    for arrange in [Tensor::clone, Tensor::transposed] {
        let checkpoint = Checkpoint::of("fp8_block");
        checkpoint.edit_tensors(|tensors| {
            for (fused, parts) in [("gate_up_proj", &["gate_proj", "up_proj"][..]), ("down_proj", &["down_proj"])] {
                for (ending, side) in [("", 128), ("_scale_inv", 1)] {
                    let names = (0..4).flat_map(|expert| parts.iter().map(move |part| format!("{expert}.{part}")));
                    let taken = names.map(|name| tensors.remove(&format!("{PREFIX}.{name}.weight{ending}")).unwrap());
                    let tensor = Tensor::stacked(&taken.collect::<Vec<_>>(), &[4, side * parts.len(), side]);
                    tensors.insert(format!("{PREFIX}.{fused}{ending}"), arrange(&tensor));
                }
            }
        });
        assert_recorded(&Server::start(&checkpoint, "--tp 2").await, "fp8_block").await;
    }
}

#[tokio::test]
async fn autogptq_keeps_its_settings_apart_and_adds_empty_biases() {
    let checkpoint = Checkpoint::of("gptq");
    let mut settings = checkpoint.take(CONFIG, SETTINGS);
    settings.as_object_mut().unwrap().retain(|key, _| !["quant_method", "checkpoint_format"].contains(&key.as_str()));
    checkpoint.write("quantize_config.json", settings.to_string());
    checkpoint.edit_tensors(|tensors| {
        for module in modules_with(tensors, ".scales") {
            let outputs = tensors[&format!("{module}.scales")].shape[1];
            let bias = Tensor { dtype: Dtype::F16, shape: vec![outputs], bytes: vec![0; 2 * outputs] };
            tensors.insert(format!("{module}.bias"), bias);
        }
    });
    assert_recorded(&Server::start(&checkpoint, "").await, "gptq").await;

    checkpoint.edit_tensors(|tensors| tensors.get_mut("lm_head.bias").unwrap().bytes[1] = 0x3C);
    assert_names(&Server::refusal(&mut serve(checkpoint.path(), "")).await, &["lm_head.bias"]);
}

#[tokio::test]
async fn compressed_tensors_may_give_each_column_its_group() {
    let checkpoint = Checkpoint::of("compressed_int4");
    checkpoint.edit_tensors(|tensors| {
        // A down projection has two groups, which change places.
        for module in modules_with(tensors, "down_proj.weight_scale") {
            let scales = tensors.get_mut(&format!("{module}down_proj.weight_scale")).unwrap();
            scales.bytes.chunks_mut(4).for_each(|row| row.rotate_left(2));
            tensors.insert(format!("{module}down_proj.weight_g_idx"), words((0..256).map(|column| 1 - column / 128)));
        }
    });
    assert_recorded(&Server::start(&checkpoint, "--tp 2").await, "compressed_int4").await;
}

#[tokio::test]
async fn compressed_tensors_has_other_names_for_nvfp4_and_inverts_its_scale() {
    let checkpoint = Checkpoint::of("nvfp4");
    checkpoint.remove("hf_quant_config.json");
    let weights = json!({"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16});
    let settings = json!({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}, "ignore": ["lm_head"]});
    checkpoint.set(CONFIG, json!({SETTINGS: settings}));
    checkpoint.edit_tensors(|tensors| {
        for module in modules_with(tensors, "weight_scale_2") {
            let [codes, mut scale] =
                ["weight", "weight_scale_2"].map(|part| tensors.remove(&format!("{module}{part}")).unwrap());
            scale.bytes = f32::from_le_bytes(scale.bytes[..].try_into().unwrap()).recip().to_le_bytes().into();
            tensors
                .extend([(format!("{module}weight_packed"), codes), (format!("{module}weight_global_scale"), scale)]);
        }
    });
    assert_recorded(&Server::start(&checkpoint, "").await, "nvfp4").await;
}

#[tokio::test]
async fn modelopt_keeps_four_axes_for_the_scales_of_blocks() {
    let checkpoint = Checkpoint::of("fp8_block");
    checkpoint.set(CONFIG, json!({SETTINGS: {"quant_method": "modelopt", "quant_algo": "fp8_pb_wo"}}));
    checkpoint.edit_tensors(|tensors| {
        for module in modules_with(tensors, "weight_scale_inv") {
            let scales = tensors.remove(&format!("{module}weight_scale_inv")).unwrap();
            let shape = vec![scales.shape[0], 1, scales.shape[1], 1];
            tensors.insert(format!("{module}weight_scale"), Tensor { shape, ..scales });
        }
    });
    assert_recorded(&Server::start(&checkpoint, "").await, "fp8_block").await;
}

#[tokio::test]
async fn a_tied_heads_packed_copy_and_the_caches_offsets_are_skipped() {
    let checkpoint = Checkpoint::of("awq");
    assert_eq!(checkpoint.json(CONFIG)["tie_word_embeddings"], true);
    checkpoint.edit_tensors(|tensors| {
        let (head, attention) = (["qweight", "qzeros", "scales"], ["k_proj.k_bias", "v_zero_point"]);
        tensors.extend(head.map(|part| (format!("lm_head.{part}"), words(1..9))));
        tensors.extend(attention.map(|part| (format!("model.layers.0.self_attn.{part}"), words(1..9))));
    });
    assert_recorded(&Server::start(&checkpoint, "").await, "awq").await;
}

#[tokio::test]
async fn dummy_weights_are_rounded_alike_under_every_layout() {
    let checkpoint = Checkpoint::of("rounded_int4");
    checkpoint.remove("model.safetensors");
    let logprobs = async |flags: &str| {
        forced_logprobs(&Server::start(&checkpoint, &format!("--load-format dummy {flags}")).await).await
    };
    let (plain, rounded) = (logprobs("").await, logprobs("--quantization int4").await);
    assert!((10.0 * TOLERANCE..0.5).contains(&distance(&plain, &rounded)), "{plain:?} and {rounded:?}");
    assert!(distance(&rounded, &logprobs("--quantization int4 --tp 2").await) < TOLERANCE);
}

#[tokio::test]
async fn what_cannot_be_unpacked_is_refused_by_name() {
    const DOWN: &str = "model.layers.1.mlp.down_proj";
    let refusal = async |fixture: &str, flags: &str, damage: &dyn Fn(&Checkpoint)| {
        let checkpoint = Checkpoint::of(fixture);
        damage(&checkpoint);
        Server::refusal(&mut serve(checkpoint.path(), flags)).await
    };
    let edit = |part: &'static str, edit: fn(Tensor) -> Option<Tensor>| {
        move |checkpoint: &Checkpoint| {
            checkpoint.edit_tensors(|tensors| {
                let (name, tensor) = tensors.remove_entry(&format!("{DOWN}.{part}")).unwrap();
                tensors.extend(edit(tensor).map(|tensor| (name, tensor)));
            });
        }
    };
    let unknown = |it: &Checkpoint| it.set(CONFIG, json!({SETTINGS: {"quant_method": "hqq"}}));
    assert_names(&refusal("awq", "", &unknown).await, &["hqq", "gptq"]);
    assert_names(&refusal("awq", "", &|it| drop(it.take(CONFIG, SETTINGS))).await, &["qweight", SETTINGS]);
    assert_names(&refusal("awq", "--quantization fp8", &|_| ()).await, &["--quantization fp8", "AWQ"]);
    assert_names(&refusal("awq", "--quantization awq", &|_| ()).await, &["fp8 or int4", "without this flag"]);
    assert_names(&refusal("fp8_tensor", "", &edit("weight_scale", |_| None)).await, &[DOWN, "weight_scale", "missing"]);
    let other_fp8 = edit("weight", |tensor| Some(Tensor { dtype: Dtype::F8_E5M2, ..tensor }));
    assert_names(&refusal("fp8_tensor", "", &other_fp8).await, &[DOWN, "E5M2"]);
    let reshaped = edit("qweight", |tensor| Some(Tensor { shape: vec![16, 256], ..tensor }));
    assert_names(&refusal("gptq", "", &reshaped).await, &[DOWN, "qweight", "[16, 256]"]);
    for (fixture, part, key) in [("gptq", "g_idx", "desc_act"), ("compressed_int4", "weight_zero_point", "symmetric")] {
        let drop_all = |it: &Checkpoint| it.edit_tensors(|tensors| tensors.retain(|name, _| !name.ends_with(part)));
        assert_names(&refusal(fixture, "", &drop_all).await, &[part, key]);
    }
    let not_numbers = edit("scales", |tensor| Some(Tensor { bytes: vec![0xFF; tensor.bytes.len()], ..tensor }));
    assert_names(&refusal("awq", "", &not_numbers).await, &[DOWN, "not a number"]);
    let signed = edit("weight", |tensor| Some(Tensor { dtype: Dtype::I8, ..tensor }));
    assert_names(&refusal("fp8_tensor", "", &signed).await, &[DOWN, "I8", "FP8"]);
    let no_offset = edit("weight.quant_state.bitsandbytes__nf4", |tensor| {
        let bytes = String::from_utf8(tensor.bytes).unwrap().replace("nested_offset", "nested_others").into();
        Some(Tensor { bytes, ..tensor })
    });
    assert_names(&refusal("nf4", "", &no_offset).await, &[DOWN, "nested_offset"]);
    let turned = |checkpoint: &Checkpoint| {
        let name = "model.layers.0.mlp.down_proj.weight_scale";
        checkpoint.edit_tensors(|tensors| tensors.get_mut(name).unwrap().shape.reverse());
    };
    assert_names(&refusal("nvfp4", "", &turned).await, &["down_proj.weight_scale", "[8, 64]"]);
    assert_names(&refusal("gptq", "", &edit("g_idx", |_| Some(words(0..256)))).await, &[DOWN, "g_idx"]);
}
