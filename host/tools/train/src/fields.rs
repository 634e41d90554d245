//! Cuts a line of delimited text into fields.

use csv_core::{ReadFieldResult, ReaderBuilder, Terminator};

use crate::row::Row;

pub(crate) const UNCLOSED: &str = "a quote is not closed";
/// The most fields in a line. A field takes far more memory than the separator that makes it.
const MAX_FIELDS: usize = 1 << 16;
pub(crate) const TOO_WIDE: &str = "a line can have at most 65536 fields";

pub(crate) type Separator = &'static str;

/// The separators to try. In a tie the later wins, since a comma may be a decimal comma.
pub(crate) const SEPARATORS: [Separator; 5] = ["|", ",", ";", "\t", "::"];
/// The separator that stands for any run of spaces.
pub(crate) const SPACES: Separator = " ";

pub(crate) struct Splitter {
    separator: Separator,
    csv: Box<csv_core::Reader>,
}

impl Splitter {
    pub(crate) fn new(separator: Separator) -> Self {
        let mut csv = ReaderBuilder::new();
        csv.delimiter(separator.as_bytes()[0]).terminator(Terminator::Any(b'\n'));
        Self { separator, csv: Box::new(csv.build()) }
    }

    /// Whether a line has no value. Spreadsheets save an empty row as its separators.
    pub(crate) fn is_blank(&self, line: &[u8]) -> bool {
        line.iter().all(|byte| b" \t\"".contains(byte) || self.separator.as_bytes().contains(byte))
    }

    /// Splits a line a field at a time, since `csv_core` handles no `::` or spaces before a quote.
    pub(crate) fn split(&mut self, line: &[u8], row: &mut Row) -> Result<(), &'static str> {
        row.clear();
        row.bytes.resize(line.len() + 1, 0);
        self.csv.reset();
        let mut rest = if self.separator == SPACES { line.trim_ascii() } else { line };
        let (mut start, mut end, is_double) = (0, 0, self.separator == "::");
        while row.width() < MAX_FIELDS {
            while start == end && rest.first() == Some(&b' ') {
                rest = &rest[1..];
            }
            let (result, read, written) = match rest {
                [] => (ReadFieldResult::InputEmpty, 0, 0),
                _ => self.csv.read_field(rest, &mut row.bytes[end..]),
            };
            (rest, end) = (&rest[read..], end + written);
            let is_last = matches!(result, ReadFieldResult::InputEmpty);
            if is_double && !is_last {
                let Some(after) = rest.strip_prefix(b":") else {
                    row.bytes[end] = b':';
                    end += 1;
                    continue;
                };
                rest = after;
            }
            row.add_value(start..end);
            row.end_column();
            start = end;
            if is_last {
                // Only within quotes is a line break part of the field.
                let (_, _, written) = self.csv.read_field(b"\n", &mut row.bytes[end..]);
                return if written == 0 { Ok(()) } else { Err(UNCLOSED) };
            }
        }
        Err(TOO_WIDE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use sateen_cases::check;

    #[test]
    fn fields_come_back_as_they_were_joined() {
        let parts = ["a", "é", "a:a", "\"", ",", ";", "\t", "|", "::", " ", "\n"];
        check(2000, |case| {
            let separator = case.pick(&[&SEPARATORS[..], &[SPACES]].concat());
            let (mut fields, mut written, mut row) = (Vec::new(), Vec::new(), Row::default());
            for _ in 0..case.u8(1..6) {
                let text = String::from_iter((0..case.u8(..4)).map(|_| case.pick(&parts)));
                let is_bare = parts[..3].contains(&&*text) && case.bool();
                let quoted = format!("\"{}\"", text.replace('"', "\"\""));
                written.push(if is_bare { text.clone() } else { quoted });
                fields.push(text.trim().as_bytes().to_vec());
            }
            let line = written.join(&format!("{separator}{}", case.pick(&["", " "])));
            Splitter::new(separator).split(line.as_bytes(), &mut row).unwrap();
            assert_eq!(Vec::from_iter(row.fields()), fields, "{line}");
        });
    }
}
