//! The projections of a stage that adapters may change.

use flotilla_kernels::{Backend, Linear};
use flotilla_models::{self as models, Projection};

use super::{Decoder, FeedForward, Mixer};

impl<B: Backend> Decoder<B> {
    /// Each with the first of the projections that it fuses. `described` are this stage's layers.
    pub fn adaptable<'a>(&'a mut self, described: &'a [models::Layer]) -> Vec<(&'a mut Linear<B>, &'a Projection)> {
        let mut all = Vec::new();
        for (layer, described) in self.layers.iter_mut().zip(described) {
            match (&mut layer.mixer, &described.mixer) {
                (Mixer::Attention(own, _), models::Mixer::Attention(it)) => {
                    all.extend([(&mut own.qkv, &it.query), (&mut own.output, &it.output)]);
                }
                (Mixer::Cross(own, _), models::Mixer::Attention(it)) => {
                    all.extend([(&mut own.query, &it.query), (&mut own.output, &it.output)]);
                }
                (Mixer::Latent(own, _), models::Mixer::Latent(it)) => {
                    let compression = own.query_compression.as_mut().zip(it.query_compression.as_ref());
                    all.extend(compression.map(|((down, _), it)| (down, &it.down)));
                    all.extend([(&mut own.query, &it.query), (&mut own.compress, &it.compress)]);
                    all.push((&mut own.output, &it.output));
                }
                (Mixer::Delta(own, _), models::Mixer::Delta(it)) => {
                    all.extend([(&mut own.input, &it.query), (&mut own.output, &it.output)]);
                }
                _ => unreachable!("a layer is loaded as it is described"),
            }
            if let (FeedForward::Dense(own), models::FeedForward::Dense(it)) =
                (&mut layer.feed_forward, &described.feed_forward)
            {
                all.extend([(&mut own.gate_and_up, &it.gate), (&mut own.down, &it.down)]);
            }
        }
        all
    }
}
