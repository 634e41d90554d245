//! The libsvm and libFM format: a label, then `index:value` pairs. In libffm, each pair begins
//! with `field:`, which these models have no use for.

use crate::examples::Examples;
use crate::labels::Labels;
use crate::value::{number, quoted};

/// A gradient can grow with the square of a value, and optimizers square it again, in `f32`.
const MAX_VALUE: f32 = 1e9;

fn words(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    let before_comment = line.split(|&byte| byte == b'#').next().unwrap_or(line);
    before_comment.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

fn pairs<'a>(
    words: impl Iterator<Item = &'a [u8]>,
) -> impl Iterator<Item = Result<(u64, f32), String>> {
    words.filter(|word| !word.starts_with(b"qid:")).map(|word| {
        let pair = || {
            let (mut index, mut value) = str::from_utf8(word).ok()?.split_once(':')?;
            if let Some(pair) = value
                .split_once(':')
                .filter(|_| index.chars().all(|it| it.is_alphanumeric() || it == '_'))
            {
                (index, value) = pair;
            }
            Some((
                index.parse().ok()?,
                Some(number(value.as_bytes())? as f32).filter(|value| value.is_finite())?,
            ))
        };
        pair().ok_or_else(|| format!("{} is not INDEX:VALUE or FIELD:INDEX:VALUE", quoted(word)))
    })
}

pub(crate) fn is_comment(line: &[u8]) -> bool {
    words(line).next().is_none()
}

/// Whether most of these lines have this format.
pub(crate) fn fits<'a>(lines: impl Iterator<Item = &'a [u8]>, labels: &Labels) -> bool {
    // A label alone is a record too, but says nothing about the format.
    let telling = lines.filter(|line| !is_comment(line) && number(line.trim_ascii()).is_none());
    let votes = telling.map(|line| {
        let has_label =
            !labels.are_optional || words(line).next().is_some_and(|it| !it.contains(&b':'));
        let mut pairs = pairs(words(line).skip(has_label.into())).peekable();
        let separated =
            words(line).next().is_some_and(|label| label.iter().any(|byte| b",;".contains(byte)));
        if !separated && pairs.peek().is_some() && pairs.all(|pair| pair.is_ok()) { 1 } else { -1 }
    });
    votes.sum::<i64>() > 0
}

/// Adds the line's features, and returns its label.
pub(crate) fn parse(
    line: &[u8],
    labels: &Labels,
    into: &mut Examples,
) -> Result<Option<bool>, String> {
    let mut words = words(line).peekable();
    let label = words.next_if(|word| !word.contains(&b':')).ok_or("the label is missing");
    if let (Err(why), false) = (label, labels.are_optional) {
        return Err(why.into());
    }
    for pair in pairs(words) {
        let (index, value) = pair?;
        if value.abs() > MAX_VALUE {
            return Err(format!("feature {index} is {value:e}; scale it to {MAX_VALUE:e} or less"));
        }
        into.add_feature(index, value);
    }
    labels.excuse(label.map_err(String::from).and_then(|label| labels.read(label)))
}
