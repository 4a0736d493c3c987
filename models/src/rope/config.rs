//! Reads rope settings from both dialects: `rope_parameters`, or `rope_theta` with `rope_scaling`.

use std::ops::RangeInclusive;

use super::{Llama3, MAX_POSITIONS, Rope, Scaling, Yarn};
use crate::Result;
use crate::json::Fields;

const FACTORS: RangeInclusive<f64> = 1e-6..=1e9;

/// The objects that may hold a setting, the one that wins first.
fn places<'a>(config: &Fields<'a>) -> Result<Vec<Fields<'a>>> {
    // `rope_scaling` wins, since model cards tell users to add it to whichever config they have.
    let scaling = config.object("rope_scaling")?.filter(|scaling| scaling.keys().next().is_some());
    Ok(scaling.into_iter().chain(config.object("rope_parameters")?).chain([config.clone()]).collect())
}

/// How many of a head's elements rope turns. Without a `default_share` the family turns whole heads.
pub(crate) fn turned_size(config: &Fields<'_>, head_size: usize, default_share: Option<f64>) -> Result<usize> {
    const KEY: &str = "partial_rotary_factor";
    let (places, mut chosen) = (places(config)?, None);
    for place in &places {
        let Some(share) = place.number(KEY, 0.0..=1.0)? else { continue };
        if default_share.is_none() && share != 1.0 {
            return Err(place.refuse(KEY, "this family turns whole heads, so it must be 1"));
        }
        chosen = chosen.or(Some((place, share)));
    }
    let (place, share) = chosen.unwrap_or((config, default_share.unwrap_or(1.0)));
    match (head_size as f64 * share) as usize {
        size if size > 0 && size.is_multiple_of(2) => Ok(size),
        size => {
            let cure =
                format!("rope would turn {size} of a head's {head_size} values, and needs an even number from 2");
            Err(place.refuse(KEY, cure))
        }
    }
}

impl Rope {
    /// `default_base` stands in for a missing `rope_theta`.
    pub(crate) fn read(config: &Fields<'_>, head_size: usize, positions: usize, default_base: f64) -> Result<Self> {
        let (places, mut base) = (places(config)?, None);
        for place in &places {
            base = base.or(place.number("rope_theta", 2.0..=1e30)?);
        }
        let scaling = match places.as_slice() {
            [settings, _, ..] => Settings { config, settings: settings.clone(), head_size, positions }.scaling()?,
            _ => Scaling::None,
        };
        Ok(Self { head_size, base: base.unwrap_or(default_base), positions, scaling, axes: Vec::new() })
    }

    /// Multiplies positions by the number at `key`, which is linear scaling by its inverse.
    pub(crate) fn scale_positions(&mut self, config: &Fields<'_>, key: &str) -> Result<()> {
        match config.number(key, FACTORS)?.filter(|&scale| scale != 1.0) {
            Some(_) if self.scaling != Scaling::None => {
                return Err(config.refuse(key, "with `rope_scaling` it must be 1"));
            }
            Some(scale) => self.scaling = Scaling::Linear { factor: scale.recip() },
            None => {}
        }
        Ok(())
    }
}

struct Settings<'a> {
    config: &'a Fields<'a>,
    settings: Fields<'a>,
    head_size: usize,
    positions: usize,
}

