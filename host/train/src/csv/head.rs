//! What the first lines of a delimited file show: its separator, its header and its columns' types.

use sateen_spec::suggest;

use super::fields::{Fields, Separator};
use crate::labels::{Labels, is_missing, plain};
use crate::lines::number;

pub(super) struct Head<'a> {
    pub(super) separator: Separator,
    pub(super) fields: usize,
    /// The number of the first row's line.
    first_line: u64,
    /// The lines that have the usual number of fields. Never empty.
    rows: Vec<Fields<'a>>,
    has_header: bool,
}

impl<'a> Head<'a> {
    pub(super) fn read(sample: &'a [(u64, Vec<u8>)]) -> Result<Self, String> {
        let lines: Vec<&[u8]> = sample.iter().map(|(_, line)| line.as_slice()).collect();
        let (separator, fields) = Separator::find(&lines).ok_or(
            "found no comma, semicolon, tab, bar, `::` or space between a label and features",
        )?;
        let rows =
            sample.iter().filter_map(|(number, line)| Some((*number, separator.split(line).ok()?)));
        let usual = rows
            .filter(|(_, row)| row.len() == fields && !row.iter().all(|field| field.is_empty()));
        let (numbers, rows): (Vec<u64>, _) = usual.unzip();
        let first_line = *numbers.first().ok_or("every field is empty")?;
        Ok(Self { separator, fields, first_line, rows, has_header: false })
    }

    /// The column whose first field is `name`, regardless of case and spaces.
    pub(super) fn named(&self, name: &str) -> Option<usize> {
        let first = &self.rows[0];
        let exact = first.iter().position(|field| **field == *name.as_bytes());
        exact.or_else(|| first.iter().position(|field| plain(field) == plain(name.as_bytes())))
    }

    pub(super) fn has_name(&self, column: usize, name: &str) -> bool {
        self.rows[0].get(column).is_some_and(|field| plain(field) == plain(name.as_bytes()))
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
            format!("{flag} {given}: line {} names no such column; {hint}", self.first_line)
        })
    }

    /// Takes the first row for a header if its label is none, and it has words above all numbers.
    pub(super) fn find_header(&mut self, label: usize, labels: &Labels) {
        let (first, rest) = (&self.rows[0], &self.rows[1..]);
        let name = plain(&first[label]);
        let is_label = labels.is_certain(&first[label])
            || is_missing(&first[label])
            || rest.iter().any(|row| plain(&row[label]) == name);
        let has_number = (0..self.fields)
            .any(|column| number(&first[column]).is_some() && is_numeric(rest, column));
        self.has_header |= !is_label && !has_number;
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

    pub(super) fn is_numeric(&self, column: usize) -> bool {
        is_numeric(&self.rows[usize::from(self.has_header)..], column)
    }
}

/// Whether nine in ten of the values that are present are numbers. Codes with leading zeros, such
/// as postcodes, are not.
fn is_numeric(rows: &[Fields<'_>], column: usize) -> bool {
    let present = rows.iter().map(|row| &*row[column]).filter(|field| !is_missing(field));
    let is_code =
        |field: &[u8]| field.len() > 2 && field[0] == b'0' && field.iter().all(u8::is_ascii_digit);
    let numbers = present.clone().filter(|field| number(field).is_some()).count();
    numbers * 10 >= present.clone().count() * 9 && !present.clone().any(is_code)
}
