//! Reads a placement that an operator wrote.

use std::{fs, io, path::Path};

use anyhow::{Context, bail, ensure};
use flotilla_cluster::LayerExperts;
use serde_json::Value;

const FORM: &str = r#"give {"layers": [{"layer": 0, "ranks": [[0, 1], [2, 3]]}]}, as `experts show --json` prints it"#;

pub fn read(path: &Path) -> anyhow::Result<Vec<LayerExperts>> {
    let text = if path == Path::new("-") { io::read_to_string(io::stdin()) } else { fs::read_to_string(path) };
    let text = text.with_context(|| format!("cannot read --file {}", path.display()))?;
    parse(&text).with_context(|| format!("--file {} is refused, and the old placement stays", path.display()))
}

/// A placement, a list of one placement, or a list of layers.
fn parse(text: &str) -> anyhow::Result<Vec<LayerExperts>> {
    let whole: Value = serde_json::from_str(text.trim_start_matches('\u{feff}')).context("it is not JSON")?;
    let layers = match whole.as_array().map(Vec::as_slice) {
        None => &whole["layers"],
        Some([only]) => only.get("layers").unwrap_or(&whole),
        Some(several @ [first, ..]) if first.get("layers").is_some() => {
            bail!("it holds {} placements; keep one", several.len())
        }
        Some(_) => &whole,
    };
    let layers = layers.as_array().map(Vec::as_slice).unwrap_or_default();
    ensure!(!layers.is_empty(), "it has no layers; {FORM}");
    let layer = |(index, layer): (usize, &Value)| {
        serde_json::from_value(layer.clone()).map_err(|error| anyhow::anyhow!("in entry {index}, {error}; {FORM}"))
    };
    layers.iter().enumerate().map(layer).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_placement_is_read_in_each_form_and_as_editors_save_it() {
        let layer = r#"{"layer": 2, "ranks": [[1], [0]], "tokens": [5, 7]}"#;
        for text in [
            format!("[{layer}]"),
            format!("\u{feff}{{\"layers\":\r\n[{layer}]}}\r\n"),
            format!(r#"[{{"id": "m/ep2+0", "layers": [{layer}]}}]"#),
        ] {
            assert_eq!(parse(&text).unwrap(), [LayerExperts { layer: 2, ranks: vec![vec![1], vec![0]] }], "{text}");
        }
    }

    #[test]
    fn anything_else_is_refused_with_the_reason() {
        for (text, words) in [
            ("", "not JSON"),
            ("7", "no layers"),
            ("[]", "no layers"),
            (r#"[{"layers": []}, {"layers": []}]"#, "2 placements"),
            (r#"[{"layer": 0}]"#, "entry 0, missing field `ranks`"),
            (r#"[{"layer": 0, "ranks": [[-1]]}]"#, "-1"),
        ] {
            let error = format!("{:#}", parse(text).unwrap_err());
            assert!(error.contains(words), "{text}: {error}");
        }
    }
}
