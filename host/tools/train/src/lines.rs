//! Reads a text file a line at a time, and joins the lines of a field that has line breaks.

use std::collections::VecDeque;
use std::io;

use sateen_text::{MAX_LINE_BYTES, Text};

use crate::fields::{Separator, Splitter, UNCLOSED};
use crate::row::Row;
use crate::value::{is_missing, number};

const MAX_JOINED_LINES: usize = 1000;

pub(crate) struct Lines {
    text: Text,
    /// Splits lines into fields. It is `None` without a separator, when a line is one field.
    splitter: Option<Splitter>,
    pub(crate) line: Vec<u8>,
    /// The number of `line`, from 1. If several were joined, it is that of the last.
    pub(crate) number: u64,
    /// The rows of nothing but separators that were passed over just before `line`.
    pub(crate) empty_rows: usize,
    /// The lines that were read in search of a closing quote, each with its offset.
    ahead: VecDeque<(u64, Vec<u8>)>,
}

impl Lines {
    pub(crate) fn new(text: Text, separator: Option<Separator>) -> Self {
        let splitter = separator.map(Splitter::new);
        Self { text, splitter, line: Vec::new(), number: 0, empty_rows: 0, ahead: VecDeque::new() }
    }

    /// Moves to the next line that has a value. False at the end.
    pub(crate) fn advance(&mut self) -> io::Result<bool> {
        self.empty_rows = 0;
        loop {
            self.number += 1;
            if let Some((_, line)) = self.ahead.pop_front() {
                self.line = line;
            } else if !self.text.read_line(&mut self.line)? {
                self.number -= 1;
                return Ok(false);
            }
            let quotes = || self.line.iter().filter(|&&byte| byte == b'"').count();
            if self.line.contains(&b'"') && quotes() % 2 == 1 {
                self.join().inspect_err(|_| self.number += self.ahead.len() as u64 + 1)?;
            }
            let is_blank = self.splitter.as_ref().is_some_and(|it| it.is_blank(&self.line));
            if !is_blank && !self.line.trim_ascii().is_empty() {
                return Ok(true);
            }
            self.empty_rows += usize::from(self.line.iter().any(|it| !b" \r\n".contains(it)));
        }
    }

    pub(crate) fn split(&mut self, row: &mut Row) -> Result<(), &'static str> {
        if let Some(splitter) = &mut self.splitter {
            return splitter.split(&self.line, row);
        }
        row.clear();
        row.bytes.extend_from_slice(&self.line);
        row.add_value(0..self.line.len());
        row.end_column();
        Ok(())
    }

    /// Adds the lines up to the closing quote. A stray quote adds none, so it costs only its line.
    fn join(&mut self) -> io::Result<()> {
        let Self { text, splitter: Some(splitter), line, ahead, .. } = self else { return Ok(()) };
        let (mut row, mut bytes) = (Row::default(), line.len());
        if splitter.split(line, &mut row) != Err(UNCLOSED) {
            return Ok(());
        }
        for at in 0..MAX_JOINED_LINES {
            if at == ahead.len() {
                let (offset, mut next) = (text.offset(), Vec::new());
                if !text.read_line(&mut next)? {
                    break;
                }
                ahead.push_back((offset, next));
            }
            let next = &ahead[at].1;
            bytes += next.len();
            if bytes > MAX_LINE_BYTES {
                break;
            }
            if next.contains(&b'"')
                && splitter.split(&[b"\"", &next[..]].concat(), &mut row).is_ok()
            {
                if !are_records(splitter, [line, &ahead[0].1, next], at > 0) {
                    ahead.drain(..=at).for_each(|(_, next)| line.extend(b"\n".iter().chain(&next)));
                    self.number += at as u64 + 1;
                }
                break;
            }
        }
        Ok(())
    }

    /// Where the next line starts.
    pub(crate) fn offset(&self) -> u64 {
        self.ahead.front().map_or(self.text.offset(), |(offset, _)| *offset)
    }

    /// Seeks to `offset`, just after line `number`. False if the file can only be read in order.
    pub(crate) fn jump(&mut self, offset: u64, number: u64) -> io::Result<bool> {
        let has_jumped = self.text.seek(offset)?;
        if has_jumped {
            self.ahead.clear();
            self.number = number;
        }
        Ok(has_jumped)
    }
}

/// Whether the first, the second and the last line between two quotes look like a record each.
fn are_records(splitter: &mut Splitter, lines: [&[u8]; 3], has_middle: bool) -> bool {
    let [first, second, last] = lines.map(|line| {
        let (mut row, mut parts) = (Row::default(), line.rsplitn(2, |&byte| byte == b'"'));
        if splitter.split(line, &mut row).is_err() {
            let [after, before] = [(); 2].map(|()| parts.next().unwrap_or_default());
            let _ = splitter.split(&[before, after].concat(), &mut row);
        }
        Vec::from_iter(row.fields().map(|it| number(it).is_some() || is_missing(it)))
    });
    // An address can have as many commas as a record, but not its numbers in the same columns.
    let is_alike = first == last || first.iter().zip(&last).any(|(a, b)| *a && *b);
    let has_width = |other: &[bool]| other.len() == first.len() && other.len() > 1;
    has_width(&last) && (is_alike || has_middle && has_width(&second))
}
