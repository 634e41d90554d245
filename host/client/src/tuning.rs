//! Describes optimizers, and sends hyperparameters with each step, for learning-rate schedules.

use sateen_model::{Answer, ParameterId, Query, Settings, Slot, Tuning, suggest};

use crate::handle::Handle;
use crate::{Error, Job, Result};

/// The settings and slots of one of the job's optimizers, from [`Job::optimizer`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct OptimizerInfo {
    /// Every parameter of its plugin, from the job file or the last swap.
    pub settings: Settings,
    /// The names of its slots.
    pub slots: Vec<String>,
    /// The job's count of [swaps](Job::swaps) that this description reflects.
    pub swaps: u64,
    /// The plugin, if nobody has chosen its values: the job file gives none, and no swap is in effect.
    pub bare_plugin: Option<String>,
}

impl Job {
    /// Describes the optimizer of this name in the job file.
    pub fn optimizer(&self, name: &str) -> Result<OptimizerInfo> {
        self.handle.describe(name, Tuning::new()).map(|(info, _)| info)
    }

    /// Whether this run was resumed with a plugin that an earlier run had swapped in as `optimizer`.
    pub fn began_swapped(&self, optimizer: &str) -> bool {
        self.handle.began_swapped(optimizer)
    }

    /// A number that grows with each optimizer swap or rollback, as of this trainer's last step.
    pub fn swaps(&self) -> u64 {
        self.handle.client.pushes().map_or(0, |pushes| pushes.switch())
    }

    /// Overrides the settings of `optimizer` with `tuning`, for this trainer's later gradients to
    /// `parameters`, which must use that optimizer. An empty `tuning` ends the override.
    ///
    /// The plugin checks the values first. In sync mode, each table or tensor gets the tuning of
    /// the first trainer that pushed to it in that step.
    pub fn tune(&self, optimizer: &str, parameters: &[&str], tuning: Tuning) -> Result<()> {
        self.tune_checked(optimizer, parameters, tuning, |name, settings| {
            if settings.contains_key(name) {
                return Ok(());
            }
            let hint = suggest(name, settings.keys().map(String::as_str));
            Err(Error::Invalid(format!(
                "optimizer `{optimizer}` has no parameter `{name}`; {hint}"
            )))
        })
    }

    /// As [`Job::tune`], but a value for which the running plugin has no parameter is no error. It
    /// applies from the first step of any later plugin that has one.
    pub fn tune_for_any_plugin(
        &self,
        optimizer: &str,
        parameters: &[&str],
        tuning: Tuning,
    ) -> Result<()> {
        self.tune_checked(optimizer, parameters, tuning, |_, _| Ok(()))
    }

    fn tune_checked(
        &self,
        optimizer: &str,
        parameters: &[&str],
        tuning: Tuning,
        check_name: impl Fn(&str, &Settings) -> Result<()>,
    ) -> Result<()> {
        let pushes = self.handle.trainer()?;
        if !tuning.is_empty() {
            let (info, _) = self.handle.describe(optimizer, tuning.clone())?;
            tuning.keys().try_for_each(|name| check_name(name, &info.settings))?;
        }
        pushes.tune(parameters.iter().map(|name| ParameterId::of(name)), tuning);
        Ok(())
    }
}

impl Handle {
    fn began_swapped(&self, optimizer: &str) -> bool {
        self.swapped_optimizers.iter().any(|it| it == optimizer)
    }

    pub(crate) fn describe(
        &self,
        name: &str,
        tuning: Tuning,
    ) -> Result<(OptimizerInfo, Vec<Slot>)> {
        /// Far more than any plugin takes, and far less than a message holds.
        const MAX_BYTES: usize = 64 << 10;

        let sizes = tuning.iter().map(|(name, numbers)| name.len() + size_of_val(&numbers[..]));
        if name.len() + sizes.sum::<usize>() > MAX_BYTES {
            let most = MAX_BYTES >> 10;
            return Err(Error::Invalid(format!(
                "an optimizer's name and values can take {most} KiB"
            )));
        }
        let query = Query::Optimizer(name.into(), tuning);
        match self.query(vec![self.sharding()?.roster()], move |_| query.clone())?.remove(0) {
            Answer::Optimizer { settings, slots, is_swapped, switch } => {
                let settings =
                    serde_json::from_str(&settings).map_err(|it| Error::io(it.into()))?;
                let names = slots.iter().map(|slot| slot.name.clone()).collect();
                let bare_plugin = self.bare_optimizers.get(name).cloned();
                let bare_plugin = bare_plugin.filter(|_| !is_swapped && !self.began_swapped(name));
                Ok((OptimizerInfo { settings, slots: names, swaps: switch, bare_plugin }, slots))
            }
            other => Err(Error::unexpected(&other)),
        }
    }
}
