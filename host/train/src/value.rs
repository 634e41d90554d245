//! One value of a file, as it is read, compared and quoted.

/// What files put where a value is unknown, in lower case.
const MISSING: [&[u8]; 6] = [b"", b"?", b"na", b"n/a", b"nan", b"null"];

pub(crate) fn is_missing(text: &[u8]) -> bool {
    MISSING.iter().any(|missing| text.eq_ignore_ascii_case(missing))
}

/// Without case, spaces or a closing full stop.
pub(crate) fn folded(text: &[u8]) -> String {
    let mut folded: String =
        String::from_utf8_lossy(text).to_lowercase().split_whitespace().collect();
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

/// `None` also for "inf" and "nan".
pub(crate) fn number(text: &[u8]) -> Option<f64> {
    str::from_utf8(text).ok()?.parse().ok().filter(|number: &f64| number.is_finite())
}
