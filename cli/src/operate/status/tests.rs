use flotilla_cluster::{
    Assignment, CoordinatorRecord, Cordon, Epoch, ModelSpec, ModelState, ModelStatus, ReplicaRecord, ReplicaState,
    View, WorkerRecord,
};
use flotilla_proto::internal::{Accepts, Heartbeat, Phase, Pulse, ReplicaPulse};
use serde_json::json;

use super::{Report, drawing};

const EPOCH: Epoch = Epoch { revision: 40, attempt: 1 };

/// One replica of tp 2 × pp 2, a cordoned spare, and a second model that does not fit.
fn sample() -> (View, Pulse) {
    let worker = |index: usize| WorkerRecord {
        id: format!("w{index}"),
        address: format!("node{}:700{}", index / 2, index % 2),
        host: format!("node{}", index / 2),
        device: format!("cuda:{}", index % 2),
        memory_bytes: 80 << 30,
        ..WorkerRecord::default()
    };
    let coordinator = CoordinatorRecord { id: "c1".into(), address: "node0:7100".into(), ..Default::default() };
    let model = |name: &str| ModelSpec { name: name.into(), source: format!("org/{name}"), ..ModelSpec::default() };
    let small = ModelSpec { commit: Some("0123456789abcdef".into()), max_replicas: Some(2), ..model("small") };
    let assignment = Assignment {
        id: "replica-1".into(),
        revision: EPOCH.revision,
        coordinator: coordinator.clone(),
        model: small.clone(),
        tp: 2,
        stages: vec![0..24, 24..32],
        workers: (0..4).map(worker).collect(),
        ..Assignment::default()
    };
    let (state, reason) = (ReplicaState::Serving, "worker w9 was lost".into());
    let record = ReplicaRecord { id: "replica-1".into(), state, epoch: EPOCH, reason, ..ReplicaRecord::default() };
    let (error, missing_bytes) = (Some("it does not fit\x1b[2J".into()), Some(3 << 29));

    let mut view = View::default();
    view.leader = Some("c1".into());
    view.coordinators.insert("c1".into(), coordinator);
    view.workers.extend((0..5).map(worker).map(|worker| (worker.id.clone(), worker)));
    view.cordons.insert("w4".into(), Cordon { id: "w4".into() });
    view.models.extend([("small".into(), small), ("large".into(), model("large"))]);
    view.model_status.insert("small".into(), ModelStatus { state: ModelState::Serving, ..ModelStatus::default() });
    view.model_status.insert("large".into(), ModelStatus { error, missing_bytes, ..ModelStatus::default() });
    view.assignments.insert("replica-1".into(), assignment);
    view.replicas.insert("replica-1".into(), record);
    let pulse = ReplicaPulse {
        id: "replica-1".into(),
        epoch: Some(EPOCH.into()),
        accepts: Accepts::All.into(),
        sequences: 3,
        ranks: vec![Heartbeat { last_finished_step: 812, phase: Phase::Serving.into(), ..Heartbeat::default() }; 4],
        ..ReplicaPulse::default()
    };
    (view, Pulse { replicas: vec![pulse], ..Pulse::default() })
}

#[test]
fn the_drawing_shows_who_holds_which_layers_and_keeps_text_harmless() {
    let (view, pulse) = sample();
    let expected = r"Cluster prod: 2 models, 5 workers, led by c1

large  pending  0 replicas serving (wants 1 or more)  pool default
│  org/large
│  missing: 1.5 GiB
│  it does not fit\u{1b}[2J
└─ no replicas

small  serving  1 replica serving (wants 1 to 2)  pool default
│  org/small@0123456789
└─ replica-1  serving  tp 2 × pp 2  epoch 40.1  on c1  3 sequences
     ████████████····  layers 0-23   ┬ w0  node0 cuda:0  serving  step 812
                                     └ w1  node0 cuda:1  serving  step 812
     ············████  layers 24-31  ┬ w2  node1 cuda:0  serving  step 812
                                     └ w3  node1 cuda:1  serving  step 812
     last formed: worker w9 was lost

WORKER  HOST   DEVICE  MEMORY    POOL     ADDRESS     STATE     REPLICA
w0      node0  cuda:0  80.0 GiB  default  node0:7000  assigned  replica-1
w1      node0  cuda:1  80.0 GiB  default  node0:7001  assigned  replica-1
w2      node1  cuda:0  80.0 GiB  default  node1:7000  assigned  replica-1
w3      node1  cuda:1  80.0 GiB  default  node1:7001  assigned  replica-1
w4      node2  cuda:0  80.0 GiB  default  node2:7000  cordoned  -

COORDINATOR  ADDRESS     ROLE    REPLICAS
c1           node0:7100  leader  1";
    let drawn = drawing::cluster(&Report::new("prod", &view, &[pulse]));
    assert!(drawn == expected, "{drawn}");
}

#[test]
fn the_json_has_the_promised_fields() {
    let (view, pulse) = sample();
    let report = serde_json::to_value(Report::new("prod", &view, &[pulse])).unwrap();
    let replica = &report["replicas"][0];
    let promised = ["model", "state", "epoch", "tp", "pp", "workers"].map(|field| replica[field].clone());
    assert_eq!(
        json!(promised),
        json!(["small", "serving", {"revision": 40, "attempt": 1}, 2, 2, ["w0", "w1", "w2", "w3"]])
    );
    let rank = json!({
        "worker": "w3", "stage": 1, "rank": 1, "layers": [24, 32], "phase": "serving", "last_step": 812,
        "done_bytes": null, "total_bytes": null
    });
    assert_eq!(replica["ranks"][3], rank);
    assert_eq!(
        (&report["workers"][4]["cordoned"], &report["models"][0]["missing_bytes"]),
        (&json!(true), &json!(3 << 29))
    );
}

#[test]
fn a_replica_that_cannot_answer_is_never_shown_as_serving() {
    let states = |view: &View, pulses: &[Pulse]| {
        let report = Report::new("prod", view, pulses);
        (report.replicas[0].state, report.models[1].state)
    };
    let (mut view, mut pulse) = sample();
    pulse.replicas[0].accepts = Accepts::Nothing.into();
    pulse.replicas[0].ranks[0] =
        Heartbeat { phase: Phase::Downloading.into(), done_bytes: 1 << 30, total_bytes: 4 << 30, ..Default::default() };
    view.workers.remove("w3");
    let pulses = [pulse];
    assert_eq!(states(&view, &pulses), ("forming", "pending"));
    let drawn = drawing::cluster(&Report::new("prod", &view, &pulses));
    assert!(drawn.contains("downloading  25% of 4.0 GiB") && drawn.contains("  lost  "), "{drawn}");

    view.assignments.get_mut("replica-1").unwrap().revision += 1;
    assert_eq!(states(&view, &[]), ("forming", "pending"));
    view.coordinators.clear();
    assert_eq!(states(&view, &[]), ("orphaned", "pending"));
}
