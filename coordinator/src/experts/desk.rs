//! A replica's experts as its coordinator knows them: where they are, where they should be, and how they are used.

use std::sync::{Arc, Mutex, MutexGuard};

use flotilla_cluster::{
    Assignment, ExpertLayout, ExpertPlacement, LayerExperts, ProvenPlacement, Split, View, store::Revision,
};
use flotilla_proto::internal::{ExpertPulse, ExpertUse, LayerPulse};

use super::{
    balancer::initial,
    counts::{Counts, rank_loads},
    in_force,
    placement::sorted,
};
use crate::lock;

/// A layer's recent counts are halved when its average expert has this many, so that they follow the traffic.
const REMEMBERED_TOKENS_PER_EXPERT: u64 = 1 << 16;

pub struct Desk {
    pub layout: ExpertLayout,
    split: Split,
    placement_id: Option<String>,
    books: Mutex<Books>,
}

pub(super) struct Books {
    wanted: Arc<Vec<LayerExperts>>,
    /// Of the records that `wanted` was read from.
    revisions: [Option<Revision>; 2],
    pub held: Vec<LayerExperts>,
    pub recent: Counts,
    /// Since the replica was assigned: by expert, and by the rank that held it at the time.
    pub totals: Counts,
    pub rank_totals: Vec<Vec<f64>>,
    /// Passes through a layer with experts, and the distinct experts that ran in them.
    pub passes: u64,
    pub used: u64,
    pub switched_layers: u64,
}

impl Books {
    /// What each layer holds and what it should, where they differ.
    pub fn moves(&self) -> impl Iterator<Item = (&LayerExperts, &LayerExperts)> {
        self.held.iter().zip(&*self.wanted).filter(|(old, new)| old != new)
    }
}

impl Desk {
    pub fn new(assignment: &Assignment) -> Option<Self> {
        let layout = assignment.experts.clone()?;
        let held = initial(&layout);
        let books = Books {
            wanted: Arc::new(held.clone()),
            revisions: [None; 2],
            held,
            recent: Counts::none(&layout),
            totals: Counts::none(&layout),
            rank_totals: vec![vec![0.0; layout.ep as usize]; layout.layers.len()],
            passes: 0,
            used: 0,
            switched_layers: 0,
        };
        let (split, placement_id) = (assignment.split(), assignment.placement_id());
        Some(Self { layout, split, placement_id, books: Mutex::new(books) })
    }

    /// With no valid placement in the store, the one that was last wanted still is.
    pub fn follow(&self, view: &View) {
        let Some(id) = &self.placement_id else { return };
        let revisions = [view.revision_of::<ExpertPlacement>(id), view.revision_of::<ProvenPlacement>(id)];
        let mut books = self.books();
        if std::mem::replace(&mut books.revisions, revisions) != revisions
            && let Some(placement) = in_force(view, id, &self.layout)
        {
            books.wanted = Arc::new(sorted(&placement.layers));
        }
    }

    #[cfg(test)]
    pub fn want(&self, layers: &[LayerExperts]) {
        self.books().wanted = Arc::new(layers.to_vec());
    }

    /// The placement that a new epoch loads straight into.
    pub fn begin_epoch(&self) -> Arc<Vec<LayerExperts>> {
        let mut books = self.books();
        books.held = books.wanted.to_vec();
        books.wanted.clone()
    }

    pub(super) fn switched(&self, layers: Vec<LayerExperts>) {
        let mut books = self.books();
        for layer in layers {
            if let Ok(index) = self.layout.layers.binary_search(&layer.layer) {
                books.held[index] = layer;
                books.switched_layers += 1;
            }
        }
    }

    /// `rank` is a position in the replica.
    pub fn count(&self, rank: usize, report: &ExpertUse) {
        let (books, place) = (&mut *self.books(), rank % self.split.width());
        for layer in &report.layers {
            let Ok(index) = self.layout.layers.binary_search(&(layer.layer as usize)) else { continue };
            books.passes = books.passes.saturating_add(if place == 0 { layer.steps } else { 0 });
            books.used =
                books.used.saturating_add(if place.is_multiple_of(self.split.slices()) { layer.used } else { 0 });
            if layer.tokens.len() != self.layout.experts as usize {
                continue;
            }
            for counts in [&mut books.recent.0[index], &mut books.totals.0[index]] {
                counts.iter_mut().zip(&layer.tokens).for_each(|(sum, &tokens)| *sum = sum.saturating_add(tokens));
            }
            let loads = rank_loads(&books.held[index], &layer.tokens);
            books.rank_totals[index].iter_mut().zip(loads).for_each(|(sum, load)| *sum += load);
            let recent = &mut books.recent.0[index];
            if recent.iter().map(|tokens| tokens / recent.len() as u64).sum::<u64>() > REMEMBERED_TOKENS_PER_EXPERT {
                recent.iter_mut().for_each(|tokens| *tokens /= 2);
            }
        }
    }

    pub fn pulse(&self, with_counts: bool) -> ExpertPulse {
        let books = self.books();
        let layer = |(held, tokens): (&LayerExperts, &Vec<u64>)| LayerPulse {
            layer: held.layer as u32,
            rank_tokens: rank_loads(held, tokens).into_iter().map(|load| load as f32).collect(),
            tokens: if with_counts { tokens.clone() } else { Vec::new() },
        };
        ExpertPulse {
            placement_revision: books.revisions[0].map_or(0, |revision| revision.0),
            moving_layers: books.moves().count() as u32,
            layers: books.held.iter().zip(&books.recent.0).map(layer).collect(),
        }
    }

    pub(super) fn books(&self) -> MutexGuard<'_, Books> {
        lock(&self.books)
    }
}
