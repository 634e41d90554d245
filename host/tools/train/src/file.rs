//! Reads several files as one source of records, and skips or fails on bad lines.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::examples::Examples;
use crate::features::{Column, Columns};
use crate::input_files::{self, InputFile};
use crate::labels::Labels;
use crate::layout::{Flaw, Layout};
use crate::reader::{Mark, Reader, Rows, SAMPLE_ROWS};
use crate::row::Row;
use crate::schema::ModelColumns;
use crate::source::Source;
use crate::{Error, Files, Result, libsvm, paths};

/// This many bad lines never fail a reader. More do, if they are over 1% of its lines.
const TOLERATED: u64 = 10;
/// Past this many bad lines, the 1% limit is checked at once, and not at the end of the files.
const JUDGED_EARLY: u64 = 1000;
/// This many bad lines get a warning each. Later ones are only counted.
const REPORTED: u64 = 20;

pub(crate) struct DataFile {
    /// The files, in reading order. There is at least one.
    parts: Vec<InputFile>,
    name: String,
    description: Vec<String>,
    labels: Labels,
    columns: Columns,
    /// The index of the file being read. Its reader, feature columns and current row follow.
    at: usize,
    reader: Reader,
    features: Vec<(usize, Column)>,
    row: Row,
    /// The line counts of the first pass. `None` after it, so that each bad line is reported once.
    tally: Option<RowCounts>,
    /// The file and offset of each indexed entry, and the entry count. Both are set by `index`.
    marks: BTreeMap<u64, (usize, Mark)>,
    entries: u64,
}

pub(crate) enum Entry {
    /// A record, with its label unless it needs none and has none.
    Record(Option<bool>),
    Title,
    Bad,
}

#[derive(Default)]
struct RowCounts {
    lines: u64,
    bad: u64,
    first: String,
}

impl RowCounts {
    fn add_bad(&mut self, flaw: String) {
        self.bad += 1;
        if self.bad == 1 {
            self.first = flaw;
        }
    }

    /// Fails if over `tolerated` lines are bad, and over one in `among`.
    fn judge(&self, tolerated: u64, among: u64) -> Result<()> {
        let Self { lines, bad, first } = self;
        if *bad > tolerated && bad * among > *lines {
            return Err(Error::Input(format!(
                "{bad} of {lines} lines are no records; the first is {first}"
            )));
        }
        Ok(())
    }
}

impl DataFile {
    /// Opens the training files and the test files, whose patterns are expanded already, and fails
    /// now if any cannot work.
    pub(crate) fn open(options: &Files, known: &mut ModelColumns) -> Result<(Self, Option<Self>)> {
        let labels = Labels::new(options.positive.as_deref());
        // Later files may have no positive label. That is suspect only if `--positive` is given.
        let needs_positive = known.last.is_none() || options.positive.is_some();
        let ([train, test], changes) = input_files::find(options, &labels, known)?;
        let open = |parts: Vec<InputFile>, paths: &[PathBuf], needs_positive| {
            let found = describe(&parts, &known.columns);
            let mut file = Self::new((parts, paths), &labels, &known.columns, &changes)?;
            if needs_positive && !file.has_positive()? {
                let positive = options.positive.as_ref();
                let wanted =
                    positive.map_or("is 1".into(), |it| format!("matches --positive {it:?}"));
                return Err(Error::Input(format!(
                    "{}: no label {wanted}; found {found}",
                    file.name
                )));
            }
            file.rewind().map(|()| file)
        };
        let train = open(train, &options.train[..], needs_positive)?;
        let test =
            (!test.is_empty()).then(|| open(test, &options.test, options.positive.is_some()));
        Ok((train, test.transpose()?))
    }

    /// Opens the test files for a prediction, in which a record needs no label.
    pub(crate) fn open_unlabelled(options: &Files, known: &mut ModelColumns) -> Result<Self> {
        let mut labels = Labels::new(options.positive.as_deref());
        labels.are_optional = true;
        let ([_, parts], changes) = input_files::find(options, &labels, known)?;
        let mut file = Self::new((parts, &options.test), &labels, &known.columns, &changes)?;
        file.rewind().map(|()| file)
    }

    fn new(
        (parts, paths): (Vec<InputFile>, &[PathBuf]),
        labels: &Labels,
        columns: &Columns,
        changes: &[String],
    ) -> Result<Self> {
        let name = paths::name(paths);
        let found = format!("{name}: {}", describe(&parts, columns));
        let mut file = Self {
            description: [found].into_iter().chain(changes.iter().cloned()).collect(),
            name,
            labels: labels.clone(),
            columns: columns.clone(),
            at: 0,
            reader: Reader::open(&parts[0].origin)?,
            parts,
            features: Vec::new(),
            row: Row::default(),
            tally: Some(RowCounts::default()),
            marks: BTreeMap::new(),
            entries: 0,
        };
        file.check_starts().map(|()| file)
    }

    /// Reads the start of each file, so that a fault in a late one costs no training.
    fn check_starts(&mut self) -> Result<()> {
        let mut entries = 0;
        for at in 0..self.parts.len() {
            self.open_part(at)?;
            let mut tally = RowCounts::default();
            while tally.lines < SAMPLE_ROWS as u64 && self.advance_in_part()? {
                tally.lines += 1;
                if let Err(Flaw::BadLine(why)) = self.read(&mut Examples::default())? {
                    tally.add_bad(format!("{}: {why}", self.reader.place()));
                }
            }
            tally.judge(0, 2)?;
            entries += tally.lines;
        }
        if entries == 0 {
            Err(Error::Input(format!("{}: there are no records", self.name)))
        } else {
            Ok(())
        }
    }

