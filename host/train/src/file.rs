//! A file as a source of records, and what is done about lines that are none.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::csv::Layout;
use crate::examples::Examples;
use crate::labels::Labels;
use crate::lines::{Lines, Mark, in_file};
use crate::source::Source;
use crate::{Error, Files, Format, Result, libsvm};

/// This many lines that are no record never fail a reader. More do, if they are over one in a
/// hundred of its lines.
const TOLERATED: u64 = 10;
/// With this many, that share is judged before the end of the file.
const JUDGED_EARLY: u64 = 1000;
/// Later ones are only counted.
const REPORTED: u64 = 20;

pub(crate) struct DataFile {
    path: PathBuf,
    /// `None` for libsvm.
    layout: Option<Layout>,
    labels: Labels,
    lines: Lines,
    /// Of the first pass, and `None` after it, so that each line is reported once.
    tally: Option<Tally>,
    /// Where some entries are, and how many there are. Empty and 0 without an index.
    marks: BTreeMap<u64, Mark>,
    entries: u64,
}

#[derive(Default)]
struct Tally {
    lines: u64,
    bad: u64,
    first: Option<String>,
}

impl DataFile {
    /// Opens the training file and the test file, and fails now if either cannot work.
    pub(crate) fn open(options: &Files) -> Result<(Self, Option<Self>)> {
        let (path, labels) = (&options.train, Labels::new(options.positive.as_deref()));
        let sample = Lines::sample(path)?;
        let is_libsvm = match options.format {
            Some(format) => format == Format::Libsvm,
            None => libsvm::fits(sample.iter().map(|(_, line)| line.as_slice())),
        };
        if is_libsvm
            && (options.label.is_some()
                || !options.ignore.is_empty()
                || !options.categorical.is_empty())
        {
            return Err(in_file(
                path,
                "a libsvm file has no columns for --label, --ignore or --categorical",
            ));
        }
        let layout = (!is_libsvm).then(|| Layout::find(&sample, options, &labels));
        let train = Self::new(
            path,
            layout.transpose().map_err(|why| in_file(path, why))?,
            &labels,
            &sample,
        )?;
        train.check_has_positive(options.positive.as_deref())?;
        let test = options.test.as_ref().map(|path| {
            let sample = Lines::sample(path)?;
            let layout = train.layout.as_ref().map(|layout| layout.adapt(&sample, &labels));
            Self::new(path, layout.transpose().map_err(|why| in_file(path, why))?, &labels, &sample)
        });
        let test = test.transpose()?;
        Ok((train, test))
    }

    fn new(
        path: &Path,
        layout: Option<Layout>,
        labels: &Labels,
        sample: &[(u64, Vec<u8>)],
    ) -> Result<Self> {
        let (lines, tally) = (Lines::open(path)?, Some(Tally::default()));
        let (labels, marks) = (labels.clone(), BTreeMap::new());
        let file = Self { path: path.to_owned(), layout, labels, lines, tally, marks, entries: 0 };
        let mut start = Tally::default();
        for (number, line) in sample.iter().filter(|(number, line)| file.is_entry(*number, line)) {
            let parsed = file.parse(line, &mut Examples::default());
            start.count(parsed.err().map(|why| format!("{}:{number}: {why}", path.display())));
        }
        match start {
            Tally { lines: 0, .. } => Err(in_file(path, "the file has no records")),
            Tally { lines, bad, .. } if bad * 2 > lines => Err(start.failure()),
            _ => Ok(file),
        }
    }

    /// A wrong `--label` or `--positive` would otherwise train a model in which nobody clicks.
    fn check_has_positive(&self, positive: Option<&str>) -> Result<()> {
        let mut lines = Lines::open(&self.path)?;
        while lines.advance()? {
            if self.parse(lines.line(), &mut Examples::default()) == Ok(true) {
                return Ok(());
            }
        }
        let wanted = positive.map_or("is 1".into(), |it| format!("matches --positive {it:?}"));
        Err(in_file(&self.path, format!("no label {wanted}; found {}", self.describe_layout())))
    }

    fn describe_layout(&self) -> String {
        self.layout.as_ref().map_or("libsvm format".into(), Layout::describe)
    }

    pub(crate) fn describe(&self) -> String {
        format!("{}: {}", self.path.display(), self.describe_layout())
    }

    /// False for the header and for comments.
    fn is_entry(&self, number: u64, line: &[u8]) -> bool {
        self.layout
            .as_ref()
            .map_or_else(|| !libsvm::is_comment(line), |layout| layout.header_line != Some(number))
    }

    fn parse(&self, line: &[u8], into: &mut Examples) -> std::result::Result<bool, String> {
        match &self.layout {
            Some(layout) => layout.parse(line, &self.labels, into),
            None => libsvm::parse(line, &self.labels, into),
        }
    }

    fn read(&mut self, into: &mut Examples) -> Result<()> {
        let parsed = self.parse(self.lines.line(), into);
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
        self.lines = Lines::open(&self.path)?;
        Ok(())
    }

    fn next(&mut self, into: Option<&mut Examples>) -> Result<bool> {
        while self.lines.advance()? {
            if self.is_entry(self.lines.number(), self.lines.line()) {
                return into.map_or(Ok(()), |into| self.read(into)).map(|()| true);
            }
        }
        self.end_pass().map(|()| false)
    }

    fn index(&mut self, every: u64) -> Result<u64> {
        self.rewind()?;
        for entry in 0.. {
            if entry % every == 0 {
                self.marks.insert(entry, self.lines.mark()?);
            }
            self.entries = entry;
            if !self.next(None)? {
                break;
            }
        }
        Ok(self.entries)
    }

    fn seek(&mut self, entry: u64) -> Result<()> {
        self.lines.seek(self.marks[&entry])
    }

    fn end_pass(&mut self) -> Result<()> {
        // A pass that a resume skipped whole has counted nothing, so the next one is the first.
        if let Some(mut tally) = self.tally.take_if(|tally| tally.lines > 0) {
            // Which pieces a reader gets is chance, and they may hold all the bad lines.
            tally.lines = tally.lines.max(self.entries);
            tally.judge(TOLERATED)?;
            if tally.bad > REPORTED {
                eprintln!(
                    "warning: {}: {} lines were skipped in all",
                    self.path.display(),
                    tally.bad
                );
            }
        }
        Ok(())
    }
}

impl Tally {
    fn count(&mut self, flaw: Option<String>) {
        self.lines += 1;
        self.bad += u64::from(flaw.is_some());
        self.first = self.first.take().or(flaw);
    }

    fn judge(&self, tolerated: u64) -> Result<()> {
        if self.bad > tolerated && self.bad * 100 > self.lines {
            Err(self.failure())
        } else {
            Ok(())
        }
    }

    fn failure(&self) -> Error {
        let Self { lines, bad, first } = self;
        Error::Input(format!(
            "{bad} of {lines} lines are no records; the first is {}",
            first.as_deref().unwrap_or("")
        ))
    }
}

#[cfg(test)]
mod tests;
