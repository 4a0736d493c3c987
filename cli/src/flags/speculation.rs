//! The flags of speculative decoding, with vLLM's and SGLang's.

use flotilla_cluster::{Drafter, Speculation};
use flotilla_proto::internal::MAX_DRAFTS;
use serde_json::{Map, Value};

use super::values::count;

const MOST_TOKENS: u32 = MAX_DRAFTS as u32;
const LONGEST_MATCH: u32 = 64;

/// `None` turns speculation off. Under its own name, clap would take it for a flag whose value may be left out.
type Choice = Option<Drafter>;

#[derive(clap::Args, Clone, Default, PartialEq)]
#[command(next_help_heading = "Speculative decoding")]
pub struct SpeculationFlags {
    /// What drafts tokens: an EAGLE or EAGLE-3 checkpoint, the model's own head, or lookup in the sequence [default: none]
    #[arg(long, env = "FLOTILLA_SPECULATIVE", value_name = "DRAFT|mtp|ngram|none", value_parser = drafter)]
    #[arg(aliases = ["speculative-model", "speculative-draft-model-path", "speculative-draft-model"])]
    speculative: Option<Choice>,

    /// The draft's branch, tag or commit on the Hub [default: main]
    #[arg(long, env = "FLOTILLA_SPECULATIVE_REVISION", value_name = "REVISION")]
    #[arg(alias = "speculative-draft-model-revision")]
    speculative_revision: Option<String>,

    /// The most draft tokens that a step verifies for a sequence, up to 7 [default: 3]
    #[arg(long, env = "FLOTILLA_NUM_SPECULATIVE_TOKENS", value_name = "N", value_parser = count::<1, MOST_TOKENS>)]
    #[arg(alias = "speculative-num-steps")]
    num_speculative_tokens: Option<u32>,

    /// auto shortens or stops drafts where they are a loss; fixed does not [default: auto]
    #[arg(long, env = "FLOTILLA_DRAFT_LENGTH", value_name = "auto|fixed", value_parser = is_fixed)]
    draft_length: Option<bool>,

    /// The fewest last tokens that n-gram lookup must find again [default: 2]
    #[arg(long, env = "FLOTILLA_PROMPT_LOOKUP_MIN", value_name = "N", value_parser = count::<1, LONGEST_MATCH>)]
    #[arg(alias = "ngram-prompt-lookup-min")]
    prompt_lookup_min: Option<u32>,

    /// The most that it compares, to choose among matches [default: 8]
    #[arg(long, env = "FLOTILLA_PROMPT_LOOKUP_MAX", value_name = "N", value_parser = count::<1, LONGEST_MATCH>)]
    #[arg(alias = "ngram-prompt-lookup-max")]
    prompt_lookup_max: Option<u32>,

    /// The flags above, as vLLM's JSON
    #[arg(long, hide = true, value_parser = config)]
    speculative_config: Option<Box<SpeculationFlags>>,

    /// SGLang's. With a draft it is not needed, since a checkpoint says what it is
    #[arg(long, hide = true, value_parser = method)]
    speculative_algorithm: Option<Choice>,

    /// SGLang's, which counts the certain token too
    #[arg(long, hide = true, value_parser = count::<2, { MOST_TOKENS + 1 }>)]
    speculative_num_draft_tokens: Option<u32>,

    /// SGLang's
    #[arg(long, hide = true, value_parser = chain)]
    speculative_eagle_topk: Option<u32>,
}

impl SpeculationFlags {
    pub fn applied_to(&self, mut old: Speculation) -> Speculation {
        if let Some(config) = &self.speculative_config {
            old = config.applied_to(old);
        }
        let mut drafter =
            self.speculative.as_ref().or(self.speculative_algorithm.as_ref()).unwrap_or(&old.drafter).clone();
        if let (Some(Drafter::Checkpoint { commit, .. }), Some(revision)) = (&mut drafter, &self.speculative_revision) {
            *commit = Some(revision.clone());
        }
        let tokens = self.num_speculative_tokens.or(self.speculative_num_draft_tokens.map(|tokens| tokens - 1));
        // A bound that is given alone moves the other out of its way.
        let (shortest, longest) = (self.prompt_lookup_min, self.prompt_lookup_max);
        Speculation {
            drafter,
            tokens: tokens.unwrap_or(old.tokens),
            is_fixed: self.draft_length.unwrap_or(old.is_fixed),
            shortest_match: shortest.unwrap_or(old.shortest_match.min(longest.unwrap_or(u32::MAX))),
            longest_match: longest.unwrap_or(old.longest_match.max(shortest.unwrap_or(0))),
        }
    }
}

fn drafter(text: &str) -> Result<Choice, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "" => Err("give a draft's folder or Hub name, mtp, ngram or none"),
        "none" => Ok(None),
        "mtp" => Ok(Some(Drafter::Mtp)),
        "ngram" | "[ngram]" => Ok(Some(Drafter::Ngram)),
        _ => Ok(Some(Drafter::Checkpoint { source: text.to_owned(), commit: None })),
    }
}

