//! Parsers for flags' values. An error completes clap's "invalid value 'x' for '--flag': ".

use std::time::Duration;

const LONGEST_WAIT_SECONDS: f64 = 1e7;
const LONGEST_NAME: usize = 253;

/// A whole number from `LEAST` to `MOST`. As in vLLM, `k` and `m` are powers of 1,000, and `K` and `M` of 1,024.
pub fn count<const LEAST: u32, const MOST: u32>(text: &str) -> Result<u32, String> {
    scaled(text, &[("", 1.0), ("k", 1e3), ("K", 1024.0), ("m", 1e6), ("M", 1024.0 * 1024.0)])
        .filter(|value| value.fract() == 0.0 && (f64::from(LEAST)..=f64::from(MOST)).contains(value))
        .map(|value| value as u32)
        .ok_or_else(|| format!("give a whole number from {LEAST} to {MOST}"))
}

/// A number, or `None` to leave the choice to the cluster.
pub type Pin = Option<u32>;

/// `auto`, or a count from 1 to `MOST`.
pub fn pin<const MOST: u32>(text: &str) -> Result<Pin, String> {
    if text.trim().eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    count::<1, MOST>(text).map(Some).map_err(|advice| advice + ", or auto")
}

/// The name of a cluster, pool, host or process. It becomes part of keys, labels and commands.
pub fn name(text: &str) -> Result<String, String> {
    let text = text.trim();
    let plain = text.chars().all(|letter| letter.is_alphanumeric() || "-_.:".contains(letter));
    if plain && text.starts_with(char::is_alphanumeric) && text.len() <= LONGEST_NAME {
        return Ok(text.to_owned());
    }
    Err(format!("give up to {LONGEST_NAME} letters, digits, '-', '_', '.' and ':', starting with a letter or a digit"))
}

pub fn bytes(text: &str) -> Result<usize, String> {
    let binary = |power| 1024_f64.powi(power);
    let units = [
        ("", 1.0),
        ("b", 1.0),
        ("kb", 1e3),
        ("mb", 1e6),
        ("gb", 1e9),
        ("kib", binary(1)),
        ("mib", binary(2)),
        ("gib", binary(3)),
        ("mi", binary(2)),
        ("gi", binary(3)),
    ];
    scaled(&text.to_lowercase(), &units)
        .filter(|value| (1.0..=binary(5)).contains(value))
        .map(|value| value as usize)
        .ok_or_else(|| "give a size such as 65536, 500KB, 32MiB or 2GiB".to_owned())
}

/// Bytes, or `None` to leave the choice to the cluster.
pub type Budget = Option<u64>;

pub fn budget(text: &str) -> Result<Budget, String> {
    match text.trim().to_lowercase().as_str() {
        "auto" => Ok(None),
        "0" => Ok(Some(0)),
        _ => bytes(text).map(|bytes| Some(bytes as u64)).map_err(|advice| advice + ", or 0, or auto"),
    }
}

pub fn duration(text: &str) -> Result<Duration, String> {
    scaled(text, &[("", 1.0), ("s", 1.0), ("ms", 1e-3), ("m", 60.0), ("h", 3600.0)])
        .filter(|&seconds| seconds > 0.0 && seconds <= LONGEST_WAIT_SECONDS)
        .map(Duration::from_secs_f64)
        .ok_or_else(|| "give a time above zero, in seconds or such as 500ms or 2m".to_owned())
}

/// The time between repeats, or `None` for no repeats.
pub type Interval = Option<Duration>;

pub fn interval(text: &str) -> Result<Interval, String> {
    if text.trim().eq_ignore_ascii_case("off") {
        return Ok(None);
    }
    duration(text).map(Some).map_err(|advice| advice + ", or off")
}

pub fn fraction(text: &str) -> Result<f32, String> {
    let value = text.trim().parse().ok().filter(|&value: &f32| value > 0.0 && value <= 1.0);
    value.ok_or_else(|| "give a fraction above 0 and at most 1, such as 0.9".to_owned())
}

fn scaled(text: &str, units: &[(&str, f64)]) -> Option<f64> {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (_, scale) = units.iter().find(|(name, _)| *name == unit)?;
    // Rounding undoes the error in a product such as 1.001 × 1,000.
    Some((number.trim_end().parse::<f64>().ok()? * scale * 1e6).round() / 1e6)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_take_suffixes_and_keep_to_their_range() {
        let count = count::<1, 100_000>;
        for (text, value) in [("7", 7), (" 7\r", 7), ("7.0", 7), ("32k", 32_000), ("32K", 32_768), ("1.001k", 1001)] {
            assert_eq!(count(text), Ok(value));
        }
        for text in ["", "0", "-1", "1.5", "1M", "inf", "NaN", "k", "3x"] {
            assert_eq!(count(text).unwrap_err(), "give a whole number from 1 to 100000");
        }
    }

    #[test]
    fn sizes_and_times_take_units() {
        assert_eq!([bytes("100"), bytes("32MiB"), bytes("1.5 kb")], [Ok(100), Ok(32 << 20), Ok(1500)]);
        assert!(bytes("0").is_err());
        assert_eq!(["1.5", "1500ms", "0.025m"].map(|text| duration(text).unwrap().as_millis()), [1500; 3]);
        assert!(duration("-1").is_err() && duration("99999999999999999999999").is_err());
    }
}
