//! Reads a record's label as positive or negative.

use crate::value::{folded, is_missing, number, quoted};

#[derive(Clone, Debug)]
pub(crate) struct Labels {
    /// The positive label, normalized. `None` accepts 0 and 1, -1 and 1, or false and true.
    positive: Option<String>,
    /// Whether a record needs no label, as for a prediction.
    pub(crate) are_optional: bool,
}

impl Labels {
    pub(crate) fn new(positive: Option<&str>) -> Self {
        Self { positive: positive.map(|text| folded(text.as_bytes())), are_optional: false }
    }

    /// The label that was read, or `None` if it could not be and the record needs none.
    pub(crate) fn excuse(&self, read: Result<bool, String>) -> Result<Option<bool>, String> {
        if self.are_optional { Ok(read.ok()) } else { read.map(Some) }
    }

    pub(crate) fn read(&self, text: &[u8]) -> Result<bool, String> {
        let Some(positive) = &self.positive else {
            return match number(text).or_else(|| number(folded(text).as_bytes())) {
                Some(1.0) => Ok(true),
                Some(0.0 | -1.0) => Ok(false),
                _ if text.eq_ignore_ascii_case(b"true") => Ok(true),
                _ if text.eq_ignore_ascii_case(b"false") => Ok(false),
                _ => Err(format!(
                    "the label {} is not 0, 1 or -1; see --label and --positive",
                    quoted(text)
                )),
            };
        };
        let label = folded(text);
        let same_number =
            || number(label.as_bytes()).is_some_and(|own| Some(own) == number(positive.as_bytes()));
        match label == *positive || same_number() {
            false if is_missing(label.as_bytes()) => Err("the label is missing".into()),
            is_positive => Ok(is_positive),
        }
    }

    /// Whether `text` can only be a label, and not a column's name.
    pub(crate) fn is_certain(&self, text: &[u8]) -> bool {
        number(text).is_some() || self.read(text) == Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_match_regardless_of_case_spaces_and_a_full_stop() {
        let labels = Labels::new(Some(">50K"));
        for (text, label) in
            [(">50K.", true), ("> 50k", true), ("<=50K.", false), (">50K..", false)]
        {
            assert_eq!(labels.read(text.as_bytes()), Ok(label), "{text}");
        }
        assert!(labels.read(b"?").is_err());
        assert_eq!(Labels::new(Some("2")).read(b"2.0"), Ok(true));
    }

    #[test]
    fn without_a_positive_value_only_binary_numbers_and_truth_values_are_labels() {
        let labels = Labels::new(None);
        for (text, label) in [("1", true), ("+1", true), ("1.0", true), ("0", false), ("-1", false)]
        {
            assert_eq!(labels.read(text.as_bytes()), Ok(label), "{text}");
        }
        assert_eq!([labels.read(b"True"), labels.read(b"false")], [Ok(true), Ok(false)]);
        assert!(labels.read(b"2").is_err() && labels.read(b"yes").is_err());
    }
}
