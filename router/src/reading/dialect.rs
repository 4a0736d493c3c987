//! Which markers a model uses: what its operator says, or else its template, or else its family.

use std::str::FromStr;

use flotilla_cluster::ModelSpec;

use super::formats::{
    DEEPSEEK_CALLS, FUNCTION, Format, GRANITE_CALLS, MISTRAL_ARGUMENTS, MISTRAL_CALLS, PYTHON_START, PYTHON_TAG,
    TOOL_CALL,
};

/// vLLM's names, and SGLang's.
const TOOL_CALL_PARSERS: [(&str, Format); 18] = [
    ("hermes", Format::Hermes),
    ("qwen", Format::Hermes),
    ("qwen25", Format::Hermes),
    ("granite4", Format::Hermes),
    ("qwen3_xml", Format::QwenXml),
    ("qwen3_coder", Format::QwenXml),
    ("llama3_json", Format::Llama),
    ("llama3", Format::Llama),
    ("llama4_json", Format::Llama),
    ("llama4_pythonic", Format::Llama),
    ("pythonic", Format::Llama),
    ("llama4", Format::Llama),
    ("mistral", Format::MistralList),
    ("deepseek_v3", Format::DeepSeekV3),
    ("deepseekv3", Format::DeepSeekV3),
    ("deepseek_v31", Format::DeepSeekV31),
    ("deepseekv31", Format::DeepSeekV31),
    ("granite", Format::Granite),
];

const REASONING_PARSERS: [(&str, ReasoningParser); 6] = [
    ("qwen3", ReasoningParser::MayThink),
    ("deepseek_v3", ReasoningParser::MayThink),
    ("deepseek_r1", ReasoningParser::AlwaysThinks),
    ("qwen3_thinking", ReasoningParser::AlwaysThinks),
    ("mistral", ReasoningParser::Mistral),
    ("none", ReasoningParser::Off),
];

/// A value of `--tool-call-parser`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ToolCallParser(Format);

/// A value of `--reasoning-parser`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReasoningParser {
    /// The model or its template may open a `<think>` block.
    MayThink,
    /// An answer starts inside one, with the marker or without.
    AlwaysThinks,
    /// `[THINK]`.
    Mistral,
    Off,
}

#[derive(Clone, Copy, Default)]
pub struct Parsers {
    pub tool_call: Option<ToolCallParser>,
    pub reasoning: Option<ReasoningParser>,
}

/// What a checkpoint shows of its markers.
pub struct Dialect {
    format: Format,
    reasoning: Option<ReasoningParser>,
    /// Some models of its family think, though its template has no sign of it.
    might_think: bool,
}

impl Dialect {
    /// `mentions` looks for a text in the chat template.
    pub fn observe(family: &str, mentions: impl Fn(&str) -> bool) -> Self {
        let is = |name: &str| family.contains(name);
        let format = match () {
            () if mentions(DEEPSEEK_CALLS) && mentions("```json") => Format::DeepSeekV3,
            () if mentions(DEEPSEEK_CALLS) => Format::DeepSeekV31,
            () if mentions(MISTRAL_CALLS) && mentions(MISTRAL_ARGUMENTS) => Format::MistralNamed,
            () if mentions(MISTRAL_CALLS) => Format::MistralList,
            () if mentions(GRANITE_CALLS) => Format::Granite,
            () if mentions(FUNCTION) && mentions("<parameter=") => Format::QwenXml,
            () if mentions(TOOL_CALL) => Format::Hermes,
            () if mentions(PYTHON_TAG) || mentions(PYTHON_START) || mentions("ipython") => Format::Llama,
            () if is("qwen3_5") => Format::QwenXml,
            () if is("deepseek") => Format::DeepSeekV3,
            () if is("granite") => Format::Granite,
            // A Llama or Mistral that was tuned on ChatML has learnt its calls too.
            () if is("llama") && !mentions("<|im_start|>") => Format::Llama,
            () if (is("mistral") || is("mixtral")) && !mentions("<|im_start|>") => Format::MistralList,
            () => Format::Hermes,
        };
        let is_used =
            |style: &ReasoningParser| style.markers().is_some_and(|(open, close)| mentions(open) || mentions(close));
        let reasoning = [ReasoningParser::Mistral, ReasoningParser::MayThink].into_iter().find(is_used);
        Self { format, reasoning, might_think: is("qwen3") || is("deepseek") }
    }

    pub(super) fn format(&self, chosen: Option<ToolCallParser>) -> Format {
        match (chosen, self.format) {
            // One name stands for both of Mistral's.
            (None, own) | (Some(ToolCallParser(Format::MistralList)), own @ Format::MistralNamed) => own,
            (Some(ToolCallParser(format)), _) => format,
        }
    }

    /// A grammar makes way for thinking only where the model is known to think.
    pub(super) fn reasoning(&self, chosen: Option<ReasoningParser>, is_constrained: bool) -> Option<ReasoningParser> {
        chosen.or(self.reasoning).or((self.might_think && !is_constrained).then_some(ReasoningParser::MayThink))
    }
}

impl ReasoningParser {
    pub(super) fn markers(self) -> Option<(&'static str, &'static str)> {
        match self {
            Self::MayThink | Self::AlwaysThinks => Some(("<think>", "</think>")),
            Self::Mistral => Some(("[THINK]", "[/THINK]")),
            Self::Off => None,
        }
    }
}

/// A name that only a later build knows leaves the choice to the checkpoint.
impl From<&ModelSpec> for Parsers {
    fn from(spec: &ModelSpec) -> Self {
        Self {
            tool_call: spec.tool_call_parser.as_ref().and_then(|name| name.parse().ok()),
            reasoning: spec.reasoning_parser.as_ref().and_then(|name| name.parse().ok()),
        }
    }
}

impl FromStr for ToolCallParser {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        named(&TOOL_CALL_PARSERS, name).map(Self)
    }
}

impl FromStr for ReasoningParser {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        named(&REASONING_PARSERS, name)
    }
}

fn named<T: Copy>(table: &[(&str, T)], name: &str) -> Result<T, String> {
    let name = name.trim().to_lowercase().replace('-', "_");
    let names = || table.iter().map(|(known, _)| *known).collect::<Vec<_>>().join(", ");
    let found = table.iter().find(|(known, _)| *known == name);
    found.map(|(_, value)| *value).ok_or_else(|| format!("give auto, or one of: {}", names()))
}
