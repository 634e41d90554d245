//! Decides what each column of a file is to the model: its label, one of its features, or nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use sateen_model::suggest;
use serde::{Deserialize, Serialize};

use crate::Files;
use crate::features::{Column, Columns, Counts};
use crate::head::{Head, LABEL};
use crate::labels::Labels;
use crate::reader::SAMPLE_ROWS;
use crate::value::{folded, with_decimal_point};

/// pandas adds this column to a Parquet file for a frame that has been shuffled or filtered.
const PANDAS_INDEX: &str = "__index_level_0__";

/// The columns of one file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct FileColumns {
    /// The names from its header or from that of an earlier file, or else the columns' numbers.
    pub(crate) names: Vec<String>,
    pub(crate) is_named: bool,
    /// The width without trailing empty columns, as in [`Head::used`].
    pub(crate) used: usize,
    pub(crate) label: usize,
    pub(crate) ignored: BTreeSet<usize>,
}

/// The columns' keys in the model: their normalized names, or exact or numbered ones if they clash.
fn keys(names: &[String]) -> Vec<String> {
    let (mut alike, mut same) = (BTreeMap::<_, usize>::new(), BTreeMap::<_, usize>::new());
    names.iter().for_each(|name| *alike.entry(folded(name.as_bytes())).or_default() += 1);
    let key = |name: &String| {
        let (key, seen) = (folded(name.as_bytes()), same.entry(name.clone()).or_default());
        *seen += 1;
        match (alike[&key], *seen) {
            (1, _) => key,
            (_, 1) => name.clone(),
            (_, seen) => format!("{name}#{seen}"),
        }
    };
    names.iter().map(key).collect()
}

impl FileColumns {
    /// The index and the key of each column that is neither the label nor ignored.
    pub(crate) fn features(&self) -> impl Iterator<Item = (usize, String)> {
        let all = keys(&self.names).into_iter().enumerate();
        all.filter(|(at, _)| *at != self.label && !self.ignored.contains(at))
    }

    /// The name and the key of each feature here that `other` does not have.
    fn beyond<'a>(&'a self, other: &Self) -> impl Iterator<Item = (&'a str, String)> {
        let others = BTreeSet::from_iter(other.features().map(|(_, key)| key));
        let own = self.features().filter(move |(at, key)| *at < self.used && !others.contains(key));
        own.map(|(at, key)| (&*self.names[at], key))
    }
}

/// What a model knows of its columns.
#[derive(Clone, Default)]
pub(crate) struct ModelColumns {
    pub(crate) columns: Columns,
    /// The shape of the last training file.
    pub(crate) last: Option<Rc<FileColumns>>,
    /// Whether the model was saved without its columns, which are then taken from the next file.
    pub(crate) is_by_place: bool,
    /// The name of the column that each option has referred to, keyed by text such as `--label 3`.
    pub(crate) meant: BTreeMap<String, String>,
}

impl ModelColumns {
    fn note_meant(&mut self, head: &Head, flag: &str, given: &str, at: usize) {
        if head.has_header {
            self.meant.insert(format!("{flag} {given}"), head.names[at].clone());
        }
    }

    /// Whether an earlier file has had this column.
    fn has_had(&self, name: &str) -> bool {
        let key = folded(name.as_bytes());
        self.columns.contains_key(&key)
            || self.meant.values().any(|it| folded(it.as_bytes()) == key)
    }
}

/// Matches the columns of one file after another to the model's.
pub(crate) struct Schema<'a> {
    options: &'a Files,
    labels: &'a Labels,
    pub(crate) known: &'a mut ModelColumns,
    /// Whether this is the first file, to which the column numbers in the options refer.
    is_first: bool,
    /// The keys of the columns named by `--ignore`, and by `--categorical`.
    chosen: [BTreeSet<String>; 2],
    /// The names in the options that no file has had yet, with their option and a hint.
    unmatched: Vec<(String, String)>,
    /// For each column that is new to the model, its kinds of value and the number of rows sampled.
    surveys: BTreeMap<String, (Counts, usize)>,
    /// Some labels of earlier files. A row that has one is no header.
    seen_labels: BTreeSet<String>,
    /// Remarks for the user on the columns that files add or lack.
    pub(crate) changes: Vec<String>,
}

