//! Runs an optimizer with the values that trainers send with their steps.
//!
//! A plugin is configured once, so each tuning gets an instance of its own. That takes
//! microseconds, since the code is compiled and linked already, and works in any plugin language.

use std::sync::Arc;

use sateen_model::{ActivePlugin, Batch, Optimizer, Overrides, Settings, Slot, Tuning, Updated};
use sateen_sandbox::{ConfigureError, OptimizerPlugin};

/// The most tuned instances that a thread keeps of one version. If a model has more parameter
/// groups than this, their instances are made anew for each shard.
const MAX_INSTANCES: usize = 64;

/// One thread's instances of one version.
pub(crate) struct Tunable {
    plugin: Arc<OptimizerPlugin>,
    active: ActivePlugin,
    own: sateen_sandbox::Optimizer,
    tuned: Vec<Tuned>,
    /// The latest step of any batch.
    step: u64,
    /// The result of an instance that has fewer slots than the version.
    columns: Vec<Vec<f32>>,
}

struct Tuned {
    tuning: Tuning,
    instance: Instance,
    used: u64,
}

/// An instance, with the batch's column for each of its own, or why the plugin refuses the values.
type Instance = Result<(sateen_sandbox::Optimizer, Vec<usize>), String>;

impl Tunable {
    pub(crate) fn new(
        plugin: Arc<OptimizerPlugin>,
        active: ActivePlugin,
    ) -> Result<Self, ConfigureError> {
        let own = plugin.configure(&active.params)?;
        Ok(Self { plugin, active, own, tuned: Vec::new(), step: 0, columns: Vec::new() })
    }

    pub(crate) fn slots(&self) -> &[Slot] {
        self.own.slots()
    }

    /// The plugin's values under `overrides`, ignoring the names of other plugins' parameters.
    fn settings(&self, overrides: &Overrides) -> Settings {
        let mut settings = self.active.params.clone();
        for (name, own) in &mut settings {
            overrides.get(name).and_then(|it| own.tuned(it)).into_iter().for_each(|it| *own = it);
        }
        settings
    }

    /// Makes an instance. The outer error is a fault.
    fn configure(&self, tuning: &Tuning) -> Result<Instance, String> {
        let overrides = tuning.overrides(&self.active);
        match self.plugin.configure(&self.settings(&overrides)) {
            Ok(instance) => Ok(self.with_columns(instance, &overrides)),
            Err(ConfigureError::Fault(fault)) => Err(fault.to_string()),
            Err(refusal) => Ok(Err(refusal.to_string())),
        }
    }

    fn with_columns(&self, instance: sateen_sandbox::Optimizer, overrides: &Overrides) -> Instance {
        let mut columns = vec![0];
        for slot in instance.slots() {
            let place = self.own.slots().iter().position(|own| own.is_like(slot));
            columns.push(1 + place.ok_or_else(|| {
                let names = Vec::from_iter(overrides.keys().cloned()).join("`, `");
                let slot = &slot.name;
                format!(
                    "with these values of `{names}` it needs the slot `{slot}`, which the servers do \
                     not keep; give it such values in the job file too"
                )
            })?);
        }
        Ok((instance, columns))
    }

    fn place_of(&mut self, tuning: &Tuning) -> Result<usize, String> {
        if let Some(place) = self.tuned.iter().position(|it| it.tuning == *tuning) {
            self.tuned[place].used = self.step;
            return Ok(place);
        }
        // Drop old instances: a schedule has new values in each step, and never reuses old ones.
        self.tuned.retain(|it| it.used + 1 >= self.step);
        self.tuned.truncate(MAX_INSTANCES - 1);
        let instance = self.configure(tuning)?;
        self.tuned.insert(0, Tuned { tuning: tuning.clone(), instance, used: self.step });
        Ok(0)
    }
}

impl Optimizer for Tunable {
    fn update(&mut self, batch: &Batch<'_>) -> Result<Updated<'_>, String> {
        self.step = self.step.max(batch.step);
        let place = batch.tuning.map(|tuning| self.place_of(tuning)).transpose()?;
        // A trainer's values are checked first. So they are refused here only after a swap, and
        // then the swap's values apply.
        let Some(Ok((instance, places))) = place.map(|place| &mut self.tuned[place].instance)
        else {
            return Optimizer::update(&mut self.own, batch);
        };
        if places.iter().copied().eq(0..batch.columns.len()) {
            return Optimizer::update(instance, batch);
        }
        let chosen = Vec::from_iter(places.iter().map(|&place| batch.columns[place].clone()));
        let Updated { columns, left_out } =
            Optimizer::update(instance, &Batch { columns: &chosen, ..*batch })?;
        batch.columns.clone_into(&mut self.columns);
        places.iter().zip(columns).for_each(|(&place, new)| self.columns[place].clone_from(new));
        Ok(Updated { columns: &mut self.columns, left_out })
    }

    fn plugin(&mut self, tuning: &Tuning) -> Result<ActivePlugin, String> {
        let overrides = tuning.overrides(&self.active);
        for (name, numbers) in &overrides {
            if !numbers.iter().all(|it| it.is_finite()) {
                return Err(format!("`{name}` must be finite, not {numbers:?}"));
            }
            if let Some(own) = self.active.params.get(name).filter(|it| it.tuned(numbers).is_none())
            {
                return Err(format!(
                    "`{name}` must be {}, and finite, not {numbers:?}",
                    own.kind()
                ));
            }
        }
        if !tuning.is_empty() {
            let place = self.place_of(tuning)?;
            self.tuned[place].instance.as_ref().map_err(String::clone)?;
        }
        Ok(ActivePlugin { params: self.settings(&overrides), ..self.active.clone() })
    }
}
