use super::*;

const GIB: u64 = 1 << 30;

/// A Llama with 128,256 tokens and heads of 128.
pub fn llama(layers: usize, heads: usize) -> Architecture {
    let (hidden, intermediate) = (heads * 128, heads * 448);
    Architecture::from_config_json(&format!(
        r#"{{"model_type": "llama", "num_hidden_layers": {layers}, "num_attention_heads": {heads},
            "num_key_value_heads": 8, "hidden_size": {hidden}, "intermediate_size": {intermediate},
            "vocab_size": 128256, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "rope_theta": 500000}}"#
    ))
    .unwrap()
}

fn pinning(tp: Option<u32>, pp: Option<u32>, dp: Option<u32>) -> ModelOptions {
    ModelOptions { tp, pp, dp, ..ModelOptions::default() }
}

fn choose(model: &Architecture, options: ModelOptions, devices: Devices) -> Result<(u32, u32, u32), String> {
    let layout = Layout::choose(model, &options, &devices).map_err(|error| error.to_string())?;
    Ok((layout.tp, layout.pp(), layout.dp))
}

#[test]
fn a_replica_is_as_small_as_holds_the_model() {
    let (small, large, free) = (llama(32, 32), llama(80, 64), ModelOptions::default);
    assert_eq!(choose(&small, free(), Devices::Cpu), Ok((1, 1, 1)));
    assert_eq!(choose(&small, free(), Devices::AnyOf(vec![80 * GIB; 8])), Ok((1, 1, 8)));
    assert_eq!(choose(&small, free(), Devices::AnyOf(vec![16 * GIB; 5])), Ok((2, 1, 2)));
    assert_eq!(choose(&large, free(), Devices::AllOf(vec![48 * GIB; 8])), Ok((4, 1, 2)));
    assert_eq!(choose(&large, free(), Devices::AllOf(vec![64 * GIB; 3])), Ok((1, 3, 1)), "64 heads do not divide by 3");
    assert_eq!(choose(&small, free(), Devices::AnyOf(vec![18 * GIB])), Ok((1, 1, 1)), "a tight fit is still a fit");
}

#[test]
fn flags_pin_their_part_and_the_devices_settle_the_rest() {
    let (model, four) = (llama(32, 32), || vec![80 * GIB; 4]);
    assert_eq!(choose(&model, pinning(Some(2), Some(3), Some(2)), Devices::Cpu), Ok((2, 3, 2)));
    assert_eq!(choose(&model, pinning(None, Some(2), None), Devices::AllOf(four())), Ok((1, 2, 2)));
    assert_eq!(choose(&model, pinning(None, None, Some(1)), Devices::AllOf(four())), Ok((4, 1, 1)));
    assert_eq!(choose(&model, pinning(Some(2), None, Some(1)), Devices::AllOf(four())), Ok((2, 2, 1)));
    assert_eq!(choose(&model, pinning(None, None, Some(1)), Devices::AnyOf(four())), Ok((1, 1, 1)));
}

#[test]
fn an_impossible_layout_is_refused_with_those_that_work() {
    let (small, large) = (llama(32, 32), llama(80, 64));
    for (model, options, devices, phrases) in [
        (&small, pinning(Some(33), None, None), Devices::Cpu, ["--tp 33", "work"]),
        (&small, pinning(None, Some(33), None), Devices::Cpu, ["--pp 33", "1 to 32"]),
        (
            &small,
            pinning(Some(3), None, None),
            Devices::AllOf(vec![80 * GIB; 2]),
            ["--tp 3 cannot run on 2 GPU workers", "--tp 1 --pp 1 --dp 2; --tp 1 --pp 2 --dp 1; --tp 2 --pp 1 --dp 1"],
        ),
        (
            &large,
            pinning(None, None, Some(2)),
            Devices::AllOf(vec![80 * GIB; 2]),
            ["131.4 GiB of the 72.0 GiB", "works: --tp 1 --pp 2 --dp 1; --tp 2"],
        ),
        (&large, ModelOptions::default(), Devices::AnyOf(vec![24 * GIB]), ["does not fit", "add GPUs"]),
        (&small, ModelOptions { max_model_len: Some(8193), ..ModelOptions::default() }, Devices::Cpu, ["8193", "8192"]),
    ] {
        let error = choose(model, options, devices).unwrap_err();
        assert!(phrases.iter().all(|phrase| error.contains(phrase)), "{error}");
    }
}

#[test]
fn stages_cover_every_layer_and_the_ends_take_fewer() {
    let model = llama(32, 32);
    let stages = |pp| Split { tp: 1, pp }.stages(&model);
    assert_eq!(stages(2), [0..16, 16..32]);
    assert_eq!(stages(4), [0..7, 7..16, 16..25, 25..32]);
    for pp in 1..=32 {
        assert!(stages(pp).iter().all(|layers| !layers.is_empty()));
        assert!(stages(pp).into_iter().flatten().eq(0..32));
    }
}
