//! The flags of LoRA adapters, with vLLM's and SGLang's.

use std::path::Path;

use clap::builder::BoolishValueParser;
use flotilla_cluster::{AdapterSpec, ModelOptions};
use serde_json::Value;

use super::values::{Pin, count, pin};

const USUAL_SLOTS: u32 = 8;
const MOST_SLOTS: u32 = 256;
const HIGHEST_RANK: u32 = 256;

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Adapters")]
pub struct AdapterFlags {
    /// A LoRA adapter, which clients ask for as the model NAME: a folder, or a Hub name with an optional @REVISION. Repeat it
    #[arg(long, env = "FLOTILLA_LORA", value_name = "NAME=PATH", value_parser = adapter)]
    lora: Vec<AdapterSpec>,

    /// Several of those, as vLLM and SGLang spell it
    #[arg(long, alias = "lora-paths", hide = true, num_args = 1.., value_parser = adapter)]
    lora_modules: Vec<AdapterSpec>,

    /// Make room for adapters that are added later
    #[arg(long, env = "FLOTILLA_ENABLE_LORA", value_parser = BoolishValueParser::new())]
    enable_lora: bool,

    /// The default, for an update; it wins over the flag above and its variable
    #[arg(long, hide = true)]
    no_enable_lora: bool,

    /// The most adapters in one batch; more take turns [default: 8 with adapters, else 0]
    #[arg(long, env = "FLOTILLA_MAX_LORAS", value_name = "N", value_parser = count::<0, MOST_SLOTS>)]
    #[arg(alias = "max-loras-per-batch")]
    max_loras: Option<u32>,

    /// The highest rank of an adapter [default: 16, or the highest among --lora]
    #[arg(long, env = "FLOTILLA_MAX_LORA_RANK", value_name = "N", value_parser = pin::<HIGHEST_RANK>)]
    max_lora_rank: Option<Pin>,
}

impl AdapterFlags {
    pub fn listed(&self) -> Vec<AdapterSpec> {
        self.lora.iter().chain(&self.lora_modules).cloned().collect()
    }

    pub fn max_loras(&self, old: &ModelOptions) -> u32 {
        self.max_loras.unwrap_or(match old.max_loras {
            _ if self.no_enable_lora && self.listed().is_empty() => 0,
            0 if self.enable_lora || !self.listed().is_empty() => USUAL_SLOTS,
            slots => slots,
        })
    }

    pub fn max_lora_rank(&self, old: &ModelOptions) -> Option<u32> {
        self.max_lora_rank.unwrap_or(old.max_lora_rank)
    }
}

/// `NAME=PATH`, a path that is also the name, or vLLM's and SGLang's JSON.
pub fn adapter(text: &str) -> Result<AdapterSpec, String> {
    let json = text.trim_start().starts_with('{').then(|| serde_json::from_str::<Value>(text)).transpose();
    let json = json.map_err(|error| format!("give NAME=PATH, or valid JSON: {error}"))?;
    let (name, path) = match &json {
        Some(json) => {
            let field = |key: &str| json[key].as_str().or(json[format!("lora_{key}")].as_str()).unwrap_or_default();
            (field("name"), field("path"))
        }
        None => text.split_once('=').unwrap_or((text, text)),
    };
    let (name, path) = (name.trim(), path.trim());
    if name.is_empty() || path.is_empty() {
        return Err("give NAME=PATH, such as sql=/adapters/sql or sql=owner/name@main".into());
    }
    let is_folder = path.starts_with(['/', '.', '~']) || Path::new(path).exists();
    let (source, revision) = path.split_once('@').filter(|_| !is_folder).unzip();
    let (source, commit) = (source.unwrap_or(path).into(), revision.map(Into::into));
    Ok(AdapterSpec { name: name.into(), source, commit, ..AdapterSpec::default() })
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    #[command(no_binary_name = true)]
    struct Line {
        #[command(flatten)]
        flags: AdapterFlags,
    }

    #[test]
    fn other_engines_spellings_mean_the_same() {
        for line in [
            "--lora a=org/a@v2 --lora /b@c=/b@c --max-loras 3",
            r#"--enable-lora --lora-modules {"name":"a","path":"org/a@v2"} /b@c=/b@c --max-loras 3"#,
            r#"--lora-paths {"lora_name":"a","lora_path":"org/a@v2"} /b@c --max-loras-per-batch 3"#,
        ] {
            let flags = Line::parse_from(line.split(' ')).flags;
            let listed = flags.listed();
            let listed: Vec<_> = listed.iter().map(|it| (&*it.name, &*it.source, it.commit.as_deref())).collect();
            assert_eq!(listed, [("a", "org/a", Some("v2")), ("/b@c", "/b@c", None)], "{line}");
            assert_eq!(flags.max_loras(&ModelOptions::default()), 3);
        }
        assert!(["=a", "a=", "{", r#"{"name":"a"}"#].iter().all(|text| adapter(text).is_err()));
    }
}
