//! Turns a tiktoken file into the equivalent `tokenizer.json`.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use flotilla_models::TiktokenDialect;
use serde_json::{Map, Value, json};

use super::vocabulary::{byte_level_alphabet, special_token_json};

/// Published tokens are at most 128 bytes long. The work for a token grows with the square of its length.
const LONGEST_TOKEN: usize = 1024;

pub fn to_json(dialect: TiktokenDialect, file: &str) -> Result<Value, String> {
    let ranks = read_ranks(file)?;
    let letters: HashMap<u8, char> = byte_level_alphabet().into_iter().map(|(letter, byte)| (byte, letter)).collect();
    let spell = |bytes: &[u8]| bytes.iter().map(|byte| letters[byte]).collect::<String>();

    // tiktoken joins whichever neighbours make the token of the lowest rank.
    let mut tokens: Vec<_> = ranks.iter().collect();
    tokens.sort_by_key(|&(_, rank)| rank);
    let splits = tokens.iter().flat_map(|(token, _)| (1..token.len()).map(|cut| token.split_at(cut)));
    let splits = splits.filter(|(left, right)| ranks.contains_key(*left) && ranks.contains_key(*right));
    let merges: Vec<_> = splits.map(|(left, right)| format!("{} {}", spell(left), spell(right))).collect();

    let specials: Vec<_> = special_tokens(dialect).into_iter().zip(ranks.len()..).collect();
    let ordinary = tokens.iter().map(|&(token, &rank)| (spell(token), rank));
    let vocabulary: Map<_, _> = ordinary.chain(specials.clone()).map(|(token, id)| (token, id.into())).collect();
    let (normalizer, digits) = match dialect {
        TiktokenDialect::Qwen => (json!({"type": "NFC"}), r"\p{N}"),
        TiktokenDialect::Phi3Small => (Value::Null, r"\p{N}{1,3}"),
    };
    let words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+";
    let pattern = [words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"].join("|");
    let split = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    Ok(json!({
        "version": "1.0",
        "added_tokens": specials.iter().map(|(token, id)| special_token_json(*id, token)).collect::<Vec<_>>(),
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes]},
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": true},
    }))
}

/// Each line has a token in base64 and its rank, which is also its id.
fn read_ranks(file: &str) -> Result<HashMap<Vec<u8>, usize>, String> {
    let mut ranks = HashMap::new();
    for (line, number) in file.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()) {
        let entry = line.trim().split_once(char::is_whitespace).and_then(|(token, rank)| {
            let token = BASE64_STANDARD.decode(token).ok().filter(|token| token.len() <= LONGEST_TOKEN)?;
            Some((token, rank.trim().parse().ok()?))
        });
        let (token, rank) = entry.ok_or_else(|| format!("line {number} is not a token in base64 and its rank"))?;
        ranks.insert(token, rank);
    }
    let mut numbers: Vec<usize> = ranks.values().copied().collect();
    numbers.sort_unstable();
    if let Some((missing, _)) = numbers.iter().enumerate().find(|&(index, &rank)| index != rank) {
        return Err(format!("ranks must count up from 0, each with one token, and stop doing so at {missing}"));
    }
    match (0..=u8::MAX).find(|&byte| !ranks.contains_key(&[byte][..])) {
        Some(byte) => Err(format!("it has no token for the byte {byte}")),
        None => Ok(ranks),
    }
}

/// Their ids follow the last rank.
fn special_tokens(dialect: TiktokenDialect) -> Vec<String> {
    let named = |names: &str| names.split(' ').map(str::to_owned).collect::<Vec<_>>();
    let numbered = |stem: &str, numbers: std::ops::Range<u32>| numbers.map(|n| format!("{stem}_{n}")).collect();
    let names = match dialect {
        TiktokenDialect::Qwen => [named("endoftext im_start im_end"), numbered("extra", 0..205)].concat(),
        TiktokenDialect::Phi3Small => [
            named(
                "dummy_id_2 endoftext fim_prefix fim_middle fim_suffix system user assistant dummy_id_0 dummy_id_1 end",
            ),
            numbered("dummy_id", 3..12),
            named("endofprompt"),
            numbered("dummy_id", 12..87),
        ]
        .concat(),
    };
    names.iter().map(|name| format!("<|{name}|>")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn special_tokens_end_where_the_published_vocabularies_do() {
        assert_eq!(151_643 + special_tokens(TiktokenDialect::Qwen).len(), 151_851);
        let phi = special_tokens(TiktokenDialect::Phi3Small);
        assert_eq!(100_256 + phi.len(), 100_352);
        assert_eq!(
            [100_257, 100_266, 100_276].map(|id| &phi[id - 100_256]),
            ["<|endoftext|>", "<|end|>", "<|endofprompt|>"]
        );
    }

    #[test]
    fn a_damaged_file_is_refused_with_the_place() {
        for (file, cause) in [
            ("IQ== 0\r\n\r\nIg==", "line 3"),
            ("IQ== 0\n!! 1", "line 2"),
            ("IQ== 0\nIg== 2", "at 1"),
            ("IQ== 0\nIg== 0", "at 1"),
            ("IQ== 0", "the byte 0"),
        ] {
            let error = read_ranks(file).unwrap_err();
            assert!(error.contains(cause), "{file:?}: {error}");
        }
    }
}
