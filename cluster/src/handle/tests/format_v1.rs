//! A cluster outlives its builds. `format_v1.txt` is a store as version 1 wrote it: add lines, but never change one.

use serde_json::{Value, json};

use super::*;

/// Whether `whole` has all that `part` has. Later builds may add fields.
fn contains(whole: &Value, part: &Value) -> bool {
    match (whole, part) {
        (Value::Object(_), Value::Object(fields)) => fields.iter().all(|(name, value)| contains(&whole[name], value)),
        (Value::Array(all), Value::Array(items)) => {
            all.len() == items.len() && all.iter().zip(items).all(|(whole, part)| contains(whole, part))
        }
        _ => whole == part,
    }
}

#[tokio::test]
async fn records_of_format_v1_are_read_and_written_back_with_nothing_lost() {
    let cluster = Cluster::in_process();
    let samples = include_str!("format_v1.txt").lines().map(|line| line.split_once(' ').unwrap());
    for (path, value) in samples.clone() {
        put_raw(&cluster, path, value).await;
    }
    let view = until(&cluster, |view| view.link == Link::Live).await;
    assert_eq!(cluster.keys.prefix, "/flotilla/local/v1/");
    assert_eq!((view.incarnation, view.leader.as_deref()), (1_798_195_742_000, Some("c1")));
    let kinds = json!({
        "models": view.models,
        "model-status": view.model_status,
        "workers": view.workers,
        "set-aside": view.set_aside,
        "coordinators": view.coordinators,
        "assignments": view.assignments,
        "replicas": view.replicas,
        "expert-placements": view.expert_placements,
        "proven-placements": view.proven_placements,
        "cordons": view.cordons,
        "restarts": view.restarts,
    });
    for ((kind, name), sample) in samples.filter_map(|(path, value)| Some((path.split_once('/')?, value))) {
        let read = &kinds[kind][name];
        assert!(contains(read, &serde_json::from_str(sample).unwrap()), "{kind}/{name} is now {read}");
    }
}
