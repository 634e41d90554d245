//! A TOML document in which every value knows where it came from.

use sateen_text::Problem;
use serde_json::Value as Json;
use toml::de::{DeTable, DeValue};

/// The most keys in a table, since each lookup is a linear search.
const MAX_KEYS: usize = 4096;
/// The longest key, since an unknown key is compared with every known one, letter by letter.
const MAX_KEY_BYTES: usize = 1024;
/// The deepest nesting of tables and lists, which are read recursively. Pod affinity has about 12.
const MAX_LEVELS: usize = 32;

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub(crate) place: String,
    pub(crate) value: Value,
    /// The raw text from `--set`, in case a string was meant although it reads as a number.
    pub(crate) typed: Option<String>,
}

#[derive(Clone, Debug)]
pub(crate) enum Value {
    Text(String),
    /// `None` if it overflows.
    Integer(Option<i64>),
    Number(f64),
    Boolean(bool),
    Date,
    List(Vec<Node>),
    Table(Vec<(String, Node)>),
}

impl Node {
    /// Parses `text`. `file` only names it in messages.
    pub(crate) fn parse(file: &str, text: &str) -> Result<Self, Problem> {
        let line_starts: Vec<usize> = text.match_indices('\n').map(|(at, _)| at + 1).collect();
        let place = |offset: usize| {
            format!("{file}:{}", line_starts.partition_point(|&start| start <= offset) + 1)
        };
        let table = DeTable::parse(text).map_err(|error| {
            let start = error.span().map(|span| span.start);
            let hint = start.and_then(|start| pasted(text, start)).unwrap_or_default();
            Problem {
                place: start.map_or_else(|| file.to_owned(), place),
                message: format!("not valid TOML: {}{hint}", error.message()),
            }
        })?;
        Self::convert(DeValue::Table(table.into_inner()), place(0), &place, 0)
    }

    pub(crate) fn convert(
        value: DeValue<'_>,
        place: String,
        place_of: &dyn Fn(usize) -> String,
        level: usize,
    ) -> Result<Self, Problem> {
        let within = |value, start| Self::convert(value, place_of(start), place_of, level + 1);
        let value = match value {
            DeValue::String(text) => Value::Text(text.into_owned()),
            DeValue::Integer(n) => Value::Integer(i64::from_str_radix(n.as_str(), n.radix()).ok()),
            DeValue::Float(number) => Value::Number(number.as_str().parse().unwrap_or(f64::NAN)),
            DeValue::Boolean(flag) => Value::Boolean(flag),
            DeValue::Datetime(_) => Value::Date,
            _ if level > MAX_LEVELS => {
                let message = format!("tables and lists can be at most {MAX_LEVELS} levels deep");
                return Err(Problem { place, message });
            }
            DeValue::Array(items) => {
                let items = items.into_iter().map(|item| (item.span().start, item.into_inner()));
                let nodes = items.map(|(start, item)| within(item, start));
                Value::List(nodes.collect::<Result<_, _>>()?)
            }
            DeValue::Table(entries) if entries.len() > MAX_KEYS => {
                let message = format!("a table can have at most {MAX_KEYS} keys");
                return Err(Problem { place, message });
            }
            DeValue::Table(entries) => {
                let entries = entries.into_iter().map(|(key, value)| {
                    let node = within(value.into_inner(), key.span().start)?;
                    check_key(key.get_ref(), &node.place)?;
                    Ok((key.into_inner().into_owned(), node))
                });
                Value::Table(entries.collect::<Result<_, Problem>>()?)
            }
        };
        Ok(Self { place, value, typed: None })
    }

    /// The keys of a program's own dictionary, all at `place`. A null counts as left out.
    pub(crate) fn from_json(json: &Json, place: &str) -> Result<Self, Problem> {
        let problem = |message: String| Problem { place: place.to_owned(), message };
        let value = match json {
            Json::Null => return Err(problem("a list cannot hold None".into())),
            Json::Bool(flag) => Value::Boolean(*flag),
            Json::Number(it) if it.is_f64() => Value::Number(it.as_f64().unwrap_or(f64::NAN)),
            Json::Number(whole) => Value::Integer(whole.as_i64()),
            Json::String(text) => Value::Text(text.clone()),
            Json::Array(all) => Value::List(
                all.iter().map(|it| Self::from_json(it, place)).collect::<Result<_, _>>()?,
            ),
            Json::Object(all) if all.len() > MAX_KEYS => {
                return Err(problem(format!("a table can have at most {MAX_KEYS} keys")));
            }
            Json::Object(all) => {
                let entries = all.iter().filter(|(_, it)| !it.is_null()).map(|(key, it)| {
                    check_key(key, place)?;
                    Ok((key.clone(), Self::from_json(it, place)?))
                });
                Value::Table(entries.collect::<Result<_, Problem>>()?)
            }
        };
        Ok(Self { place: place.to_owned(), value, typed: None })
    }

