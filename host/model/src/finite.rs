//! Checks that keep NaN and infinity out of a model, at the speed of a copy.
//!
//! Each check is compiled for several SIMD instruction sets, and uses the widest available.

use multiversion::multiversion;

/// Without its sign, a float is NaN or infinite exactly when its bits are at least this value.
const INFINITY: u32 = f32::INFINITY.to_bits();
const NO_SIGN: u32 = u32::MAX >> 1;

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
pub fn all_finite(values: &[f32]) -> bool {
    values.iter().fold(0, |largest, value| largest.max(value.to_bits() & NO_SIGN)) < INFINITY
}

/// Copies `from` to `to`, which is as long, and tells whether all the values were finite.
#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
pub fn copy_finite(from: &[f32], to: &mut [f32]) -> bool {
    assert_eq!(from.len(), to.len());
    // If the compiler saw a plain copy, it would split the loop into `memcpy` and a second pass.
    let (mut largest, no_bits) = (0, std::hint::black_box(0));
    for (to, from) in to.iter_mut().zip(from) {
        *to = f32::from_bits(from.to_bits() | no_bits);
        largest = largest.max(from.to_bits() & NO_SIGN);
    }
    largest < INFINITY
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_bad_value_is_found_at_any_place() {
        let good: Vec<f32> = [f32::MAX, f32::MIN, -0.0, 1e-45].repeat(41);
        let mut copy = vec![1.0; good.len()];
        assert!(all_finite(&good) && copy_finite(&good, &mut copy));
        assert_eq!(copy, good);
        for bad in [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            for place in 0..good.len() {
                let mut values = good.clone();
                values[place] = bad;
                assert!(!all_finite(&values) && !copy_finite(&values, &mut copy));
            }
        }
    }
}
