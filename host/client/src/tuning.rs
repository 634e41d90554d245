//! Describes optimizers, and sends hyperparameters with each step, for learning-rate schedules.

use std::collections::BTreeSet;

use sateen_model::{
    ActivePlugin, Answer, Overrides, ParameterId, Query, Settings, Slot, Tuning, suggest,
};

use crate::handle::Handle;
use crate::{Error, Job, Result};

/// The settings and slots of one of the job's optimizers, from [`Job::optimizer`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct OptimizerInfo {
    /// Its plugin's name or path, from the job file or the last swap.
    pub plugin: String,
    /// Every parameter of that plugin.
    pub settings: Settings,
    /// The parameters to which neither the job file nor a swap has given a value.
    pub defaulted: BTreeSet<String>,
    /// The names of its slots.
    pub slots: Vec<String>,
    /// The job's count of [swaps](Job::swaps) that this description reflects.
    pub swaps: u64,
}

impl Job {
    /// Describes the optimizer of this name in the job file.
    pub fn optimizer(&self, name: &str) -> Result<OptimizerInfo> {
        self.handle.describe(name, Tuning::default()).map(|(info, _)| info)
    }

    /// Whether this run was resumed with a plugin that an earlier run had swapped in as `optimizer`.
    pub fn began_swapped(&self, optimizer: &str) -> bool {
        self.handle.swapped_optimizers.iter().any(|it| it == optimizer)
    }

    /// A number that grows with each optimizer swap or rollback, as of this trainer's last step.
    pub fn swaps(&self) -> u64 {
        self.handle.client.pushes().map_or(0, |pushes| pushes.switch())
    }

    /// Overrides the settings of `optimizer` with `values`, for this trainer's later gradients to
    /// `parameters`, which must use that optimizer. Empty `values` end the override.
    ///
    /// The plugin checks the values first. In sync mode, each table or tensor gets the values of
    /// the first trainer that pushed to it in that step.
    pub fn tune(&self, optimizer: &str, parameters: &[&str], values: Overrides) -> Result<()> {
        let (pushes, tuning) = (self.handle.trainer()?, Tuning::from(values));
        if !tuning.is_empty() {
            let settings = self.handle.describe(optimizer, tuning.clone())?.0.settings;
            if let Some(name) = tuning.values.keys().find(|&it| !settings.contains_key(it)) {
                let hint = suggest(name, settings.keys().map(String::as_str));
                return Err(Error::Invalid(format!(
                    "optimizer `{optimizer}` has no parameter `{name}`; {hint}"
                )));
            }
        }
        pushes.tune(parameters.iter().map(|name| ParameterId::of(name)), tuning);
        Ok(())
    }

    /// As [`Job::tune`], but a value for which the running plugin has no parameter is no error. It
    /// applies from the first step of any later plugin that has one.
    ///
    /// Returns the values that the running plugin has with `tuning`, unless that is empty.
    pub fn tune_for_any_plugin(
        &self,
        optimizer: &str,
        parameters: &[&str],
        tuning: Tuning,
    ) -> Result<Option<Settings>> {
        let pushes = self.handle.trainer()?;
        let checked = (!tuning.is_empty()).then(|| self.handle.describe(optimizer, tuning.clone()));
        let settings = checked.transpose()?.map(|(info, _)| info.settings);
        pushes.tune(parameters.iter().map(|name| ParameterId::of(name)), tuning);
        Ok(settings)
    }
}

impl Handle {
    pub(crate) fn describe(
        &self,
        name: &str,
        tuning: Tuning,
    ) -> Result<(OptimizerInfo, Vec<Slot>)> {
        /// Far more than any plugin takes, and far less than a message holds.
        const MAX_BYTES: usize = 64 << 10;

        if name.len() + tuning.bytes() > MAX_BYTES {
            let most = MAX_BYTES >> 10;
            return Err(Error::Invalid(format!(
                "an optimizer's name and values can take {most} KiB"
            )));
        }
        let query = Query::Optimizer(name.into(), tuning);
        match self.query(vec![self.sharding()?.roster()], move |_| query.clone())?.remove(0) {
            Answer::Optimizer { plugin, slots, switch: swaps } => {
                let ActivePlugin { plugin, params: settings, defaulted, .. } =
                    serde_json::from_str(&plugin).map_err(|it| Error::io(it.into()))?;
                let names = slots.iter().map(|slot| slot.name.clone()).collect();
                Ok((OptimizerInfo { plugin, settings, defaulted, slots: names, swaps }, slots))
            }
            other => Err(Error::unexpected(&other)),
        }
    }
}
