use std::time::Duration;

use flotilla_cluster::{Assignment, ExpertLayout, ExpertPlacement, LayerExperts, ModelSpec, ProvenPlacement, View};
use flotilla_proto::internal::{ExpertUse, LayerUse, command};
use proptest::{collection::vec, prelude::*};

use super::{
    keeper::{Correction, corrections},
    mover::OutOfTurn,
    placement::arrivals,
    *,
};

const ID: &str = "org/m/ep2+0";

fn layout(layers: usize, experts: u32, redundant: u32, ep: u32) -> ExpertLayout {
    ExpertLayout { layers: (1..=layers).collect(), experts, redundant, ep, attention_groups: 1 }
}

fn layer(layer: usize, ranks: &[&[u32]]) -> LayerExperts {
    LayerExperts { layer, ranks: ranks.iter().map(|held| held.to_vec()).collect() }
}

/// Stages of four workers: the first has layers 0 to 2.
fn assignment(layout: ExpertLayout) -> Assignment {
    let model = ModelSpec { name: "org/m".into(), ..ModelSpec::default() };
    let (stages, workers) = (vec![0..3, 3..layout.layers.len() + 1], vec![Default::default(); 8]);
    Assignment { id: "replica-0".into(), model, tp: 4, experts: Some(layout), stages, workers, ..Default::default() }
}

/// A layout, and two sets of counts in which a few experts are far hotter than the rest.
fn any_case() -> impl Strategy<Value = (ExpertLayout, [Counts; 2])> {
    (2..9_u32, 0..30_u32, prop_oneof![Just(0), 0..12_u32, 0..400_u32]).prop_flat_map(|(ep, more, redundant)| {
        let experts = ep + more;
        let tokens = prop_oneof![1 => Just(0), 8 => 0..1000_u64, 1 => 0..30_000_u64];
        let counts = || vec(vec(tokens.clone(), experts as usize), 4).prop_map(Counts);
        (Just(layout(4, experts, redundant.min(experts * (ep - 1)), ep)), [counts(), counts()])
    })
}

fn peak(layer: &LayerExperts, tokens: &[u64]) -> f64 {
    imbalance(&rank_loads(layer, tokens)).unwrap_or(1.0)
}

proptest! {
    #[test]
    fn every_placement_is_valid_and_a_layer_changes_only_for_a_gain((layout, shifts) in any_case()) {
        let mut current = initial(&layout);
        for counts in &shifts {
            prop_assert_eq!(check(&layout, &current), Ok(()));
            let Some(outcome) = rebalance(&layout, &current, counts, Eagerness::ASKED) else { continue };
            prop_assert_eq!(check(&layout, &outcome.layers), Ok(()));
            for ((old, new), tokens) in current.iter().zip(&outcome.layers).zip(&counts.0) {
                prop_assert_eq!(new.ranks.concat().len() as u32, layout.experts + layout.redundant);
                prop_assert!(old == new || peak(old, tokens) - peak(new, tokens) >= Eagerness::ASKED.layer_gain - 1e-9);
            }
            prop_assert!(outcome.moves > 0);
            current = outcome.layers;
        }
    }

    #[test]
    fn steady_traffic_brings_the_balancer_to_rest((layout, [counts, _]) in any_case()) {
        let (mut current, mut changes) = (initial(&layout), 0);
        while let Some(outcome) = rebalance(&layout, &current, &counts, Eagerness::AUTOMATIC) {
            prop_assert!(outcome.before - outcome.after > Eagerness::AUTOMATIC.mean_gain);
            (current, changes) = (outcome.layers, changes + 1);
            prop_assert!(changes <= 3);
        }
    }

    #[test]
    fn experts_of_like_size_are_evened_out_and_most_stay_where_they_are(
        (ep, tokens) in (2..9_u32).prop_flat_map(|ep| (Just(ep), vec(100..1000_u64, 16 * ep as usize))),
    ) {
        let (layout, counts) = (layout(1, tokens.len() as u32, 0, ep), Counts(vec![tokens]));
        let old = initial(&layout);
        let outcome = rebalance(&layout, &old, &counts, Eagerness::ASKED);
        prop_assert!(peak(&outcome.as_ref().map_or(&old, |it| &it.layers)[0], &counts.0[0]) < 1.02);
        prop_assert!(outcome.is_none_or(|outcome| outcome.moves as u32 <= layout.experts / 3));
    }

    #[test]
    fn a_replica_reaches_the_stored_placement_within_its_spare_slots((layout, [counts, _]) in any_case()) {
        let mut held = initial(&layout);
        let Some(wanted) = rebalance(&layout, &held, &counts, Eagerness::ASKED) else { return Ok(()) };
        let replica = assignment(layout.clone());
        let desk = Desk::new(&replica).unwrap();
        desk.want(&wanted.layers);
        let mut mover = Mover::new(&desk, &replica.stages, 3);
        while let Some(command::Kind::PrepareExperts(prepare)) = mover.begin() {
            let mut loading = vec![vec![0; layout.ep as usize]; 2];
            for sent in &prepare.layers {
                let ranks = sent.ranks.iter().map(|rank| rank.experts.clone()).collect();
                let (new, old) = (LayerExperts { layer: sent.layer as usize, ranks }, &mut held[sent.layer as usize - 1]);
                loading[new.layer / 3].iter_mut().zip(arrivals(old, &new)).for_each(|(sum, more)| *sum += more);
                *old = new;
            }
            prop_assert!(loading.concat().iter().all(|&experts| experts <= layout.slots()));
            for rank in [2, 2, 0] {
                prop_assert_eq!(mover.prepared(rank, prepare.number), Ok(None));
                prop_assert_eq!(mover.begin(), None);
            }
            prop_assert!(matches!(mover.prepared(1, prepare.number), Ok(Some(command::Kind::SwitchExperts(_)))));
        }
        prop_assert_eq!((held, desk.pulse(false).moving_layers), (wanted.layers, 0));
    }
}

