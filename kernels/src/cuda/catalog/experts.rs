//! The programs of routing and of the experts' products.

use super::{ALIGNMENT_SLACK, Blocked, program};
use crate::cuda::compile::{Program, source};
use crate::{Dtype, ExpertGroups, Routing, Scoring};

pub fn expert_routing(dtype: Dtype, hidden_size: usize, routing: &Routing) -> Program {
    let groups = routing.groups.unwrap_or(ExpertGroups { count: 1, kept: 1, judged_by: 1 });
    let sizes = [
        ("HIDDEN", hidden_size),
        ("EXPERTS", routing.experts),
        ("CHOSEN", routing.chosen),
        ("GROUPS", groups.count),
        ("KEPT_GROUPS", groups.kept),
        ("JUDGED_BY", groups.judged_by),
        ("SIGMOID", usize::from(routing.scoring == Scoring::Sigmoid)),
        ("RENORMALISE", usize::from(routing.renormalise)),
        ("WEIGH_INPUT", usize::from(routing.weigh_input)),
        ("SHARED_GATE", usize::from(routing.shared_gate)),
    ];
    program(source!("expert_routing.cu"), dtype, &sizes)
}

/// How one kernel for the experts' products divides its work.
#[derive(Clone, Copy)]
pub struct ExpertTiling {
    /// The most in a tile.
    pub tokens: usize,
    /// Tokens are fetched this many at a time.
    pub box_tokens: usize,
    stages: usize,
    /// Blocks that share a tile.
    pub cluster: usize,
}

impl ExpertTiling {
    /// For the products with packed weights, which size their own stages.
    pub fn of_tokens(tokens: usize) -> Self {
        Self { tokens, box_tokens: 8, stages: 0, cluster: 1 }
    }
}

/// Weight rows in one task of an expert product.
pub const EXPERT_TILE_ROWS: usize = 128;

/// Narrowest first. The first of Hopper's leaves room for the next kernel to start beside it.
pub fn expert_tilings(hopper: bool) -> Vec<ExpertTiling> {
    let sizes: &[_] =
        if hopper { &[(32, 8, 5, 1), (64, 16, 8, 1), (256, 32, 4, 2)] } else { &[(32, 16, 4, 1), (128, 16, 3, 1)] };
    sizes
        .iter()
        .map(|&(tokens, box_tokens, stages, cluster)| ExpertTiling { tokens, box_tokens, stages, cluster })
        .collect()
}

pub fn expert_product(dtype: Dtype, tiling: ExpertTiling, hopper: bool) -> Blocked {
    let sizes = [("TOKENS", tiling.tokens), ("BOX_TOKENS", tiling.box_tokens), ("STAGES", tiling.stages)];
    let ring_bytes = tiling.stages * (EXPERT_TILE_ROWS + tiling.tokens) * 128;
    let (source, threads, more_bytes) = match (hopper, tiling.cluster) {
        (false, _) => (source!("expert_product.cu"), 256, 0),
        (true, 1) => (source!("expert_product_hopper.cu"), 320, ALIGNMENT_SLACK),
        (true, _) => (source!("expert_product_hopper.cu"), 384, 2 * 128 * 128 + ALIGNMENT_SLACK),
    };
    Blocked { program: program(source, dtype, &sizes), threads, shared_bytes: ring_bytes + more_bytes }
}
