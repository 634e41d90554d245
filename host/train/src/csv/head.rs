//! What the first lines of a delimited file show: its separator and its header.

use std::collections::BTreeSet;

use sateen_spec::suggest;

use super::fields::{Fields, Separator, too_wide};
use super::kinds::Counts;
use crate::labels::Labels;
use crate::lines::Sample;
use crate::value::{folded, is_missing, number};

/// The column of this name is the label, unless the user names another.
pub(super) const LABEL: &str = "label";
/// Rows above a header that have as many fields as it has.
const MAX_TITLE_ROWS: usize = 30;
/// Bounds the memory for a very wide file.
const MAX_FIELDS_KEPT: usize = 1 << 22;
/// Files have two labels, or a few.
const MAX_VALUES: usize = 16;

pub(super) struct Head<'a> {
    pub(super) separator: Separator,
    pub(super) fields: usize,
    /// The number of the first row's line, and its fields in their folded form.
    first_line: u64,
    names: Vec<String>,
    /// The lines that have the usual number of fields. Never empty.
    rows: Vec<Fields<'a>>,
    has_header: bool,
}

impl<'a> Head<'a> {
    /// `likely` is the separator and the number of fields of a file that this one belongs with,
    /// since a short file says little by itself.
    pub(super) fn read(
        sample: &'a Sample,
        likely: Option<(Separator, usize)>,
        labels: &Labels,
    ) -> Result<Self, String> {
        let (separator, fields) = separator(sample, likely)?;
        let filled =
            sample.lines.iter().filter(|(number, line)| *number == 0 || !separator.is_blank(line));
        let rows = filled.filter_map(|(number, line)| Some((*number, separator.split(line).ok()?)));
        let usual = rows.filter(|(_, row)| row.len() == fields).take(MAX_FIELDS_KEPT / fields);
        let (numbers, mut rows): (Vec<u64>, Vec<_>) = usual.unzip();
        let titles = if sample.is_parquet { 0 } else { titles(&rows, labels) };
        let first_line = *numbers.get(titles).ok_or("every field is empty")?;
        rows.drain(..titles);
        let names = rows[0].iter().map(|field| folded(field)).collect();
        let has_header = sample.is_parquet || titles > 0;
        Ok(Self { separator, fields, first_line, names, rows, has_header })
    }

    /// The column whose first field is `name`, regardless of case and spaces.
    pub(super) fn named(&self, name: &str) -> Option<usize> {
        let exact = self.rows[0].iter().position(|field| **field == *name.as_bytes());
        let name = folded(name.as_bytes());
        exact.or_else(|| self.names.iter().position(|own| *own == name))
    }

    pub(super) fn has_name(&self, column: usize, name: &str) -> bool {
        self.names.get(column).is_some_and(|own| *own == folded(name.as_bytes()))
    }

    /// The last column that has a name or a value.
    pub(super) fn last_used(&self) -> usize {
        (0..self.fields).rfind(|&at| self.rows.iter().any(|row| !row[at].is_empty())).unwrap_or(0)
    }

    /// The first few different values of a column.
    pub(super) fn values(&self, column: usize) -> Vec<String> {
        let mut values = Vec::new();
        for row in &self.rows[usize::from(self.has_header)..] {
            let value = String::from_utf8_lossy(&row[column]).into();
            if values.len() < MAX_VALUES && !values.contains(&value) {
                values.push(value);
            }
        }
        values
    }

    pub(super) fn assume_header(&mut self) {
        self.has_header = true;
    }

    /// Finds a column that the user names or numbers. A name shows that there is a header.
    pub(super) fn column(&mut self, flag: &str, given: &str) -> Result<usize, String> {
        if let Ok(number) = given.parse::<usize>() {
            let known = (1..=self.fields).contains(&number).then(|| number - 1);
            return known.ok_or_else(|| {
                format!("{flag} {given}: the columns go from 1 to {}", self.fields)
            });
        }
        self.assume_header();
        self.named(given).ok_or_else(|| {
            let names: Vec<String> = (0..self.fields).map(|column| self.name(column)).collect();
            let hint = suggest(given, names.iter().map(String::as_str));
            match self.first_line {
                0 => format!("{flag} {given}: there is no such column; {hint}"),
                line => format!("{flag} {given}: line {line} names no such column; {hint}"),
            }
        })
    }

