//! docs/api.md against the code that reads requests.

use std::{collections::BTreeSet, fs, path::Path};

/// Literals of that code which are neither a request's field nor a value of one.
const NOT_FIELDS: [&str; 9] =
    ["_url", "embedding", "http", "identity", "list", "object", "prompt_tokens", "resp", "total_tokens"];

fn is_word(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_')
}

/// The words between pairs of backticks.
fn code_words(text: &str) -> impl Iterator<Item = &str> {
    let words =
        text.split('`').skip(1).step_by(2).flat_map(|code| code.split(|it: char| !it.is_alphanumeric() && it != '_'));
    words.filter(|word| is_word(word))
}

/// Every string literal that is one word, outside tests.
fn literals(path: &Path) -> Vec<String> {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().flat_map(|entry| literals(&entry.unwrap().path())).collect();
    }
    let source = fs::read_to_string(path).unwrap();
    let lines = source.lines().take_while(|line| *line != "#[cfg(test)]").filter(|line| !line.trim().starts_with("//"));
    lines.flat_map(|line| line.split('"').skip(1).step_by(2)).filter(|text| is_word(text)).map(str::to_owned).collect()
}

#[test]
fn the_manual_has_every_field_that_is_read_and_no_other() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let manual = fs::read_to_string(source.join("../../docs/api.md")).unwrap();
    let prose: String = manual.split("```").step_by(2).collect();
    let documented: BTreeSet<_> = code_words(&prose).chain(NOT_FIELDS).collect();
    let read: BTreeSet<_> =
        ["http/input", "http/embeddings.rs"].iter().flat_map(|it| literals(&source.join(it))).collect();
    assert!(read.contains("temperature"));
    let missing: Vec<_> = read.iter().filter(|name| !documented.contains(name.as_str())).collect();
    assert!(missing.is_empty(), "docs/api.md lacks {missing:?}");

    let known: BTreeSet<_> =
        ["request", "media", "reading"].iter().flat_map(|it| literals(&source.join(it))).chain(read).collect();
    let rows = prose.split("\n\n").filter(|block| block.starts_with("| Field |")).flat_map(str::lines);
    let listed: Vec<_> = rows.filter_map(|row| row.split('|').nth(1)).flat_map(code_words).collect();
    assert!(listed.contains(&"temperature"));
    let invented: Vec<_> = listed.iter().filter(|&&name| !known.contains(name)).collect();
    assert!(invented.is_empty(), "nothing reads {invented:?}");
}
