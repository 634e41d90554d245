//! Tells columns of numbers from columns of names, by the first records.

use super::{Layout, Role};
use crate::lines::Lines;
use crate::value::{is_missing, number, quoted};

/// Columns with the same fault need no more.
const MAX_DOUBTS: usize = 10;

#[derive(Clone, Default)]
pub(crate) struct Kinds {
    /// By a column's place in the training file.
    numeric: Vec<bool>,
    /// Values that were probably meant as numbers, or as other numbers.
    pub(crate) doubts: Vec<String>,
}

impl Kinds {
    pub(super) fn is_numeric(&self, column: usize) -> bool {
        self.numeric.get(column) == Some(&true)
    }
}

/// Of the values of a column that are present.
#[derive(Clone, Default)]
pub(super) struct Counts {
    numbers: usize,
    /// Numbers that are written for people to read.
    formatted: usize,
    words: usize,
    has_code: bool,
}

impl Counts {
    pub(super) fn of<'a>(fields: impl Iterator<Item = &'a [u8]>) -> Self {
        let mut counts = Self::default();
        fields.for_each(|field| counts.add(field));
        counts
    }

    fn add(&mut self, field: &[u8]) {
        self.has_code |=
            field.len() > 2 && field[0] == b'0' && field.iter().all(u8::is_ascii_digit);
        match number(field) {
            Some(_) => self.numbers += 1,
            None if is_missing(field) => {}
            None if is_formatted(field) => self.formatted += 1,
            None => self.words += 1,
        }
    }

    /// Whether nine in ten are numbers. Codes with leading zeros, such as postcodes, are not.
    pub(super) fn is_numeric(&self) -> bool {
        self.numbers >= 9 * (self.formatted + self.words) && !self.has_code
    }
}

/// As `1,234.5`, `1 234,5`, `$5` and `12 %` are, and dates and addresses are not.
fn is_formatted(field: &[u8]) -> bool {
    let text = String::from_utf8_lossy(field);
    let text = text.trim_start_matches(['-', '−', '+']);
    text.contains(char::is_numeric)
        && (text.contains(',') || text.matches('.').count() < 2)
        && text
            .chars()
            .all(|it| it.is_numeric() || it.is_whitespace() || ",.．'’$€£¥%".contains(it))
}

/// As `1.234`, whose point may set off thousands.
fn could_be_grouped(field: &[u8]) -> bool {
    let digits = field.strip_prefix(b"-").unwrap_or(field);
    matches!(digits, [b'1'..=b'9', .., b'.', _, _, _])
        && digits.len() <= 7
        && number(digits).is_some()
}

#[derive(Clone, Default)]
struct Column {
    counts: Counts,
    /// Its first value that is no number, and its first that could be grouped, with their places.
    odd: Option<String>,
    grouped: Option<String>,
}

pub(crate) struct Survey {
    columns: Vec<Column>,
    has_decimal_comma: bool,
}

impl Survey {
    pub(crate) fn new(layout: &Layout) -> Self {
        Self { columns: vec![Column::default(); layout.columns.len()], has_decimal_comma: false }
    }

    /// Counts the current line, which is of a training file.
    pub(crate) fn add(&mut self, layout: &Layout, lines: &Lines) {
        let written = layout.separator.cut(lines.line()).unwrap_or_default();
        let fields = layout.separator.split(lines.line()).unwrap_or_default();
        if fields.len() != self.columns.len() {
            return;
        }
        self.has_decimal_comma |= written != fields;
        for ((field, written), column) in fields.iter().zip(&written).zip(&mut self.columns) {
            let placed = || format!("{}: {}", lines.place(), quoted(field));
            column.counts.add(field);
            if column.counts.formatted + column.counts.words > 0 {
                column.odd.get_or_insert_with(placed);
            }
            if layout.separator.has_decimal_comma() && could_be_grouped(written) {
                column.grouped.get_or_insert_with(placed);
            }
        }
    }

    fn doubt(&self, Column { counts, odd, grouped }: &Column, name: &str) -> Option<String> {
        let Some(odd) = odd else {
            let grouped = grouped.as_ref().filter(|_| self.has_decimal_comma)?;
            return Some(format!(
                "{grouped} in column `{name}` is read with a decimal point, though other values have a decimal comma; write thousands as 1234"
            ));
        };
        let (taken, or) = match counts.is_numeric() {
            true => ("it is taken as a name", String::new()),
            false if counts.words > 0 => return None,
            false => ("the column is taken as names", format!(", or give --categorical {name:?}")),
        };
        Some(format!(
            "{odd} in column `{name}` is no plain number, so {taken}; write numbers as 1234.5{or}"
        ))
    }

    pub(crate) fn finish(self, layout: &Layout) -> Kinds {
        let all = self.columns.iter().zip(&*layout.columns);
        let features = all.filter(|(_, (_, role))| matches!(role, Role::Feature(_)));
        let doubts = features.filter_map(|(column, (name, _))| self.doubt(column, name));
        let numeric = self.columns.iter().map(|column| column.counts.is_numeric()).collect();
        Kinds { numeric, doubts: doubts.take(MAX_DOUBTS).collect() }
    }
}
