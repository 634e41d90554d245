//! Text from a container or a plugin, as it is shown to a person.

use std::borrow::Cow;

/// Spells out what a terminal would act on: control characters, and changes of the direction of writing.
pub fn printable(text: &str) -> Cow<'_, str> {
    let acts = |letter: char| {
        let turns = matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        turns || (letter.is_control() && letter != '\t')
    };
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