#[test]
fn spare_copies_follow_the_hot_expert() {
    let layout = layout(1, 8, 3, 4);
    let mut current = initial(&layout);
    for hot in [6, 1] {
        let counts = Counts(vec![(0..8).map(|expert| if expert == hot { 9000 } else { 500 }).collect()]);
        current = rebalance(&layout, &current, &counts, Eagerness::AUTOMATIC).unwrap().layers;
        assert!(current[0].ranks.iter().all(|held| held.contains(&hot)), "{current:?}");
    }
}

#[test]
fn few_tokens_or_a_small_gain_move_nothing_unless_an_operator_asks() {
    let layout = layout(1, 4, 0, 2);
    let moves = |tokens: [u64; 4], eagerness| {
        rebalance(&layout, &initial(&layout), &Counts(vec![tokens.to_vec()]), eagerness).map(|it| it.moves)
    };
    assert_eq!(moves([900, 900, 100, 100], Eagerness::AUTOMATIC), Some(2));
    for tokens in [[9, 9, 1, 1], [1025, 1025, 975, 975]] {
        assert_eq!((moves(tokens, Eagerness::AUTOMATIC), moves(tokens, Eagerness::ASKED)), (None, Some(2)));
    }
    assert_eq!(moves([0; 4], Eagerness::ASKED), None);
}