/// What the method means where no draft is named.
fn method(text: &str) -> Result<Choice, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "none" => Ok(None),
        "ngram" => Ok(Some(Drafter::Ngram)),
        "eagle" | "eagle3" | "nextn" | "mtp" => Ok(Some(Drafter::Mtp)),
        name if name.ends_with("_mtp") => Ok(Some(Drafter::Mtp)),
        _ => Err("the supported methods are eagle, eagle3, mtp (nextn) and ngram"),
    }
}

fn is_fixed(text: &str) -> Result<bool, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "auto" => Ok(false),
        "fixed" => Ok(true),
        _ => Err("give auto or fixed; the number is --num-speculative-tokens"),
    }
}

fn chain(text: &str) -> Result<u32, &'static str> {
    if text.trim() == "1" { Ok(1) } else { Err("a draft is a chain, not a tree; give 1 or leave it out") }
}

fn config(text: &str) -> Result<Box<SpeculationFlags>, String> {
    let fields: Map<String, Value> =
        serde_json::from_str(text).map_err(|error| format!("give a JSON object: {error}"))?;
    let mut flags = SpeculationFlags::default();
    for (key, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let outcome = match key.as_str() {
            "model" => drafter(&text).map(|it| flags.speculative = Some(it)).map_err(str::to_owned),
            "method" => method(&text).map(|it| flags.speculative_algorithm = Some(it)).map_err(str::to_owned),
            "revision" => {
                flags.speculative_revision = Some(text);
                Ok(())
            }
            "num_speculative_tokens" => {
                count::<1, MOST_TOKENS>(&text).map(|it| flags.num_speculative_tokens = Some(it))
            }
            "prompt_lookup_min" => count::<1, LONGEST_MATCH>(&text).map(|it| flags.prompt_lookup_min = Some(it)),
            "prompt_lookup_max" => count::<1, LONGEST_MATCH>(&text).map(|it| flags.prompt_lookup_max = Some(it)),
            "draft_tensor_parallel_size" => Err("a draft is split as its model is; leave it out".to_owned()),
            _ => Err("it is not supported; leave it out".to_owned()),
        };
        outcome.map_err(|problem| format!("{key} is {value}: {problem}"))?;
    }
    if flags.speculative.is_none() && flags.speculative_algorithm.is_none() {
        return Err("it needs a \"method\" or a \"model\"".to_owned());
    }
    Ok(Box::new(flags))
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    #[command(no_binary_name = true)]
    struct Line {
        #[command(flatten)]
        flags: SpeculationFlags,
    }

    fn read(line: &str, old: Speculation) -> Result<Speculation, String> {
        Line::try_parse_from(line.split(' ')).map(|line| line.flags.applied_to(old)).map_err(|error| error.to_string())
    }

    #[test]
    fn other_engines_spellings_mean_the_same() {
        let draft = Drafter::Checkpoint { source: "org/Draft".into(), commit: None };
        for (line, drafter) in [
            ("--speculative org/Draft --num-speculative-tokens 5", &draft),
            (r#"--speculative-config {"method":"eagle3","model":"org/Draft","num_speculative_tokens":5}"#, &draft),
            (
                "--speculative-algorithm EAGLE3 --speculative-draft-model-path org/Draft --speculative-num-steps 5",
                &draft,
            ),
            (
                "--speculative-algorithm NEXTN --speculative-eagle-topk 1 --speculative-num-draft-tokens 6",
                &Drafter::Mtp,
            ),
            (r#"--speculative-config {"method":"deepseek_mtp","num_speculative_tokens":5}"#, &Drafter::Mtp),
            ("--speculative-model [ngram] --num-speculative-tokens 5", &Drafter::Ngram),
        ] {
            let expected = Speculation { drafter: Some(drafter.clone()), tokens: 5, ..Speculation::default() };
            assert_eq!(read(line, Speculation::default()), Ok(expected), "{line}");
        }
    }

    #[test]
    fn an_update_changes_only_what_it_names_and_mistakes_are_named() {
        let old = read("--speculative ngram --draft-length fixed", Speculation::default()).unwrap();
        let narrowed = Speculation { shortest_match: 1, longest_match: 1, ..old.clone() };
        assert_eq!(read("--prompt-lookup-max 1", old.clone()), Ok(narrowed));
        assert_eq!(read("--speculative none", old.clone()).unwrap().drafter, None);
        for (line, cause) in [
            ("--num-speculative-tokens 8", "7"),
            ("--speculative-eagle-topk 4", "not a tree"),
            (r#"--speculative-config {"method":"medusa"}"#, "supported methods"),
            (r#"--speculative-config {"method":"mtp","quantization":"fp8"}"#, "quantization is \"fp8\""),
        ] {
            assert!(read(line, old.clone()).unwrap_err().contains(cause), "{line}");
        }
    }
}
