//! Files as one source of records, and what is done about lines that are none.

use std::collections::BTreeMap;

use crate::csv::{Kinds, Survey};
use crate::examples::Examples;
use crate::labels::Labels;
use crate::lines::{Lines, Mark, SAMPLE_BYTES, SAMPLE_LINES};
use crate::parts::{self, Part};
use crate::source::Source;
use crate::tally::{TOLERATED, Tally};
use crate::{Error, Files, Result};

/// With this many lines that are no record, their share is judged before the end of the file.
const JUDGED_EARLY: u64 = 1000;
/// Later ones are only counted.
const REPORTED: u64 = 20;

pub(crate) struct DataFile {
    /// Never empty.
    parts: Vec<Part>,
    labels: Labels,
    kinds: Kinds,
    /// The part that is being read, and its lines.
    at: usize,
    lines: Lines,
    /// Of the first pass, and `None` after it, so that each line is reported once.
    tally: Option<Tally>,
    /// Where some entries are, and how many there are. Empty and 0 without an index.
    marks: BTreeMap<u64, (usize, Mark)>,
    entries: u64,
}

impl DataFile {
    /// Opens the training files and the test files, and fails now if any cannot work.
    pub(crate) fn open(options: &Files) -> Result<(Self, Option<Self>)> {
        let labels = Labels::new(options.positive.as_deref());
        let mut train = Self::new(parts::of_training(options, &labels)?, &labels)?;
        train.kinds = train.survey()?;
        train.check_has_positive(options.positive.as_deref())?;
        train.rewind()?;
        if options.test.is_empty() {
            return Ok((train, None));
        }
        let test = Self::new(parts::of_test(options, &labels, &train.parts[0])?, &labels)?;
        let test = Self { kinds: train.kinds.clone(), ..test };
        Ok((train, Some(test)))
    }

    fn new(parts: Vec<Part>, labels: &Labels) -> Result<Self> {
        let (lines, tally) = (Lines::open(&parts[0].path)?, Some(Tally::default()));
        let (labels, kinds, marks) = (labels.clone(), Kinds::default(), BTreeMap::new());
        Ok(Self { parts, labels, kinds, at: 0, lines, tally, marks, entries: 0 })
    }

    /// It goes on from one file to the next, so that their sizes decide nothing.
    fn survey(&mut self) -> Result<Kinds> {
        let Some(layout) = self.parts[0].layout.clone() else { return Ok(Kinds::default()) };
        let (mut survey, mut bytes) = (Survey::new(&layout), 0);
        for _ in usize::from(layout.has_header())..SAMPLE_LINES {
            if bytes >= SAMPLE_BYTES || !self.advance()? {
                break;
            }
            bytes += self.lines.line().len();
            if let Some(layout) = &self.parts[self.at].layout {
                survey.add(layout, &self.lines);
            }
        }
        Ok(survey.finish(&layout))
    }

    /// A wrong `--label` or `--positive` would otherwise train a model in which nobody clicks.
    fn check_has_positive(&mut self, positive: Option<&str>) -> Result<()> {
        self.rewind()?;
        while self.advance()? {
            if self.parse(&mut Examples::default()) == Ok(true) {
                return Ok(());
            }
        }
        let wanted = positive.map_or("is 1".into(), |it| format!("matches --positive {it:?}"));
        let (name, layout) = (self.name(), self.describe_layout());
        Err(Error::Input(format!("{name}: no label {wanted}; found {layout}")))
    }

    fn name(&self) -> String {
        parts::name(self.parts.iter().map(|part| &part.path))
    }

    fn describe_layout(&self) -> String {
        let layout = self.parts[0].layout.as_ref();
        layout.map_or("libsvm format".into(), |layout| layout.describe(&self.kinds))
    }

    pub(crate) fn describe(&self) -> String {
        let doubts = self.kinds.doubts.iter().map(|doubt| format!("\nwarning: {doubt}"));
        format!("{}: {}{}", self.name(), self.describe_layout(), String::from_iter(doubts))
    }

    fn open_part(&mut self, at: usize) -> Result<()> {
        (self.lines, self.at) = (Lines::open(&self.parts[at].path)?, at);
        Ok(())
    }

    /// Moves to the next entry. False at the end of the last file.
    fn advance(&mut self) -> Result<bool> {
        loop {
            while self.lines.advance()? {
                if self.parts[self.at].is_entry(self.lines.number(), self.lines.line()) {
                    return Ok(true);
                }
            }
            if self.at + 1 == self.parts.len() {
                return Ok(false);
            }
            self.open_part(self.at + 1)?;
        }
    }

    fn parse(&self, into: &mut Examples) -> std::result::Result<bool, String> {
        self.parts[self.at].parse(self.lines.line(), &self.labels, &self.kinds, into)
    }

    fn read(&mut self, into: &mut Examples) -> Result<()> {
        let parsed = self.parse(into);
        match parsed {
            Ok(label) => into.end_record(label),
            Err(_) => into.drop_features(),
        }
        let Some(tally) = &mut self.tally else { return Ok(()) };
        let flaw = parsed.err().map(|why| format!("{}: {why}", self.lines.place()));
        if let Some(flaw) = flaw.as_ref().filter(|_| tally.bad < REPORTED) {
            eprintln!("warning: {flaw}; the line is skipped");
        }
        tally.count(flaw);
        tally.judge(JUDGED_EARLY)
    }
}

impl Source for DataFile {
    fn rewind(&mut self) -> Result<()> {
        self.open_part(0)
    }

    fn next(&mut self, into: Option<&mut Examples>) -> Result<bool> {
        if self.advance()? {
            into.map_or(Ok(()), |into| self.read(into)).map(|()| true)
        } else {
            self.end_pass().map(|()| false)
        }
    }

    fn index(&mut self, every: u64) -> Result<u64> {
        self.rewind()?;
        for entry in 0.. {
            if entry % every == 0 {
                self.marks.insert(entry, (self.at, self.lines.mark()));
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
        self.lines.seek(mark)
    }

    fn end_pass(&mut self) -> Result<()> {
        // A pass that a resume skipped whole has counted nothing, so the next one is the first.
        if let Some(mut tally) = self.tally.take_if(|tally| tally.lines > 0) {
            // Which pieces a reader gets is chance, and they may hold all the bad lines.
            tally.lines = tally.lines.max(self.entries);
            tally.judge(TOLERATED)?;
            if tally.bad > REPORTED {
                eprintln!("warning: {}: {} lines were skipped in all", self.name(), tally.bad);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod properties;
#[cfg(test)]
mod tests;
