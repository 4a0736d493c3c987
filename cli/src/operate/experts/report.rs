//! What `experts show` says of one placement. As JSON, its fields and their values are public.

use flotilla_cluster::placement::mean_imbalance;
use flotilla_coordinator::experts::{imbalance, rank_loads};
use serde::Serialize;

use super::subject::{Follower, Subject};
use crate::operate::table::{self, printable};

#[derive(Serialize)]
pub struct Report<'a> {
    id: &'a str,
    model: &'a str,
    experts: u32,
    redundant_experts: u32,
    ep: u32,
    slots: usize,
    pinned: bool,
    reason: &'a str,
    refused: Option<&'a str>,
    imbalance: Option<f64>,
    replicas: &'a [Follower],
    layers: Vec<Layer<'a>>,
}

#[derive(Serialize)]
struct Layer<'a> {
    layer: usize,
    ranks: &'a [Vec<u32>],
    imbalance: Option<f64>,
    rank_tokens: Vec<f64>,
    tokens: &'a [u64],
}

impl<'a> Report<'a> {
    pub fn new(Subject { model, layout, placement, counts, followers }: &'a Subject) -> Self {
        let layers = placement.layers.iter().zip(&counts.0).map(|(layer, tokens)| {
            let rank_tokens = rank_loads(layer, tokens);
            Layer { layer: layer.layer, ranks: &layer.ranks, imbalance: imbalance(&rank_tokens), rank_tokens, tokens }
        });
        let layers: Vec<_> = layers.collect();
        Self {
            id: &placement.id,
            model,
            experts: layout.experts,
            redundant_experts: layout.redundant,
            ep: layout.ep,
            slots: layout.slots(),
            pinned: placement.pinned,
            reason: &placement.reason,
            refused: placement.refused.as_deref(),
            imbalance: mean_imbalance(layers.iter().map(|layer| layer.imbalance)),
            replicas: followers,
            layers,
        }
    }

    pub fn text(&self) -> String {
        let Self { id, experts, redundant_experts, ep, slots, reason, .. } = self;
        let pinned = if self.pinned { "  pinned" } else { "" };
        let mut lines = vec![
            format!("{id}  {experts} experts + {redundant_experts} redundant  ep {ep}, {slots} slots each{pinned}"),
            format!("last changed: {reason}"),
        ];
        lines.extend(self.refused.map(|cause| format!("refused: {cause}")));
        lines.extend(self.replicas.iter().map(|Follower { id, state, moving_layers, .. }| match moving_layers {
            Some(layers @ 1..) => format!("{id}: {state}, layers left: {layers}"),
            _ => format!("{id}: {state}"),
        }));
        lines.push(self.imbalance.map_or("no tokens counted yet".to_owned(), |imbalance| {
            format!("the busiest rank has {imbalance:.2} times the mean load, on average over the layers")
        }));
        lines.push(String::new());
        lines.extend(table::with_heading(
            &["LAYER", "PEAK", "RANK", "LOAD", "EXPERTS"],
            self.layers.iter().flat_map(rows),
        ));
        lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
    }
}

fn rows<'a>(layer: &'a Layer<'_>) -> impl Iterator<Item = Vec<String>> + 'a {
    let ratio = |ratio: Option<f64>| ratio.map_or("-".to_owned(), |ratio| format!("{ratio:.2}"));
    let mean = layer.rank_tokens.iter().sum::<f64>() / layer.ranks.len() as f64;
    layer.ranks.iter().zip(&layer.rank_tokens).enumerate().map(move |(rank, (held, tokens))| {
        let [number, peak] =
            if rank == 0 { [layer.layer.to_string(), ratio(layer.imbalance)] } else { Default::default() };
        vec![number, peak, rank.to_string(), ratio((mean > 0.0).then(|| tokens / mean)), runs(held)]
    })
}

/// Such as `0-2 5 7 8`.
fn runs(experts: &[u32]) -> String {
    let run = |run: &[u32]| match run {
        [first, _, .., last] => format!("{first}-{last}"),
        _ => run.iter().map(u32::to_string).collect::<Vec<_>>().join(" "),
    };
    experts.chunk_by(|one, next| one + 1 == *next).map(run).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use flotilla_cluster::{ExpertLayout, ExpertPlacement, LayerExperts};
    use flotilla_coordinator::experts::Counts;

    use super::*;

    #[test]
    fn the_text_shows_each_ranks_experts_and_load() {
        let layer = |layer| LayerExperts { layer, ranks: vec![vec![0, 1, 2], vec![0, 3, 4]] };
        let subject = Subject {
            model: "m".into(),
            layout: ExpertLayout { layers: vec![1, 3], experts: 5, redundant: 1, ep: 2, attention_groups: 1 },
            placement: ExpertPlacement {
                id: "m/ep2+1".into(),
                pinned: true,
                reason: "an operator pinned it\x1b[2J".into(),
                refused: Some("layer 3 is missing".into()),
                layers: vec![layer(1), layer(3)],
            },
            counts: Counts(vec![vec![40, 30, 10, 15, 5], vec![0; 5]]),
            followers: vec![Follower {
                id: "replica-0".into(),
                state: "moving",
                moving_layers: Some(1),
                workers: vec![],
            }],
        };
        let expected = r"m/ep2+1  5 experts + 1 redundant  ep 2, 3 slots each  pinned
last changed: an operator pinned it\u{1b}[2J
refused: layer 3 is missing
replica-0: moving, layers left: 1
the busiest rank has 1.20 times the mean load, on average over the layers

LAYER  PEAK  RANK  LOAD  EXPERTS
1      1.20  0     1.20  0-2
             1     0.80  0 3 4
3      -     0     -     0-2
             1     -     0 3 4";
        assert_eq!(Report::new(&subject).text(), expected);
    }
}
