//! Where in a cluster a model runs, and how many times.

use anyhow::ensure;
use flotilla_cluster::ModelSpec;

use super::values::{Pin, count, name, pin};

const MOST_REPLICAS: u32 = 65_536;

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Placement")]
pub struct PlacementFlags {
    /// The pool of workers that it runs on [default: default]
    #[arg(long, env = "FLOTILLA_POOL", value_name = "NAME", value_parser = name)]
    pool: Option<String>,

    /// The replicas that it gets before any model gets more than its least [default: 1]
    #[arg(long, env = "FLOTILLA_MIN_REPLICAS", value_name = "N", value_parser = count::<0, MOST_REPLICAS>)]
    #[arg(conflicts_with = "dp")]
    min_replicas: Option<u32>,

    /// The most replicas [default: auto, as many as fit]
    #[arg(long, env = "FLOTILLA_MAX_REPLICAS", value_name = "N", value_parser = pin::<MOST_REPLICAS>)]
    #[arg(conflicts_with = "dp")]
    max_replicas: Option<Pin>,
}

impl PlacementFlags {
    pub fn applied_to(&self, mut spec: ModelSpec) -> anyhow::Result<ModelSpec> {
        if self.min_replicas.is_some() || self.max_replicas.is_some() {
            spec.options.dp = None;
        }
        spec.pool = self.pool.clone().unwrap_or(spec.pool);
        spec.min_replicas = self.min_replicas.unwrap_or(spec.min_replicas);
        spec.max_replicas = self.max_replicas.unwrap_or(spec.max_replicas);
        let (least, most) = spec.replicas().into_inner();
        ensure!(least <= most, "--min-replicas is {least}, which is above --max-replicas, {most}; change one of them");
        Ok(spec)
    }
}
