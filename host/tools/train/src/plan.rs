//! Plans what a trainer reads: picks its round, and opens that round's files.

use std::path::PathBuf;

use sateen_client::Job;

use crate::file::DataFile;
use crate::record::Record;
use crate::rounds::{Round, Split, Task, WARM_START_ADVICE};
use crate::schema::ModelColumns;
use crate::source::Source;
use crate::synthetic::Clicks;
use crate::{Data, Error, Files, Options, Result, paths};

/// The data that the options name.
pub(crate) struct Inputs<'a> {
    options: &'a Options,
    /// The training files and the test files, with their patterns expanded.
    paths: [Vec<PathBuf>; 2],
    fingerprints: Vec<u64>,
    /// The opened data, cached because planning repeats whenever another trainer changes the note.
    pub(crate) opened: Option<Opened>,
}

pub(crate) struct Opened {
    /// The file indices and the piece size that the data was opened for.
    purpose: (Vec<usize>, Option<u64>),
    /// What the model knows of its columns before these files, and after them.
    before: ModelColumns,
    after: ModelColumns,
    pub(crate) train: Box<dyn Source>,
    pub(crate) test: Option<Box<dyn Source>>,
    /// The number of entries in `train`, which is counted only for pieces.
    pub(crate) entries: u64,
}

impl<'a> Inputs<'a> {
    pub(crate) fn find(options: &'a Options) -> Result<Self> {
        let paths = match &options.data {
            Data::Synthetic { .. } => [vec!["the generated data".into()], Vec::new()],
            Data::Files(files) => [paths::expand(&files.train)?, paths::expand(&files.test)?],
        };
        let fingerprints = match options.data {
            Data::Synthetic { rows } => vec![rows],
            _ => paths[0].iter().map(|it| paths::fingerprint(it)).collect::<Result<_>>()?,
        };
        Ok(Self { options, paths, fingerprints, opened: None })
    }

    /// Writes the group's round and columns to `record`, and opens the data. Returns the round, or
    /// `None` if all the data has had its epochs, and remarks for the user.
    pub(crate) fn plan(
        &mut self,
        job: &Job,
        group: &str,
        split: Split,
        record: &mut Record,
    ) -> Result<(Option<Round>, Vec<String>)> {
        let (paths, files, epochs) = (&self.paths[0], &self.fingerprints, self.options.epochs);
        let (first_step, step) = (job.first_step()?, job.wait_for_step(0)?);
        let task = Task { paths, files, epochs, split, run: job.run_id(), first_step, step };
        let (is_new, name) = (!record.groups.contains_key(group), paths::name(paths));
        // A group that is new to a resumed model is most likely an old one under another name.
        let is_suspect = is_new && !record.is_adopted && step > first_step;
        if let Some((other, _)) =
            record.groups.iter().find(|it| is_suspect && it.1.has_begun(files))
        {
            let why = format!("the group `{other}` has read from {name}");
            return Err(Error::Input(format!(
                "{why}; give this group that name, {WARM_START_ADVICE}"
            )));
        }
        let history = record.groups.entry(group.into()).or_default();
        if is_new && record.is_adopted && first_step == 0 {
            history.adopt(&task);
        }
        let number = history.round.as_ref().map(|round| round.number);
        let due = history.plan(&task).map_err(Error::Input)?;
        record.is_adopted &=
            number.is_none_or(|it| history.round.iter().all(|now| now.number == it));
        let round = history.round.clone().filter(|_| !due.is_empty());
        let is_by_place = record.is_adopted && history.before.is_none();

        let (mut remarks, all) = (Vec::new(), files.len());
        if is_by_place {
            remarks.push(format!(
                "the model was saved without a record of its data, so it is taken to have the columns of {name}, in that order, and only `sateen run --warm-start DIR` makes it read files from their start"
            ));
        }
        let is_left_out =
            |at: &usize| due.binary_search(at).is_err() && history.has_finished(files[*at]);
        if round.as_ref().is_none_or(|round| round.is_through(step)) {
            let unit = if self.options.pieces { "piece" } else { "record" };
            remarks.push(format!(
                "the model has read this data, and no {unit} is left; raise --epochs to train on"
            ));
        } else if let finished @ 1.. = (0..all).filter(is_left_out).count() {
            remarks.push(format!("the model has finished {finished} of these {all} files already"));
        }

        let piece = round.as_ref().and_then(|round| match round.split {
            Split::Pieces { size, finished } => (finished < round.epochs).then_some(size),
            Split::Shares { .. } => None,
        });
        let (columns, last) = (record.columns.clone(), history.before.clone());
        let files = if due.is_empty() { (0..all).collect() } else { due };
        let after = self.open(
            (files, piece),
            ModelColumns { columns, last, is_by_place, meant: history.meant.clone() },
        )?;
        // Without a round, the files are opened only for the test, and do not change the record.
        if round.is_some() {
            (record.columns, history.last, history.meant) =
                (after.columns, after.last, after.meant);
        }
        Ok((round, remarks))
    }

    fn open(
        &mut self,
        purpose: (Vec<usize>, Option<u64>),
        before: ModelColumns,
    ) -> Result<ModelColumns> {
        // Reuse the open data: another trainer has usually recorded just what this one found.
        if let Some(it) = &self.opened
            && (&it.purpose, &it.before.last) == (&purpose, &before.last)
            && it.before.is_by_place == before.is_by_place
            && [&it.before.columns, &it.after.columns].contains(&&before.columns)
        {
            return Ok(it.after.clone());
        }
        let mut after = before.clone();
        let (mut train, test): (Box<dyn Source>, Option<Box<dyn Source>>) = match &self.options.data
        {
            Data::Synthetic { rows } => {
                (Box::new(Clicks::train(*rows)), Some(Box::new(Clicks::test())))
            }
            Data::Files(files) => {
                let train = purpose.0.iter().map(|&at| self.paths[0][at].clone()).collect();
                let files = Files { train, test: self.paths[1].clone(), ..files.clone() };
                let (train, test) = DataFile::open(&files, &mut after)?;
                (Box::new(train), test.map(|test| Box::new(test) as _))
            }
        };
        let entries = purpose.1.map_or(Ok(0), |size| train.index(size))?;
        self.opened = Some(Opened { purpose, before, after: after.clone(), train, test, entries });
        Ok(after)
    }
}
