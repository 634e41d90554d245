//! The names of jobs, groups and secrets.

const MAX_NAME_BYTES: usize = 63;
pub const NAME_RULE: &str =
    "up to 63 letters, digits, `-`, `_` and `.`, starting with a letter or a digit";

/// Whether `name` follows [`NAME_RULE`], and so can be part of a path.
pub fn is_name(name: &str) -> bool {
    name.len() <= MAX_NAME_BYTES
        && name.starts_with(|letter: char| letter.is_ascii_alphanumeric())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
}