    /// Gives this table the key, unless it has it. Returns whether it had not.
    pub(crate) fn default(&mut self, key: &str, value: Value) -> bool {
        let Value::Table(entries) = &mut self.value else { return false };
        let is_new = entries.iter().all(|(name, _)| name != key);
        entries.extend(
            is_new.then(|| (key.into(), Self { place: self.place.clone(), value, typed: None })),
        );
        is_new
    }

    /// Applies `--set KEY=VALUE`. A value that is not TOML counts as a string.
    pub(crate) fn set(&mut self, assignment: &str) -> Result<(), Problem> {
        /// No key of a job file is deeper, and dropping a tree recurses as deep as the tree is.
        const MAX_DEPTH: usize = 8;

        let place = format!("--set {assignment}");
        let problem = |message: String| Problem { place: place.clone(), message };
        let (path, text) = assignment
            .split_once('=')
            .map(|(path, text)| (path.trim(), text.trim()))
            .filter(|(path, _)| path.split('.').count() <= MAX_DEPTH)
            .ok_or_else(|| problem("expected KEY=VALUE, such as servers.instances=3".into()))?;
        let mut node = self;
        for key in path.split('.') {
            let Value::Table(entries) = &mut node.value else {
                return Err(problem(format!("what comes before `{key}` is not a table")));
            };
            check_key(key, &place)?;
            let index = entries.iter().position(|(name, _)| name == key).unwrap_or_else(|| {
                let table = Self { place: place.clone(), value: Value::Table(vec![]), typed: None };
                entries.push((key.to_owned(), table));
                entries.len() - 1
            });
            node = &mut entries[index].1;
        }
        let value = DeValue::parse(text).map_or(DeValue::String(text.into()), |v| v.into_inner());
        *node = Self::convert(value, place.clone(), &|_| place.clone(), 0)?;
        node.typed = Some(text.to_owned());
        Ok(())
    }

    /// The place of the key at `path`, or of as much of that path as exists.
    pub(crate) fn place_of(&self, path: &[&str]) -> &str {
        let child = match (&self.value, path) {
            (Value::Table(entries), [key, ..]) => entries.iter().find(|(name, _)| name == key),
            _ => None,
        };
        child.map_or(&self.place, |(_, node)| node.place_of(&path[1..]))
    }

    /// The value as a message quotes it.
    pub(crate) fn describe(&self) -> String {
        match &self.value {
            Value::Text(text) => format!("{text:?}"),
            Value::Integer(Some(whole)) => whole.to_string(),
            Value::Integer(None) => "a number beyond 64 bits".into(),
            Value::Number(number) => format!("{number:?}"),
            Value::Boolean(flag) => flag.to_string(),
            Value::Date => "a date".into(),
            Value::List(items) if items.is_empty() => "an empty list".into(),
            Value::List(_) => "this list".into(),
            Value::Table(_) => "a table".into(),
        }
    }
}

fn check_key(key: &str, place: &str) -> Result<(), Problem> {
    if key.len() <= MAX_KEY_BYTES {
        return Ok(());
    }
    let message = format!("a key can have at most {MAX_KEY_BYTES} bytes");
    Err(Problem { place: place.to_owned(), message })
}

/// A hint to end an error message with, if the line at `offset` has an artifact of pasting from a
/// web page or a word processor, or a character that is hard to see.
fn pasted(text: &str, offset: usize) -> Option<&'static str> {
    let start = text.get(..offset)?.rfind('\n').map_or(0, |end| end + 1);
    let line = text[start..].lines().next()?;
    let fence = line.starts_with("```").then_some("; remove the code fence");
    fence.or(line.chars().find_map(|letter| match letter {
        '\u{a0}' | '\u{202f}' => Some("; the line has a no-break space"),
        '\u{200b}' | '\u{feff}' => Some("; the line has an invisible character"),
        '“' | '”' | '„' | '‘' | '’' => Some("; the line has curly quotes"),
        _ => None,
    }))
}
