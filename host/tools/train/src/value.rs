//! One value of a file, as it is read, compared and quoted.

use std::borrow::Cow;

use unicode_normalization::{UnicodeNormalization, is_nfc};

/// What files put where a value is unknown, in lower case.
const MISSING: [&[u8]; 6] = [b"", b"?", b"na", b"n/a", b"nan", b"null"];

pub(crate) fn is_missing(text: &[u8]) -> bool {
    MISSING.iter().any(|missing| text.eq_ignore_ascii_case(missing))
}

/// Normalizes text for comparison: lower case, NFC, no spaces and no closing full stop.
pub(crate) fn folded(text: &[u8]) -> String {
    let mut folded: String =
        String::from_utf8_lossy(text).to_lowercase().split_whitespace().collect();
    if !folded.is_ascii() {
        folded = folded.nfc().collect();
    }
    if folded.ends_with('.') {
        folded.pop();
    }
    folded
}

/// A piece of a file, as a message quotes it.
pub(crate) fn quoted(text: &[u8]) -> String {
    const MOST_BYTES: usize = 40;
    let shown = String::from_utf8_lossy(&text[..text.len().min(MOST_BYTES)]);
    format!("{shown:?}{}", if text.len() > MOST_BYTES { "…" } else { "" })
}

/// Parses a finite number, so "inf" and "nan" give `None`.
pub(crate) fn number(text: &[u8]) -> Option<f64> {
    str::from_utf8(text).ok()?.parse().ok().filter(|number: &f64| number.is_finite())
}

/// Whether `text` is digits with a leading zero, as postcodes are.
pub(crate) fn is_code(text: &[u8]) -> bool {
    matches!(text, [b'0', _, ..]) && text.iter().all(u8::is_ascii_digit)
}

/// The one spelling that a value has in a feature. It works on the digits of a number, since
/// `f64` would make one number of many long ids.
pub(crate) fn canonical(text: &[u8]) -> Cow<'_, [u8]> {
    let respelled = match text {
        _ if text.iter().all(u8::is_ascii_digit) => None,
        [b'0'..=b'9' | b'-' | b'+' | b'.', ..] if number(text).is_some() => {
            str::from_utf8(text).ok().and_then(canonical_number)
        }
        b"True" | b"TRUE" | b"False" | b"FALSE" => return text.to_ascii_lowercase().into(),
        _ if text.is_ascii() => None,
        _ => str::from_utf8(text).ok().filter(|it| !is_nfc(it)).map(|it| it.nfc().collect()),
    };
    respelled.map_or(text.into(), |text| text.into_bytes().into())
}

/// `None` for a code, and for a hexadecimal id such as `0e123456`, which only looks like a number.
fn canonical_number(text: &str) -> Option<String> {
    let (sign, text) =
        (if text.starts_with('-') { "-" } else { "" }, text.trim_start_matches(['-', '+']));
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    if is_code(whole.as_bytes()) || exponent.trim_start_matches(['-', '+']).len() > 3 {
        return None;
    }
    let all = [whole, fraction].concat();
    let digits = all.trim_end_matches('0');
    let power = exponent.parse::<isize>().ok()? + whole.len() as isize - digits.len() as isize;
    Some(match (digits.trim_start_matches('0'), usize::try_from(power)) {
        ("", _) => "0".into(),
        (digits, Ok(zeros)) => [sign, digits, &"0".repeat(zeros)].concat(),
        (digits, Err(_)) => format!("{sign}{digits}e{power}"),
    })
}

/// Whether `text` marks a missing value in a numeric column, though elsewhere it may be a category.
pub(crate) fn is_no_number(text: &[u8]) -> bool {
    let marks = ["none", "\\N", "#n/a", "<na>", "-", "inf", "-inf"];
    is_missing(text) || marks.iter().any(|mark| text.eq_ignore_ascii_case(mark.as_bytes()))
}

/// Whether `text` is a number that is written for people, as `1,234.5`, `1 234,5`, `$5`, `(5)` and
/// `12 %` are, and dates and lists are not. It must not be a plain number.
pub(crate) fn is_formatted(text: &[u8]) -> bool {
    let (text, currencies) =
        (String::from_utf8_lossy(text), ["USD", "EUR", "GBP", "CHF", "R$", "US$"]);
    let bare = currencies.iter().find_map(|it| text.strip_prefix(it).or(text.strip_suffix(it)));
    let is_sign = |it: char| "$%() -".contains(it) || !it.is_ascii() && !it.is_alphanumeric();
    let core = bare.unwrap_or(&text).trim_start_matches('+').trim_matches(is_sign);
    let (whole, fraction) = match core.rfind(['.', ',']).map(|at| core.split_at(at)) {
        Some((whole, rest)) if !whole.contains(&rest[..1]) => (whole, &rest[1..]),
        _ => (core, ""),
    };
    let groups = Vec::from_iter(whole.split(|it| ",.' \u{a0}\u{202f}’".contains(it)));
    let is_grouped = match groups[..] {
        // India sets off pairs of digits above the thousands.
        [first, ref middle @ .., last] => {
            let is_whole = |it: &&str| it.len() == 3 || it.len() == 2 && whole.contains(',');
            (1..=3).contains(&first.len()) && middle.iter().all(is_whole) && last.len() == 3
        }
        _ => true,
    };
    let digits = [&groups.concat(), fraction].concat();
    is_grouped && !digits.is_empty() && digits.bytes().all(|it| it.is_ascii_digit())
}

/// Turns a number's decimal comma into a point, as semicolon-separated files need.
pub(crate) fn with_decimal_point(text: &[u8]) -> Cow<'_, [u8]> {
    let point = |&byte: &u8| if byte == b',' { b'.' } else { byte };
    let pointed = text.contains(&b',').then(|| Vec::from_iter(text.iter().map(point)));
    pointed.filter(|text| number(text).is_some()).map_or(text.into(), Cow::Owned)
}

/// The point of `1.234` or the comma of `1,234`, which may be a thousands separator.
pub(crate) fn grouping_mark(text: &[u8]) -> Option<u8> {
    let digits = text.strip_prefix(b"-").unwrap_or(text);
    let [b'1'..=b'9', .., mark @ (b'.' | b','), _, _, _] = *digits else { return None };
    let others = digits.iter().filter(|byte| !byte.is_ascii_digit()).count();
    (digits.len() <= 7 && others == 1).then_some(mark)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_has_one_spelling_and_other_values_have_others() {
        let values = "107 107.0 1.07e2 +107 10700E-2 107.|-107 -1.07e+02|0 -0.0 0e0|0.5 .50 5e-1|\
            1700000000000000001 1700000000000000001.0 1.700000000000000001e18|1700000000000000002|\
            7|07|007|0e123456|0e654321|true True TRUE|é e\u{301}";
        let mut seen = Vec::new();
        for spellings in values.split('|') {
            let all = Vec::from_iter(spellings.split(' ').map(|it| canonical(it.as_bytes())));
            assert!(all.iter().all(|it| *it == all[0] && !seen.contains(it)), "{spellings}");
            seen.extend(all);
        }
    }
}
