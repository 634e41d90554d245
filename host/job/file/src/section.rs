//! Reading typed keys from one table of a job file, and noticing those that nobody read.

use std::cell::RefCell;
use std::ops::RangeInclusive;
use std::time::Duration;

use sateen_model::{Setting, suggest};
use sateen_spec::{LONGEST_TIME, NAME_RULE, is_name};
use sateen_text::Problem;
use toml::de::DeValue;

use crate::document::{Node, Value};

const DURATIONS: RangeInclusive<Duration> = Duration::from_millis(1)..=LONGEST_TIME;

/// One table's reader. A getter returns `None` for an absent or wrong key, and records any problem.
pub(crate) struct Section<'a> {
    /// The dotted path to this table, with a closing dot; empty at the top.
    prefix: String,
    place: &'a str,
    entries: &'a [(String, Node)],
    known: Vec<&'a str>,
    problems: &'a RefCell<Vec<Problem>>,
}

impl<'a> Section<'a> {
    pub(crate) fn read_root<T>(
        root: &'a Node,
        problems: &'a RefCell<Vec<Problem>>,
        read: impl FnOnce(&mut Self) -> T,
    ) -> Option<T> {
        let outer =
            Self { prefix: String::new(), place: "", entries: &[], known: vec![], problems };
        outer.enter(String::new(), root, read)
    }

    fn enter<T>(
        &self,
        prefix: String,
        node: &'a Node,
        read: impl FnOnce(&mut Self) -> T,
    ) -> Option<T> {
        let Value::Table(entries) = &node.value else { return None };
        let mut section =
            Self { prefix, place: &node.place, entries, known: vec![], problems: self.problems };
        let result = read(&mut section);
        for (key, node) in entries.iter().filter(|(key, _)| !section.known.contains(&key.as_str()))
        {
            let hint = suggest(key, section.known.iter().copied());
            section.report(&node.place, format!("unknown key `{}{key}`; {hint}", section.prefix));
        }
        Some(result)
    }

    fn report(&self, place: &str, message: String) {
        self.problems.borrow_mut().push(Problem { place: place.to_owned(), message });
    }

    fn find(&self, key: &str) -> Option<&'a Node> {
        self.entries.iter().find(|(name, _)| name == key).map(|(_, node)| node)
    }

    pub(crate) fn has(&self, key: &str) -> bool {
        self.find(key).is_some()
    }

    /// Whether `key` holds a table. This counts as reading the key.
    pub(crate) fn is_table(&mut self, key: &'a str) -> bool {
        self.known.push(key);
        self.find(key).is_some_and(|node| matches!(node.value, Value::Table(_)))
    }

    /// Records a problem at the key that `path` leads to from this table.
    pub(crate) fn refuse_below(&self, path: &[&str], reason: impl AsRef<str>) {
        let place = self.find(path[0]).map_or(self.place, |node| node.place_of(&path[1..]));
        self.report(place, format!("`{}{}` {}", self.prefix, path.join("."), reason.as_ref()));
    }

    /// Records that `key`, present or not, is wrong. The message is its name and then `reason`.
    pub(crate) fn refuse(&self, key: &str, reason: impl AsRef<str>) {
        self.refuse_below(&[key], reason);
    }

    pub(crate) fn require(&self, key: &str) {
        if !self.has(key) {
            self.refuse(key, "is missing");
        }
    }

    fn get<T>(
        &mut self,
        key: &'a str,
        expected: &str,
        convert: impl FnOnce(&'a Node) -> Option<T>,
    ) -> Option<T> {
        self.known.push(key);
        let node = self.find(key)?;
        let value = convert(node);
        if value.is_none() {
            self.refuse(key, format!("must be {expected}, not {}", node.describe()));
        }
        value
    }

    pub(crate) fn table<T>(
        &mut self,
        key: &'a str,
        read: impl FnOnce(&mut Self) -> T,
    ) -> Option<T> {
        let is_table = |node: &'a Node| matches!(node.value, Value::Table(_)).then_some(node);
        let node = self.get(key, "a table", is_table)?;
        self.enter(format!("{}{key}.", self.prefix), node, read)
    }

    /// Reads a table whose keys are the user's own, calling `read` with each.
    pub(crate) fn each<T>(
        &mut self,
        key: &'a str,
        mut read: impl FnMut(&mut Self, &'a str) -> Option<T>,
    ) -> Vec<(String, T)> {
        let all = |table: &mut Self| {
            let keys = table.entries.iter().map(|(key, _)| key);
            keys.filter_map(|key| Some((key.clone(), read(table, key)?))).collect()
        };
        self.table(key, all).unwrap_or_default()
    }

    /// Reads a list of tables, calling `read` with each.
    pub(crate) fn tables<T>(
        &mut self,
        key: &'a str,
        mut read: impl FnMut(&mut Self) -> T,
    ) -> Option<Vec<T>> {
        let items = self.get(key, "a list of tables", |node| match &node.value {
            Value::List(items) => Some(items).filter(|items| {
                !items.is_empty() && items.iter().all(|item| matches!(item.value, Value::Table(_)))
            }),
            _ => None,
        })?;
        items
            .iter()
            .map(|item| self.enter(format!("{}{key}.", self.prefix), item, &mut read))
            .collect()
    }

    pub(crate) fn text(&mut self, key: &'a str) -> Option<String> {
        self.get(key, "a string", text)
    }

    pub(crate) fn texts(&mut self, key: &'a str, example: &str) -> Option<Vec<String>> {
        self.get(key, &format!("a list of strings, such as {example}"), |node| match &node.value {
            Value::List(items) if !items.is_empty() => items.iter().map(text).collect(),
            _ => None,
        })
    }

    pub(crate) fn choice(
        &mut self,
        key: &'a str,
        choices: &[&'static str],
    ) -> Option<&'static str> {
        let given = self.text(key)?;
        let chosen = choices.iter().copied().find(|choice| *choice == given);
        if chosen.is_none() {
            let hint = suggest(&given, choices.iter().copied());
            self.refuse(key, format!("cannot be {given:?}; {hint}"));
        }
        chosen
    }

    /// Whether the key holds this word, in place of a value of its usual kind.
    pub(crate) fn is_word(&mut self, key: &'a str, word: &str) -> bool {
        let has_word =
            |(own, node): &(String, Node)| own == key && text(node).is_some_and(|it| it == word);
        self.entries.iter().any(has_word) && self.text(key).is_some()
    }

    pub(crate) fn flag(&mut self, key: &'a str) -> Option<bool> {
        self.get(key, "true or false", |node| match node.value {
            Value::Boolean(flag) => Some(flag),
            _ => None,
        })
    }

    pub(crate) fn whole<T>(&mut self, key: &'a str, range: RangeInclusive<T>) -> Option<T>
    where
        T: TryFrom<i64> + PartialOrd + std::fmt::Display,
    {
        let expected = format!("a whole number from {} to {}", range.start(), range.end());
        self.get(key, &expected, |node| match node.value {
            Value::Integer(whole) => T::try_from(whole?).ok().filter(|whole| range.contains(whole)),
            _ => None,
        })
    }

    pub(crate) fn cpus(&mut self, key: &'a str) -> Option<u64> {
        self.get(key, "a number from 0.001 to 1000000", |node| {
            number(node)
                .filter(|cpus| (1e-3..=1e6).contains(cpus))
                .map(|cpus| (cpus * 1e3).round() as u64)
        })
    }

    pub(crate) fn duration(&mut self, key: &'a str) -> Option<Duration> {
        self.get(key, r#"a time from "1ms" to "365d", such as "90s" or "5m""#, |node| {
            humantime::parse_duration(&text(node)?).ok().filter(|time| DURATIONS.contains(time))
        })
    }

    /// Reads a time-out for silence. Under a second, a busy machine's stall looks like a failure.
    pub(crate) fn time_out(&mut self, key: &'a str) -> Option<Duration> {
        let times = Duration::from_secs(1)..=LONGEST_TIME;
        self.get(key, r#"a time from "1s" to "365d", such as "30s""#, |node| {
            humantime::parse_duration(&text(node)?).ok().filter(|time| times.contains(time))
        })
    }

    pub(crate) fn bytes(&mut self, key: &'a str) -> Option<u64> {
        self.get(key, r#"a size from "1MiB" to "1PiB", such as "2GiB""#, |node| {
            let size: bytesize::ByteSize = text(node)?.parse().ok()?;
            Some(size.as_u64()).filter(|size| (bytesize::MIB..=bytesize::PIB).contains(size))
        })
    }

    pub(crate) fn setting(&mut self, key: &'a str) -> Option<Setting> {
        let expected =
            "a finite number, a string, a list of either, a table of strings, true or false";
        self.get(key, expected, setting)
    }

    /// Reads, as JSON, a table that Sateen only passes on.
    pub(crate) fn json(&mut self, key: &'a str) -> Option<serde_json::Value> {
        self.get(key, "a table without dates", |node| json(node).filter(|it| it.is_object()))
    }

    /// Checks a name that becomes part of paths and commands. A problem is reported at `key`.
    pub(crate) fn check_name(&self, key: &str, name: &str) {
        if !is_name(name) {
            self.refuse(key, format!("needs a name of {NAME_RULE}"));
        }
    }
}

