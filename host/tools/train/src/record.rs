//! What `sateen train` keeps with its model, as one note of the job.
//!
//! A note is saved and rewound with the model, so it always describes the current weights.

use std::collections::BTreeMap;

use sateen_client::Job;
use serde::{Deserialize, Serialize};

use crate::features::Columns;
use crate::model::Model;
use crate::rounds::{History, Round, WARM_START_ADVICE};
use crate::value::folded;
use crate::{Data, Error, Options, Result};

pub(crate) const NOTE: &str = "sateen-train";
const FORMAT: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Record {
    format: u32,
    /// The model's `--factors` and `--positive`, which only a warm start can change.
    pub(crate) factors: Option<usize>,
    pub(crate) positive: Option<String>,
    /// The job's first step when those two were set.
    first_step: u64,
    /// Whether the model was saved without this record, and no group has begun other data since.
    pub(crate) is_adopted: bool,
    pub(crate) columns: Columns,
    /// What each group of trainers has read, by group name. Each may have its own data.
    pub(crate) groups: BTreeMap<String, History>,
}

impl Record {
    pub(crate) fn read(job: &Job) -> Result<Self> {
        Self::parse(job.note(NOTE)?.as_deref())
    }

    pub(crate) fn parse(text: Option<&str>) -> Result<Self> {
        let Some(text) = text else { return Ok(Self::default()) };
        serde_json::from_str(text).ok().filter(|it: &Self| it.format == FORMAT).ok_or_else(|| {
            Error::Input(format!("this version of Sateen cannot read the model's note `{NOTE}`"))
        })
    }

    /// Applies `change` to the note by compare-and-swap, and retries if another trainer was faster.
    pub(crate) fn update<T>(
        job: &Job,
        mut change: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut seen = job.note(NOTE)?;
        loop {
            let mut record = Self::parse(seen.as_deref())?;
            let outcome = change(&mut record)?;
            let text = serde_json::to_string(&record).map_err(|it| Error::Input(it.to_string()))?;
            if seen.as_ref() == Some(&text) {
                return Ok(outcome);
            }
            match job.replace_note(NOTE, seen.as_deref(), &text)? {
                standing if standing == text => return Ok(outcome),
                standing => seen = Some(standing),
            }
        }
    }

    /// As [`Self::update`], for the round of a group.
    pub(crate) fn update_round<T>(
        job: &Job,
        group: &str,
        change: impl Fn(&mut Round) -> T,
    ) -> Result<Option<T>> {
        Self::update(job, |record| {
            Ok(record.groups.get_mut(group).and_then(|it| it.round.as_mut()).map(&change))
        })
    }

    /// Records the model's kind. Fails if the options change it without a warm start.
    pub(crate) fn choose_model(&mut self, job: &Job, options: &Options) -> Result<()> {
        let (first_step, factors) = (job.first_step()?, options.factors);
        let positive = match &options.data {
            Data::Files(files) => files.positive.as_ref().map(|it| folded(it.as_bytes())),
            Data::Synthetic { .. } => None,
        };
        if self.format == 0 {
            let (is_adopted, has_factors) = Model::stored(job, factors)?;
            let factors = factors.filter(|_| has_factors);
            *self = Self {
                format: FORMAT,
                factors,
                positive: positive.clone(),
                is_adopted,
                ..Self::default()
            };
        }
        if self.factors != factors && self.first_step == first_step {
            let [stored, asked] = [self.factors, factors].map(|factors| {
                factors.map_or("--model lr".into(), |size| format!("--model fm --factors {size}"))
            });
            let drop = if self.factors.is_some() { " --drop factors" } else { "" };
            return Err(Error::Input(format!(
                "the model was trained with {stored}, not with {asked}; give that, or build on its weights with `sateen run --warm-start DIR{drop}`"
            )));
        }
        if self.positive != positive && self.first_step == first_step {
            let had = self
                .positive
                .as_ref()
                .map_or("no --positive".into(), |it| format!("--positive {it:?}"));
            return Err(Error::Input(format!(
                "the model was trained with {had}; give the same, {WARM_START_ADVICE}"
            )));
        }
        (self.factors, self.positive, self.first_step) = (factors, positive, first_step);
        Ok(())
    }
}