    /// Takes the first row for a header if its label is none, and it has words above all numbers.
    pub(super) fn find_header(&mut self, label: usize, labels: &Labels) {
        let (first, rest) = (&self.rows[0], &self.rows[1..]);
        let name = folded(&first[label]);
        // Files that were joined repeat their header. But a record can recur too, so two other labels
        // are needed to tell that this is not one of them.
        let others = BTreeSet::from_iter(
            rest.iter().map(|row| folded(&row[label])).filter(|it| *it != name),
        );
        let rest = Vec::from_iter(rest.iter().filter(|row| *row != first || others.len() < 2));
        let is_label = labels.is_certain(&first[label])
            || is_missing(&first[label])
            || rest.iter().any(|row| folded(&row[label]) == name);
        let is_numeric = |at: usize| Counts::of(rest.iter().map(|row| &*row[at])).is_numeric();
        let has_number =
            (0..self.fields).any(|column| number(&first[column]).is_some() && is_numeric(column));
        self.has_header |= !is_label && !has_number;
    }

    /// Fails if a line that was passed over, for its number of fields, calls another column the label.
    pub(super) fn check_no_other_label(&self, sample: &Sample, label: usize) -> Result<(), String> {
        if self.has_header {
            return Ok(());
        }
        for (number, line) in sample.lines.iter().take_while(|it| it.0 < self.first_line) {
            let names = self.separator.split(line).unwrap_or_default();
            let named = names.iter().position(|name| folded(name) == LABEL);
            if names.len() > 1 && named.is_some_and(|at| at != label) {
                let (own, usual) = (names.len(), self.fields);
                return Err(format!(
                    "line {number}: the header has {own} fields, and the records have {usual}"
                ));
            }
        }
        Ok(())
    }

    pub(super) fn header_line(&self) -> Option<u64> {
        self.has_header.then_some(self.first_line)
    }

    /// From the header, or else the column's number.
    pub(super) fn name(&self, column: usize) -> String {
        if self.has_header {
            String::from_utf8_lossy(&self.rows[0][column]).into()
        } else {
            (column + 1).to_string()
        }
    }
}

/// The sample's separator, and its usual number of fields.
fn separator(
    sample: &Sample,
    likely: Option<(Separator, usize)>,
) -> Result<(Separator, usize), String> {
    let lines: Vec<&[u8]> = sample.lines.iter().map(|(_, line)| line.as_slice()).collect();
    if sample.is_parquet {
        return Ok((Separator::COMMA, Separator::COMMA.split(lines[0])?.len()));
    }
    let likely = likely.filter(|&(separator, fields)| {
        let (usual, count) = separator.usual_fields(&lines);
        usual == fields && count * 2 > lines.len()
    });
    // Decimal commas can be as many as the semicolons between them.
    let own = Separator::find(&lines).filter(|own| likely.is_none_or(|likely| likely.1 == own.1));
    own.or(likely).ok_or_else(|| {
        match sample.lines.iter().find(|(_, line)| Separator::is_too_wide(line)) {
            Some((number, _)) => format!("line {number}: {}", too_wide()),
            None => {
                "found no comma, semicolon, tab, bar, `::` or space between a label and features"
                    .into()
            }
        }
    })
}

/// How many rows are above the header. A spreadsheet pads a title with separators, so the header
/// shows as a row that is fuller than all above it, and has only words that do not recur,
/// or names the label.
fn titles(rows: &[Fields<'_>], labels: &Labels) -> usize {
    let filled = |row: &Fields<'_>| row.iter().filter(|field| !field.is_empty()).count();
    let is_header = |at: usize| {
        let mut named = (0..rows[at].len()).filter(|&column| !rows[at][column].is_empty());
        let is_name = |column: usize| {
            let name = &rows[at][column];
            let recurs = rows[at + 1..].iter().any(|row| row[column] == *name);
            !labels.is_certain(name) && !is_missing(name) && !recurs
        };
        let is_label = |column: usize| folded(&rows[at][column]) == LABEL && is_name(column);
        rows[..at].iter().all(|above| filled(above) < filled(&rows[at]))
            && (named.clone().any(is_label) || named.all(is_name))
    };
    // The last row has nothing below it to differ from.
    let candidates = rows.len().saturating_sub(1).min(MAX_TITLE_ROWS + 1);
    (1..candidates).rfind(|&at| is_header(at)).unwrap_or(0)
}
