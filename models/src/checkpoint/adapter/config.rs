//! PEFT's `adapter_config.json`.

use std::path::Path;

use fancy_regex::Regex;
use serde_json::Value;

use crate::Result;
use crate::json::{Document, Fields};

const MERGE: &str = "merge the adapter into its model with PEFT's `merge_and_unload`, and serve that";
/// Settings that ask for more than a low-rank sum, with what each means.
const UNSUPPORTED: [(&str, &str); 11] = [
    ("use_dora", "DoRA"),
    ("use_qalora", "QA-LoRA"),
    ("use_bdlora", "block-diagonal LoRA"),
    ("alora_invocation_tokens", "activated LoRA"),
    ("arrow_config", "Arrow routing"),
    ("kasa_config", "KaSA"),
    ("lora_bias", "a bias in the update"),
    ("modules_to_save", "replacing whole modules"),
    ("trainable_token_indices", "training rows of the embedding"),
    ("target_parameters", "adapting bare parameters, such as experts,"),
    ("layer_replication", "repeating layers"),
];
/// These ways of starting to train also change the base model's weights.
const REWRITING_STARTS: [&str; 6] = ["pissa", "olora", "corda", "loftq", "lora_ga", "astra"];
const PEFT_DEFAULT: f64 = 8.0;

pub struct Config {
    ranks: ByModule,
    alphas: ByModule,
    is_rank_stabilised: bool,
}

/// The first pattern that matches the end of a module's name gives its value.
struct ByModule {
    patterns: Vec<(Regex, f64)>,
    usual: f64,
}

impl Config {
    pub fn parse(path: &Path, text: &str) -> Result<Self> {
        let document = Document::parse(path, text)?;
        let fields = document.fields();
        if fields.text("peft_type")?.is_some_and(|kind| !kind.eq_ignore_ascii_case("lora")) {
            return Err(fields.refuse("peft_type", format!("only LORA is supported; {MERGE}")));
        }
        for (key, meaning) in UNSUPPORTED {
            if fields.get(key).is_some_and(|value| *value != false && !value.as_array().is_some_and(Vec::is_empty)) {
                return Err(fields.refuse(key, format!("{meaning} is not supported; {MERGE}")));
            }
        }
        if fields.text("bias")?.is_some_and(|trained| trained != "none") {
            return Err(fields.refuse("bias", format!("trained biases are not supported; {MERGE}")));
        }
        let start = fields.get("init_lora_weights").and_then(Value::as_str).unwrap_or_default().to_lowercase();
        if REWRITING_STARTS.iter().any(|name| start.starts_with(name)) {
            let cure = "it was trained on changed base weights; save it with PEFT's \
                `path_initial_model_for_weight_conversion`, or merge it into its model";
            return Err(fields.refuse("init_lora_weights", cure));
        }
        Ok(Self {
            ranks: ByModule::read(&fields, "r", "rank_pattern")?,
            alphas: ByModule::read(&fields, "lora_alpha", "alpha_pattern")?,
            is_rank_stabilised: fields.flag("use_rslora")?.unwrap_or(false),
        })
    }

    pub fn rank(&self, module: &str) -> usize {
        self.ranks.of(module) as usize
    }

    /// Multiplies the module's update.
    pub fn scale(&self, module: &str) -> f32 {
        let rank = self.ranks.of(module);
        (self.alphas.of(module) / if self.is_rank_stabilised { rank.sqrt() } else { rank }) as f32
    }
}

impl ByModule {
    fn read(fields: &Fields<'_>, key: &str, patterns_key: &str) -> Result<Self> {
        let (number, mut patterns) = (|fields: &Fields<'_>, key: &str| fields.number(key, -1e9..=1e9), Vec::new());
        if let Some(given) = fields.object(patterns_key)? {
            for pattern in given.keys() {
                let regex = Regex::new(&format!(r"^(?:.*\.)?(?:{pattern})$"))
                    .map_err(|error| given.refuse(pattern, format!("its key must be a regular expression: {error}")))?;
                patterns.extend(number(&given, pattern)?.map(|value| (regex, value)));
            }
        }
        Ok(Self { patterns, usual: number(fields, key)?.unwrap_or(PEFT_DEFAULT) })
    }

    fn of(&self, module: &str) -> f64 {
        let found = self.patterns.iter().find(|(regex, _)| regex.is_match(module).unwrap_or(false));
        found.map_or(self.usual, |&(_, value)| value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scale_follows_the_first_pattern_that_matches_whole_parts_of_a_name() {
        let read = |more: &str| {
            let text = format!(
                r#"{{"r": 4, "lora_alpha": 8, "rank_pattern": {{"1.mlp.up_proj": 16, "up_proj": 2}},
                    "alpha_pattern": {{"^model.layers.[01].mlp.up_proj": 48}} {more}}}"#
            );
            Config::parse(Path::new("adapter_config.json"), &text).unwrap()
        };
        let modules = ["1.mlp.up_proj", "11.mlp.up_proj", "0.mlp.up_proj", "1.mlp.gate_up_proj"];
        let scales = |config: Config| modules.map(|module| config.scale(&format!("model.layers.{module}")));
        assert_eq!(scales(read("")), [3.0, 4.0, 24.0, 2.0]);
        let [first, .., last] = scales(read(r#", "use_rslora": true"#));
        assert_eq!([first, last], [12.0, 4.0]);
    }
}
