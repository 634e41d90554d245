//! Secrets, on seeded input.

use sateen_cases::{check, scratch};

use crate::{Redactor, Secrets};

#[test]
fn no_line_of_any_secret_that_was_ever_set_is_shown() {
    check(100, |case| {
        let folder = scratch();
        let (secrets, mut lines) = (Secrets::at(folder.path()), Vec::new());
        let mut hidden = Redactor::in_file(secrets.hidden_file());
        secrets.create().unwrap();
        for _ in 0..4 {
            let value = case.list(1..3, |it| it.text_of("XYé", 4..9));
            secrets
                .set(case.pick(&["a", "b"]), value.join(case.pick(&["\n", " \r\n"])).as_bytes())
                .unwrap();
            lines.extend(value);
            let harmless = case.text().replace('é', "").into_bytes();
            let mut text = harmless.clone();
            hidden.hide(&mut text);
            assert_eq!(text, harmless);

            let text = String::from_iter(case.list(1..5, |it| it.pick(&lines) + &it.text()));
            let mut text = case.damage(text.as_bytes());
            hidden.hide(&mut text);
            let text = String::from_utf8_lossy(&text);
            assert!(!lines.iter().any(|line| text.contains(line)), "{text}");
        }
    });
}
