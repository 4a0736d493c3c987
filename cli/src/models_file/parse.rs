//! The format of a models file: a line for each model, with the arguments of `flotilla model add`.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow, bail};
use clap::{CommandFactory, FromArgMatches, Parser};
use flotilla_cluster::ModelSpec;

use crate::{
    catalog,
    flags::{ModelFlags, PlacementFlags, respell},
};

#[derive(Parser)]
#[command(no_binary_name = true, args_override_self = true, disable_help_flag = true)]
struct Line {
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    placement: PlacementFlags,
}

/// The models as they were asked for.
pub fn parse(text: &str) -> anyhow::Result<Vec<ModelSpec>> {
    let (mut requests, mut taken, mut continued) = (Vec::new(), BTreeMap::new(), String::new());
    // The empty line ends a last one that is continued.
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines().chain([""])) {
        let is_comment = line.trim_start().starts_with('#');
        if let Some(start) = line.trim_end().strip_suffix('\\').filter(|_| !is_comment) {
            continued += start;
            continue;
        }
        let line = std::mem::take(&mut continued) + line;
        let Some(request) = parse_line(&line).with_context(|| format!("line {number}"))? else { continue };
        for name in catalog::all_names(&request) {
            if let Some(earlier) = taken.insert(name.clone(), number).filter(|&earlier| earlier != number) {
                bail!("lines {earlier} and {number} both name a model {name:?}; give one another --served-model-name");
            }
        }
        requests.push(request);
    }
    Ok(requests)
}

fn parse_line(line: &str) -> anyhow::Result<Option<ModelSpec>> {
    let words = shlex::split(line).context("a quotation is not closed")?;
    if words.is_empty() {
        return Ok(None);
    }
    // A line means the same on every coordinator, whatever its variables.
    let command = Line::command().mut_args(|flag| flag.env(None::<&str>));
    let matches = command.try_get_matches_from(words.into_iter().map(|word| respell(word.into())));
    let line = matches.and_then(|matches| Line::from_arg_matches(&matches)).map_err(|error| {
        let text = error.to_string();
        let cause = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        anyhow!(cause.split_whitespace().collect::<Vec<_>>().join(" "))
    })?;
    line.placement.applied_to(line.model.given.request(line.model.source())).map(Some)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let clean = parse("org/a -tp 2 --pool big\n'/models/b c' --served-model-name b\n").unwrap();
        let read: Vec<_> = clean.iter().map(|it| (&*it.name, &*it.source, it.options.tp, &*it.pool)).collect();
        assert_eq!(read, [("org/a", "org/a", Some(2), "big"), ("b", "/models/b c", None, "default")]);
        let untidy = "\u{feff}# Ours\\\r\n  org/a --tp=2 \\\r\n --pool big # why\r\n\r\n\"/models/b c\" --served-model-name b \\";
        assert_eq!(parse(untidy).unwrap(), clean);
        assert_eq!(parse("").unwrap(), []);
    }

    #[test]
    fn a_mistake_is_refused_with_its_line() {
        for (text, cause) in [
            ("a\n\nb --tp 0", "line 3: invalid value '0' for '--tp <N>'"),
            ("a --tpp 2", "line 1: unexpected argument '--tpp'"),
            ("--tp 2", "line 1: the following required arguments were not provided: <MODEL>"),
            ("a 'b", "line 1: a quotation is not closed"),
            ("a --min-replicas 3 --max-replicas 2", "line 1: --min-replicas is 3"),
            ("a\nb --served-model-name b --served-model-name a", "lines 1 and 2 both name a model \"a\""),
        ] {
            let error = format!("{:#}", parse(text).unwrap_err());
            assert!(error.starts_with(cause), "{error}");
        }
    }
}
