//! What is stored for each key of a parameter, and what it holds before the first push.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::RwLock;
use sateen_model::{
    Initial, Layout, MAX_PARAMETERS, Parameter, ParameterId, Refusal, VersionId, mix, suggest,
};

use crate::LoadedVersions;

/// A parameter with its optimizer. Its columns are the weights, then each slot.
#[derive(Clone, Debug)]
pub struct Schema {
    pub parameter: Parameter,
    pub versions_of: Arc<LoadedVersions>,
    /// The job's seed.
    pub seed: u64,
}

impl Schema {
    /// The generator of initial weights, for rows that are not stored.
    pub(crate) fn initial(&self) -> Initial {
        Initial::of(&self.parameter, self.seed)
    }

    /// The noise for the stochastic rounding of each of these rows, in the update `moment`.
    pub(crate) fn noise(&self, ids: &[u64], moment: u64) -> Vec<u64> {
        let update = mix(mix(self.seed ^ !self.parameter.id().0).wrapping_add(moment));
        ids.iter().map(|&id| mix(update ^ mix(id))).collect()
    }

    /// The schema of the hidden table of admission candidates. It has no optimizer and no slots.
    pub(crate) fn candidates(&self) -> Option<Arc<Self>> {
        let parameter = self.parameter.candidates()?;
        Some(Arc::new(Self { parameter, versions_of: without_optimizer(), seed: self.seed }))
    }

    /// The memory that storing `keys` takes, if none of them is stored.
    pub(crate) fn bytes_of(&self, keys: &[u64]) -> u64 {
        if self.parameter.is_table() {
            return keys.len() as u64 * self.row_bytes();
        }
        let columns = 1 + self.versions_of.slot_values(1);
        (self.parameter.values_of(keys) * columns * size_of::<f32>()) as u64
    }

    /// The most memory that a new row takes on average.
    pub(crate) fn row_bytes(&self) -> u64 {
        /// A row's share of an index that has just grown, and of the record of last uses.
        const INDEX_BYTES: usize = 32;
        const USAGE_BYTES: usize = 24;

        let (storage, width) = (self.parameter.storage(), self.parameter.width());
        let slots = self.versions_of.slot_values(width) * size_of::<f32>();
        let usage = if storage.evicts() { USAGE_BYTES } else { 0 };
        (width * storage.dtype.bytes() + slots + INDEX_BYTES + usage) as u64
    }
}

fn without_optimizer() -> Arc<LoadedVersions> {
    LoadedVersions::new(Layout::new(VersionId::default(), Vec::new(), None))
}

pub(crate) fn dropped(parameter: &Parameter) -> Refusal {
    parameter.invalid("it was dropped")
}

/// The parameters and optimizers that one server knows of.
#[derive(Default)]
pub(crate) struct Schemas {
    pub(crate) seed: u64,
    /// Each optimizer's loaded versions, by its name in the job file.
    pub(crate) loaded_versions: RwLock<BTreeMap<String, Arc<LoadedVersions>>>,
    pub(crate) all: RwLock<BTreeMap<ParameterId, Arc<Schema>>>,
    /// The last parameter of each name that was dropped.
    pub(crate) dropped: RwLock<BTreeMap<ParameterId, Parameter>>,
}

impl Schemas {
    pub(crate) fn get(&self, id: ParameterId) -> Result<Arc<Schema>, Refusal> {
        let unknown = || match self.dropped.read().get(&id) {
            Some(parameter) => dropped(parameter),
            None => Refusal::Invalid(format!("no parameter with the id {id} was declared")),
        };
        let schema = self.all.read().get(&id).cloned();
        schema.ok_or_else(unknown)
    }

    pub(crate) fn versions_of(&self, name: &str) -> Result<Arc<LoadedVersions>, String> {
        let loaded_versions = self.loaded_versions.read();
        loaded_versions.get(name).cloned().ok_or_else(|| {
            let hint = suggest(name, loaded_versions.keys().map(String::as_str));
            format!("the job has no optimizer `{name}`; {hint}")
        })
    }

    /// Makes a schema without adding it to [`Self::all`].
    pub(crate) fn make(&self, parameter: &Parameter) -> Result<Schema, Refusal> {
        let versions_of = match parameter.is_trained() {
            true => {
                self.versions_of(parameter.optimizer()).map_err(|why| parameter.invalid(why))?
            }
            false => without_optimizer(),
        };
        Ok(Schema { parameter: parameter.clone(), versions_of, seed: self.seed })
    }

    /// Whether this server has heard that the parameter was dropped.
    pub(crate) fn is_outdated(&self, parameter: &Parameter) -> bool {
        let (id, generation) = (parameter.id(), parameter.generation());
        let is_replaced =
            self.all.read().get(&id).is_some_and(|it| it.parameter.generation() > generation);
        is_replaced || self.dropped.read().get(&id).is_some_and(|it| it.generation() >= generation)
    }

    /// Adds a parameter, or checks it against the one of that name.
    pub(crate) fn declare(&self, parameter: &Parameter) -> Result<Arc<Schema>, Refusal> {
        let new = Arc::new(self.make(parameter)?);
        // A replica that lags behind this server's others must still replay a dropped parameter.
        if self.is_outdated(parameter) {
            return Ok(new);
        }
        let mut all = self.all.write();
        if all.len() >= MAX_PARAMETERS && !all.contains_key(&parameter.id()) {
            return Err(
                parameter.invalid(format!("a job can have at most {MAX_PARAMETERS} parameters"))
            );
        }
        let schema = all.entry(parameter.id()).or_insert_with(|| new.clone());
        // A server that held no shard at the time has not heard of the drop.
        if schema.parameter.generation() < parameter.generation() {
            *schema = new;
        }
        if schema.parameter != *parameter {
            let (name, old, new) =
                (schema.parameter.name(), schema.parameter.describe(), parameter.describe());
            return Err(Refusal::Invalid(format!(
                "`{name}` is already {old}, so it cannot be {new}. If it comes from a checkpoint, \
                 `--drop {name}` leaves it out"
            )));
        }
        Ok(schema.clone())
    }

    pub(crate) fn forget(&self, parameter: &Parameter) {
        if !self.is_outdated(parameter) {
            self.dropped.write().insert(parameter.id(), parameter.clone());
            self.all.write().remove(&parameter.id());
        }
    }
}
