//! The few vector instructions that the kernels need, chosen when the program runs.

use half::{bf16, f16};

/// Values that the kernels handle side by side.
pub const LANES: usize = 16;

pub trait Simd: Copy {
    /// [`LANES`] floats.
    type Vector: Copy;

    fn splat(self, value: f32) -> Self::Vector;
    fn multiply_add(self, left: Self::Vector, right: Self::Vector, sum: Self::Vector) -> Self::Vector;
    fn load_f32(self, values: &[f32; LANES]) -> Self::Vector;
    fn load_f16(self, values: &[f16; LANES]) -> Self::Vector;
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Vector;
    fn store(self, vector: Self::Vector) -> [f32; LANES];
    /// The address need not be valid.
    fn prefetch(self, _address: *const u8) {}
}

/// A type that weights are kept in.
pub trait Element: bytemuck::Pod + Send + Sync {
    /// Where a lane's value lies among the [`LANES`] that are loaded together.
    fn place(lane: usize) -> usize {
        lane
    }
    fn widen(self) -> f32;
    fn narrow(value: f32) -> Self;
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Vector;
}

impl Element for f32 {
    fn widen(self) -> f32 {
        self
    }

    fn narrow(value: f32) -> Self {
        value
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Vector {
        simd.load_f32(values)
    }
}

impl Element for f16 {
    fn widen(self) -> f32 {
        self.to_f32()
    }

    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Vector {
        simd.load_f16(values)
    }
}

impl Element for bf16 {
    /// Lanes i and i + 8 share a 32-bit word, so that one shift and one mask widen all sixteen.
    fn place(lane: usize) -> usize {
        lane % 8 * 2 + lane / 8
    }

    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Vector {
        simd.load_bf16(values)
    }
}

/// Code that is compiled once for each instruction set. `run`, and all that it calls in its loops, must be
/// `#[inline(always)]`, or it is left with the baseline instructions.
pub trait Kernel {
    fn run<S: Simd>(self, simd: S);
}

#[derive(Clone, Copy)]
pub enum InstructionSet {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
}

impl InstructionSet {
    pub fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = avx2::Avx2::detect() {
            return Self::Avx2(avx2);
        }
        Self::Portable
    }

    pub fn run(self, kernel: impl Kernel) {
        match self {
            Self::Portable => kernel.run(Portable),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(avx2) => avx2.run(kernel),
        }
    }
}

/// Plain loops, which the compiler vectorises with what the target always has.
#[derive(Clone, Copy)]
struct Portable;

impl Simd for Portable {
    type Vector = [f32; LANES];

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        [value; LANES]
    }

    #[inline(always)]
    fn multiply_add(self, left: Self::Vector, right: Self::Vector, sum: Self::Vector) -> Self::Vector {
        std::array::from_fn(|lane| left[lane] * right[lane] + sum[lane])
    }

    #[inline(always)]
    fn load_f32(self, values: &[f32; LANES]) -> Self::Vector {
        *values
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Self::Vector {
        values.map(Element::widen)
    }

    #[inline(always)]
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Vector {
        std::array::from_fn(|lane| values[bf16::place(lane)].widen())
    }

    #[inline(always)]
    fn store(self, vector: Self::Vector) -> [f32; LANES] {
        vector
    }
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod avx2 {
    use std::arch::x86_64::*;

    use half::{bf16, f16};

    use super::{Kernel, LANES, Simd};

    /// Exists only if the processor has AVX2, FMA and F16C.
    #[derive(Clone, Copy)]
    pub struct Avx2(());

    impl Avx2 {
        pub fn detect() -> Option<Self> {
            (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c"))
                .then_some(Self(()))
        }

        pub fn run(self, kernel: impl Kernel) {
            #[target_feature(enable = "avx2,fma,f16c")]
            fn run(avx2: Avx2, kernel: impl Kernel) {
                kernel.run(avx2);
            }
            // SAFETY: `self` proves that the instructions exist.
            unsafe { run(self, kernel) }
        }
    }

    impl Simd for Avx2 {
        type Vector = [__m256; 2];

        #[inline(always)]
        fn splat(self, value: f32) -> Self::Vector {
            // SAFETY: `self` proves that the instruction exists.
            [unsafe { _mm256_set1_ps(value) }; 2]
        }

        #[inline(always)]
        fn multiply_add(self, left: Self::Vector, right: Self::Vector, sum: Self::Vector) -> Self::Vector {
            // SAFETY: `self` proves that the instruction exists.
            unsafe { [_mm256_fmadd_ps(left[0], right[0], sum[0]), _mm256_fmadd_ps(left[1], right[1], sum[1])] }
        }

        #[inline(always)]
        fn load_f32(self, values: &[f32; LANES]) -> Self::Vector {
            bytemuck::cast(*values)
        }

        #[inline(always)]
        fn load_f16(self, values: &[f16; LANES]) -> Self::Vector {
            let [low, high]: [__m128i; 2] = bytemuck::cast(*values);
            // SAFETY: `self` proves that the instruction exists.
            unsafe { [_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)] }
        }

        #[inline(always)]
        fn load_bf16(self, values: &[bf16; LANES]) -> Self::Vector {
            // SAFETY: `self` proves that the instructions exist, and `values` holds the 32 bytes that are read.
            unsafe {
                let words = _mm256_loadu_si256(values.as_ptr().cast());
                let (low, high) = (_mm256_slli_epi32::<16>(words), _mm256_and_si256(words, _mm256_set1_epi32(!0xFFFF)));
                [_mm256_castsi256_ps(low), _mm256_castsi256_ps(high)]
            }
        }

        #[inline(always)]
        fn store(self, vector: Self::Vector) -> [f32; LANES] {
            bytemuck::cast(vector)
        }

        #[inline(always)]
        fn prefetch(self, address: *const u8) {
            // SAFETY: a prefetch never faults.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
        }
    }
}