/// No string of a job file can hold NUL, because each may reach a path or a process.
fn text(node: &Node) -> Option<String> {
    match &node.value {
        Value::Text(text) => (!text.contains('\0')).then(|| text.clone()),
        Value::List(_) | Value::Table(_) => None,
        _ => node.typed.clone(),
    }
}

fn number(node: &Node) -> Option<f64> {
    match node.value {
        Value::Integer(whole) => whole.map(|whole| whole as f64),
        Value::Number(number) => number.is_finite().then_some(number),
        _ => None,
    }
}

fn json(node: &Node) -> Option<serde_json::Value> {
    Some(match &node.value {
        Value::Text(text) => text.as_str().into(),
        Value::Integer(whole) => (*whole)?.into(),
        Value::Number(_) => number(node)?.into(),
        Value::Boolean(flag) => (*flag).into(),
        Value::Date => return None,
        Value::List(items) => items.iter().map(json).collect::<Option<_>>()?,
        Value::Table(entries) => {
            entries.iter().map(|(key, it)| Some((key, json(it)?))).collect::<Option<_>>()?
        }
    })
}

fn setting(node: &Node) -> Option<Setting> {
    match &node.value {
        Value::Boolean(flag) => Some(Setting::Boolean(*flag)),
        Value::Integer(whole) => whole.map(Setting::Integer),
        Value::Text(text) => Some(Setting::Text(text.clone())),
        Value::List(items) => {
            let numbers = items.iter().map(number).collect::<Option<_>>().map(Setting::Numbers);
            numbers.or_else(|| items.iter().map(text).collect::<Option<_>>().map(Setting::Texts))
        }
        Value::Table(entries) => {
            let entries = entries.iter().map(|(key, value)| Some((key.clone(), text(value)?)));
            entries.collect::<Option<_>>().map(Setting::Table)
        }
        _ => number(node).map(Setting::Number),
    }
}

/// Parses the value of a plugin's parameter, written as in a job file.
pub fn parse_setting(text: &str) -> Option<Setting> {
    let value = DeValue::parse(text).ok()?.into_inner();
    setting(&Node::convert(value, String::new(), &|_| String::new(), 0).ok()?)
}
