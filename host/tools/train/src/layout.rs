//! Turns the rows of one delimited or Parquet file into records.

use std::rc::Rc;

use xxhash_rust::xxh3::xxh3_64;

use crate::examples::Examples;
use crate::features::{Column, Columns};
use crate::head::Head;
use crate::labels::Labels;
use crate::row::Row;
use crate::schema::FileColumns;
use crate::value::{grouping_mark, quoted, with_decimal_point};

/// Why a row gives no record.
pub(crate) enum Flaw {
    /// The line has no separator, and is above the first record.
    Title(String),
    BadLine(String),
    /// A number could be misread. This is fatal, since other lines could be misread unnoticed.
    Doubtful(String),
}

pub(crate) struct Layout {
    pub(crate) shape: Rc<FileColumns>,
    separator: Option<&'static str>,
    /// The number of the header's line, or else of the first record's.
    first_line: u64,
    /// The hash of the header's line, to skip its repeats in concatenated files.
    header_hash: Option<u64>,
    doubtful_marks: Vec<u8>,
}

impl Layout {
    pub(crate) fn new(head: &Head, shape: Rc<FileColumns>) -> Self {
        Self {
            shape,
            separator: head.origin.separator,
            first_line: head.rows.first().map_or(0, |first| first.number),
            header_hash: head.header().map(|header| header.hash),
            doubtful_marks: head.doubtful_marks(),
        }
    }

    /// Whether a line holds data. False for the header, its repeats, and the lines above it.
    pub(crate) fn is_entry(&self, number: u64, line: &[u8]) -> bool {
        self.header_hash.is_none_or(|header| number > self.first_line && header != xxh3_64(line))
    }

    /// The file's feature columns, with indices. Columns that the model does not know are left out.
    pub(crate) fn features(&self, columns: &Columns) -> Vec<(usize, Column)> {
        let known = self.shape.features().filter_map(|(at, key)| Some((at, *columns.get(&key)?)));
        let mut features = Vec::from_iter(known);
        features.sort_by_key(|(_, column)| column.rank());
        features
    }

    pub(crate) fn describe(&self, columns: &Columns) -> String {
        /// Above this many columns of one kind, only their count is shown.
        const MOST_NAMES: usize = 30;

        let FileColumns { names, used, label, ignored, .. } = &*self.shape;
        let header = match (self.header_hash, self.first_line) {
            (None, _) => "no header".into(),
            (_, 1) => "a header".into(),
            (_, line) => format!("a header on line {line}"),
        };
        let mut text = match self.separator {
            None => "Parquet".into(),
            Some(" ") => format!("spaces between fields, {header}"),
            Some(separator) => format!("{separator:?} between fields, {header}"),
        };
        let of_kind = |is_numeric: bool| {
            let features = self.shape.features().filter(|(at, key)| {
                at < used && columns.get(key).is_some_and(|it| it.is_numeric == is_numeric)
            });
            Vec::from_iter(features.map(|(at, _)| at))
        };
        let ignored = Vec::from_iter(ignored.iter().copied());
        for (kind, places) in [
            ("label", Vec::from_iter((*label < names.len()).then_some(*label))),
            ("numeric", of_kind(true)),
            ("categorical", of_kind(false)),
            ("ignored", ignored),
        ] {
            let names = Vec::from_iter(places.iter().map(|&at| &*names[at]));
            match names.len() {
                0 => {}
                1..=MOST_NAMES => text += &format!("; {kind}: {}", names.join(", ")),
                count => text += &format!("; {kind}: {count} columns"),
            }
        }
        text
    }

    /// Adds the features of the row of this number, and returns its label.
    pub(crate) fn parse(
        &self,
        (number, row): (u64, &Row),
        features: &[(usize, Column)],
        labels: &Labels,
        into: &mut Examples,
    ) -> Result<Option<bool>, Flaw> {
        let FileColumns { names, used, label, .. } = &*self.shape;
        if !(*used..=names.len()).contains(&row.width()) {
            let why = format!("expected {} fields, found {}", names.len(), row.width());
            let is_title = number < self.first_line && row.width() == 1;
            return Err(if is_title { Flaw::Title(why) } else { Flaw::BadLine(why) });
        }
        let has_decimal_comma = self.separator == Some(";");
        let pointed = |text| if has_decimal_comma { with_decimal_point(text) } else { text.into() };
        let label = match row.values(*label).nth(1) {
            Some(_) => Err("the label is a list; see --label".into()),
            None => labels.read(&pointed(&row[*label])),
        };
        let label = labels.excuse(label).map_err(Flaw::BadLine)?;
        for (at, column) in features {
            for text in row.values(*at) {
                // A separator at the end of each line adds nothing.
                if text.is_empty() && at >= used && !column.is_by_place {
                    continue;
                }
                let is_grouped = !self.doubtful_marks.is_empty()
                    && column.is_numeric
                    && !column.is_by_place
                    && grouping_mark(text).is_some_and(|mark| self.doubtful_marks.contains(&mark));
                if is_grouped || !column.add(&pointed(text), into) {
                    let (text, name) = (quoted(text), &names[*at]);
                    let is = if is_grouped {
                        "may have a thousands separator"
                    } else {
                        "is no plain number"
                    };
                    return Err(Flaw::Doubtful(format!(
                        "{text} in column `{name}` {is}; write numbers as 1234.5, or give --categorical {name:?} if all its values are names"
                    )));
                }
            }
        }
        Ok(label)
    }
}