#[test]
fn an_invalid_placement_is_refused_with_the_reason() {
    let (layout, sound) = (layout(2, 4, 1, 2), layer(1, &[&[0, 1], &[2, 3]]));
    for (second, reason) in [
        (vec![], "layer 2 is missing"),
        (vec![layer(0, &[])], "layer 0 has no experts"),
        (vec![sound.clone()], "layer 1 is given twice"),
        (vec![layer(2, &[&[0, 1, 2, 3]])], "lists 1 ranks, and the model runs with 2"),
        (vec![layer(2, &[&[0, 1], &[2, 4]])], "names expert 4, and a layer has experts 0 to 3"),
        (vec![layer(2, &[&[0, 1], &[2, 3, 2]])], "gives rank 1 expert 2 twice"),
        (vec![layer(2, &[&[0, 1, 2, 3], &[]])], "gives rank 0 4 experts, and it has room for 3"),
        (vec![layer(2, &[&[0, 1], &[1, 3]])], "gives expert 2 to no rank"),
    ] {
        let error = check(&layout, &[vec![sound.clone()], second].concat()).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
    assert_eq!(check(&layout, &[sound, layer(2, &[&[3], &[2, 0, 1]])]), Ok(()));
}

#[test]
fn a_rank_that_answers_wrongly_or_never_is_named() {
    let replica = assignment(layout(4, 2, 0, 2));
    let desk = Desk::new(&replica).unwrap();
    let mut mover = Mover::new(&desk, &replica.stages, 2);
    assert_eq!((mover.begin(), mover.prepared(0, 0)), (None, Err(OutOfTurn)));
    desk.want(&[1, 2, 3, 4].map(|number| layer(number, &[&[1], &[0]])));
    mover.begin().unwrap();
    assert_eq!((mover.prepared(0, 2), mover.prepared(0, 1)), (Err(OutOfTurn), Ok(None)));
    let (second, deadline) = (Duration::from_secs(1), Duration::from_millis(1500));
    assert!(mover.overdue(second, deadline).is_empty());
    assert_eq!(mover.overdue(second, deadline), [1]);
}

#[test]
fn each_token_and_each_expert_that_ran_counts_once_and_old_tokens_fade() {
    let desk = Desk::new(&assignment(layout(4, 4, 0, 2))).unwrap();
    let report =
        |tokens: &[u64]| ExpertUse { layers: vec![LayerUse { layer: 3, tokens: tokens.into(), steps: 5, used: 7 }] };
    desk.count(4, &report(&[1, 2, 3, 4]));
    (5..8).for_each(|rank| desk.count(rank, &report(&[])));
    let passes = desk.books().passes;
    assert_eq!((passes, desk.books().used), (5, 14), "two expert ranks, each of two slices");
    assert_eq!(desk.pulse(false).layers[2].rank_tokens, [3.0, 7.0]);

    (0..20).for_each(|_| desk.count(4, &report(&[200_000, 0, 0, 0])));
    (0..20).for_each(|_| desk.count(4, &report(&[0, 0, 0, 200_000])));
    let recent = &desk.pulse(true).layers[2].tokens;
    assert!(recent[0] * 1000 < recent[3], "{recent:?}");
    assert_eq!(desk.books().totals.0[2], [4_000_001, 2, 3, 4_000_004]);
}

/// Makes the leader's corrections, and returns the stored placement.
fn settle(view: &mut View) -> Option<ExpertPlacement> {
    for correction in corrections(view) {
        match correction {
            Correction::Remove(id) => _ = (view.expert_placements.remove(&id), view.proven_placements.remove(&id)),
            Correction::Prove(new) | Correction::Replace(new) => {
                view.expert_placements.insert(new.id.clone(), new.clone());
                view.proven_placements.insert(new.id.clone(), ProvenPlacement(new));
            }
        }
    }
    assert_eq!(corrections(view), []);
    view.expert_placements.get(ID).cloned()
}

#[test]
fn the_leader_keeps_a_valid_placement_for_as_long_as_it_suits_the_model() {
    let (mut view, replica) = (View::default(), assignment(layout(4, 4, 0, 2)));
    view.models.insert("org/m".into(), replica.model.clone());
    view.assignments.insert("old".into(), replica.clone());
    assert_eq!(settle(&mut view).unwrap().layers, initial(&layout(4, 4, 0, 2)));

    let layers = [1, 2, 3, 4].map(|number| layer(number, &[&[0, 3], &[2, 1]])).to_vec();
    let pinned = ExpertPlacement { id: ID.into(), pinned: true, layers, ..ExpertPlacement::default() };
    view.expert_placements.insert(ID.into(), pinned.clone());
    assert_eq!(settle(&mut view).unwrap(), pinned);

    view.expert_placements.get_mut(ID).unwrap().layers.pop();
    assert_eq!(in_force(&view, ID, &layout(4, 4, 0, 2)), Some(&pinned), "even with no leader");
    let restored = ExpertPlacement { refused: Some("layer 4 is missing".into()), ..pinned };
    assert_eq!(settle(&mut view).unwrap(), restored);

    view.assignments.clear();
    assert_eq!(settle(&mut view).unwrap(), restored, "it waits for the next replica");
    view.assignments.insert("old".into(), replica);
    view.assignments.insert("new".into(), Assignment { revision: 9, ..assignment(layout(4, 6, 0, 2)) });
    assert_eq!(settle(&mut view).unwrap(), restored, "the rollout may yet fail");
    view.assignments.remove("old");
    let renewed = settle(&mut view).unwrap();
    assert_eq!((renewed.pinned, renewed.refused, renewed.layers), (false, None, initial(&layout(4, 6, 0, 2))));

    (view.models, view.assignments) = Default::default();
    assert_eq!((settle(&mut view), view.proven_placements.len()), (None, 0));
}

#[test]
fn at_deepseek_v3s_size_the_load_evens_out_and_the_record_is_small() {
    let layout = layout(58, 256, 32, 32);
    let skewed =
        |layer: u64| (0..256_u64).map(|expert| 300 + 200_000 / (20 + (expert * 37 + layer * 11) % 256)).collect();
    let outcome = rebalance(&layout, &initial(&layout), &Counts((0..58).map(skewed).collect()), Eagerness::AUTOMATIC);
    let Rebalanced { layers, before, after, .. } = outcome.unwrap();
    assert!(before > 1.3 && after < 1.02, "from {before} to {after}");
    let bytes = serde_json::to_vec(&ExpertPlacement { layers, ..ExpertPlacement::default() }).unwrap().len();
    assert!(bytes < 70_000, "{bytes} bytes");
}
