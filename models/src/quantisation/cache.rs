//! Keeping keys and values in FP8.

use std::ops::Range;

use crate::{Architecture, Error, Mixer, Reach, Result, TensorRank};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum CacheType {
    /// That of the activations.
    #[default]
    Wide,
    /// Keys and values are divided by this scale, or else by the checkpoint's.
    Fp8 { scale: Option<f32> },
}

impl Architecture {
    /// `scales` is empty, or has each layer's for every rank of some tensor group, which need not be as wide as that of
    /// `rank`. Cross-attention stays as it is.
    pub fn with_fp8_cache(mut self, scales: &[Vec<f32>], rank: TensorRank) -> Result<Self> {
        let layers = self.layers.len();
        if let Some(given) = scales.iter().find(|of_rank| of_rank.len() != layers) {
            return Err(Error::Layout(format!(
                "--quantization-param-path has scales for {} layers, but the model has {layers}",
                given.len()
            )));
        }
        for (index, layer) in self.layers.iter_mut().enumerate() {
            match &mut layer.mixer {
                Mixer::Attention(attention) if attention.reach != Reach::Cross => {
                    let holders = holders(rank.heads(attention).kv, attention.kv_heads, scales.len());
                    let scale = scales[holders].iter().map(|of_rank| of_rank[index]).reduce(f32::max);
                    attention.cache = CacheType::Fp8 { scale };
                }
                // Every rank caches the whole latent.
                Mixer::Latent(latent) => {
                    latent.cache =
                        CacheType::Fp8 { scale: scales.iter().map(|of_rank| of_rank[index]).reduce(f32::max) };
                }
                _ => {}
            }
        }
        Ok(self)
    }
}

/// The ranks, of a group that shares out the heads evenly, that have any of these.
fn holders(heads: Range<usize>, all_heads: usize, ranks: usize) -> Range<usize> {
    heads.start * ranks / all_heads..(heads.end * ranks).div_ceil(all_heads)
}

#[cfg(test)]
mod tests {
    use super::holders;

    #[test]
    fn a_rank_takes_the_scales_of_those_that_have_its_heads() {
        assert_eq!([holders(4..8, 8, 2), holders(0..8, 8, 2), holders(2..4, 8, 2)], [1..2, 0..2, 0..1]);
        assert_eq!([holders(1..2, 2, 4), holders(3..6, 8, 2), holders(2..4, 8, 0)], [2..4, 0..2, 0..0]);
    }
}
