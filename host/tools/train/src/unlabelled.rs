//! Matches a file's columns to the model's for a prediction, where the label may be left out.

use std::collections::BTreeSet;
use std::rc::Rc;

use crate::head::Head;
use crate::labels::Labels;
use crate::schema::{FileColumns, Schema};
use crate::value::{is_missing, is_no_number, number, with_decimal_point};

pub(crate) const NO_COLUMNS: &str = "it has columns, and the model knows none. It was trained on \
    libsvm files or on generated clicks, or was saved without a record of its columns; resume such a \
    model once with its files, and then it has one";
/// The place of the label in a file that has none.
const NO_LABEL: usize = usize::MAX;
/// A column that is empty in so many rows is most likely only a separator at the end of each.
const TELLING_ROWS: usize = 20;

/// `last` is the shape of the last training file.
pub(crate) fn adapt(
    schema: &mut Schema<'_>,
    last: &FileColumns,
    head: &mut Head,
    labels: &Labels,
) -> Result<Rc<FileColumns>, String> {
    let is_word = |name: &&String| !name.is_empty() && number(name.as_bytes()).is_none();
    head.has_header |=
        last.is_named && last.names.iter().filter(is_word).any(|it| head.named(it).is_some());
    if !head.has_header && has_label(last, head, labels)? {
        let shape = schema.adapt(head)?;
        let is_label =
            |row: &[u8]| is_missing(row) || labels.read(&with_decimal_point(row)).is_ok();
        let wrong = head.records().filter(|row| !is_label(&row[shape.label])).count();
        if 2 * wrong > head.records().count() {
            let at = shape.label + 1;
            return Err(format!(
                "it has as many columns as the training files, but column {at} is not their label; add a header, or leave that column out"
            ));
        }
        return Ok(shape);
    }
    let (mut names, mut label) = (last.names.clone(), NO_LABEL);
    if head.has_header && last.is_named {
        names.clone_from(&head.names);
        label = head.named(&last.names[last.label]).unwrap_or(NO_LABEL);
    } else if head.used >= last.used {
        return schema.adapt(head);
    } else if head.width + 1 < last.used {
        let (own, theirs) = (head.width, last.used);
        return Err(format!(
            "it has {own} columns, and the training files have {theirs} with the label; add a header that names them as those do"
        ));
    } else {
        names.remove(last.label);
        names.resize(head.width, String::new());
        if !head.has_header && has_words_for_numbers(schema, &names, head) {
            head.has_header = true;
            let path = head.origin.path.display();
            eprintln!(
                "warning: {path}: its first line has words for numbers, so it is taken as a header"
            );
        }
        let has_words = |&at: &usize| head.rows.iter().all(|it| is_a_word(&it.row[at]));
        let wrong = numeric(schema, &names, head).into_iter().find(has_words);
        if let Some(at) = wrong.filter(|_| head.rows.len() > 1) {
            let (name, at) = (&names[at], at + 1);
            return Err(format!(
                "the model takes `{name}` for numbers, and column {at} has words; add a header that names the columns"
            ));
        }
        if head.has_header && last.is_named {
            names.clone_from(&head.names);
        }
    }
    let left_out = BTreeSet::from_iter(last.ignored.iter().map(|&at| &last.names[at]));
    let ignored = (0..names.len()).filter(|&at| left_out.contains(&names[at])).collect();
    let shape = FileColumns { names, is_named: last.is_named, used: head.used, label, ignored };
    schema.check_complete(head, shape)
}

/// Whether a file without a header has the label, as its width tells.
fn has_label(last: &FileColumns, head: &Head, labels: &Labels) -> Result<bool, String> {
    if head.used >= last.used || head.width < last.used {
        return Ok(head.used >= last.used);
    }
    // Either the last column is empty, or the label is left out and each line ends with a separator.
    let is_label =
        |text: &[u8]| is_missing(text) || labels.is_certain(text) && labels.read(text).is_ok();
    match head.records().all(|row| is_label(&row[last.label])) {
        true if last.label + 1 < last.used && head.rows.len() >= TELLING_ROWS => Err(format!(
            "its last column is empty, so column {} could be the label or not; add a header, or remove the separators at the ends of its lines",
            last.label + 1
        )),
        could_be => Ok(could_be),
    }
}

/// Whether the first row has a word in each column that the model takes for numbers.
fn has_words_for_numbers(schema: &Schema<'_>, names: &[String], head: &Head) -> bool {
    let numeric = numeric(schema, names, head);
    !numeric.is_empty() && numeric.iter().all(|&at| is_a_word(head.names[at].as_bytes()))
}

fn is_a_word(text: &[u8]) -> bool {
    text.first().is_some_and(u8::is_ascii_alphabetic) && !is_no_number(text)
}

/// The places of the columns that the model takes for numbers.
fn numeric(schema: &Schema<'_>, names: &[String], head: &Head) -> Vec<usize> {
    let shape = FileColumns {
        names: names.to_vec(),
        is_named: false,
        used: head.used,
        label: NO_LABEL,
        ignored: BTreeSet::new(),
    };
    let numeric = shape
        .features()
        .filter(|(_, key)| schema.known.columns.get(key).is_some_and(|it| it.is_numeric));
    numeric.map(|(at, _)| at).collect()
}
