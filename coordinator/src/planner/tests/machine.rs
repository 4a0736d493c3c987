use flotilla_cluster::ModelOptions;
use flotilla_models::Architecture;

use super::{GIB, cases::pinning, llama};
use crate::planner::*;

fn choose(model: &Architecture, options: ModelOptions, devices: Devices) -> Result<(u32, u32, u32), String> {
    let layout = Demand::new(model, &options).and_then(|demand| for_machine(&demand, options.dp, &devices));
    layout.map(|MachineLayout { split, pp, dp, .. }| (split.tp, pp, dp)).map_err(|error| error.to_string())
}

#[test]
fn a_replica_is_as_small_as_holds_the_model() {
    let (small, large, free) = (llama(32, 32), llama(80, 64), ModelOptions::default);
    assert_eq!(choose(&small, free(), Devices::Cpu), Ok((1, 1, 1)));
    assert_eq!(choose(&small, free(), Devices::AnyOf(vec![80 * GIB; 8])), Ok((1, 1, 8)));
    assert_eq!(choose(&small, free(), Devices::AnyOf(vec![16 * GIB; 5])), Ok((2, 1, 2)));
    assert_eq!(choose(&large, free(), Devices::AllOf(vec![48 * GIB; 8])), Ok((4, 1, 2)));
    assert_eq!(choose(&large, free(), Devices::AllOf(vec![64 * GIB; 3])), Ok((1, 3, 1)), "64 heads do not divide by 3");
    assert_eq!(choose(&small, free(), Devices::AnyOf(vec![20 * GIB])), Ok((1, 1, 1)), "a tight fit is still a fit");
    assert_eq!(choose(&large, free(), Devices::AnyOf(vec![141 * GIB, 48 * GIB, 2 * GIB])), Ok((1, 2, 1)));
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
            ["GiB is missing", "works: --tp 1 --pp 2 --dp 1; --tp 2"],
        ),
        (&large, ModelOptions::default(), Devices::AnyOf(vec![24 * GIB]), ["does not fit", "add GPUs"]),
        (&small, ModelOptions { max_model_len: Some(8193), ..ModelOptions::default() }, Devices::Cpu, ["8193", "8192"]),
    ] {
        let error = choose(model, options, devices).unwrap_err();
        assert!(phrases.iter().all(|phrase| error.contains(phrase)), "{error}");
    }
}