impl<'a> Schema<'a> {
    pub(crate) fn new(options: &'a Files, labels: &'a Labels, known: &'a mut ModelColumns) -> Self {
        let (mut chosen, surveys) = ([BTreeSet::new(), BTreeSet::new()], BTreeMap::new());
        if !known.is_by_place && !known.columns.contains_key(PANDAS_INDEX) {
            chosen[0].insert(PANDAS_INDEX.into());
        }
        let (unmatched, seen_labels, changes) = (Vec::new(), BTreeSet::new(), Vec::new());
        Self {
            options,
            labels,
            known,
            is_first: true,
            chosen,
            unmatched,
            surveys,
            seen_labels,
            changes,
        }
    }

    /// Matches a training file, whose new columns join the model.
    pub(crate) fn learn(&mut self, head: &mut Head) -> Result<Rc<FileColumns>, String> {
        let (shape, last) = (self.shape(head, true)?, self.known.last.take());
        let (path, is_added) = (head.origin.path.display(), last.is_some());
        for (own, other, verb) in
            last.iter().flat_map(|it| [(&shape, &**it, "adds"), (it, &shape, "drops")])
        {
            let names = own.beyond(other).filter(|_| own.is_named && other.is_named);
            self.changes
                .extend(names.map(|(name, _)| format!("{path} {verb} the column `{name}`")));
        }
        // A model without recorded columns has none after its label, unless the label was named.
        let is_named = self.options.label.is_some() || head.named(LABEL).is_some();
        let old_width = match std::mem::take(&mut self.known.is_by_place) {
            true if is_named => head.width,
            true => head.used,
            false => 0,
        };
        for (at, key) in shape.features() {
            let new = || Column::new(&key, (at < old_width).then_some(at), is_added);
            let column = self.known.columns.entry(key.clone()).or_insert_with(new);
            if column.is_undecided {
                self.surveys.insert(key.clone(), (Counts::default(), head.has_header.into()));
            } else if column.is_numeric && self.chosen[1].contains(&key) {
                let name = &shape.names[at];
                self.changes.push(format!(
                    "the column `{name}` is no longer numeric, so its buckets go unused"
                ));
            }
            if let Some((counts, rows)) = self.surveys.get_mut(&key) {
                for row in head.records().take(SAMPLE_ROWS - *rows) {
                    row.values(at).for_each(|text| match head.origin.separator {
                        Some(";") => counts.add(&with_decimal_point(text)),
                        _ => counts.add(text),
                    });
                    *rows += 1;
                }
                column.is_numeric =
                    if column.is_by_place { counts.is_plain() } else { counts.is_numeric() };
                column.is_undecided = counts.is_empty() && !column.is_by_place;
            }
            column.is_numeric &= !self.chosen[1].contains(&key);
        }
        if !shape.features().any(|(at, _)| at < shape.used) {
            return Err("no column is left to learn from".into());
        }
        self.unmatched.retain(|(name, _)| head.named(name).is_none());
        self.check_labels(head, &shape)?;
        self.is_first = false;
        // Files of equal shape share one `FileColumns`, so that many take the memory of one.
        Ok(self.known.last.insert(last.filter(|it| **it == shape).unwrap_or(shape.into())).clone())
    }

    /// Fails if `--positive` would make all of a file negative, only because it has other labels.
    fn check_labels(&mut self, head: &Head, shape: &FileColumns) -> Result<(), String> {
        let own = BTreeSet::from_iter(head.records().map(|row| folded(&row[shape.label])));
        let is_negative = |it: &String| self.labels.read(it.as_bytes()) != Ok(true);
        let is_foreign = own.is_disjoint(&self.seen_labels) && own.iter().all(is_negative);
        if self.options.positive.is_some() && !self.is_first && own.len() > 1 && is_foreign {
            return Err("none of its labels is --positive, or is in the files before".into());
        }
        self.seen_labels.extend(own.into_iter().take(16));
        Ok(())
    }

    /// Fails if an option names a column that neither the model nor any training file has.
    pub(crate) fn check_options(&self) -> Result<(), String> {
        self.unmatched
            .iter()
            .find(|it| !self.known.has_had(&it.0))
            .map_or(Ok(()), |it| Err(it.1.clone()))
    }

