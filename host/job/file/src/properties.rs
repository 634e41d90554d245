//! Settings, on seeded input.

use sateen_cases::check;
use sateen_model::Setting;

use crate::parse_setting;

#[test]
fn a_setting_is_read_as_toml_writes_it() {
    let quoted = |text: &str| {
        format!("\"{}\"", String::from_iter(text.chars().map(|it| format!("\\U{:08x}", it as u32))))
    };
    check(2000, |case| {
        let (flag, whole, text) =
            (case.bool(), case.number() as i64, case.text().replace('\0', ""));
        let numbers = case.list(1..4, |it| (it.f64() - 0.5) * 10f64.powi(it.i32(-300..300)));
        let (setting, written) = case.pick(&[
            (Setting::Boolean(flag), flag.to_string()),
            (Setting::Integer(whole), whole.to_string()),
            (Setting::Number(numbers[0]), format!("{:?}", numbers[0])),
            (Setting::Text(text.clone()), quoted(&text)),
            (Setting::Numbers(numbers.clone()), format!("{numbers:?}")),
            (Setting::Texts(vec![text.clone()]), format!("[{}]", quoted(&text))),
            (
                Setting::Table([("k".into(), text.clone())].into()),
                format!("{{k={}}}", quoted(&text)),
            ),
        ]);
        assert_eq!(parse_setting(&written), Some(setting));
        assert!(parse_setting(&case.damage_text(&written)).is_none_or(|it| it.is_finite()));
        assert_eq!(parse_setting(&case.pick(&["[", "{a="]).repeat(case.usize(1..2000))), None);
    });
}
