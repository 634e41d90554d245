//! The forms in which an export or a served model keeps a table's rows.

use std::str::FromStr;

use derive_more::Display;

use crate::{Precision, with_width};

/// The largest magnitude of an 8-bit value. Leaving out -128 keeps the range symmetric.
const LEVELS: f32 = 127.0;
const SCALE_BYTES: usize = size_of::<f32>();

/// How the rows of a trained table are kept for serving.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
#[display(rename_all = "lowercase")]
pub enum Dtype {
    /// Four bytes a value.
    Float32,
    /// Two bytes a value, with 11 significant bits, up to 65,504.
    Float16,
    /// Two bytes a value, with 8 significant bits and the range of `f32`.
    Bfloat16,
    /// One byte a value, and for each row an `f32` scale: its largest magnitude over 127.
    Int8,
}

impl FromStr for Dtype {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let all = [Self::Float32, Self::Float16, Self::Bfloat16, Self::Int8];
        let found = all.into_iter().find(|it| it.to_string() == name);
        found.ok_or_else(|| format!("expected float32, float16, bfloat16 or int8, not {name:?}"))
    }
}

impl From<Precision> for Dtype {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::Float32 => Self::Float32,
            Precision::Float16 => Self::Float16,
            Precision::Bfloat16 => Self::Bfloat16,
        }
    }
}

#[doc(hidden)]
impl Dtype {
    #[inline(always)]
    fn precision(self) -> Option<Precision> {
        match self {
            Self::Float32 => Some(Precision::Float32),
            Self::Float16 => Some(Precision::Float16),
            Self::Bfloat16 => Some(Precision::Bfloat16),
            Self::Int8 => None,
        }
    }

    pub fn row_bytes(self, width: usize) -> usize {
        self.precision().map_or(width + SCALE_BYTES, |it| width * it.bytes())
    }

    /// The first of `values` that is beyond this type's range.
    pub fn overflow(self, values: &[f32]) -> Option<f32> {
        let largest = self.precision().filter(|it| *it == Precision::Float16)?.largest();
        values.iter().copied().find(|value| value.abs() > largest)
    }

    /// Writes one row of finite values. In `Int8`, the scale follows them.
    #[inline]
    pub fn encode(self, row: &[f32], to: &mut [u8]) {
        if let Some(precision) = self.precision() {
            return precision.encode_into(row, to);
        }
        let largest = row.iter().fold(0f32, |largest, value| largest.max(value.abs()));
        // The bound keeps a level times the scale finite.
        let scale = (largest / LEVELS).min((f32::MAX / LEVELS).next_down());
        let (levels, end) = to.split_at_mut(row.len());
        // In a row of zeros, the cast turns NaN into 0.
        let level = |value: f32| (value / scale).round_ties_even().clamp(-LEVELS, LEVELS) as i8;
        levels.iter_mut().zip(row).for_each(|(to, &value)| *to = level(value) as u8);
        end.copy_from_slice(&scale.to_le_bytes());
    }

    #[inline(always)]
    pub fn decode(self, bytes: &[u8], to: &mut [f32]) {
        match self.precision() {
            Some(Precision::Float32) => with_width(
                to.len(),
                #[inline(always)]
                |width| {
                    let to: &mut [u8] = bytemuck::cast_slice_mut(&mut to[..width]);
                    to.copy_from_slice(&bytes[..to.len()]);
                },
            ),
            Some(precision) => precision.decode_into(bytes, to),
            None => {
                let (levels, scale) = bytes.split_at(to.len());
                let scale: f32 = bytemuck::pod_read_unaligned(scale);
                to.iter_mut().zip(levels).for_each(|(to, &it)| *to = f32::from(it as i8) * scale);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn through_int8<const N: usize>(mut row: [f32; N]) -> [f32; N] {
        let mut bytes = vec![0; Dtype::Int8.row_bytes(N)];
        Dtype::Int8.encode(&row, &mut bytes);
        Dtype::Int8.decode(&bytes, &mut row);
        row
    }

    #[test]
    fn an_int8_row_is_within_half_a_level_of_its_values() {
        assert_eq!(through_int8([-254.0, 3.2, 0.9, 100.0]), [-254.0, 4.0, 0.0, 100.0]);
        assert_eq!(through_int8([0.0, -0.0]), [0.0; 2]);
        assert_eq!(through_int8([1e-45, 0.0]), [0.0; 2]);
        assert!(through_int8([f32::MAX, f32::MIN]).iter().all(|it| it.is_finite()));
    }
}
