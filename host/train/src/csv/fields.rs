//! Cuts a line into fields, and finds the separator that does so best.
//!
//! The csv crate does not fit here. It takes neither `::` nor runs of spaces as a separator, nor a
//! quote after `, `, and one stray quote would swallow the lines after it, where here it costs one.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::value::number;

/// A field takes far more memory than the separator that makes it.
const MAX_FIELDS: usize = 1 << 16;

pub(super) type Fields<'a> = Vec<Cow<'a, [u8]>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Separator(&'static str);

/// Of two that give as many fields, the later wins: a comma may be a decimal one.
const SEPARATORS: [Separator; 5] =
    [Separator("|"), Separator(","), Separator(";"), Separator("\t"), Separator("::")];
/// Tried last, because values in other formats hold spaces.
const SPACES: Separator = Separator(" ");

impl Separator {
    pub(super) const COMMA: Self = Self(",");

    /// The separator that cuts most lines into equally many fields, and that number.
    pub(super) fn find(lines: &[&[u8]]) -> Option<(Self, usize)> {
        let tried = SEPARATORS.map(|separator| (separator, separator.usual_fields(lines)));
        let most_lines = tried.iter().map(|(_, (_, lines))| *lines).max().unwrap_or(0);
        let (spaced_fields, spaced_lines) = SPACES.usual_fields(lines);
        if spaced_lines > 2 * most_lines {
            return Some((SPACES, spaced_fields));
        }
        let close =
            tried.into_iter().filter(|(_, (_, lines))| *lines > 0 && lines * 10 >= most_lines * 9);
        // Commas inside fields can be as regular as separators, but a header has none of them. A title
        // may have, so what counts is the first line that fits together with the next.
        let rank = |&(separator, fields): &(Self, usize)| {
            let fits = |line: &&[u8]| separator.split(line).is_ok_and(|row| row.len() == fields);
            let start = (0..lines.len()).take_while(|&at| !lines[at..].iter().take(2).all(fits));
            (Reverse(start.count()), separator.0 == "\t", fields)
        };
        close.map(|(separator, (fields, _))| (separator, fields)).max_by_key(rank)
    }

    /// The commonest number of fields above one, and how many lines have it.
    pub(super) fn usual_fields(self, lines: &[&[u8]]) -> (usize, usize) {
        let mut counts: BTreeMap<usize, usize> = BTreeMap::new();
        for fields in
            lines.iter().filter_map(|line| self.split(line).ok()).filter(|fields| fields.len() > 1)
        {
            *counts.entry(fields.len()).or_default() += 1;
        }
        counts.into_iter().max_by_key(|(_, lines)| *lines).unwrap_or((0, 0))
    }

    /// Whether the line could fail to be split for its number of fields.
    pub(super) fn is_too_wide(line: &[u8]) -> bool {
        let count = |separator: &Self| {
            line.iter().filter(|byte| **byte == separator.0.as_bytes()[0]).count()
        };
        SEPARATORS.iter().chain([&SPACES]).any(|separator| count(separator) >= MAX_FIELDS)
    }

    /// Spreadsheets save an empty row as its separators.
    pub(super) fn is_blank(self, line: &[u8]) -> bool {
        let is_filler = |byte: &u8| b" \t\"".contains(byte) || self.0.as_bytes().contains(byte);
        line.iter().all(is_filler)
    }

    pub(super) fn name(self) -> String {
        if self == SPACES { "spaces".into() } else { format!("{:?}", self.0) }
    }

    /// Files have semicolons where the comma is the decimal sign.
    pub(super) fn has_decimal_comma(self) -> bool {
        self.0 == ";"
    }

    /// As [`Self::cut`], with a point as the decimal sign.
    pub(super) fn split(self, line: &[u8]) -> Result<Fields<'_>, String> {
        let fields = self.cut(line)?;
        Ok(match self.has_decimal_comma() {
            true => fields.into_iter().map(with_decimal_point).collect(),
            false => fields,
        })
    }

    /// Fields lose the spaces around them, and their quotes.
    pub(super) fn cut(self, line: &[u8]) -> Result<Fields<'_>, String> {
        let separator = self.0.as_bytes();
        let mut rest = if self == SPACES { line.trim_ascii() } else { line };
        let mut fields = Vec::new();
        loop {
            rest = &rest[rest.iter().take_while(|&&byte| byte == b' ').count()..];
            let quoted = rest.strip_prefix(b"\"").map(unquote).transpose()?;
            rest = quoted.as_ref().map_or(rest, |(_, after)| after);
            let end = (0..rest.len())
                .find(|&at| rest[at] == separator[0] && rest[at..].starts_with(separator));
            let bare = rest[..end.unwrap_or(rest.len())].trim_ascii();
            let field = match quoted {
                Some((text, _)) => Cow::Owned([text.trim_ascii(), bare].concat()),
                None => Cow::Borrowed(bare),
            };
            fields.push(field);
            match end {
                Some(_) if fields.len() == MAX_FIELDS => return Err(too_wide()),
                Some(end) => rest = &rest[end + separator.len()..],
                None => return Ok(fields),
            }
        }
    }
}