    /// Matches a test file, which must have the columns that the model has had from its start.
    pub(crate) fn adapt(&mut self, head: &mut Head) -> Result<Rc<FileColumns>, String> {
        let shape = self.shape(head, false)?;
        self.check_complete(head, shape)
    }

    /// Fails if a file that is not trained on lacks a column that the model has had from its start.
    pub(crate) fn check_complete(
        &mut self,
        head: &Head,
        shape: FileColumns,
    ) -> Result<Rc<FileColumns>, String> {
        for (name, key) in self.known.last.iter().flat_map(|last| last.beyond(&shape)) {
            if self.known.columns.get(&key).is_some_and(|column| !column.is_added) {
                return Err(format!("it lacks the column `{name}` of the training files"));
            }
            self.changes
                .push(format!("{} lacks the added column `{name}`", head.origin.path.display()));
        }
        Ok(shape.into())
    }

    /// Matches the columns by position, where this file or the one before has no names. A header
    /// that follows files without one gives its names to their columns.
    fn match_places(&mut self, last: &FileColumns, names: &mut [String], renames: bool) {
        if !renames {
            return names.iter_mut().zip(&last.names).for_each(|(own, last)| own.clone_from(last));
        }
        for (number, name) in keys(&last.names).into_iter().zip(keys(names)) {
            for chosen in self.chosen.iter_mut().filter(|chosen| chosen.contains(&number)) {
                chosen.insert(name.clone());
            }
            let column = self.known.columns.get(&number).copied();
            self.known.columns.extend(column.map(|column| (name, column)));
        }
    }

    fn shape(&mut self, head: &mut Head, is_training: bool) -> Result<FileColumns, String> {
        let (last, options) = (self.known.last.clone(), self.options);
        let label = self.find_label(head)?;
        let flags = [("--ignore", &options.ignore), ("--categorical", &options.categorical)];
        let flags = if self.is_first { &flags[..] } else { &[] };
        let mut given = flags.iter().flat_map(|it| it.1);
        head.has_header |= given.any(|it| place(it).is_none() && head.named(it).is_some());
        if !head.has_header && !self.seen_labels.contains(&folded(&head.rows[0].row[label])) {
            head.find_header(label, self.labels);
        }
        let mut names = Vec::from_iter((1..=head.width).map(|number| number.to_string()));
        if head.has_header {
            names.clone_from(&head.names);
        }
        if let Some(last) = last.as_ref().filter(|last| !(last.is_named && head.has_header)) {
            if !fits(head, last) || label != last.label {
                return Err(unmatched(head, label, last));
            }
            self.match_places(last, &mut names, head.has_header && is_training);
        }
        let keys = keys(&names);
        for (&(flag, given), chosen) in flags.iter().zip(&mut self.chosen) {
            for given in given {
                let column = column(head, flag, given, &self.known.meant);
                match &column {
                    Ok(at) => self.known.note_meant(head, flag, given, *at),
                    Err(why) => self.unmatched.push((given.clone(), why.clone())),
                }
                chosen.insert(
                    column.map_or_else(|_| folded(given.as_bytes()), |at| keys[at].clone()),
                );
            }
        }
        let is_feature =
            last.as_ref().is_some_and(|it| it.features().any(|(_, key)| key == keys[label]));
        let is_meant =
            self.is_first && options.label.as_deref().is_some_and(|it| place(it).is_none());
        if is_feature && !is_meant || self.chosen[0].contains(&keys[label]) {
            let was = if is_feature { "was a feature before" } else { "cannot be ignored" };
            return Err(format!(
                "column `{}` is the label, and {was}; name the label with --label",
                names[label]
            ));
        }
        let is_new = |it: &str| place(it).is_some() || head.named(it).is_some();
        let is_given = self.is_first && options.label.as_deref().is_some_and(is_new);
        if let Some(last) = last.as_ref().filter(|it| it.is_named && head.has_header && !is_given)
            && head.named(&last.names[last.label]).or(head.named(LABEL)).is_none()
        {
            return Err(format!(
                "it lacks the label `{}` of the files before",
                last.names[last.label]
            ));
        }
        if let Some(given) = options.label.as_ref().filter(|_| self.is_first) {
            self.known.note_meant(head, "--label", given, label);
        }
        let ignored =
            BTreeSet::from_iter((0..head.width).filter(|&at| self.chosen[0].contains(&keys[at])));
        let is_named = head.has_header || last.as_ref().is_some_and(|last| last.is_named);
        let shape = FileColumns { names, is_named, used: head.used, label, ignored };
        if !is_named && last.is_none() && options.label.is_none() {
            self.check_one_label(head, &shape)?;
        }
        Ok(shape)
    }

