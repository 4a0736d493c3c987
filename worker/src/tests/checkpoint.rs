//! A tiny checkpoint with awkward sizes, every bias, all three types and two files.

use std::collections::BTreeMap;
use std::fs;

use flotilla_kernels::noise;
use flotilla_models::{Architecture, Tensor};
use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

pub const LAYERS: u32 = 3;
pub const VOCABULARY: u32 = 101;

pub fn tiny(tied: bool) -> TempDir {
    altered(tied, |_| {})
}

pub fn altered(tied: bool, alter: impl FnOnce(&mut Vec<(Tensor, Dtype)>)) -> TempDir {
    saved(json!({"model_type": "llama", "attention_bias": true, "mlp_bias": true, "tie_word_embeddings": tied}), alter)
}

/// `family` holds what it adds to the common sizes.
pub fn saved(mut family: Value, alter: impl FnOnce(&mut Vec<(Tensor, Dtype)>)) -> TempDir {
    let mut config = json!({
        "hidden_size": 24, "intermediate_size": 50, "num_hidden_layers": LAYERS, "num_attention_heads": 6,
        "num_key_value_heads": 2, "head_dim": 8, "vocab_size": VOCABULARY, "max_position_embeddings": 128,
    });
    config.as_object_mut().unwrap().append(family.as_object_mut().unwrap());
    let architecture = Architecture::from_config_json(&config.to_string()).unwrap();
    let dtypes = [Dtype::BF16, Dtype::F16, Dtype::F32].into_iter().cycle();
    let mut tensors: Vec<_> = architecture.tensors().into_iter().zip(dtypes).collect();
    alter(&mut tensors);

    let folder = TempDir::new().unwrap();
    let mut weight_map = BTreeMap::new();
    for (index, tensors) in tensors.chunks(tensors.len().div_ceil(2)).enumerate() {
        let file = format!("model-{index}.safetensors");
        let contents: Vec<_> =
            (100 * index as u64..).zip(tensors).map(|(seed, (tensor, dtype))| bytes(seed, tensor, *dtype)).collect();
        let views = tensors.iter().zip(&contents).map(|((tensor, dtype), bytes)| {
            weight_map.insert(tensor.name.clone(), file.clone());
            (&tensor.name, TensorView::new(*dtype, tensor.shape.clone(), bytes).unwrap())
        });
        safetensors::serialize_to_file(views, None, &folder.path().join(&file)).unwrap();
    }
    fs::write(folder.path().join("model.safetensors.index.json"), json!({"weight_map": weight_map}).to_string())
        .unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

fn bytes(seed: u64, tensor: &Tensor, dtype: Dtype) -> Vec<u8> {
    let mean = if tensor.name.ends_with("norm.weight") { 1.0 } else { 0.0 };
    let values =
        (0..tensor.shape.iter().product::<usize>() as u64).map(|index| mean + 0.3 * noise::normal(seed, index));
    match dtype {
        Dtype::BF16 => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
        Dtype::F16 => values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
        _ => values.flat_map(f32::to_le_bytes).collect(),
    }
}
