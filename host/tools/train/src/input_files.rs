//! Finds how each file is to be read.

use std::path::{Path, PathBuf};

use crate::head::Head;
use crate::labels::Labels;
use crate::layout::Layout;
use crate::reader::{Origin, Reader, Rows, in_file};
use crate::schema::{ModelColumns, Schema};
use crate::{Files, Format, Result, libsvm, paths, unlabelled};

/// One of the files that are read as one.
pub(crate) struct InputFile {
    pub(crate) origin: Origin,
    /// `None` for libsvm.
    pub(crate) layout: Option<Layout>,
}

struct Finder<'a> {
    options: &'a Files,
    labels: &'a Labels,
    schema: Schema<'a>,
    /// Whether the files are in libsvm format. The first file decides for all.
    is_libsvm: Option<bool>,
    /// The separator and the width of the last delimited file.
    likely: Option<(&'static str, usize)>,
}

/// Returns the training files, the test files, and remarks on the columns that they add or lack.
pub(crate) fn find(
    options: &Files,
    labels: &Labels,
    known: &mut ModelColumns,
) -> Result<([Vec<InputFile>; 2], Vec<String>)> {
    let is_libsvm = options.format.map(|format| format == Format::Libsvm);
    let schema = Schema::new(options, labels, known);
    let mut finder = Finder { options, labels, schema, is_libsvm, likely: None };
    let train = finder.parts(&options.train, true)?;
    if let Some(first) = train.first() {
        finder.schema.check_options().map_err(|why| in_file(&first.origin.path, why))?;
    }
    let test = finder.parts(&options.test, false)?;
    Ok(([train, test], finder.schema.changes))
}

impl Finder<'_> {
    /// Finds each file's layout. Empty files are left out, since sharded exports often have some.
    fn parts(&mut self, paths: &[PathBuf], is_training: bool) -> Result<Vec<InputFile>> {
        let found = paths.iter().filter_map(|path| self.part(path, is_training).transpose());
        let parts: Vec<InputFile> = found.collect::<Result<_>>()?;
        if parts.is_empty() && !paths.is_empty() {
            return Err(in_file(paths::name(paths).as_ref(), "the file is empty"));
        }
        Ok(parts)
    }

    fn part(&mut self, path: &Path, is_training: bool) -> Result<Option<InputFile>> {
        let Files { encoding, format, label, ignore, categorical, .. } = self.options;
        let origin = Origin { path: path.into(), encoding: *encoding, separator: None };
        let (mut reader, refusal) = (Reader::open(&origin)?, |why: String| in_file(path, why));
        let (rows, is_parquet) = (reader.sample()?, matches!(reader.rows, Rows::Parquet(_)));
        if rows.is_empty() {
            return Ok(None);
        }
        if format.is_some_and(|format| (format == Format::Parquet) != is_parquet) {
            let is = if is_parquet { "is" } else { "is not" };
            return Err(refusal(format!("it {is} a Parquet file; leave out --format")));
        }
        let fits = || !is_parquet && libsvm::fits(rows.iter().map(|it| &it.row[0]), self.labels);
        let (mut head, readable) = match (*self.is_libsvm.get_or_insert_with(fits), reader.rows) {
            (true, Rows::Parquet(_)) => {
                return Err(refusal("it is Parquet, and the files before are libsvm".into()));
            }
            (true, _) if label.is_some() || !ignore.is_empty() || !categorical.is_empty() => {
                let why =
                    "a libsvm or libffm file has no columns for --label, --ignore or --categorical";
                return Err(refusal(why.into()));
            }
            (true, _) if self.labels.are_optional && self.schema.known.last.is_some() => {
                return Err(refusal(
                    "it is in libsvm format, and the model was trained on columns".into(),
                ));
            }
            (true, _) => return Ok(Some(InputFile { origin, layout: None })),
            (false, Rows::Parquet(batches)) => {
                let (names, width) = (batches.names(), batches.readable.len());
                (
                    Head { origin, width, used: width, names, rows, has_header: true },
                    batches.readable,
                )
            }
            (false, Rows::Text(_)) => {
                let last = self.schema.known.last.as_ref();
                let names = last.filter(|it| it.is_named).map_or(&[][..], |it| &it.names);
                let head = Head::read(&origin, &rows, self.likely, self.labels, names);
                let has_one_feature =
                    self.labels.are_optional && last.is_some_and(|it| it.features().count() == 1);
                (
                    head.or_else(|why| {
                        if has_one_feature { Head::of_one_column(&origin) } else { Err(why) }
                    })?,
                    Vec::new(),
                )
            }
        };
        self.likely = head.origin.separator.map(|it| (it, head.width)).or(self.likely);
        let shape = match self.schema.known.last.clone().filter(|_| self.labels.are_optional) {
            Some(last) => unlabelled::adapt(&mut self.schema, &last, &mut head, self.labels),
            None if self.labels.are_optional => Err(unlabelled::NO_COLUMNS.into()),
            None if is_training => self.schema.learn(&mut head),
            None => self.schema.adapt(&mut head),
        };
        let layout = Layout::new(&head, shape.map_err(refusal)?);
        let features = layout.features(&self.schema.known.columns);
        if let Some((at, _)) = features.iter().find(|(at, _)| readable.get(*at) == Some(&false)) {
            return Err(refusal(format!(
                "column `{}` holds maps, structs or intervals; leave it out with --ignore",
                head.names[*at]
            )));
        }
        Ok(Some(InputFile { origin: head.origin, layout: Some(layout) }))
    }
}
