//! Reads Python's literals, and JSON's, as JSON text.

use serde_json::{Number, Value};

use super::cursor::{Cursor, Halt, Parsed};

const MAX_DEPTH: usize = 64;

pub fn literal(cursor: &mut Cursor) -> Parsed<String> {
    nested(cursor, 0)
}

/// A JSON object of these names and JSON texts.
pub fn object(members: Vec<(&str, String)>) -> String {
    let members: Vec<_> = members.into_iter().map(|(name, json)| format!("{}: {json}", Value::from(name))).collect();
    format!("{{{}}}", members.join(", "))
}

fn nested(cursor: &mut Cursor, depth: usize) -> Parsed<String> {
    if depth > MAX_DEPTH {
        return Err(Halt::Misfit);
    }
    for (open, close) in [("[", "]"), ("(", ")")] {
        if cursor.take(open)? {
            return Ok(format!("[{}]", cursor.list(close, |cursor| nested(cursor, depth + 1))?.join(", ")));
        }
    }
    if cursor.take("{")? {
        return Ok(format!("{{{}}}", cursor.list("}", |cursor| member(cursor, depth + 1))?.join(", ")));
    }
    for quote in ["\"\"\"", "'''", "\"", "'"] {
        if cursor.take(quote)? {
            return Ok(Value::from(string(cursor, quote)?).to_string());
        }
    }
    Ok(match cursor.word(|letter| !letter.is_ascii_alphanumeric() && !".+-".contains(letter))? {
        "True" | "true" => "true".to_owned(),
        "False" | "false" => "false".to_owned(),
        "None" | "null" => "null".to_owned(),
        number if number.parse::<Number>().is_ok() => number.to_owned(),
        number => number.parse().ok().and_then(Number::from_f64).ok_or(Halt::Misfit)?.to_string(),
    })
}

fn member(cursor: &mut Cursor, depth: usize) -> Parsed<String> {
    let key = match nested(cursor, depth)? {
        key if key.starts_with(['[', '{']) => return Err(Halt::Misfit),
        key if key.starts_with('"') => key,
        key => format!("\"{key}\""),
    };
    cursor.expect(":")?;
    Ok(format!("{key}: {}", nested(cursor, depth)?))
}

/// In UTF-16 until the end, since JSON spells some characters as two escapes.
fn string(cursor: &mut Cursor, quote: &str) -> Parsed<String> {
    let mut units = Vec::new();
    while !cursor.rest.starts_with(quote) {
        let letter = match next(cursor)? {
            '\\' => match next(cursor)? {
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                'b' => '\u{8}',
                'f' => '\u{c}',
                'U' => char::from_u32(hexadecimal(cursor, 8)?).ok_or(Halt::Misfit)?,
                kind @ ('x' | 'u') => {
                    units.push(hexadecimal(cursor, if kind == 'x' { 2 } else { 4 })? as u16);
                    continue;
                }
                '\n' => continue,
                letter @ ('\\' | '\'' | '"' | '/') => letter,
                letter => {
                    units.push(b'\\'.into());
                    letter
                }
            },
            letter => letter,
        };
        units.extend_from_slice(letter.encode_utf16(&mut [0; 2]));
    }
    cursor.rest = &cursor.rest[quote.len()..];
    Ok(String::from_utf16_lossy(&units))
}

fn next(cursor: &mut Cursor) -> Parsed<char> {
    let letter = cursor.rest.chars().next().ok_or(cursor.short())?;
    cursor.rest = &cursor.rest[letter.len_utf8()..];
    Ok(letter)
}

fn hexadecimal(cursor: &mut Cursor, digits: usize) -> Parsed<u32> {
    (0..digits).try_fold(0, |value, _| Ok(value << 4 | next(cursor)?.to_digit(16).ok_or(Halt::Misfit)?))
}
