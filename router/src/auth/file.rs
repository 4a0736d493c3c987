//! Named keys on disk: lines of `name: key`, or a folder with a file for each name.

use std::path::Path;

use flotilla_cluster::security::{File, Result};

use super::keys::Key;

const LONGEST_NAME: usize = 128;

#[derive(PartialEq)]
pub enum Source {
    Lines(File),
    Folder(Vec<File>),
}

impl Source {
    pub fn read(path: &Path) -> Result<Self> {
        if path.is_dir() { File::read_folder(path).map(Self::Folder) } else { File::read(path).map(Self::Lines) }
    }

    pub fn keys(&self) -> Result<Vec<Key>> {
        let mut keys = Vec::new();
        match self {
            Self::Lines(file) => add_lines(&mut keys, file.text()?).map_err(|complaint| file.error(complaint))?,
            Self::Folder(files) => files.iter().try_for_each(|file| {
                let name = file.path.file_name().unwrap_or_default().to_string_lossy();
                add(&mut keys, &name, file.text()?.trim())
                    .map_err(|complaint| file.error(format!("is bad: {complaint}")))
            })?,
        }
        if keys.is_empty() {
            tracing::warn!("--api-keys-file has no keys, so it lets nobody in");
        }
        Ok(keys)
    }
}

/// A complaint quotes nothing from the text, since any part of a bad line may be a key.
fn add_lines(keys: &mut Vec<Key>, text: &str) -> std::result::Result<(), String> {
    // More likely a write that failed than a wish to shut everybody out.
    if text.trim().is_empty() {
        return Err("is empty; write lines of `name: key`, or only a comment to let nobody in".into());
    }
    for (number, line) in (1..).zip(text.lines().map(str::trim)) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let outcome = match line.split_once([':', '=']) {
            // Otherwise a bare key in base 64 would be a name, with its padding for a key.
            Some((name, key)) if !key.starts_with('=') => add(keys, value(name), value(key)),
            _ => Err("write it as `name: key`".to_owned()),
        };
        outcome.map_err(|complaint| format!("is bad at line {number}: {complaint}"))?;
    }
    Ok(())
}

/// Without a comment after it or quotes around it.
fn value(text: &str) -> &str {
    let comment = [" #", "\t#"].iter().filter_map(|start| text.find(start)).min();
    let text = text[..comment.unwrap_or(text.len())].trim();
    ['"', '\''].iter().find_map(|&quote| text.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(text)
}

fn add(keys: &mut Vec<Key>, name: &str, key: &str) -> std::result::Result<(), String> {
    let is_plain = name.chars().all(|letter| letter.is_alphanumeric() || "-_.@/ ".contains(letter));
    if !is_plain || !(1..=LONGEST_NAME).contains(&name.chars().count()) {
        return Err(format!("a name is 1 to {LONGEST_NAME} letters, digits, spaces, '-', '_', '.', '@' and '/'"));
    }
    let key = Key::new(name, key).map_err(|complaint| format!("the key {complaint}"))?;
    if keys.iter().any(|other| other.name != key.name && other.fingerprint == key.fingerprint) {
        return Err("the key already has another name".into());
    }
    keys.push(key);
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use flotilla_cluster::security::Secret;
    use tempfile::TempDir;

    use crate::auth::ApiKeys;

    fn load(files: &[(&str, &str)], path: &str) -> Result<impl Fn(&str) -> Option<String> + use<>, String> {
        let folder = TempDir::new().unwrap();
        files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
        let keys = ApiKeys::load(&[Secret::new("given\n")], Some(folder.path().join(path)));
        let keys = keys.map_err(|error| error.to_string())?;
        Ok(move |key: &str| keys.name_of(key.as_bytes()).map(|name| name.as_str().to_owned()))
    }

    #[test]
    fn files_are_read_as_people_save_them() {
        let text =
            "\u{feff}# keys\r\nweb: sk-1\r\n\r\n  batch jobs = \"sk:2==\"  # until May\r\nweb:'sk#3'\r\n#old: sk-4";
        let name_of = load(&[("keys", text)], "keys").unwrap();
        let names = ["sk-1", "sk:2==", "sk#3", "given"].map(|key| name_of(key).unwrap());
        assert_eq!(names, ["web", "batch jobs", "web", "key-1"]);
        assert_eq!(["sk-4", "sk-", "sk-11", "web", ""].map(name_of), [const { None }; 5]);
    }

    #[test]
    fn a_folder_has_a_file_for_each_name() {
        let name_of = load(&[("web", "sk-1\n"), ("batch", "sk:2"), (".web.swp", "sk-3")], "").unwrap();
        assert_eq!(["sk-1", "sk:2", "sk-3"].map(name_of), [Some("web".into()), Some("batch".into()), None]);
    }

    #[test]
    fn a_bad_line_is_named_and_never_quoted() {
        for line in
            ["hunter2", "hunter2=", "hunter2==", ": hunter2", "b: hunter2 x", "b: hunter2é", "<b>: hunter2", "b: k"]
        {
            let error = load(&[("keys", &format!("a: k\n{line}"))], "keys").err().expect(line);
            assert!(error.contains("line 2") && !error.contains("hunter2"), "{error}");
        }
        assert!(load(&[("keys", "\n")], "keys").err().unwrap().contains("is empty"));
        assert!(load(&[], "keys").err().unwrap().contains("cannot be read"));
    }
}
