//! What is stored for each key of a parameter, and what it holds before the first push.

use std::collections::BTreeMap;
use std::f32::consts::TAU;
use std::iter;
use std::sync::Arc;

use parking_lot::RwLock;
use sateen_model::{
    Init, Kind, Layout, MAX_PARAMETERS, Parameter, ParameterId, Refusal, Slot, VersionId, mix,
};
use sateen_spec::suggest;

use crate::Lineup;

/// A parameter with its optimizer. Its columns are the weights, then each slot.
#[derive(Clone, Debug)]
pub struct Schema {
    pub parameter: Parameter,
    pub lineup: Arc<Lineup>,
    /// The job's seed.
    pub seed: u64,
}

impl Schema {
    /// The weights of a row that is not stored: a function of the seed, the table and the id.
    pub(crate) fn initial_row(&self, id: u64, row: &mut [f32]) {
        const GOLDEN_GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

        let mut state = mix(mix(self.seed ^ self.parameter.id().0).wrapping_add(mix(id)));
        // Strictly between 0 and 1, and exact in f32.
        let mut unit = || {
            state = state.wrapping_add(GOLDEN_GAMMA);
            ((mix(state) >> 41) as f32 + 0.5) / (1 << 23) as f32
        };
        match *self.parameter.kind() {
            Kind::Table { init: Init::Uniform { bound }, .. } => {
                row.fill_with(|| (2.0 * unit() - 1.0) * bound);
            }
            Kind::Table { init: Init::Normal { std }, .. } => {
                // Box-Muller, through libm because the platform's own functions differ in their
                // last bits.
                for pair in row.chunks_mut(2) {
                    let radius = std * (-2.0 * libm::logf(unit())).sqrt();
                    let (sin, cos) = libm::sincosf(TAU * unit());
                    pair.copy_from_slice(&[radius * sin, radius * cos][..pair.len()]);
                }
            }
            _ => row.fill(0.0),
        }
    }

    /// What decides how each of these rows is rounded in one update.
    pub(crate) fn noise(&self, ids: &[u64], moment: u64) -> Vec<u64> {
        let update = mix(mix(self.seed ^ !self.parameter.id().0).wrapping_add(moment));
        ids.iter().map(|&id| mix(update ^ mix(id))).collect()
    }

    /// That of the table in which this one counts sightings. It has no optimizer and no slots.
    pub(crate) fn candidates(&self) -> Option<Arc<Self>> {
        let parameter = self.parameter.candidates()?;
        let lineup = Lineup::new(Layout::new(VersionId::default(), Vec::new(), None));
        Some(Arc::new(Self { parameter, lineup, seed: self.seed }))
    }

    /// The memory that storing `keys` takes, if none of them is stored.
    pub(crate) fn bytes_of(&self, keys: &[u64]) -> u64 {
        if self.parameter.is_table() {
            return keys.len() as u64 * self.row_bytes();
        }
        let columns = 1 + self.lineup.slot_values(1);
        (self.parameter.values_of(keys) * columns * size_of::<f32>()) as u64
    }

    /// The most memory that a new row takes on average.
    pub(crate) fn row_bytes(&self) -> u64 {
        /// Its share of an index that has just grown, and of the record of last uses.
        const INDEX_BYTES: usize = 32;
        const USAGE_BYTES: usize = 24;

        let (storage, width) = (self.parameter.storage(), self.parameter.width());
        let slots = self.lineup.slot_values(width) * size_of::<f32>();
        let usage = if storage.evicts() { USAGE_BYTES } else { 0 };
        (width * storage.dtype.bytes() + slots + INDEX_BYTES + usage) as u64
    }
}

/// The parameters and optimizers that one server knows of.
#[derive(Default)]
pub(crate) struct Schemas {
    pub(crate) seed: u64,
    /// By their names in the job file.
    pub(crate) lineups: RwLock<BTreeMap<String, Arc<Lineup>>>,
    pub(crate) all: RwLock<BTreeMap<ParameterId, Arc<Schema>>>,
}

impl Schemas {
    pub(crate) fn get(&self, id: ParameterId) -> Result<Arc<Schema>, Refusal> {
        let unknown = || Refusal::Invalid(format!("no parameter with the id {id} was declared"));
        self.all.read().get(&id).cloned().ok_or_else(unknown)
    }

    pub(crate) fn lineup(&self, name: &str) -> Result<Arc<Lineup>, String> {
        let lineups = self.lineups.read();
        lineups.get(name).cloned().ok_or_else(|| {
            let hint = suggest(name, lineups.keys().map(String::as_str));
            format!("the job has no optimizer `{name}`; {hint}")
        })
    }

    /// Adds a parameter, or checks it against the one of that name.
    pub(crate) fn declare(&self, parameter: &Parameter) -> Result<Arc<Schema>, Refusal> {
        let lineup = self.lineup(parameter.optimizer()).map_err(|why| parameter.invalid(why))?;
        let mut all = self.all.write();
        if all.len() >= MAX_PARAMETERS && !all.contains_key(&parameter.id()) {
            return Err(
                parameter.invalid(format!("a job can have at most {MAX_PARAMETERS} parameters"))
            );
        }
        let new = || Arc::new(Schema { parameter: parameter.clone(), lineup, seed: self.seed });
        let schema = all.entry(parameter.id()).or_insert_with(new);
        if schema.parameter != *parameter {
            let describe = |it: &Parameter| {
                format!("{}{} under optimizer `{}`", it.kind(), it.storage(), it.optimizer())
            };
            let (name, old, new) =
                (schema.parameter.name(), describe(&schema.parameter), describe(parameter));
            return Err(Refusal::Invalid(format!(
                "`{name}` is already {old}, so it cannot be {new}. If it comes from a checkpoint, \
                 `--drop {name}` leaves it out"
            )));
        }
        Ok(schema.clone())
    }
}

pub(crate) fn column_widths(parameter: &Parameter, slots: &[Slot]) -> impl Iterator<Item = usize> {
    let width = parameter.width();
    iter::once(width).chain(slots.iter().map(move |slot| slot.width(width)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(name: &str, seed: u64, init: Init) -> Vec<f32> {
        let parameter = Parameter::new(name, "o", Kind::Table { dim: 5, init }).unwrap();
        let schema = Schema {
            parameter,
            lineup: Lineup::new(Layout::new(Default::default(), vec![], None)),
            seed,
        };
        let mut values = vec![0.0; 5 * 20_000];
        values.chunks_mut(5).zip(0..).for_each(|(row, id)| schema.initial_row(id, row));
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
