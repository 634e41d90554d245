//! Joins the lines of a record that has a line break within quotes.
//!
//! A stray quote must not swallow the lines after it. So they are joined only if the quote begins a
//! field, the next lone quote ends one soon after, and they do not look like a record each.

use std::collections::VecDeque;
use std::io;

use sateen_spec::Text;

const MAX_JOINED_LINES: usize = 1000;
/// The file's own is not known yet.
const SEPARATORS: &[u8] = b",;\t|:";

pub(crate) struct Joining {
    text: Text,
    /// Lines that were read in search of a closing quote, each with its bytes in the file.
    ahead: VecDeque<(Vec<u8>, u64)>,
}

/// Whether `line` ends within quotes. `None` if a quote ends in the middle of a field.
fn ends_within_quotes(line: &[u8], mut is_within: bool) -> Option<bool> {
    let borders = |byte: Option<&u8>| byte.is_none_or(|byte| SEPARATORS.contains(byte));
    let is_no_space = |byte: &&u8| **byte != b' ';
    let mut quotes = (0..line.len()).filter(|&at| line[at] == b'"');
    while let Some(at) = quotes.next() {
        match is_within {
            false => is_within = borders(line[..at].iter().rfind(is_no_space)),
            true if line.get(at + 1) == Some(&b'"') => _ = quotes.next(),
            true if borders(line[at + 1..].iter().find(is_no_space)) => is_within = false,
            true => return None,
        }
    }
    Some(is_within)
}

/// Whether three or more lines all have equally many of a separator that is also outside the quotes.
fn are_records(first: &[u8], further: &[&[u8]]) -> bool {
    let [_, .., last] = further else { return false };
    let is_quote = |byte: &u8| *byte == b'"';
    let outside = [first.split(is_quote).next(), last.rsplit(is_quote).next()];
    SEPARATORS.iter().any(|separator| {
        let count = |line: &[u8]| line.iter().filter(|byte| *byte == separator).count();
        outside.iter().flatten().any(|text| text.contains(separator))
            && further.iter().all(|line| count(line) == count(first))
    })
}

impl Joining {
    pub(crate) fn new(text: Text) -> Self {
        Self { text, ahead: VecDeque::new() }
    }

    /// As [`Text::read_line`]. It adds the line breaks within the record to `number`.
    pub(crate) fn read(
        &mut self,
        record: &mut Vec<u8>,
        limit: u64,
        number: &mut u64,
    ) -> io::Result<u64> {
        let mut bytes = match self.ahead.pop_front() {
            Some((line, bytes)) => {
                *record = line;
                bytes
            }
            None => self.text.read_line(record, limit)?,
        };
        if record.contains(&b'"') && ends_within_quotes(record, false) == Some(true) {
            let further = self.lines_to_close(bytes, limit)?;
            let lines = self.ahead.range(..further).map(|(line, _)| &line[..]);
            if are_records(record, &Vec::from_iter(lines.filter(|line| !line.is_empty()))) {
                return Ok(bytes);
            }
            for (line, more) in self.ahead.drain(..further) {
                record.extend(b"\n".iter().chain(&line));
                (bytes, *number) = (bytes + more, *number + 1);
            }
        }
        Ok(bytes)
    }

    /// 0 if the quote is a stray one.
    fn lines_to_close(&mut self, taken: u64, limit: u64) -> io::Result<usize> {
        let mut room = limit.saturating_sub(taken);
        for place in 0..MAX_JOINED_LINES {
            if place == self.ahead.len() {
                let mut line = Vec::new();
                let bytes = self.text.read_line(&mut line, limit)?;
                self.ahead.push_back((line, bytes));
            }
            let (line, bytes) = &self.ahead[place];
            match ends_within_quotes(line, true).filter(|_| (1..=room).contains(bytes)) {
                Some(true) => room -= bytes,
                Some(false) => return Ok(place + 1),
                None => break,
            }
        }
        Ok(0)
    }

    /// Where the next record starts.
    pub(crate) fn offset(&self) -> u64 {
        self.text.offset() - self.ahead.iter().map(|(_, bytes)| bytes).sum::<u64>()
    }

    /// As [`Text::seek`].
    pub(crate) fn seek(&mut self, offset: u64) -> io::Result<bool> {
        let has_jumped = self.text.seek(offset)?;
        self.ahead.retain(|_| !has_jumped);
        Ok(has_jumped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use sateen_property::check;

    #[test]
    fn records_come_back_whole_from_any_of_their_offsets_and_a_stray_quote_costs_no_other() {
        let records = [
            "a,b",
            "a,\"b\n\nc\"",
            "\"a\"\"\n\"\"b\", \"c\nd\" ,e",
            "5\"x,y",
            "a,\"stray",
            "\"a\",b",
        ];
        check(500, |case| {
            let written = Vec::from_iter((0..case.u8(1..9)).map(|_| case.pick(&records)));
            let file = tempfile::NamedTempFile::new().unwrap();
            let text = written.join("\n").replace('\n', case.pick(&["\n", "\r\n"]));
            std::fs::write(&file, text).unwrap();
            let mut joining = Joining::new(Text::open(file.path()).unwrap());
            let (mut record, mut breaks, mut offsets) = (Vec::new(), 0, Vec::new());
            for expected in &written {
                offsets.push(joining.offset());
                joining.read(&mut record, 1 << 10, &mut breaks).unwrap();
                assert_eq!(record, expected.as_bytes(), "{written:?}");
            }
            assert_eq!(joining.read(&mut record, 1 << 10, &mut breaks).unwrap(), 0);
            assert_eq!(breaks as usize, written.concat().matches('\n').count());
            for (offset, expected) in offsets.into_iter().zip(written).rev() {
                assert!(joining.seek(offset).unwrap());
                joining.read(&mut record, 1 << 10, &mut breaks).unwrap();
                assert_eq!(record, expected.as_bytes());
            }
        });
    }
}