impl Settings<'_> {
    fn scaling(&self) -> Result<Scaling> {
        let settings = &self.settings;
        if let Some(key) = settings.keys().find(|key| settings.get(key).is_some_and(|value| value.is_object())) {
            return Err(settings.refuse(key, "this family has one rope for all layers, so give its settings directly"));
        }
        let key =
            if settings.get("rope_type").is_none() && settings.get("type").is_some() { "type" } else { "rope_type" };
        match settings.text(key)? {
            None if settings.get("factor").is_none() => Ok(Scaling::None),
            Some("default" | "mrope") => Ok(Scaling::None),
            Some("linear") => Ok(Scaling::Linear { factor: self.required("factor")? }),
            Some("dynamic") => self.dynamic(),
            Some("yarn") => self.yarn(),
            Some("llama3") => self.llama3(),
            Some("longrope" | "su") => self.long(),
            _ => Err(settings.refuse(key, "the supported types are default, linear, dynamic, yarn, llama3, longrope")),
        }
    }

    fn required(&self, key: &str) -> Result<f64> {
        self.settings.number(key, FACTORS)?.ok_or_else(|| self.settings.refuse(key, "this rope type needs it"))
    }

    /// A number for which 0 also means absent.
    fn nonzero(&self, key: &str) -> Result<Option<f64>> {
        Ok(self.settings.number(key, 0.0..=*FACTORS.end())?.filter(|&number| number != 0.0))
    }

    fn original(&self) -> Result<usize> {
        let read = |place: &Fields<'_>| place.count("original_max_position_embeddings", 2..=MAX_POSITIONS);
        Ok(read(self.config)?.or(read(&self.settings)?).unwrap_or(self.positions))
    }

    fn factor_or_implied(&self) -> Result<f64> {
        Ok(self.settings.number("factor", FACTORS)?.unwrap_or(self.positions as f64 / self.original()? as f64))
    }

    fn dynamic(&self) -> Result<Scaling> {
        if self.settings.get("alpha").is_some() {
            return Err(self.settings.refuse("alpha", "dynamic rope takes only a `factor` in this family"));
        }
        Ok(Scaling::Dynamic { factor: self.required("factor")? })
    }

    fn yarn(&self) -> Result<Scaling> {
        let factor = self.factor_or_implied()?;
        let growth = |weight: f64| 0.1 * weight * factor.max(1.0).ln() + 1.0;
        let implied_magnitude = match (self.nonzero("mscale")?, self.nonzero("mscale_all_dim")?) {
            (Some(rotary), Some(all)) => growth(rotary) / growth(all),
            _ => growth(1.0),
        };
        Ok(Scaling::Yarn(Yarn {
            factor,
            original: self.original()?,
            beta_fast: self.nonzero("beta_fast")?.unwrap_or(32.0),
            beta_slow: self.nonzero("beta_slow")?.unwrap_or(1.0),
            truncate: self.settings.flag("truncate")?.unwrap_or(true),
            magnitude: self.settings.number("attention_factor", FACTORS)?.unwrap_or(implied_magnitude),
            whole_head_magnitude: growth(self.nonzero("mscale_all_dim")?.unwrap_or(0.0)),
        }))
    }

    fn llama3(&self) -> Result<Scaling> {
        Ok(Scaling::Llama3(Llama3 {
            factor: self.required("factor")?,
            original: self.original()?,
            low_frequency_factor: self.required("low_freq_factor")?,
            high_frequency_factor: self.required("high_freq_factor")?,
        }))
    }

    fn long(&self) -> Result<Scaling> {
        let pairs = self.head_size / 2;
        let factors = |key| {
            let read = |value: &serde_json::Value| value.as_f64().filter(|f| FACTORS.contains(f)).map(|f| f as f32);
            let list = self.settings.list(key, "positive numbers", read)?.filter(|list| list.len() == pairs);
            list.ok_or_else(|| self.settings.refuse(key, format!("it must list {pairs} numbers, half the head size")))
        };
        let (factor, original) = (self.factor_or_implied()?, self.original()?);
        let implied_magnitude = if factor > 1.0 { (1.0 + factor.ln() / (original as f64).ln()).sqrt() } else { 1.0 };
        let magnitude = self.settings.number("attention_factor", FACTORS)?.unwrap_or(implied_magnitude);
        let magnitude = |key| self.settings.number(key, FACTORS).map(|given| given.unwrap_or(magnitude));
        Ok(Scaling::Long {
            original,
            short_factors: factors("short_factor")?,
            long_factors: factors("long_factor")?,
            short_magnitude: magnitude("short_mscale")?,
            long_magnitude: magnitude("long_mscale")?,
        })
    }
}