    /// Whether any label is positive. A wrong `--label` or `--positive` would make all negative.
    fn has_positive(&mut self) -> Result<bool> {
        self.rewind()?;
        while self.advance()? {
            if matches!(self.read(&mut Examples::default())?, Ok(Some(true))) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn open_part(&mut self, at: usize) -> Result<()> {
        let InputFile { origin, layout } = &self.parts[at];
        self.features = layout.as_ref().map_or(Vec::new(), |it| it.features(&self.columns));
        (self.reader, self.at) = (Reader::open(origin)?, at);
        Ok(())
    }

    /// Moves to the next entry, past headers and comments.
    fn advance_in_part(&mut self) -> Result<bool> {
        while self.reader.advance()? {
            let (layout, line) = (self.parts[self.at].layout.as_ref(), self.reader.line());
            if layout.map_or_else(
                || !libsvm::is_comment(line),
                |it| it.is_entry(self.reader.number(), line),
            ) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Moves to the next entry. False at the end of the last file.
    fn advance(&mut self) -> Result<bool> {
        while !self.advance_in_part()? {
            if self.at + 1 == self.parts.len() {
                return Ok(false);
            }
            self.open_part(self.at + 1)?;
        }
        Ok(true)
    }

    /// Adds the current entry as a record, and returns its label or else a tolerated flaw.
    fn read(&mut self, into: &mut Examples) -> Result<std::result::Result<Option<bool>, Flaw>> {
        let Self { reader, row, features, labels, .. } = self;
        let parsed = match &self.parts[self.at].layout {
            Some(layout) => reader
                .read(row)
                .map_err(|why| Flaw::BadLine(why.into()))
                .and_then(|()| layout.parse((reader.number(), row), features, labels, into)),
            None => libsvm::parse(reader.line(), labels, into).map_err(Flaw::BadLine),
        };
        match &parsed {
            Ok(label) => into.end_record(label.unwrap_or_default()),
            Err(Flaw::Doubtful(why)) => {
                return Err(Error::Input(format!("{}: {why}", reader.place())));
            }
            Err(_) => into.drop_features(),
        }
        Ok(parsed)
    }

    /// The rows just before the last entry that may be records with all their values missing,
    /// since the file has no label to tell them from blank rows.
    pub(crate) fn empty_records(&self) -> usize {
        let is_unlabelled = |it: &Layout| it.shape.label >= it.shape.names.len();
        match &self.reader.rows {
            Rows::Text(lines) if self.parts[self.at].layout.as_ref().is_some_and(is_unlabelled) => {
                if lines.empty_rows > 0 {
                    eprintln!(
                        "warning: {}: the row above has no value, and gets nan",
                        self.reader.place()
                    );
                }
                lines.empty_rows
            }
            _ => 0,
        }
    }

    /// Adds the next entry if it is a record, and reports it if not. `None` at the end.
    pub(crate) fn next_entry(&mut self, into: &mut Examples) -> Result<Option<Entry>> {
        if !self.advance()? {
            return self.end_pass().map(|()| None);
        }
        let (read, mut unreported) = (self.read(into)?, RowCounts::default());
        let (is_reported, place) = (self.tally.is_some(), || self.reader.place());
        let tally = self.tally.as_mut().unwrap_or(&mut unreported);
        tally.lines += 1;
        let entry = match read {
            Ok(label) => Entry::Record(label),
            Err(Flaw::Title(why)) => {
                if is_reported {
                    eprintln!("warning: {}: {why}; it is taken as a title", place());
                }
                Entry::Title
            }
            Err(Flaw::BadLine(why) | Flaw::Doubtful(why)) => {
                let flaw = format!("{}: {why}", place());
                if is_reported && tally.bad < REPORTED {
                    let fate = if self.labels.are_optional { "gets nan" } else { "is skipped" };
                    eprintln!("warning: {flaw}; the line {fate}");
                }
                tally.add_bad(flaw);
                Entry::Bad
            }
        };
        tally.judge(JUDGED_EARLY, 100).map(|()| Some(entry))
    }
}

fn describe(parts: &[InputFile], columns: &Columns) -> String {
    parts[0].layout.as_ref().map_or("libsvm format".into(), |it| it.describe(columns))
}

impl Source for DataFile {
    fn rewind(&mut self) -> Result<()> {
        self.open_part(0)
    }

    fn next(&mut self, into: Option<&mut Examples>) -> Result<bool> {
        match into {
            Some(into) => self.next_entry(into).map(|entry| entry.is_some()),
            None if self.advance()? => Ok(true),
            None => self.end_pass().map(|()| false),
        }
    }

    fn index(&mut self, every: u64) -> Result<u64> {
        self.rewind()?;
        for entry in 0.. {
            if entry % every == 0 {
                self.marks.insert(entry, (self.at, self.reader.mark()));
            }
            self.entries = entry;
            if !self.next(None)? {
                break;
            }
        }
        Ok(self.entries)
    }

    fn seek(&mut self, entry: u64) -> Result<()> {
        let (at, mark) = self.marks[&entry];
        if at != self.at {
            self.open_part(at)?;
        }
        self.reader.seek(mark)
    }

    fn describe(&self) -> &[String] {
        &self.description
    }

    fn end_pass(&mut self) -> Result<()> {
        // A pass that a resume skipped whole has counted nothing, so the next one is the first.
        if let Some(mut tally) = self.tally.take_if(|tally| tally.lines > 0) {
            // Which pieces a reader gets is chance, and they may hold all the bad lines.
            tally.lines = tally.lines.max(self.entries);
            tally.judge(TOLERATED, 100)?;
            if tally.bad > REPORTED {
                eprintln!("warning: {}: {} lines were skipped in all", self.name, tally.bad);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod properties;
#[cfg(test)]
mod tests;
