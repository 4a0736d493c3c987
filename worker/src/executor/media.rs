//! A rank's part in pictures: encoding them, passing their features on, and reading those in steps.

use flotilla_cluster::monitoring::Histogram;
use flotilla_kernels::{Overlay, Sheets};
use flotilla_models::{StageRank, TensorRank};
use flotilla_proto::internal::{self as wire, Content, Epoch, FaultKind, Media};

use super::assignment::Assignment;
use super::rank::Rank;
use crate::activity::Activity;
use crate::error::{Error, Result};
use crate::loader::Loader;
use crate::sequences::{Read, Target};
use crate::stash::Stash;
use crate::vision::{Features, Relay, Tower, parts, shape_of};

/// The rows of features that become cross-attention keys at a time.
const CROSS_ROWS: usize = 1024;

/// What a rank has on its device for pictures. It is nothing in a model without a tower.
pub struct Optics<B: Sheets> {
    tower: Option<Tower<B>>,
    /// Where features cross from one rank to another.
    relay: Option<Relay<B>>,
    /// For features, and for their keys and values.
    cross_sheets: Option<[B::Sheet; 2]>,
}

/// The features that stand in for some token rows of a step.
pub struct Laid {
    features: Features,
    rows: std::ops::Range<usize>,
    first_row: usize,
}

impl Assignment {
    /// None if this rank has no part of the tower.
    pub fn tower_rank(&self) -> Option<TensorRank> {
        let is_first = self.shard.layers.start == 0 && self.architecture.vision.is_some();
        match self.tower {
            wire::Tower::Split if is_first => Some(self.shard.rank.tensor()),
            wire::Tower::Whole if is_first => Some(TensorRank::ALONE),
            wire::Tower::Alone => Some(TensorRank::ALONE),
            _ => None,
        }
    }

    fn reads_features(&self) -> bool {
        self.architecture.reads_features(self.shard.layers.clone())
    }

    /// Whether features that the first stage makes have to get as far as this layer.
    fn relays_to(&self, layer: usize) -> bool {
        let is_made_here = matches!(self.tower, wire::Tower::Split | wire::Tower::Whole);
        is_made_here && layer > 0 && self.architecture.reads_features(layer..self.architecture.layers.len())
    }

    /// Among the ranks of its tensor group, each of which has a whole tower.
    fn shares_pictures(&self) -> bool {
        self.tower_rank().is_some_and(|rank| rank != self.shard.rank.tensor())
    }
}

impl<B: Sheets> Optics<B> {
    pub fn load(backend: &mut B, loader: &Loader, assignment: &Assignment) -> Result<Self> {
        let Assignment { architecture, shard, most_pixels, .. } = assignment;
        let Some(vision) = &architecture.vision else {
            return Ok(Self { tower: None, relay: None, cross_sheets: None });
        };
        let tower = assignment.tower_rank().map(|rank| Tower::load(backend, loader, vision, rank, *most_pixels));
        let relays = [shard.layers.start, shard.layers.end].into_iter().any(|layer| assignment.relays_to(layer));
        let relay = (relays || assignment.shares_pictures()).then(|| Relay::new(backend, vision.feature_width()));
        let cached = |layer: &flotilla_models::Layer| layer.cross_values(StageRank::ALONE) as usize;
        let cross_sheets = match architecture.layers[shard.layers.clone()].iter().map(cached).max() {
            None | Some(0) => None,
            Some(width) => Some([backend.sheet(CROSS_ROWS, vision.hidden_size)?, backend.sheet(CROSS_ROWS, width)?]),
        };
        Ok(Self { tower: tower.transpose()?, relay: relay.transpose()?, cross_sheets })
    }
}

impl<B: Sheets> Rank<B> {
    pub fn warm_tower(&mut self) -> Result<()> {
        let group = self.groups.tensor.as_mut().filter(|_| !self.assignment.shares_pictures());
        self.optics.tower.as_mut().map_or(Ok(()), |tower| tower.warm_up(&mut self.backend, group))
    }

