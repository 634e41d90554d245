//! Finds how each file is to be read, and that the files fit together.

use std::path::{Path, PathBuf};

use crate::csv::{Kinds, Layout};
use crate::examples::Examples;
use crate::labels::Labels;
use crate::lines::{Lines, Sample, in_file, place};
use crate::tally::Tally;
use crate::{Error, Files, Format, Result, libsvm, paths};

/// One of the files that are read as one.
pub(crate) struct Part {
    pub(crate) path: PathBuf,
    /// `None` for libsvm.
    pub(crate) layout: Option<Layout>,
}

type Found = std::result::Result<Option<Layout>, String>;

impl Part {
    /// False for headers, comments and the like.
    pub(crate) fn is_entry(&self, number: u64, line: &[u8]) -> bool {
        let layout = self.layout.as_ref();
        layout.map_or_else(|| !libsvm::is_comment(line), |layout| layout.is_entry(number, line))
    }

    /// Adds the line's features, and returns its label.
    pub(crate) fn parse(
        &self,
        line: &[u8],
        labels: &Labels,
        kinds: &Kinds,
        into: &mut Examples,
    ) -> std::result::Result<bool, String> {
        match &self.layout {
            Some(layout) => layout.parse(line, labels, kinds, into),
            None => libsvm::parse(line, labels, into),
        }
    }

    /// The layout of a file that must have this one's format.
    fn fit(
        &self,
        sample: &Sample,
        find: impl FnOnce(&Layout, &Path) -> std::result::Result<Layout, String>,
    ) -> Found {
        if self.layout.is_none() && sample.is_parquet {
            return Err(format!("it is Parquet, and {} is libsvm", self.path.display()));
        }
        self.layout.as_ref().map(|layout| find(layout, &self.path)).transpose()
    }
}

pub(crate) fn of_training(options: &Files, labels: &Labels) -> Result<Vec<Part>> {
    find(&options.train, options.format, labels, |sample, before| {
        let named = before.iter().find(|it| it.layout.as_ref().is_some_and(Layout::has_header));
        match named.or(before.first()) {
            Some(model) => model.fit(sample, |layout, path| layout.follow(path, sample, labels)),
            None => first_layout(sample, options, labels),
        }
    })
}

pub(crate) fn of_test(options: &Files, labels: &Labels, training: &Part) -> Result<Vec<Part>> {
    find(&options.test, options.format, labels, |sample, _| {
        training.fit(sample, |layout, path| layout.adapt(path, sample, labels))
    })
}

fn first_layout(sample: &Sample, options: &Files, labels: &Labels) -> Found {
    let is_libsvm = match options.format {
        Some(format) => format == Format::Libsvm,
        None => !sample.is_parquet && libsvm::fits(sample.lines.iter().map(|(_, line)| &line[..])),
    };
    let Files { label, ignore, categorical, .. } = options;
    if is_libsvm && (label.is_some() || !ignore.is_empty() || !categorical.is_empty()) {
        return Err("a libsvm file has no columns for --label, --ignore or --categorical".into());
    }
    (!is_libsvm).then(|| Layout::find(sample, options, labels)).transpose()
}

/// At least one part. Empty files are left out, since exports in parts often have some.
fn find(
    given: &[PathBuf],
    format: Option<Format>,
    labels: &Labels,
    layout: impl Fn(&Sample, &[Part]) -> Found,
) -> Result<Vec<Part>> {
    let (paths, mut parts, mut entries) = (paths::expand(given)?, Vec::new(), 0);
    for path in &paths {
        let sample = Lines::sample(path)?;
        if sample.lines.is_empty() {
            continue;
        }
        if format.is_some_and(|format| (format == Format::Parquet) != sample.is_parquet) {
            let is = if sample.is_parquet { "is" } else { "is not" };
            return Err(in_file(path, format!("it {is} a Parquet file; leave out --format")));
        }
        let layout = layout(&sample, &parts).map_err(|why| in_file(path, why))?;
        let (part, mut start) = (Part { path: path.clone(), layout }, Tally::default());
        for (number, line) in sample.lines.iter().filter(|(at, line)| part.is_entry(*at, line)) {
            let parsed = part.parse(line, labels, &Kinds::default(), &mut Examples::default());
            let place = || place(path, sample.is_parquet, *number);
            start.count(parsed.err().map(|why| format!("{}: {why}", place())));
        }
        if start.bad * 2 > start.lines {
            return Err(start.failure());
        }
        entries += start.lines;
        parts.push(part);
    }
    let problem = match (entries, paths.len()) {
        (1.., _) => return Ok(parts),
        (_, 1) if parts.is_empty() => "the file is empty",
        (_, 1) => "the file has no records",
        _ => "the files have no records",
    };
    Err(Error::Input(format!("{}: {problem}", name(paths.iter()))))
}

/// What a message calls these files.
pub(crate) fn name<'a>(mut paths: impl ExactSizeIterator<Item = &'a PathBuf>) -> String {
    let first = paths.next().map(|path| path.display().to_string()).unwrap_or_default();
    match paths.len() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}
