//! The initial values of a row that is not stored yet.

use std::f32::consts::TAU;

use serde::{Deserialize, Serialize};

use crate::{Init, Kind, Parameter, Precision, mix};

/// All that decides a table's initial values. An export records it for each table.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Initial {
    /// The distribution of the values.
    pub init: Init,
    /// A hash of the job's seed and the table's name.
    pub key: u64,
    /// The table's precision, to which the values are rounded as stored weights are.
    pub dtype: Precision,
}

impl Initial {
    #[doc(hidden)]
    pub fn of(table: &Parameter, seed: u64) -> Self {
        let init = match *table.kind() {
            Kind::Table { init, .. } => init,
            Kind::Dense { .. } => Init::Zeros,
        };
        Self { init, key: mix(seed ^ table.id().0), dtype: table.storage().dtype }
    }

    /// Fills `row` with the values of `id`.
    pub fn fill(&self, id: u64, row: &mut [f32]) {
        const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

        let mut state = mix(self.key.wrapping_add(mix(id)));
        // A uniform random number, strictly between 0 and 1 and exact in f32.
        let mut unit = || {
            state = state.wrapping_add(GOLDEN_GAMMA);
            ((mix(state) >> 41) as f32 + 0.5) / (1 << 23) as f32
        };
        match self.init {
            Init::Uniform { bound } => row.fill_with(|| (2.0 * unit() - 1.0) * bound),
            Init::Normal { std } => {
                // Box-Muller, through libm because the platform's own functions differ in their
                // last bits.
                for pair in row.chunks_mut(2) {
                    let radius = std * (-2.0 * libm::logf(unit())).sqrt();
                    let (sin, cos) = libm::sincosf(TAU * unit());
                    pair.copy_from_slice(&[radius * sin, radius * cos][..pair.len()]);
                }
            }
            Init::Zeros => row.fill(0.0),
        }
        self.dtype.round(row);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(name: &str, seed: u64, init: Init) -> Vec<f32> {
        let table = Parameter::new(name, "o", Kind::Table { dim: 5, init }).unwrap();
        let (initial, mut values) = (Initial::of(&table, seed), vec![0.0; 5 * 20_000]);
        values.chunks_mut(5).zip(0..).for_each(|(row, id)| initial.fill(id, row));
        values
    }

    #[test]
    fn initial_rows_have_their_distribution() {
        let cases =
            [(Init::Normal { std: 2.0 }, 4.0, 48.0), (Init::Uniform { bound: 3.0 }, 3.0, 16.2)];
        for (init, variance, fourth) in cases {
            let values = rows("t", 1, init);
            let moment = |n| values.iter().map(|&v| f64::from(v).powi(n)).sum::<f64>() / 1e5;
            assert!(moment(1).abs() < 0.03, "{init:?}");
            assert!((moment(2) / variance - 1.0).abs() < 0.02, "{init:?}");
            assert!((moment(4) / fourth - 1.0).abs() < 0.05, "{init:?}");
        }
    }

    #[test]
    fn initial_rows_depend_on_seed_and_table() {
        let init = Init::Normal { std: 1.0 };
        assert_eq!(rows("t", 1, init), rows("t", 1, init));
        assert_ne!(rows("t", 1, init), rows("t", 2, init));
        assert_ne!(rows("t", 1, init), rows("u", 1, init));
    }
}