    /// Leaves each picture's features in the stash in place of its pixels, on every rank that reads them. It waits for
    /// the device.
    pub fn encode(&mut self, all: &[Media], activity: &Activity, epoch: Option<Epoch>) -> Result<()> {
        let Self { optics: Optics { tower, relay, .. }, assignment, backend, groups, .. } = self;
        let (shard, stash) = (&assignment.shard, &activity.stash);
        let vision = assignment.architecture.vision.as_ref();
        let vision = vision.filter(|_| shard.layers.start > 0 || tower.is_some());
        let vision = vision.ok_or_else(|| Error::Command("this replica has no tower to encode with".into()))?;
        let (tensor, shares) = (shard.rank.tensor(), assignment.shares_pictures());

        // Each rank's own come first, so that ranks that share pictures out work at the same time.
        groups.suspect = FaultKind::TensorPeer;
        let is_timed = shard.rank.attention_group() == 0 && (shares || tensor.rank() == 0);
        let times: Option<&Histogram> = is_timed.then_some(&activity.tower_times);
        let mut made: Vec<Option<Content>> = Vec::new();
        for (index, media) in all.iter().enumerate() {
            let tower = tower.as_mut().filter(|_| !shares || index % tensor.ranks() == tensor.rank());
            let group = groups.tensor.as_mut().filter(|_| !shares);
            let encode = |tower: &mut Tower<B>| tower.encode(backend, group, media, &stash.get(media.id)?.data, times);
            made.push(tower.map(encode).transpose()?);
        }

        for (media, mut content) in all.iter().zip(made) {
            let rows = vision.feature_rows(shape_of(vision, media)?);
            let features = |content: &Option<Content>| {
                content.clone().map(|content| Features::new(content, rows, vision.feature_width())).transpose()
            };
            if let Some(relay) = relay {
                if let Some(group) = groups.tensor.as_mut().filter(|_| shares) {
                    groups.suspect = FaultKind::TensorPeer;
                    content = Some(relay.share(backend, group, features(&content)?.as_ref(), rows)?);
                }
                if let Some(edge) = groups.upstream.as_mut().filter(|_| assignment.relays_to(shard.layers.start)) {
                    groups.suspect = FaultKind::UpstreamPeer;
                    content = Some(relay.receive(backend, edge, rows)?);
                }
                let edge = groups.downstream.as_mut().filter(|_| assignment.relays_to(shard.layers.end));
                if let Some((edge, features)) = edge.zip(features(&content)?) {
                    groups.suspect = FaultKind::DownstreamPeer;
                    relay.send(backend, edge, &features)?;
                }
            }
            match content.filter(|_| assignment.reads_features()) {
                Some(content) => stash.put(epoch, media.id, content)?,
                None => stash.forget(&[media.id]),
            }
        }
        groups.suspect = FaultKind::Peer;
        Ok(())
    }

    /// Stores the cross-attention keys that the next step calls for, and fetches what it lays over its tokens.
    pub(super) fn read_features(&mut self, reads: &[Read<'_>], stash: &Stash) -> Result<Vec<Laid>> {
        let (first_layer, hidden_size) = (self.assignment.shard.layers.start, self.assignment.architecture.hidden_size);
        let mut laid = Vec::new();
        for Read { source, rows, target } in reads {
            let fetch = || Features::new(stash.get(source.id)?, source.rows, source.width);
            match (*target, &mut self.optics.cross_sheets) {
                (Target::Tokens { first_row }, _)
                    if first_layer == 0 || first_layer + 1 < source.width / hidden_size =>
                {
                    laid.push(Laid { features: fetch()?, rows: rows.clone(), first_row });
                }
                (Target::Keys { first_key, pages }, Some(sheets)) => {
                    let features = fetch()?;
                    for part in parts(rows.clone(), CROSS_ROWS) {
                        let first_key = first_key + part.start - rows.start;
                        self.backend.load_sheet(features.block(part, 0), features.width, &mut sheets[0])?;
                        self.decoder.store_cross(&mut self.backend, &mut self.pools, sheets, first_key, pages)?;
                    }
                }
                _ => {}
            }
        }
        Ok(laid)
    }
}

/// See [`crate::layers::Decoder::forward`].
pub fn overlays<'a>(laid: &'a [Laid], assignment: &Assignment) -> Vec<Vec<Overlay<'a>>> {
    let (layers, hidden_size) = (&assignment.shard.layers, assignment.architecture.hidden_size);
    let parts = laid.iter().map(|laid| laid.features.width / hidden_size).max().unwrap_or(0);
    let of_part = |part: usize| {
        // The stage before has added what follows its last layer.
        let is_own = part == 0 || part > layers.start;
        let laid = laid.iter().filter(|laid| is_own && part * hidden_size < laid.features.width);
        laid.map(|Laid { features, rows, first_row }| Overlay {
            first_row: *first_row,
            values: features.block(rows.clone(), part * hidden_size),
        })
        .collect()
    };
    (layers.start..parts.min(layers.end + 1)).map(of_part).collect()
}