pub(super) fn too_wide() -> String {
    format!("a line can have at most {MAX_FIELDS} fields")
}

fn with_decimal_point(field: Cow<'_, [u8]>) -> Cow<'_, [u8]> {
    let pointed = field.contains(&b',').then(|| {
        field.iter().map(|&byte| if byte == b',' { b'.' } else { byte }).collect::<Vec<u8>>()
    });
    pointed.filter(|text| number(text).is_some()).map_or(field, Cow::Owned)
}

/// The text up to the closing quote, and what follows that. Two quotes stand for one.
fn unquote(mut rest: &[u8]) -> Result<(Vec<u8>, &[u8]), String> {
    let mut text = Vec::new();
    loop {
        let quote = rest.iter().position(|&byte| byte == b'"').ok_or("a quote is not closed")?;
        text.extend_from_slice(&rest[..quote]);
        match rest[quote + 1..].strip_prefix(b"\"") {
            Some(after) => rest = after,
            None => return Ok((text, &rest[quote + 1..])),
        }
        text.push(b'"');
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use sateen_property::check;

    #[test]
    fn fields_come_back_as_they_were_joined() {
        let parts = ["a", "é", "\"", ",", ";", "\t", "|", "::", " "];
        check(2000, |case| {
            let separator = case.pick(&[&SEPARATORS[..], &[SPACES]].concat());
            let (mut fields, mut written) = (Vec::new(), Vec::new());
            for _ in 0..case.u8(1..6) {
                let text = String::from_iter((0..case.u8(..4)).map(|_| case.pick(&parts)));
                let is_bare = !text.is_empty() && text.chars().all(char::is_alphabetic);
                let quoted = format!("\"{}\"", text.replace('"', "\"\""));
                written.push(if is_bare && case.bool() { text.clone() } else { quoted });
                fields.push(text.trim().as_bytes().to_vec());
            }
            let line = written.join(&format!("{}{}", separator.0, case.pick(&["", " "])));
            assert_eq!(separator.split(line.as_bytes()).unwrap(), fields, "{line}");
        });
    }

    #[test]
    fn quotes_hide_separators() {
        let fields = Separator(",").split(br#"a, "b,""c""" ,,d"e"#).unwrap();
        assert_eq!(fields, [&b"a"[..], br#"b,"c""#, b"", br#"d"e"#]);
        assert!(Separator(",").split(b"a,\"b").is_err());
    }

    #[test]
    fn the_separator_is_found() {
        let cases = [
            ("a title, really\n1, x y, 2\n3, z w, 4\n5, u, 6", ",", 3),
            ("1,5;2,5;1\n2,5;3,5;0", ";", 3),
            (&format!("a;b;y{}", "\n1,5;2,5;1,0".repeat(20)), ";", 3),
            (&format!("A title\na;b;y{}", "\n1,5;2,5;1,0".repeat(20)), ";", 3),
            (&format!("Sales, Q1\na;b;y{}", "\n1,5;x;1".repeat(20)), ";", 3),
            ("1\t0,1,1\n0\t1,0,1", "\t", 2),
            ("a,b\t\t1\nc,d\te\t0", "\t", 3),
            ("1::0110912::9\n2::0110913::7", "::", 3),
            ("x|y,1,2\nx|z,3,4", ",", 3),
            (" 1   2.5 x\n22 3.5 y ", " ", 3),
        ];
        for (text, separator, fields) in cases {
            let lines: Vec<&[u8]> = text.lines().map(str::as_bytes).collect();
            assert_eq!(Separator::find(&lines), Some((Separator(separator), fields)), "{text}");
        }
        assert_eq!(Separator::find(&[b"1", b"2"]), None);
    }
}
