//! Detects a tabular file's separator, width and header from its first rows.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::Result;
use crate::features::Counts;
use crate::fields::{SEPARATORS, SPACES, Separator, TOO_WIDE};
use crate::labels::Labels;
use crate::reader::{Origin, Reader, Sampled, in_file};
use crate::row::Row;
use crate::value::{folded, grouping_mark, is_missing, number, with_decimal_point};

/// The column of this name is the label, unless the user names another.
pub(crate) const LABEL: &str = "label";
/// A header is looked for below at most this many title rows of its own width.
const MAX_TITLE_ROWS: usize = 30;

pub(crate) struct Head {
    pub(crate) origin: Origin,
    pub(crate) width: usize,
    /// The width without trailing columns that have neither a name nor a value, which come from
    /// separators at the ends of lines.
    pub(crate) used: usize,
    /// The values of the first row, or the names of a Parquet file's columns.
    pub(crate) names: Vec<String>,
    /// The rows that have the usual width, from the header on. In text there is at least one.
    pub(crate) rows: Vec<Sampled>,
    pub(crate) has_header: bool,
}

impl Head {
    /// Reads delimited text, whose first `lines` are given. `likely` is the separator and the width
    /// of the file before, since a short file says little by itself. Where records may have no
    /// label to tell them by, a header below titles must have one of the `known` names.
    pub(crate) fn read(
        origin: &Origin,
        lines: &[Sampled],
        likely: Option<(Separator, usize)>,
        labels: &Labels,
        known: &[String],
    ) -> Result<Self> {
        let (separator, width) = separator(origin, lines, likely)?;
        let origin = Origin { separator: Some(separator), ..origin.clone() };
        let sample = Reader::open(&origin)?.sample()?;
        let usual = sample.iter().filter(|it| it.row.width() == width);
        let filled = usual.map(|it| it.row.used()).max().unwrap_or(0);
        // The header may lack the separators that the records end with, or have some of its own.
        let fits = |it: &Sampled| it.row.width() >= filled.max(2) && it.row.used() <= width;
        let (mut rows, others): (Vec<_>, Vec<_>) = sample.into_iter().partition(fits);
        let known = BTreeSet::from_iter(known.iter().map(|it| folded(it.as_bytes())));
        let is_known = |name: String| name == LABEL || (!name.is_empty() && known.contains(&name));
        let titles = Some(titles(&rows, labels))
            .filter(|&at| !labels.are_optional || rows[at].row.fields().map(folded).any(is_known))
            .unwrap_or(0);
        rows.drain(..titles);
        let used = rows.iter().map(|it| it.row.used()).max().unwrap_or(0);
        let names =
            Vec::from_iter((0..width).map(|at| String::from_utf8_lossy(&rows[0].row[at]).into()));
        let head = Self { origin, width, used, names, rows, has_header: titles > 0 };
        let is_header =
            |it: &&Sampled| it.row.width() > 1 && it.row.fields().any(|it| folded(it) == LABEL);
        let above = others.iter().take_while(|it| it.number < head.rows[0].number).find(is_header);
        match above.filter(|_| head.named(LABEL).is_none()) {
            Some(Sampled { number, row, .. }) => Err(in_file(
                &head.origin.path,
                format!(
                    "line {number}: the header has {} fields, and the records have {width}",
                    row.width()
                ),
            )),
            None => Ok(head),
        }
    }

    /// Reads text that has no separator, as that of a model with one feature has without its label.
    pub(crate) fn of_one_column(origin: &Origin) -> Result<Self> {
        let origin = Origin { separator: Some("\t"), ..origin.clone() };
        let rows = Reader::open(&origin)?.sample()?;
        let names =
            Vec::from_iter(rows.first().map(|it| String::from_utf8_lossy(&it.row[0]).into()));
        Ok(Self { origin, width: 1, used: 1, names, rows, has_header: false })
    }

    /// The column whose first value is `name`, regardless of case and spaces.
    pub(crate) fn named(&self, name: &str) -> Option<usize> {
        let (exact, name) =
            (self.names.iter().position(|own| own == name), folded(name.as_bytes()));
        exact.or_else(|| self.names.iter().position(|own| folded(own.as_bytes()) == name))
    }

    /// The header's row, which a Parquet file does not have.
    pub(crate) fn header(&self) -> Option<&Sampled> {
        self.rows.first().filter(|_| self.has_header && self.origin.separator.is_some())
    }

    pub(crate) fn records(&self) -> impl Iterator<Item = &Row> {
        let header = self.header().map(|header| header.hash);
        self.rows.iter().filter(move |it| Some(it.hash) != header).map(|it| &it.row)
    }

    /// Takes the first row for a header unless it has a label, or a number in a numeric column.
    pub(crate) fn find_header(&mut self, label: usize, labels: &Labels) {
        let Some((first, rest)) = self.rows.split_first() else { return };
        let name = folded(&first.row[label]);
        // Concatenated files repeat their header, but a record can recur too. So copies of the
        // first row are ignored only if the other rows have two labels besides its own.
        let others = rest.iter().map(|it| folded(&it.row[label])).filter(|it| *it != name);
        let others = BTreeSet::from_iter(others).len();
        let rest = Vec::from_iter(rest.iter().filter(|it| it.hash != first.hash || others < 2));
        let is_label = labels.is_certain(&with_decimal_point(&first.row[label]))
            || is_missing(&first.row[label])
            || rest.iter().any(|it| folded(&it.row[label]) == name);
        let has_number = |column: usize| {
            let mut counts = Counts::default();
            rest.iter().for_each(|it| counts.add(&it.row[column]));
            number(&with_decimal_point(&first.row[column])).is_some() && counts.is_numeric()
        };
        self.has_header |= !is_label && !(0..self.width).any(has_number);
    }

