//! A mutator that keeps JSON well-formed, so that most inputs get past the parser to what we wrote.

use libfuzzer_sys::fuzzer_mutate;
use serde_json::{Value, json};

/// Where the tiny checkpoints are.
pub const CHECKPOINTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/checkpoints");

struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % bound
    }

    /// Any value within `value`, or that itself.
    fn place<'a>(&mut self, value: &'a mut Value) -> &'a mut Value {
        let children = value.as_array().map(Vec::len).or(value.as_object().map(|fields| fields.len())).unwrap_or(0);
        if children == 0 || self.below(8) == 0 {
            return value;
        }
        let child = self.below(children);
        match value {
            Value::Array(items) => self.place(&mut items[child]),
            Value::Object(fields) => self.place(fields.values_mut().nth(child).expect("it was counted")),
            other => other,
        }
    }
}

/// For `fuzz_mutator!`. What is not JSON, and every fourth input, gets libFuzzer's own mutations.
pub fn mutate_json(data: &mut [u8], size: usize, max_size: usize, seed: u32) -> usize {
    let mut dice = Dice(seed.into());
    if dice.below(4) > 0
        && let Ok(mut document) = serde_json::from_slice::<Value>(&data[..size])
    {
        mutate(&mut document, &mut dice);
        let text = document.to_string();
        if text.len() <= max_size {
            data[..text.len()].copy_from_slice(text.as_bytes());
            return text.len();
        }
    }
    fuzzer_mutate(data, size, max_size)
}

fn mutate(document: &mut Value, dice: &mut Dice) {
    let other = dice.place(document).clone();
    let (place, way) = (dice.place(document), dice.below(6));
    match place {
        Value::Object(fields) if way < 3 && !fields.is_empty() => {
            let doomed = fields.keys().nth(dice.below(fields.len())).cloned();
            fields.retain(|key, _| Some(key) != doomed.as_ref());
        }
        Value::Array(items) if way < 2 => drop(items.pop()),
        Value::Array(items) if way == 2 => items.extend(items.clone()),
        Value::String(text) if way < 3 => {
            let (length, mut bytes) = (text.len(), text.clone().into_bytes());
            bytes.resize(length + 16, 0);
            let length = fuzzer_mutate(&mut bytes, length, length + 16);
            *text = String::from_utf8_lossy(&bytes[..length]).into_owned();
        }
        Value::Number(_) if way < 2 => *place = json!(1_u64 << dice.below(64)),
        Value::Number(_) if way == 2 => *place = json!(dice.below(70)),
        _ if way == 3 => *place = other,
        _ => {
            let edges = json!([
                null,
                true,
                false,
                0,
                1,
                -1,
                3,
                0.5,
                1e-40,
                1e39,
                u32::MAX,
                i64::MIN,
                u64::MAX,
                "",
                "é",
                [],
                {},
                [[]]
            ]);
            *place = edges[dice.below(edges.as_array().map_or(1, Vec::len))].clone();
        }
    }
}
