//! Rope over time, height and width: each pair is turned by a token's position on one of the three.

use super::Rope;
use crate::Result;
use crate::json::{Fields, as_integer};

/// How a family deals pairs to the axes, with its default numbers of pairs.
#[derive(Clone, Copy)]
pub(crate) enum Sections {
    Consecutive([usize; 3]),
    /// In turn, until height and width have their numbers; the rest go to time.
    Interleaved([usize; 3]),
}

impl Rope {
    /// The axis of each pair; empty where there is only one axis.
    pub fn axes(&self) -> &[u8] {
        &self.axes
    }

    /// Reads `mrope_section`.
    pub(crate) fn share_out(&mut self, config: &Fields<'_>, sections: Sections) -> Result<()> {
        const KEY: &str = "mrope_section";
        let places = [config.object("rope_scaling")?, config.object("rope_parameters")?];
        let place = places.iter().flatten().find(|place| place.get(KEY).is_some()).unwrap_or(config);
        let count = |value| usize::try_from(as_integer(value)?).ok().filter(|&count| count <= 1024);
        let given = place.typed(KEY, "a list of three whole numbers", |list| {
            <[usize; 3]>::try_from(list.as_array()?.iter().map(count).collect::<Option<Vec<_>>>()?).ok()
        })?;
        let pairs = self.head_size / 2;
        self.axes = match sections {
            Sections::Consecutive(default) => {
                let counts = given.unwrap_or(default);
                if counts.iter().sum::<usize>() != pairs {
                    return Err(place.refuse(KEY, format!("its three numbers must sum to {pairs}, half the head size")));
                }
                (0..3).flat_map(|axis| std::iter::repeat_n(axis as u8, counts[axis])).collect()
            }
            Sections::Interleaved(default) => {
                let counts = given.unwrap_or(default);
                (0..pairs).map(|pair| if pair / 3 < counts[pair % 3] { (pair % 3) as u8 } else { 0 }).collect()
            }
        };
        Ok(())
    }
}
