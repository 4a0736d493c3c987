//! Finds what a model's options name as its drafter, and describes it to workers.

use flotilla_cluster::{Drafter, LoadFormat, ModelOptions};
use flotilla_models::{Architecture, Checkpoint, Error, Files};
use flotilla_proto::internal::{self as wire, MAX_DRAFTS};

/// The model with its draft, if it is to have one. A draft's name and commit in `options` become the exact ones. It
/// downloads no weights, but with `checks_weights` a folder must have them.
pub async fn with_draft(
    model: Architecture,
    options: &mut ModelOptions,
    checks_weights: bool,
) -> Result<Architecture, Error> {
    let speculation = &mut options.speculation;
    let (tokens, shortest, longest) = (speculation.tokens, speculation.shortest_match, speculation.longest_match);
    let refuse = |problem: String| Err(Error::Layout(problem));
    match &mut speculation.drafter {
        None => Ok(model),
        _ if !(1..=MAX_DRAFTS).contains(&(tokens as usize)) => {
            refuse(format!("--num-speculative-tokens is {tokens}; give 1 to {MAX_DRAFTS}"))
        }
        Some(Drafter::Ngram) if !(1..=longest).contains(&shortest) => {
            refuse(format!("--prompt-lookup-min is {shortest}; give 1 to {longest}, or a larger --prompt-lookup-max"))
        }
        Some(Drafter::Ngram) => Ok(model),
        Some(Drafter::Mtp) => model.predicting(),
        Some(Drafter::Checkpoint { source, commit }) => {
            let draft = Checkpoint::fetch(source, commit.as_deref(), Files::DraftConfig).await?;
            let model = draft.drafting_for(model)?;
            *source = draft.name().to_owned();
            *commit = Some(draft.commit().to_owned()).filter(|commit| !commit.is_empty());
            if checks_weights && commit.is_none() && options.load_format != LoadFormat::Dummy {
                draft.weight_files()?;
            }
            Ok(model)
        }
    }
}

pub(crate) fn to_wire(options: &ModelOptions) -> Option<wire::Speculation> {
    let speculation = &options.speculation;
    let (drafter, draft, draft_commit) = match speculation.drafter.clone()? {
        Drafter::Ngram => (wire::Drafter::Ngram, None, None),
        Drafter::Mtp => (wire::Drafter::Mtp, None, None),
        Drafter::Checkpoint { source, commit } => (wire::Drafter::Checkpoint, Some(source), commit),
    };
    Some(wire::Speculation {
        drafter: drafter.into(),
        draft: draft.unwrap_or_default(),
        draft_commit: draft_commit.unwrap_or_default(),
        tokens: speculation.tokens,
        shortest_match: speculation.shortest_match,
        longest_match: speculation.longest_match,
        uses_graphs: options.cuda_graphs,
    })
}
