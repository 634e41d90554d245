//! Delimited files: turns each field into a feature.
//!
//! A feature's id is a 64-bit hash of its column's number and its value. It depends on no
//! vocabulary and no statistics, so every trainer and every later run agrees on it.

mod fields;
mod head;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Files;
use crate::examples::Examples;
use crate::labels::Labels;
use crate::lines::number;
use fields::Separator;
use head::Head;

/// A number counts as one feature for each of these precisions, in bits after its leading one. The
/// coarse buckets generalize, and the fine ones tell values such as years apart.
const BUCKET_BITS: [u32; 3] = [1, 4, 10];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Role {
    Label,
    Ignored,
    /// These two hold the column's place in the training file.
    Categorical(u64),
    Numeric(u64),
}

impl Role {
    fn kind(self) -> &'static str {
        match self {
            Self::Label => "label",
            Self::Ignored => "ignored",
            Self::Categorical(_) => "categorical",
            Self::Numeric(_) => "numeric",
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Layout {
    separator: Separator,
    pub(crate) header_line: Option<u64>,
    /// Each column's name and role.
    columns: Vec<(String, Role)>,
}

impl Layout {
    /// Of the training file.
    pub(crate) fn find(
        sample: &[(u64, Vec<u8>)],
        options: &Files,
        labels: &Labels,
    ) -> Result<Self, String> {
        let mut head = Head::read(sample)?;
        let label = match &options.label {
            Some(given) => head.column("--label", given)?,
            None => head.named("label").unwrap_or(head.fields - 1),
        };
        let mut all = |flag: &str, given: &[String]| -> Result<Vec<usize>, String> {
            given.iter().map(|given| head.column(flag, given)).collect()
        };
        let (ignored, categorical) =
            (all("--ignore", &options.ignore)?, all("--categorical", &options.categorical)?);
        head.find_header(label, labels);
        if ignored.contains(&label) {
            return Err(format!(
                "column {} is the label, and cannot be ignored; see --label",
                head.name(label)
            ));
        }
        let role = |column: usize| match column {
            _ if column == label => Role::Label,
            _ if ignored.contains(&column) => Role::Ignored,
            _ if head.is_numeric(column) && !categorical.contains(&column) => {
                Role::Numeric(column as u64)
            }
            _ => Role::Categorical(column as u64),
        };
        let columns: Vec<_> =
            (0..head.fields).map(|column| (head.name(column), role(column))).collect();
        if columns.iter().all(|(_, role)| matches!(role, Role::Label | Role::Ignored)) {
            return Err("no column is left to learn from".into());
        }
        Ok(Self { separator: head.separator, header_line: head.header_line(), columns })
    }

    /// Of the test file. If both files have headers, their columns may come in another order.
    pub(crate) fn adapt(&self, sample: &[(u64, Vec<u8>)], labels: &Labels) -> Result<Self, String> {
        let mut head = Head::read(sample)?;
        let label = self.columns.iter().position(|(_, role)| *role == Role::Label).unwrap_or(0);
        let named_label = self.header_line.and_then(|_| head.named(&self.columns[label].0));
        let same_names =
            self.columns.iter().enumerate().all(|(column, (name, _))| head.has_name(column, name));
        let columns = if named_label.is_some() && !(same_names && head.fields == self.columns.len())
        {
            let mut columns = vec![(String::new(), Role::Ignored); head.fields];
            for column in self.columns.iter().filter(|(_, role)| *role != Role::Ignored) {
                let missing = || format!("it lacks the training file's column `{}`", column.0);
                columns[head.named(&column.0).ok_or_else(missing)?] = column.clone();
            }
            columns
        } else if head.fields == self.columns.len() {
            self.columns.clone()
        } else {
            return Err(format!(
                "it has {} columns, and the training file has {}",
                head.fields,
                self.columns.len()
            ));
        };
        match named_label {
            Some(_) => head.assume_header(),
            None => head.find_header(label, labels),
        }
        let is_feature = |role: &Role| !matches!(role, Role::Label | Role::Ignored);
        let mut features = columns.iter().enumerate().filter(|(_, (_, role))| is_feature(role));
        if self.header_line.and(head.header_line()).is_some()
            && let Some((at, (name, _))) =
                features.find(|(at, (name, _))| !head.has_name(*at, name))
        {
            let (number, own) = (at + 1, head.name(at));
            return Err(format!(
                "its column {number} is `{own}`, and the training file's is `{name}`"
            ));
        }
        Ok(Self { separator: head.separator, header_line: head.header_line(), columns })
    }

    /// What was found, so that the user can see a wrong guess.
    pub(crate) fn describe(&self) -> String {
        /// More names than this help nobody.
        const MOST_NAMES: usize = 30;

        let header = if self.header_line.is_some() { "a header" } else { "no header" };
        let mut text = format!("{} between fields, {header}", self.separator.name());
        for kind in ["label", "numeric", "categorical", "ignored"] {
            let names: Vec<&str> = self
                .columns
                .iter()
                .filter(|(_, role)| role.kind() == kind)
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
        into: &mut Examples,
    ) -> Result<bool, String> {
        let fields = self.separator.split(line)?;
        if fields.len() != self.columns.len() {
            return Err(format!("expected {} fields, found {}", self.columns.len(), fields.len()));
        }
        let mut label = false;
        for (field, (_, role)) in fields.iter().zip(&self.columns) {
            let number = matches!(role, Role::Numeric(_)).then(|| number(field)).flatten();
            match (*role, number) {
                (Role::Label, _) => label = labels.read(field)?,
                (Role::Ignored, _) => {}
                (Role::Numeric(column), Some(number)) => {
                    for bits in BUCKET_BITS {
                        // Adding zero turns -0 into 0.
                        let bucket = (number + 0.0).to_bits() >> (f64::MANTISSA_DIGITS - 1 - bits);
                        into.add_feature(
                            xxh3_64_with_seed(
                                &bucket.to_le_bytes(),
                                u64::from(bits) << 32 | column,
                            ),
                            1.0,
                        );
                    }
                }
                (Role::Numeric(column) | Role::Categorical(column), _) => {
                    into.add_feature(xxh3_64_with_seed(field, column), 1.0);
                }
            }
        }
        Ok(label)
    }
}
