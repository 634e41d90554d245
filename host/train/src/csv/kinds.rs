//! Tells columns of numbers from columns of names, by the first records.

use super::{Layout, Role};
use crate::labels::is_missing;
use crate::lines::{Lines, number, quoted};

/// Columns with the same fault need no more.
const MAX_DOUBTS: usize = 10;

#[derive(Clone, Default)]
pub(crate) struct Kinds {
    /// By a column's place in the training file.
    numeric: Vec<bool>,
    /// Values that are taken as names, and were probably meant as numbers.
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

/// Each column's counts, and its first value that is no number, with its place.
pub(crate) struct Survey(Vec<(Counts, Option<String>)>);

impl Survey {
    pub(crate) fn new(layout: &Layout) -> Self {
        Self(vec![Default::default(); layout.columns.len()])
    }

    /// Counts the current line, which is of a training file.
    pub(crate) fn add(&mut self, layout: &Layout, lines: &Lines) {
        let fields = layout.separator.split(lines.line()).unwrap_or_default();
        if fields.len() != self.0.len() {
            return;
        }
        for (field, (counts, odd)) in fields.iter().zip(&mut self.0) {
            counts.add(field);
            if odd.is_none() && counts.formatted + counts.words > 0 {
                *odd = Some(format!("{}: {}", lines.place(), quoted(field)));
            }
        }
    }

    pub(crate) fn finish(self, layout: &Layout) -> Kinds {
        let doubts = self.0.iter().zip(&*layout.columns).filter_map(|((counts, odd), (name, role))| {
            let odd = odd.as_ref().filter(|_| matches!(role, Role::Feature(_)))?;
            let (taken, or) = match counts.is_numeric() {
                true => ("it is taken as a name", String::new()),
                false if counts.words > 0 => return None,
                false => ("the column is taken as names", format!(", or give --categorical {name:?}")),
            };
            Some(format!(
                "{odd} in column `{name}` is no plain number, so {taken}; write numbers as 1234.5{or}"
            ))
        });
        let numeric = self.0.iter().map(|(counts, _)| counts.is_numeric()).collect();
        Kinds { numeric, doubts: doubts.take(MAX_DOUBTS).collect() }
    }
}