    /// Finds the label's column. Finding it by name shows that the file has a header.
    fn find_label(&self, head: &mut Head) -> Result<usize, String> {
        let last = self.known.last.as_deref();
        let (given, meant) =
            (self.options.label.as_deref().filter(|_| self.is_first), &self.known.meant);
        let named = match given.map(|given| (given, column(head, "--label", given, meant))) {
            Some((given, found)) if place(given).is_some() => return found,
            // A later day's file may have no header.
            Some((given, found)) if found.is_ok() || !self.known.has_had(given) => Some(found?),
            _ => {
                let before =
                    last.filter(|it| it.is_named).and_then(|it| head.named(&it.names[it.label]));
                before.or_else(|| head.named(LABEL))
            }
        };
        head.has_header |= named.is_some();
        match (named, last) {
            (Some(label), _) => Ok(label),
            (None, Some(last)) if fits(head, last) => Ok(last.label),
            (None, Some(last)) => Err(unmatched(head, last.label, last)),
            (None, None) => Ok(head.named(PANDAS_INDEX).unwrap_or(head.used).saturating_sub(1)),
        }
    }

    /// Fails if the label defaults to the last column, but another column could be the label too.
    fn check_one_label(&self, head: &Head, shape: &FileColumns) -> Result<(), String> {
        let kinds =
            |at: usize| BTreeSet::from_iter(head.records().map(|row| folded(&row[at]))).len();
        let could_be = |at: usize| {
            let read = || head.records().map(|row| self.labels.read(&with_decimal_point(&row[at])));
            read().filter(Result::is_err).count() * 100 <= head.rows.len()
                && (self.options.positive.is_none()
                    || read().any(|it| it == Ok(true)) && kinds(at) <= kinds(shape.label).max(2))
        };
        match shape.features().find(|(at, key)| !self.chosen[1].contains(key) && could_be(*at)) {
            Some((at, _)) if could_be(shape.label) => Err(format!(
                "it has no header, and column {} or {} could be the label; say which with --label",
                at + 1,
                shape.label + 1
            )),
            _ => Ok(()),
        }
    }
}

fn fits(head: &Head, last: &FileColumns) -> bool {
    head.used <= last.names.len() && last.used.max(last.label + 1) <= head.width
}

fn unmatched(head: &Head, label: usize, last: &FileColumns) -> String {
    let FileColumns { names, used, label: before, .. } = last;
    match fits(head, last) {
        true => format!(
            "its label is column {}, and that of the files before is {}",
            label + 1,
            before + 1
        ),
        false if last.is_named => format!(
            "it has {} columns, the files before have {used}, and no header names their label `{}`",
            head.used, names[*before]
        ),
        false => format!(
            "it has {} columns, and the files before have {used} without a header; name those in a file with only a header, and give that to --data first",
            head.used
        ),
    }
}

/// The number that an option gives in place of a name.
fn place(given: &str) -> Option<usize> {
    given.parse().ok()
}

/// Finds the column that an option names or numbers. A number sticks to the column that it first
/// referred to, as recorded in `meant`, since a resume does not read the first file again.
fn column(
    head: &Head,
    flag: &str,
    given: &str,
    meant: &BTreeMap<String, String>,
) -> Result<usize, String> {
    if let Some(at) = meant.get(&format!("{flag} {given}")).and_then(|name| head.named(name)) {
        return Ok(at);
    }
    let found = match place(given) {
        Some(number) => (1..=head.width)
            .contains(&number)
            .then(|| number - 1)
            .ok_or_else(|| format!("the columns go from 1 to {}", head.width)),
        None => head.named(given).ok_or_else(|| {
            format!(
                "there is no such column; {}",
                suggest(given, head.names.iter().map(String::as_str))
            )
        }),
    };
    found.map_err(|why| format!("{flag} {given}: {why}"))
}
