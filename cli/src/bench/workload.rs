//! What to send: named lists of request lengths.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

const BUILT_IN: &str = include_str!("../../../bench/workloads.json");
const MAX_TOKENS: f64 = (1 << 24) as f64;

/// Requests that are all sent at once.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Workload {
    pub name: String,
    pub temperature: f64,
    pub requests: Vec<Lengths>,
    /// Fields that are added to each request, or replace its own.
    pub extra_body: Map<String, Value>,
    /// The models that its requests name in turn, in place of the client's.
    pub spread: Vec<String>,
}

/// In tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lengths {
    pub prompt: usize,
    pub output: usize,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    temperature: Option<f64>,
    requests: Vec<(f64, f64)>,
}

impl Workload {
    pub fn default_runs(&self) -> u32 {
        // It is long enough to be steady.
        if self.name == "mixed" { 2 } else { 5 }
    }

    fn new(name: &str, entry: Value) -> Result<Self> {
        let entry: Entry = serde_json::from_value(entry)?;
        ensure!(!entry.requests.is_empty(), "it has no requests");
        let count = |tokens: f64| {
            let is_valid = tokens.fract() == 0.0 && (1.0..=MAX_TOKENS).contains(&tokens);
            ensure!(is_valid, "a length is {tokens}; it must be a whole number from 1 to {MAX_TOKENS}");
            Ok(tokens as usize)
        };
        let lengths = |&(prompt, output)| Ok(Lengths { prompt: count(prompt)?, output: count(output)? });
        let requests = entry.requests.iter().map(lengths).collect::<Result<_>>()?;
        Ok(Self {
            name: name.to_owned(),
            temperature: entry.temperature.unwrap_or(0.0),
            requests,
            extra_body: Map::new(),
            spread: Vec::new(),
        })
    }
}

pub fn load(file: Option<&Path>) -> Result<Vec<Workload>> {
    let Some(path) = file else { return parse(BUILT_IN) };
    let workloads = std::fs::read_to_string(path).map_err(Into::into).and_then(|text| parse(&text));
    workloads.with_context(|| format!("cannot use the workloads in {}", path.display()))
}

fn parse(text: &str) -> Result<Vec<Workload>> {
    let entries: Map<String, Value> = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
    ensure!(!entries.is_empty(), "there are none");
    let workload = |(name, entry): (String, Value)| {
        let form = r#"{"temperature": 0, "requests": [[prompt tokens, output tokens], ...]}"#;
        Workload::new(&name, entry).with_context(|| format!("workload {name:?} must be {form}"))
    };
    entries.into_iter().map(workload).collect()
}

/// Those named, in that order, or all if none is.
pub fn select(all: Vec<Workload>, names: &[String]) -> Result<Vec<Workload>> {
    if names.is_empty() {
        return Ok(all);
    }
    let find = |name: &String| {
        all.iter().find(|workload| workload.name == name.trim()).cloned().with_context(|| {
            let known: Vec<_> = all.iter().map(|workload| workload.name.as_str()).collect();
            format!("there is no workload {name:?}; choose from {}", known.join(", "))
        })
    };
    names.iter().map(find).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_built_in_workloads_are_the_documented_ones() {
        let all = load(None).unwrap();
        let shapes: Vec<_> =
            all.iter().map(|w| (&*w.name, w.requests.len(), w.temperature, w.default_runs())).collect();
        assert_eq!(
            shapes,
            [("single", 1, 0.0, 5), ("batch32", 32, 0.0, 5), ("mixed", 256, 1.0, 2), ("prefill", 1, 0.0, 5)]
        );
        let chosen = select(all.clone(), &["prefill".to_owned()]).unwrap();
        assert_eq!(chosen[0].requests, [Lengths { prompt: 8192, output: 1 }]);
        assert!(select(all, &["singel".to_owned()]).unwrap_err().to_string().contains("choose from single, batch32"));
    }

    #[test]
    fn a_file_is_read_leniently_and_refused_clearly() {
        let workloads = parse("\u{feff}{\"a\": {\"requests\": [[8.0, 2]]}}\r\n").unwrap();
        assert_eq!(workloads[0].requests, [Lengths { prompt: 8, output: 2 }]);
        for (text, cause) in [
            ("{}", "none"),
            (r#"{"a": {"requests": []}}"#, "no requests"),
            (r#"{"a": {"requests": [[8, 0]]}}"#, "a length is 0"),
            (r#"{"a": {"requests": [[8, 1]], "temp": 1}}"#, "`temp`"),
        ] {
            let error = format!("{:#}", parse(text).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }
}
