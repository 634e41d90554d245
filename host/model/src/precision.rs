//! The floating-point formats in which rows can be stored or sent.

use std::borrow::Cow;

use derive_more::Display;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use multiversion::multiversion;
use serde::{Deserialize, Serialize};

const SIGN: u32 = 1 << 31;

/// How many bits a value keeps. Arithmetic is always in `f32`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Display)]
#[display(rename_all = "lowercase")]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// Full single precision.
    #[default]
    Float32,
    /// 11 significant bits, up to 65,504.
    Float16,
    /// 8 significant bits, with the range of `f32`.
    Bfloat16,
}

#[doc(hidden)]
impl Precision {
    #[inline]
    pub fn bytes(self) -> usize {
        if self == Self::Float32 { size_of::<f32>() } else { size_of::<f16>() }
    }

    pub fn largest(self) -> f32 {
        match self {
            Self::Float32 => f32::MAX,
            Self::Float16 => f16::MAX.to_f32(),
            Self::Bfloat16 => bf16::MAX.to_f32(),
        }
    }

    /// Rounds finite `values` to the nearest finite ones. `to` is aligned and fits them exactly.
    #[inline]
    pub fn encode_into(self, values: &[f32], to: &mut [u8]) {
        let infinity = match self {
            Self::Float32 => return to.copy_from_slice(bytemuck::cast_slice(values)),
            Self::Float16 => {
                bytemuck::cast_slice_mut::<_, f16>(to).convert_from_f32_slice(values);
                f16::INFINITY.to_bits()
            }
            Self::Bfloat16 => {
                bytemuck::cast_slice_mut::<_, bf16>(to).convert_from_f32_slice(values);
                bf16::INFINITY.to_bits()
            }
        };
        for bits in bytemuck::cast_slice_mut::<_, u16>(to) {
            *bits -= u16::from(*bits << 1 == infinity << 1);
        }
    }

    /// Widens `bytes` to `f32`. They must be aligned, and hold as many values as `to`.
    #[inline]
    pub fn decode_into(self, bytes: &[u8], to: &mut [f32]) {
        match self {
            Self::Float32 => bytemuck::cast_slice_mut(to).copy_from_slice(bytes),
            Self::Float16 => bytemuck::cast_slice::<_, f16>(bytes).convert_to_f32_slice(to),
            Self::Bfloat16 => bytemuck::cast_slice::<_, bf16>(bytes).convert_to_f32_slice(to),
        }
    }

    /// As [`Self::encode_into`]. The result is a slice of `u16`, which keeps it aligned.
    pub fn encode(self, values: &[f32]) -> Cow<'_, [u16]> {
        if self == Self::Float32 || values.is_empty() {
            return bytemuck::cast_slice(values).into();
        }
        let mut halves = vec![0; values.len()];
        self.encode_into(values, bytemuck::cast_slice_mut(&mut halves));
        halves.into()
    }

    /// `None` unless `bytes` are a whole number of aligned values.
    pub fn decode(self, bytes: &[u8]) -> Option<Vec<f32>> {
        match self {
            _ if bytes.is_empty() => Some(Vec::new()),
            Self::Float32 => bytemuck::try_cast_slice(bytes).ok().map(<[f32]>::to_vec),
            _ => {
                let mut values = vec![0.0; bytemuck::try_cast_slice::<_, u16>(bytes).ok()?.len()];
                self.decode_into(bytes, &mut values);
                Some(values)
            }
        }
    }

    /// Rounds each value to the nearest one that this precision can hold.
    pub fn round(self, values: &mut [f32]) {
        if self != Self::Float32 && !values.is_empty() {
            let halves = self.encode(values).into_owned();
            self.decode_into(bytemuck::cast_slice(&halves), values);
        }
    }

    /// Stochastic rounding: the nearer neighbour is the likelier, so small updates add up as they
    /// would in `f32`. A row's `noise` seeds the choice, which is part of the checkpoint format.
    pub fn round_randomly(self, rows: &mut [f32], width: usize, noise: &[u64]) {
        match self {
            Self::Float32 => {}
            Self::Float16 => {
                let least_normal = f16::MIN_POSITIVE.to_f32();
                round_randomly(rows, width, noise, (1 << 13) - 1, least_normal, self.largest());
            }
            Self::Bfloat16 => {
                round_randomly(rows, width, noise, (1 << 16) - 1, 0.0, self.largest())
            }
        }
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn round_randomly(
    rows: &mut [f32],
    width: usize,
    noise: &[u64],
    dropped: u32,
    least_normal: f32,
    largest: f32,
) {
    for (row, &noise) in rows.chunks_exact_mut(width).zip(noise) {
        for (place, value) in row.iter_mut().enumerate() {
            let random = (noise as u32).wrapping_add((place as u32).wrapping_mul(0x9e37_79b9));
            let random = (random ^ (random >> 16) ^ (noise >> 32) as u32).wrapping_mul(0x21f0_aaad);
            let random = (random ^ (random >> 15)).wrapping_mul(0x735a_2d97) >> 16;
            // Subnormal numbers are as far apart as those just above the least normal number.
            let lift = if value.abs() < least_normal { least_normal } else { 0.0 };
            let lifted = (value.abs().min(largest) + lift).to_bits();
            let rounded = f32::from_bits((lifted + (random & dropped)) & !dropped) - lift;
            *value = f32::from_bits(rounded.to_bits() | (value.to_bits() & SIGN));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mix;

    const HALVES: [Precision; 2] = [Precision::Float16, Precision::Bfloat16];

    #[test]
    fn random_rounding_picks_a_neighbour_and_is_right_on_average() {
        let noise = Vec::from_iter((0..10_000).map(mix));
        for precision in HALVES {
            for value in [1.0001, -0.3, 777.77, 3e-5, -1e-8, 6.1e-5, 0.5] {
                let mut values = vec![value; 7 * noise.len()];
                precision.round_randomly(&mut values, 7, &noise);
                let mut stored = values.clone();
                precision.round(&mut stored);
                assert_eq!(stored, values, "{precision} cannot hold what {value} became");

                let least = values.iter().copied().fold(value, f32::min);
                let most = values.iter().copied().fold(value, f32::max);
                assert!(values.iter().all(|&it| it == least || it == most));
                assert!(most - least <= (value.abs() / 128.0).max(6e-8));
                let mean = values.iter().map(|&it| f64::from(it)).sum::<f64>() / 70_000.0;
                assert!((mean - f64::from(value)).abs() <= f64::from(most - least) / 100.0);
            }
        }
    }

    #[test]
    fn no_rounding_gives_infinity() {
        for precision in HALVES {
            let [mut nearest, mut random] = [[f32::MAX, f32::MIN]; 2];
            precision.round(&mut nearest);
            precision.round_randomly(&mut random, 2, &[1]);
            assert_eq!([nearest, random], [[precision.largest(), -precision.largest()]; 2]);
        }
    }
}
