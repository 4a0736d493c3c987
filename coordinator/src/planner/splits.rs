//! The ways in which a stage may share a model's layers, and which of them the options allow.

use flotilla_cluster::{ModelOptions, Split};
use flotilla_models::{Architecture, StageLayout};

use super::LayoutError;

/// Wider tensor groups, and wider stages of several attention groups, are formed only when flags ask.
const WIDEST_UNASKED: u32 = 16;
const MOST_EXPERT_RANKS_UNASKED: u32 = 64;
const UNASKED_ATTENTION_GROUP_WIDTHS: [u32; 4] = [1, 2, 4, 8];

pub fn stage_layout(split: Split, redundant_experts: u32) -> flotilla_models::Result<StageLayout> {
    let layout = StageLayout::new(split.tp as usize, split.ep as usize, split.attention_groups > 1)?;
    Ok(layout.with_redundant_experts(redundant_experts as usize))
}

/// The one split that the options name, if they leave no choice.
pub fn pinned(model: &Architecture, options: &ModelOptions) -> Result<Option<Split>, LayoutError> {
    let (tp, ep) = (options.tp.unwrap_or(1), options.ep.unwrap_or(1));
    let refusal = |error: flotilla_models::Error| LayoutError(error.to_string());
    let check =
        |layout: StageLayout| model.check_layout(layout.with_redundant_experts(options.redundant_experts as usize));
    if options.dp_attention && model.experts().is_none() {
        StageLayout::new(1, 2, true).and_then(check).map_err(refusal)?;
    }
    if options.dp_attention && options.ep.is_some_and(|ep| ep < tp.max(2)) {
        return Err(LayoutError(format!(
            "--ep {ep} cannot work with --dp-attention, which makes each of a stage's workers an expert rank; give \
             --ep {} or a multiple of it, or leave it out",
            tp.max(2)
        )));
    }
    let layout = StageLayout::new(tp as usize, ep as usize, options.dp_attention).map_err(refusal)?;
    let is_pinned = layout.width() > 1 || options.tp.is_some() && !options.dp_attention;
    if is_pinned || options.ep.is_some() || model.experts().is_none() {
        check(layout).map_err(refusal)?;
    }
    Ok(is_pinned.then(|| Split {
        tp: layout.attention_ranks() as u32,
        ep: layout.expert_ranks() as u32,
        attention_groups: layout.attention_groups() as u32,
    }))
}

/// For options that pin no split.
pub fn is_allowed(split: Split, options: &ModelOptions) -> bool {
    (split.attention_groups > 1 || !options.dp_attention)
        && options.tp.is_none_or(|tp| tp == split.tp)
        && options.ep.is_none_or(|ep| ep == split.ep)
}

/// Those that the planner weighs by itself, whether or not they suit the model.
pub fn unasked(model: &Architecture, options: &ModelOptions) -> Vec<Split> {
    let mut splits: Vec<_> = (1..=WIDEST_UNASKED).map(Split::tensor).collect();
    let Some(experts) = model.experts().map(|experts| experts.routing.experts) else { return splits };
    let wants_expert_ranks = options.dp_attention || options.redundant_experts > 0;
    let copies = experts.saturating_add(options.redundant_experts as usize);
    for ep in 2..=MOST_EXPERT_RANKS_UNASKED {
        let is_even = experts.is_multiple_of(ep as usize) || copies.is_multiple_of(ep as usize);
        if !(is_even || wants_expert_ranks && ep <= WIDEST_UNASKED) {
            continue;
        }
        splits.extend((ep <= WIDEST_UNASKED).then_some(Split { tp: ep, ep, attention_groups: 1 }));
        let widths = UNASKED_ATTENTION_GROUP_WIDTHS.into_iter().filter(|&tp| tp < ep && ep.is_multiple_of(tp));
        splits.extend(widths.map(|tp| Split { tp, ep, attention_groups: ep / tp }));
    }
    splits
}
