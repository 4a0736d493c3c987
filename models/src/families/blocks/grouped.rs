//! DeepSeek's experts: dense first layers, shared experts, and routing within the best groups.

use super::{Bias, Decoder, expert_size, multiplier, softmax_routing};
use crate::json::Fields;
use crate::{ExpertGroups, Experts, FeedForward, Parameter, Result, Routing, Scoring};

/// A count of 0 for `experts` or `chosen` means that the config must give it.
pub struct GroupedDefaults {
    pub dense_layers: usize,
    pub experts: usize,
    pub chosen: usize,
    pub shared: usize,
    pub size: usize,
    pub scoring: Scoring,
    pub method: &'static str,
    pub groups: usize,
    pub kept_groups: usize,
    pub renormalise: bool,
    pub scale: f64,
}

pub struct GroupedExperts {
    pub routing: Routing,
    is_corrected: bool,
    dense_layers: usize,
    interval: usize,
    size: usize,
    shared_size: usize,
}

impl GroupedExperts {
    pub fn read(config: &Fields<'_>, defaults: &GroupedDefaults) -> Result<Self> {
        let experts = (&["n_routed_experts", "num_local_experts", "num_experts"][..], defaults.experts);
        let plain = softmax_routing(config, experts, (&["num_experts_per_tok"], defaults.chosen))?;
        let scoring = match config.text("scoring_func")? {
            None => defaults.scoring,
            Some("softmax") => Scoring::Softmax,
            // dots1 has the method's name here.
            Some("sigmoid" | "noaux_tc") => Scoring::Sigmoid,
            Some(_) => return Err(config.refuse("scoring_func", "the supported ones are softmax and sigmoid")),
        };
        let method = config.text("topk_method")?.unwrap_or(defaults.method);
        let groups = match method {
            // The first DeepSeek-V2 configs misspell it.
            "greedy" | "gready" => None,
            "group_limited_greedy" => groups(config, defaults, plain, 1)?,
            "noaux_tc" => groups(config, defaults, plain, 2)?,
            _ => {
                return Err(
                    config.refuse("topk_method", "the supported ones are greedy, group_limited_greedy and noaux_tc")
                );
            }
        };
        let renormalise = config.flag("norm_topk_prob")?.unwrap_or(defaults.renormalise);
        let scale = multiplier(config, "routed_scaling_factor", defaults.scale)? as f32;
        let size = expert_size(config, defaults.size)?;
        let default_shared = if config.is_null("n_shared_experts") { 0 } else { defaults.shared };
        Ok(Self {
            routing: Routing { scoring, groups, renormalise, scale, ..plain },
            is_corrected: method == "noaux_tc",
            dense_layers: config.count("first_k_dense_replace", 0..=1024)?.unwrap_or(defaults.dense_layers),
            interval: config.count("moe_layer_freq", 1..=1024)?.unwrap_or(1),
            size,
            shared_size: size * config.count("n_shared_experts", 0..=64)?.unwrap_or(default_shared),
        })
    }

    pub fn feed_forward(&self, decoder: &Decoder, layer: usize) -> FeedForward {
        if layer < self.dense_layers || !layer.is_multiple_of(self.interval) {
            return decoder.dense(layer, Bias::Absent);
        }
        let correction = decoder.name(layer, "mlp.gate.e_score_correction_bias");
        let shared = || decoder.gated(layer, "mlp.shared_experts", self.shared_size, Bias::Absent);
        FeedForward::from(Experts {
            router_bias: self.is_corrected.then(|| Parameter::vector(correction, &[self.routing.experts])),
            shared: (self.shared_size > 0).then(shared),
            ..decoder.experts(layer, "mlp", self.routing, self.size)
        })
    }
}

/// None where every group is kept.
fn groups(
    config: &Fields<'_>,
    defaults: &GroupedDefaults,
    routing: Routing,
    judged_by: usize,
) -> Result<Option<ExpertGroups>> {
    let Routing { experts, chosen, .. } = routing;
    let count = config.count("n_group", 1..=experts)?.unwrap_or(defaults.groups);
    let kept = config.count("topk_group", 1..=count)?.unwrap_or(defaults.kept_groups);
    if kept >= count {
        return Ok(None);
    }
    if !experts.is_multiple_of(count) || experts / count < judged_by {
        let cure = format!("{count} groups must divide the {experts} experts, with at least {judged_by} in each");
        return Err(config.refuse("n_group", cure));
    }
    if kept * (experts / count) < chosen {
        let cure = format!("{kept} groups of {} experts are too few for a token to choose {chosen}", experts / count);
        return Err(config.refuse("topk_group", cure));
    }
    Ok(Some(ExpertGroups { count, kept, judged_by }))
}