    /// Which of `.` and `,` may be a thousands separator in this file. The doubt arises only in
    /// semicolon-separated files, where either can be the decimal sign.
    pub(crate) fn doubtful_marks(&self) -> Vec<u8> {
        // A mark is certainly decimal in `2,5`, and suspect in a column with both `1,234` and `7`.
        let (mut certain, mut suspect) = (BTreeSet::new(), BTreeSet::new());
        for column in (0..self.width).filter(|_| self.origin.separator == Some(";")) {
            let (mut grouping, mut has_whole) = (BTreeSet::new(), false);
            let values = self.records().map(|row| &row[column]);
            for text in values.filter(|text| number(&with_decimal_point(text)).is_some()) {
                match (text.iter().find(|byte| b".,".contains(byte)), grouping_mark(text)) {
                    (_, Some(mark)) => _ = grouping.insert(mark),
                    (Some(&mark), None) => _ = certain.insert(mark),
                    (None, None) => has_whole = true,
                }
            }
            suspect.extend(grouping.into_iter().filter(|_| has_whole));
        }
        match (certain.contains(&b','), certain.contains(&b'.')) {
            (true, _) => vec![b'.'],
            (false, true) => vec![b','],
            (false, false) => suspect.into_iter().collect(),
        }
    }
}

/// How one separator cuts the start of a file.
#[derive(Clone, Copy)]
struct Cut {
    separator: Separator,
    /// The commonest width above one, and how many of all the rows have it.
    width: usize,
    usual: usize,
    rows: usize,
    /// The first row that has that width together with the next.
    start: u64,
}

/// The separator that cuts the most rows into the same number of fields, and that number.
fn separator(
    origin: &Origin,
    lines: &[Sampled],
    likely: Option<(Separator, usize)>,
) -> Result<(Separator, usize)> {
    let (mut cuts, mut problem) = (Vec::new(), None);
    for separator in SEPARATORS.into_iter().chain([SPACES]) {
        if !lines.iter().any(|it| it.row.bytes.contains(&separator.as_bytes()[0])) {
            continue;
        }
        let sample =
            Reader::open(&Origin { separator: Some(separator), ..origin.clone() })?.sample()?;
        let wide = sample.iter().find(|it| it.flaw == Some(TOO_WIDE));
        problem = problem.or(wide.map(|it| format!("line {}: {TOO_WIDE}", it.number)));
        let mut counts = BTreeMap::<usize, usize>::new();
        sample.iter().for_each(|it| *counts.entry(it.row.width()).or_default() += 1);
        cuts.extend(counts.range(2..).max_by_key(|(_, rows)| **rows).map(|(&width, &usual)| {
            let fits = |at: &usize| sample[*at..].iter().take(2).all(|it| it.row.width() == width);
            let start = (0..sample.len()).find(fits).map_or(u64::MAX, |at| sample[at].number);
            Cut { separator, width, usual, rows: sample.len(), start }
        }));
    }
    let likely = likely.filter(|&likely| {
        cuts.iter().any(|it| (it.separator, it.width) == likely && it.usual * 2 > it.rows)
    });
    // Spaces must do much better than the others, because values in other formats hold some.
    let spaces = cuts.pop_if(|it| it.separator == SPACES);
    let most = cuts.iter().map(|it| it.usual).max().unwrap_or(0);
    // Commas inside fields can be as regular as separators, but a header has none of them. A title
    // may have, so what counts is the first row that fits together with the next.
    let close = cuts.into_iter().filter(|it| it.usual * 10 >= most * 9);
    let best = close.max_by_key(|it| (Reverse(it.start), it.separator == "\t", it.width));
    let own = spaces.filter(|it| it.usual > 2 * most).or(best).map(|it| (it.separator, it.width));
    // Decimal commas can be as many as the semicolons between them.
    own.filter(|own| likely.is_none_or(|likely| likely.1 == own.1)).or(likely).ok_or_else(|| {
        let none =
            "found no comma, semicolon, tab, bar, `::` or space between a label and features";
        in_file(&origin.path, problem.as_deref().unwrap_or(none))
    })
}

/// How many rows are above the header. A spreadsheet pads a title with separators, so the header
/// shows as a row that is fuller than all above it, and has only words that do not recur,
/// or names the label.
fn titles(rows: &[Sampled], labels: &Labels) -> usize {
    let filled = |it: &Sampled| it.row.fields().filter(|field| !field.is_empty()).count();
    let is_header = |at: usize| {
        let row = &rows[at].row;
        let mut named = (0..row.width()).filter(|&column| !row[column].is_empty());
        let is_name = |column: usize| {
            let recurs = rows[at + 1..].iter().any(|it| it.row[column] == row[column]);
            let name = with_decimal_point(&row[column]);
            !labels.is_certain(&name) && !is_missing(&name) && !recurs
        };
        let is_label = |column: usize| folded(&row[column]) == LABEL && is_name(column);
        rows[..at].iter().all(|above| filled(above) < filled(&rows[at]))
            && (named.clone().any(is_label) || named.all(is_name))
    };
    // The last row has nothing below it to differ from.
    let candidates = rows.len().saturating_sub(1).min(MAX_TITLE_ROWS + 1);
    (1..candidates).rfind(|&at| is_header(at)).unwrap_or(0)
}
