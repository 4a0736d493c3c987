use std::collections::VecDeque;

use proptest::prelude::*;
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::*;

fn text(seed: u32, tokens: u32) -> Vec<u32> {
    (0..tokens).map(|position| seed * 1_000_000 + position).collect()
}

fn prefixes(parts: &[&[u32]]) -> Prefixes {
    Prefixes::of(&parts.concat(), "", &[])
}

fn candidates(loads: &[usize]) -> Vec<Candidate> {
    let candidate = |(index, &load)| Candidate { replica: fingerprint(index), cache: fingerprint((index, 1)), load };
    loads.iter().enumerate().map(candidate).collect()
}

/// Sends 800 prompts, each a system prompt, one of the documents and a question, to four replicas that forget nothing.
/// Returns the share of repeated documents that were cached, and the busiest replica's multiple of its share.
fn simulate(seed: u64, documents: u32, routers: usize, concurrency: usize) -> (f64, f64) {
    const REQUESTS: u32 = 800;
    let mut random = StdRng::seed_from_u64(seed);
    let mut routers: Vec<_> = (0..routers).map(|_| Balancer::default()).collect();
    let (mut running, mut loads, mut taken) = (VecDeque::new(), [0; 4], [0_u32; 4]);
    let mut cached = std::collections::HashSet::new();
    for request in 0..REQUESTS {
        if running.len() == concurrency {
            loads[running.remove(random.random_range(0..concurrency)).unwrap()] -= 1;
        }
        let (document, router) = (random.random_range(0..documents), random.random_range(0..routers.len()));
        let prompt = prefixes(&[&text(0, 100), &text(100 * seed as u32 + document + 1, 2000), &[request; 20]]);
        let replica: usize = routers[router].choose(&prompt, &candidates(&loads)).unwrap();
        cached.insert((document, replica));
        running.push_back(replica);
        loads[replica] += 1;
        taken[replica] += 1;
    }
    let hits = f64::from(REQUESTS - cached.len() as u32) / f64::from(REQUESTS - documents);
    (hits, f64::from(*taken.iter().max().unwrap()) * 4.0 / f64::from(REQUESTS))
}

#[test]
fn shared_prefixes_stay_where_they_are_cached_and_no_replica_takes_too_many() {
    for (seed, (routers, concurrency)) in (0..).zip([(1, 1), (1, 16), (1, 200), (2, 1), (2, 16), (3, 64)]) {
        // Choosing at random would miss 48 times, which is 93.9%.
        let (hits, share) = simulate(seed, 16, routers, concurrency);
        assert!(hits > 0.95 && share < 1.4, "{routers} routers, {concurrency} at once: {hits} hits, {share} share");
    }
}

#[test]
fn one_hot_prefix_spreads() {
    for concurrency in [1, 4, 64] {
        let (_, share) = simulate(7, 1, 1, concurrency);
        assert!(share < 1.2, "{concurrency} at once: {share}");
    }
}

#[test]
fn a_prefix_that_turns_hot_soon_reaches_every_replica() {
    for replicas in [4, 8] {
        let (mut router, mut loads, mut taken) = (Balancer::default(), vec![0; replicas], vec![0; replicas]);
        for seed in 1..=100 * replicas as u32 {
            router.choose(&prefixes(&[&text(seed, 10)]), &candidates(&loads));
        }
        let mut running = VecDeque::new();
        for _ in 0..25 * replicas {
            if running.len() == 4 * replicas {
                loads[running.pop_front().unwrap()] -= 1;
            }
            let replica: usize = router.choose(&prefixes(&[&text(0, 1000)]), &candidates(&loads)).unwrap();
            running.push_back(replica);
            loads[replica] += 1;
            taken[replica] += 1;
        }
        assert!(taken.iter().all(|count| (13..=37).contains(count)), "{taken:?}");
    }
}

#[test]
fn a_conversation_returns_to_its_replica_through_any_router() {
    let idle = candidates(&[0; 8]);
    let mut homes = std::collections::HashSet::new();
    for seed in 0..40 {
        let (first, second) = (prefixes(&[&text(seed, 500)]), prefixes(&[&text(seed, 900)]));
        let mut router = Balancer::default();
        let home = router.choose(&first, &idle).unwrap();
        assert_eq!(Balancer::default().choose(&second, &idle), Some(home));
        let mut busier = idle.clone();
        busier[home].load = 3;
        assert_eq!(router.choose(&second, &busier), Some(home));
        busier[home].load = 30;
        assert_ne!(router.choose(&second, &busier), Some(home));
        homes.insert(home);
    }
    assert!(homes.len() > 5);
}

#[test]
fn there_is_no_affinity_for_another_salt_an_emptied_cache_or_a_few_tokens() {
    for (tokens, salt, cache, expected) in [(500, "", 0, 0), (500, "other", 0, 1), (500, "", 1, 1), (40, "", 0, 1)] {
        let mut router = Balancer::default();
        assert_eq!(router.choose(&prefixes(&[&text(1, tokens)]), &candidates(&[0, 2])), Some(0));
        let mut field = candidates(&[2, 0]);
        field[0].cache ^= cache;
        assert_eq!(router.choose(&Prefixes::of(&text(1, tokens), salt, &[]), &field), Some(expected));
    }
}

#[test]
fn a_faster_replica_may_take_more_than_its_share() {
    let (mut router, field) = (Balancer::default(), candidates(&[0, 2, 2]));
    assert!((0..500).all(|_| router.choose(&prefixes(&[&text(1, 500)]), &field) == Some(0)));
}

#[test]
fn memory_is_bounded_and_keeps_what_is_in_use() {
    let (mut memory, cache) = (Memory::new(1000), 1);
    let (hot, cold) = (prefixes(&[&text(0, 256)]), prefixes(&[&text(1, 256)]));
    memory.record(&hot, cache);
    memory.record(&cold, cache);
    for seed in 2..1000 {
        memory.record(&prefixes(&[&text(seed, 256)]), cache);
        assert!(memory.marks() <= 1000 && memory.matched(&hot, cache) == 256);
        if seed % 20 == 0 {
            memory.record(&hot, cache);
        }
    }
    assert_eq!(memory.matched(&cold, cache), 0);
    assert!(prefixes(&[&text(0, 1_000_000)]).0.len() < 100);
}

proptest! {
    #[test]
    fn some_candidate_is_chosen_and_never_one_far_above_the_mean(
        rounds in prop::collection::vec((prop::collection::vec(0..100_usize, 0..6), 0..3_u32, 0..300_u32), 1..40),
    ) {
        let mut router = Balancer::default();
        for (loads, seed, tokens) in rounds {
            let chosen = router.choose(&prefixes(&[&text(seed, tokens)]), &candidates(&loads));
            prop_assert_eq!(chosen.is_some(), !loads.is_empty());
            let most = IMBALANCE * mean(loads.iter().map(|&load| load as f64)) + SLACK;
            prop_assert!(chosen.is_none_or(|index| loads[index] as f64 <= most));
        }
    }
}

#[test]
fn a_prefix_matches_only_up_to_a_picture_that_differs() {
    let with = |hash: &[u8]| Prefixes::of(&[7; 128], "", &[(70, hash)]);
    let mut memory = super::prefix::Memory::new(100);
    memory.record(&with(b"cat"), 1);
    assert_eq!([b"cat", b"dog"].map(|hash| memory.matched(&with(hash), 1)), [128, 64]);
}
