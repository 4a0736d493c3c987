//! Measures a Lark grammar with its terminals written out.
//!
//! llguidance copies a terminal into each one that uses it, and counts that against none of its limits. Sixty terminals
//! that each use the next twice would keep it busy for ever.

use std::collections::HashMap;

use serde::de::IgnoredAny;

/// Stands for all that is not a terminal.
const RULES: &str = "";

#[derive(Default)]
struct Definition<'a> {
    bytes: u64,
    /// Once for each use.
    users: Vec<&'a str>,
    unmeasured_uses: usize,
}

/// None if terminals use each other in a circle.
pub fn expanded_bytes(lark: &str) -> Option<u64> {
    let mut definitions = definitions(lark);
    let leaves = definitions.iter().filter(|(_, definition)| definition.unmeasured_uses == 0);
    let (mut measured, mut total): (Vec<_>, _) = (leaves.map(|(&name, _)| name).collect(), 0_u64);
    while let Some(Definition { bytes, users, .. }) = measured.pop().and_then(|name| definitions.remove(name)) {
        total = total.saturating_add(bytes);
        for name in users {
            let user = definitions.get_mut(name)?;
            (user.bytes, user.unmeasured_uses) = (user.bytes.saturating_add(bytes), user.unmeasured_uses - 1);
            measured.extend((user.unmeasured_uses == 0).then_some(name));
        }
    }
    definitions.is_empty().then_some(total)
}

fn definitions(lark: &str) -> HashMap<&str, Definition<'_>> {
    let (mut definitions, mut current) = (HashMap::<_, Definition<'_>>::new(), RULES);
    let is_blank = |lexeme: &&str| lexeme.starts_with(['#', ' ', '\t', '\r']) || lexeme.starts_with("//");
    let mut lexemes = lexemes(lark).filter(|lexeme| !is_blank(lexeme)).peekable();
    while let Some(lexeme) = lexemes.next() {
        let is_terminal = lexeme.trim_start_matches('_').starts_with(|first: char| first.is_ascii_uppercase());
        match lexemes.peek().copied() {
            Some(":") if is_terminal => current = lexeme,
            _ if is_terminal => {
                definitions.entry(lexeme).or_default().users.push(current);
                definitions.entry(current).or_default().unmeasured_uses += 1;
            }
            next if lexeme == "\n" && !matches!(next, Some("|" | "\n")) => current = RULES,
            _ => definitions.entry(current).or_default().bytes += lexeme.len() as u64,
        }
    }
    definitions
}

/// Parts the text where llguidance does, as far as that decides what is a terminal's name.
fn lexemes(mut rest: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let first = rest.chars().next()?;
        let run =
            |is_part: fn(char) -> bool| rest[1..].find(|letter| !is_part(letter)).map_or(rest.len(), |end| end + 1);
        let length = match first {
            _ if first == '#' || rest.starts_with("//") => run(|letter| letter != '\n'),
            '"' | '/' => quoted_length(rest.as_bytes()),
            '<' => run(|letter| !letter.is_whitespace() && !"<>".contains(letter)),
            '%' => {
                let keyword = run(|letter| letter.is_ascii_lowercase());
                let has_json = ["%json", "%regex", "%llguidance"].contains(&&rest[..keyword]);
                let mut values = serde_json::Deserializer::from_str(&rest[keyword..]).into_iter::<IgnoredAny>();
                match has_json.then(|| values.next()) {
                    None => keyword,
                    Some(Some(Ok(_))) => keyword + values.byte_offset(),
                    // llguidance stops here too.
                    Some(_) => rest.len(),
                }
            }
            'A'..='Z' | '_' if !rest[1..].starts_with(|next: char| first == '_' && next.is_ascii_lowercase()) => {
                run(|letter| letter.is_ascii_uppercase() || letter.is_ascii_digit() || "_-".contains(letter))
            }
            _ => first.len_utf8(),
        };
        let lexeme;
        (lexeme, rest) = rest.split_at(length);
        Some(lexeme)
    })
}

fn quoted_length(text: &[u8]) -> usize {
    let mut place = 1;
    while place < text.len() && text[place] != text[0] {
        place += if text[place] == b'\\' { 2 } else { 1 };
    }
    text.len().min(place + 1)
}
