//! Escapes text from a container or a plugin, so that a terminal can show it safely.

use std::borrow::Cow;

/// Whether a terminal would act on `letter`: a control character, or a change of text direction.
fn acts(letter: char) -> bool {
    let turns = matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    turns || (letter.is_control() && letter != '\t')
}

/// The same JSON with all that a terminal acts on escaped. JSON itself escapes only ASCII controls.
pub fn printable_json(json: &str) -> String {
    let mut plain = String::with_capacity(json.len());
    for letter in json.chars() {
        match acts(letter) && letter != '\n' {
            true => plain += &format!("\\u{:04x}", u32::from(letter)),
            false => plain.push(letter),
        }
    }
    plain
}

/// Escapes the characters that a terminal would act on.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(acts) {
        return text.into();
    }
    let mut plain = String::new();
    for letter in text.chars() {
        match acts(letter) {
            true => plain.extend(letter.escape_default()),
            false => plain.push(letter),
        }
    }
    plain.into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_what_a_terminal_acts_on_is_spelled_out() {
        let shown = super::printable("\x1b[2Jé\"<b>\t\r\n\u{9b}\u{202e}");
        assert_eq!(shown, "\\u{1b}[2Jé\"<b>\t\\r\\n\\u{9b}\\u{202e}");
    }
}
