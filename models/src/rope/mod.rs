//! Rotary position embeddings: the frequencies under each scaling, and the table of angles.
//!
//! The arithmetic is float32 wherever that of `transformers` is. Far into a context, the rounding of an angle
//! is large enough to show in logprobs, so a more exact table would be a less faithful one.

mod axes;
mod config;
#[cfg(test)]
mod tests;

use std::f64::consts::TAU;

pub(crate) use config::turned_size;

pub(crate) use axes::Sections;

/// Above this, float32 cannot tell neighbouring positions apart.
pub(crate) const MAX_POSITIONS: usize = 1 << 24;

#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    head_size: usize,
    base: f64,
    /// `max_position_embeddings`.
    positions: usize,
    scaling: Scaling,
    axes: Vec<u8>,
}

/// `original` is the context that the model was first trained with, and `magnitude` multiplies cos and sin.
#[derive(Clone, Debug, PartialEq)]
enum Scaling {
    None,
    Linear { factor: f64 },
    Dynamic { factor: f64 },
    Yarn(Yarn),
    Llama3(Llama3),
    Long { original: usize, short_factors: Vec<f32>, long_factors: Vec<f32>, short_magnitude: f64, long_magnitude: f64 },
}

#[derive(Clone, Debug, PartialEq)]
struct Yarn {
    factor: f64,
    original: usize,
    beta_fast: f64,
    beta_slow: f64,
    truncate: bool,
    magnitude: f64,
    /// Latent attention multiplies all of a query and a key by this, not only the part that turns.
    whole_head_magnitude: f64,
}

#[derive(Clone, Debug, PartialEq)]
struct Llama3 {
    factor: f64,
    original: usize,
    low_frequency_factor: f64,
    high_frequency_factor: f64,
}

impl Rope {
    /// The elements at the start of a head that are turned.
    pub fn head_size(&self) -> usize {
        self.head_size
    }

    /// `head_size / 2` pairs (cos, sin) for each position below `max_model_len`.
    ///
    /// Cached keys are shared between sequences and never turned again, so one table serves them all. Under a scaling
    /// that depends on the length (dynamic, longrope), it is the one that `transformers` uses for a sequence of
    /// `max_model_len` tokens.
    pub fn table(&self, max_model_len: usize) -> Vec<f32> {
        self.table_up_to(max_model_len, max_model_len)
    }

    /// The first `positions` of that table.
    pub fn table_up_to(&self, positions: usize, max_model_len: usize) -> Vec<f32> {
        let frequencies = self.frequencies(max_model_len);
        let magnitude = self.magnitude(max_model_len) as f32;
        let mut table = Vec::with_capacity(positions * self.head_size);
        for position in 0..positions {
            for frequency in &frequencies {
                let (sin, cos) = (position as f32 * frequency).sin_cos();
                table.push(cos * magnitude);
                table.push(sin * magnitude);
            }
        }
        table
    }

    /// What multiplies cos and sin for a sequence of this length.
    pub(crate) fn magnitude(&self, length: usize) -> f64 {
        match &self.scaling {
            Scaling::Yarn(yarn) => yarn.magnitude,
            Scaling::Long { original, long_magnitude, .. } if length > *original => *long_magnitude,
            Scaling::Long { short_magnitude, .. } => *short_magnitude,
            _ => 1.0,
        }
    }

    pub(crate) fn latent_score_scale(&self) -> f64 {
        match &self.scaling {
            Scaling::Yarn(yarn) => yarn.whole_head_magnitude.powi(2),
            _ => 1.0,
        }
    }

    /// Checkpoints that add one of these scalings often leave `max_position_embeddings` at the unscaled length.
    pub(crate) fn context_length(&self) -> usize {
        let stretched = match &self.scaling {
            Scaling::Linear { factor } | Scaling::Dynamic { factor } => self.positions as f64 * factor,
            Scaling::Yarn(yarn) => yarn.original as f64 * yarn.factor,
            Scaling::None | Scaling::Llama3(_) | Scaling::Long { .. } => 0.0,
        };
        (stretched as usize).clamp(self.positions, MAX_POSITIONS)
    }

    /// The length past which the frequencies change, if they ever do.
    pub(crate) fn switch_length(&self) -> Option<usize> {
        match &self.scaling {
            Scaling::Dynamic { .. } => Some(self.positions),
            Scaling::Long { original, short_factors, long_factors, short_magnitude, long_magnitude }
                if (short_factors, short_magnitude) != (long_factors, long_magnitude) =>
            {
                Some(*original)
            }
            _ => None,
        }
    }

    /// Radians a position, for each pair.
    fn frequencies(&self, length: usize) -> Vec<f32> {
        let size = self.head_size as f64;
        let base = match self.scaling {
            Scaling::Dynamic { factor } if length > self.positions => {
                let stretch = factor * length as f64 / self.positions as f64 - (factor - 1.0);
                self.base * stretch.powf(size / (size - 2.0))
            }
            _ => self.base,
        };
        let frequency = |pair: usize| {
            let exponent = (2 * pair) as f32 / size as f32;
            let period = f64::from(base as f32).powf(exponent.into()) as f32;
            match &self.scaling {
                Scaling::None | Scaling::Dynamic { .. } => period.recip(),
                Scaling::Linear { factor } => period.recip() / *factor as f32,
                Scaling::Yarn(yarn) => yarn.frequency(pair, period, size, base),
                Scaling::Llama3(llama3) => llama3.frequency(period.recip()),
                Scaling::Long { original, short_factors, long_factors, .. } => {
                    let factors = if length > *original { long_factors } else { short_factors };
                    (factors[pair] * period).recip()
                }
            }
        };
        (0..self.head_size / 2).map(frequency).collect()
    }
}

impl Yarn {
    /// Fast pairs keep their frequency, slow ones are slowed by the factor, and a ramp joins the two.
    fn frequency(&self, pair: usize, period: f32, head_size: f64, base: f64) -> f32 {
        let pair_that_turns = |times: f64| head_size * (self.original as f64 / (times * TAU)).ln() / (2.0 * base.ln());
        let (mut first, mut last) = (pair_that_turns(self.beta_fast), pair_that_turns(self.beta_slow));
        if self.truncate {
            (first, last) = (first.floor(), last.ceil());
        }
        let (first, last) = (first.max(0.0), last.min(head_size - 1.0));
        let width = if first == last { 0.001 } else { last - first };
        let kept = 1.0 - ((pair as f32 - first as f32) / width as f32).clamp(0.0, 1.0);
        (self.factor as f32 * period).recip() * (1.0 - kept) + period.recip() * kept
    }
}

impl Llama3 {
    fn frequency(&self, unscaled: f32) -> f32 {
        let (low, high) = (self.low_frequency_factor, self.high_frequency_factor);
        let (original, factor) = (self.original as f64, self.factor as f32);
        let wavelength = unscaled.recip() * TAU as f32;
        if wavelength > (original / low) as f32 {
            unscaled / factor
        } else if wavelength < (original / high) as f32 || low == high {
            unscaled
        } else {
            let kept = (wavelength.recip() * original as f32 - low as f32) / (high - low) as f32;
            (1.0 - kept) * unscaled / factor + kept * unscaled
        }
    }
}
