//! Counter-based random numbers. `cuda/kernels/noise.cuh` computes the same values on the device.

fn split_mix(state: u64) -> u64 {
    let mut z = state.wrapping_add(0x9E37_79B9_7F4A_7C15);
    z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

fn scramble(mut x: u32) -> u32 {
    x = (x ^ (x >> 16)).wrapping_mul(0x85EB_CA6B);
    x = (x ^ (x >> 13)).wrapping_mul(0xC2B2_AE35);
    x ^ (x >> 16)
}

/// The key for sampling the token at `position` of a sequence, counted from the start of its prompt.
pub fn key(seed: u64, choice: u32, position: u32) -> u64 {
    split_mix(split_mix(seed) ^ (u64::from(choice) << 32 | u64::from(position)))
}

/// Standard Gumbel noise for one token under one key.
pub fn gumbel(key: u64, token: u32) -> f32 {
    let bits = scramble(scramble(token ^ key as u32).wrapping_add((key >> 32) as u32));
    // The winners come from draws near 0, where a float keeps all 32 bits.
    let uniform = ((bits as f32 + 0.5) / 4_294_967_296.0).min(1.0 - f32::EPSILON);
    -(-(-uniform).ln_1p()).ln()
}

/// A standard normal value for one element of a random tensor.
pub fn normal(seed: u64, index: u64) -> f32 {
    let bits = split_mix(split_mix(seed) ^ index);
    let radius = ((bits >> 40) as f32 + 1.0) / 16_777_216.0;
    let angle = (bits & 0xFF_FFFF) as f32 / 16_777_216.0;
    (-2.0 * radius.ln()).sqrt() * (std::f32::consts::TAU * angle).cos()
}
