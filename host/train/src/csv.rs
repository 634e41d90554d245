//! Delimited files: turns each field into a feature.
//!
//! A feature's id is a 64-bit hash of its column's number and its value. It depends on no
//! vocabulary and no statistics, so every trainer and every later run agrees on it.

mod fields;
mod head;
mod kinds;
mod others;

use std::rc::Rc;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::Files;
use crate::examples::Examples;
use crate::labels::Labels;
use crate::lines::Sample;
use crate::value::number;
use fields::Separator;
use head::{Head, LABEL};
pub(crate) use kinds::{Kinds, Survey};

/// A number counts as one feature for each of these precisions, in bits after its leading one. The
/// coarse buckets generalize, and the fine ones tell values such as years apart.
const BUCKET_BITS: [u32; 3] = [1, 4, 10];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Role {
    Label,
    Ignored,
    /// These two hold the column's place in the training file.
    Categorical(usize),
    /// Numeric if [`Kinds`] says so.
    Feature(usize),
}

impl Role {
    fn kind(self, kinds: &Kinds) -> &'static str {
        match self {
            Self::Label => "label",
            Self::Ignored => "ignored",
            Self::Feature(column) if kinds.is_numeric(column) => "numeric",
            Self::Feature(_) | Self::Categorical(_) => "categorical",
        }
    }

    fn is_feature(self) -> bool {
        !matches!(self, Self::Label | Self::Ignored)
    }
}

/// Each column's name and role. Files that have the same ones share them.
type Columns = Rc<[(String, Role)]>;

#[derive(Clone, Debug)]
pub(crate) struct Layout {
    separator: Separator,
    /// 0 in a Parquet file.
    header_line: Option<u64>,
    /// Files that were joined into one repeat their header. A hash, since each of very many files
    /// has a layout.
    header_hash: Option<u64>,
    columns: Columns,
    /// The labels at the start of the first file. A row that has one is no header.
    known_labels: Rc<[String]>,
}

impl Layout {
    /// Of the first training file.
    pub(crate) fn find(sample: &Sample, options: &Files, labels: &Labels) -> Result<Self, String> {
        let mut head = Head::read(sample, None, labels)?;
        let named = options.label.as_deref().or_else(|| head.named(LABEL).map(|_| LABEL));
        let label = match named {
            Some(name) => head.column("--label", name)?,
            // Separators at the ends of lines would otherwise make an empty column the label.
            None => head.last_used(),
        };
        let is_label_last = named.is_none();
        let mut all = |flag: &str, given: &[String]| -> Result<Vec<usize>, String> {
            given.iter().map(|given| head.column(flag, given)).collect()
        };
        let (ignored, categorical) =
            (all("--ignore", &options.ignore)?, all("--categorical", &options.categorical)?);
        head.find_header(label, labels);
        if is_label_last {
            head.check_no_other_label(sample, label)?;
        }
        if ignored.contains(&label) {
            return Err(format!(
                "column {} is the label, and cannot be ignored; see --label",
                head.name(label)
            ));
        }
        let role = |column: usize| match column {
            _ if column == label => Role::Label,
            _ if ignored.contains(&column) || is_label_last && column > label => Role::Ignored,
            _ if categorical.contains(&column) => Role::Categorical(column),
            _ => Role::Feature(column),
        };
        let columns: Columns =
            (0..head.fields).map(|column| (head.name(column), role(column))).collect();
        if !columns.iter().any(|(_, role)| role.is_feature()) {
            return Err("no column is left to learn from".into());
        }
        Self::new(&head, sample, columns, head.values(label).into())
    }

    fn new(
        head: &Head<'_>,
        sample: &Sample,
        columns: Columns,
        known_labels: Rc<[String]>,
    ) -> Result<Self, String> {
        if let Some(&column) = sample.nested.iter().find(|&&at| columns[at].1 != Role::Ignored) {
            return Err(format!(
                "column `{}` is nested, as a list, a map or a struct is; leave it out with --ignore",
                head.name(column)
            ));
        }
        let header = sample.lines.iter().find(|(number, _)| Some(*number) == head.header_line());
        Ok(Self {
            separator: head.separator,
            header_hash: header.map(|(_, line)| xxh3_64(line)),
            header_line: head.header_line(),
            columns,
            known_labels,
        })
    }

    pub(crate) fn has_header(&self) -> bool {
        self.header_line.is_some()
    }

    /// False for the header, for what is above it, and for a row without values.
    pub(crate) fn is_entry(&self, number: u64, line: &[u8]) -> bool {
        self.header_line.is_none_or(|header| number > header)
            && !self.separator.is_blank(line)
            && self.header_hash.is_none_or(|header| header != xxh3_64(line))
    }

    /// What was found, so that the user can see a wrong guess.
    pub(crate) fn describe(&self, kinds: &Kinds) -> String {
        /// More names than this help nobody.
        const MOST_NAMES: usize = 30;

        let separator = self.separator.name();
        let mut text = match self.header_line {
            None => format!("{separator} between fields, no header"),
            Some(0) => "Parquet".into(),
            Some(1) => format!("{separator} between fields, a header"),
            Some(line) => format!("{separator} between fields, a header on line {line}"),
        };
        for kind in ["label", "numeric", "categorical", "ignored"] {
            let names: Vec<&str> = self
                .columns
                .iter()
                .filter(|(_, role)| role.kind(kinds) == kind)
                .map(|(name, _)| &**name)
                .collect();
            match names.len() {
                0 => {}
                1..=MOST_NAMES => text += &format!("; {kind}: {}", names.join(", ")),
                count => text += &format!("; {kind}: {count} columns"),
            }
        }
        text
    }

    /// Adds the line's features, and returns its label.
    pub(crate) fn parse(
        &self,
        line: &[u8],
        labels: &Labels,
        kinds: &Kinds,
        into: &mut Examples,
    ) -> Result<bool, String> {
        let fields = self.separator.split(line)?;
        if fields.len() != self.columns.len() {
            return Err(format!("expected {} fields, found {}", self.columns.len(), fields.len()));
        }
        let mut label = false;
        for (field, (_, role)) in fields.iter().zip(&*self.columns) {
            let is_numeric = matches!(*role, Role::Feature(column) if kinds.is_numeric(column));
            match (*role, is_numeric.then(|| number(field)).flatten()) {
                (Role::Label, _) => label = labels.read(field)?,
                (Role::Ignored, _) => {}
                (Role::Feature(column), Some(number)) => {
                    for bits in BUCKET_BITS {
                        // Adding zero turns -0 into 0.
                        let bucket = (number + 0.0).to_bits() >> (f64::MANTISSA_DIGITS - 1 - bits);
                        into.add_feature(
                            xxh3_64_with_seed(
                                &bucket.to_le_bytes(),
                                u64::from(bits) << 32 | column as u64,
                            ),
                            1.0,
                        );
                    }
                }
                (Role::Feature(column) | Role::Categorical(column), _) => {
                    into.add_feature(xxh3_64_with_seed(field, column as u64), 1.0);
                }
            }
        }
        Ok(label)
    }
}
