//! Declaring and reading a plugin's parameters.

use std::ops::{Bound, RangeBounds};
use std::time::Duration;

// Each WIT package has these three types, and the bindings of all use the ones here.

/// The value of a parameter.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Value {
    Boolean(bool),
    Integer(i64),
    Number(f64),
    Text(String),
    Numbers(Vec<f64>),
    Texts(Vec<String>),
    Table(Vec<(String, String)>),
}

macro_rules! value_from {
    ($($from:ty => $variant:ident),*) => {$(
        impl From<$from> for Value {
            fn from(value: $from) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

value_from!(bool => Boolean, i32 => Integer, f64 => Number, &str => Text, Vec<f64> => Numbers);

#[derive(Clone, Debug)]
pub struct Parameter {
    pub name: String,
    pub help: String,
    pub default: Value,
}

#[derive(Clone, Debug)]
pub struct Invalid {
    pub parameter: String,
    pub reason: String,
}

/// The values under `params` in the job file. Reading one declares it, with its default.
///
/// A value that is out of range is returned all the same, and the job is refused before it starts.
#[derive(Debug, Default)]
pub struct Params {
    given: Vec<Value>,
    pub(crate) declared: Vec<Parameter>,
    pub(crate) invalid: Option<Invalid>,
}

impl Params {
    pub(crate) fn given(values: Vec<Value>) -> Self {
        Self { given: values, ..Self::default() }
    }

    /// Of those that have been declared, in their order.
    pub(crate) fn values(&self) -> Vec<Value> {
        let value =
            |(place, it): (usize, &Parameter)| self.given.get(place).unwrap_or(&it.default).clone();
        self.declared.iter().enumerate().map(value).collect()
    }

    /// The place of a parameter that has been declared.
    pub(crate) fn place_of(&self, name: &str) -> Option<usize> {
        self.declared.iter().position(|declared| declared.name == name)
    }

    /// A number within `range`, and within that of `f32`.
    pub fn number(
        &mut self,
        name: &str,
        default: f64,
        range: impl RangeBounds<f64>,
        help: &str,
    ) -> f64 {
        let value = match self.declare(name, help, Value::Number(default)) {
            Some(Value::Number(value)) => *value,
            _ => default,
        };
        self.check_range(name, value, &range);
        if (value as f32).is_infinite() {
            self.refuse(name, "is too large for a 32-bit float");
        }
        value
    }

    /// As [`Self::number`], for arithmetic on [`Lanes`](crate::Lanes).
    pub fn float(
        &mut self,
        name: &str,
        default: f64,
        range: impl RangeBounds<f64>,
        help: &str,
    ) -> f32 {
        self.number(name, default, range, help) as f32
    }

    /// Exactly `N` numbers, each within `range`.
    pub fn numbers<const N: usize>(
        &mut self,
        name: &str,
        default: [f64; N],
        range: impl RangeBounds<f64>,
        help: &str,
    ) -> [f64; N] {
        self.list(name, &default, range, help).try_into().unwrap_or(default)
    }

    /// As many numbers as `default` has, each within `range`.
    pub fn list(
        &mut self,
        name: &str,
        default: &[f64],
        range: impl RangeBounds<f64>,
        help: &str,
    ) -> Vec<f64> {
        let values = match self.declare(name, help, Value::Numbers(default.to_vec())) {
            Some(Value::Numbers(values)) => values.clone(),
            _ => default.to_vec(),
        };
        if values.len() != default.len() {
            self.refuse(name, &format!("must hold {} numbers", default.len()));
            return default.to_vec();
        }
        values.iter().for_each(|&value| self.check_range(name, value, &range));
        values
    }

    /// True or false.
    pub fn flag(&mut self, name: &str, default: bool, help: &str) -> bool {
        match self.declare(name, help, Value::Boolean(default)) {
            Some(Value::Boolean(value)) => *value,
            _ => default,
        }
    }

    /// A whole number within `range`.
    pub fn integer(
        &mut self,
        name: &str,
        default: i64,
        range: impl RangeBounds<i64>,
        help: &str,
    ) -> i64 {
        let value = match self.declare(name, help, Value::Integer(default)) {
            Some(Value::Integer(value)) => *value,
            _ => default,
        };
        self.check_range(name, value, &range);
        value
    }

    /// A string.
    pub fn text(&mut self, name: &str, default: &str, help: &str) -> String {
        match self.declare(name, help, Value::Text(default.into())) {
            Some(Value::Text(value)) => value.clone(),
            _ => default.into(),
        }
    }

    /// A list of strings, empty by default.
    pub fn texts(&mut self, name: &str, help: &str) -> Vec<String> {
        match self.declare(name, help, Value::Texts(Vec::new())) {
            Some(Value::Texts(values)) => values.clone(),
            _ => Vec::new(),
        }
    }

    /// The keys and values of a table of strings, empty by default.
    pub fn table(&mut self, name: &str, help: &str) -> Vec<(String, String)> {
        match self.declare(name, help, Value::Table(Vec::new())) {
            Some(Value::Table(entries)) => entries.clone(),
            _ => Vec::new(),
        }
    }

    /// A time, written as `"90s"` or `"5m"`.
    pub fn duration(&mut self, name: &str, default: &str, help: &str) -> Duration {
        let text = self.text(name, default, help);
        humantime::parse_duration(&text).unwrap_or_else(|_| {
            self.refuse(name, &format!(r#"must be a time, such as "90s" or "5m", not "{text}""#));
            Duration::ZERO
        })
    }

    /// Refuses the job because of the parameter `name`. `reason` follows the name in the message.
    pub fn refuse(&mut self, name: &str, reason: &str) {
        self.invalid.get_or_insert(Invalid { parameter: name.into(), reason: reason.into() });
    }

    fn declare(&mut self, name: &str, help: &str, default: Value) -> Option<&Value> {
        self.declared.push(Parameter { name: name.into(), help: help.into(), default });
        self.given.get(self.declared.len() - 1)
    }

    fn check_range<T>(&mut self, name: &str, value: T, range: &impl RangeBounds<T>)
    where
        T: PartialOrd + std::fmt::Display,
    {
        if range.contains(&value) {
            return;
        }
        let words = |bound: Bound<&T>, included: &str, excluded: &str| match bound {
            Bound::Included(limit) => Some(format!("{included} {limit}")),
            Bound::Excluded(limit) => Some(format!("{excluded} {limit}")),
            Bound::Unbounded => None,
        };
        let lower = words(range.start_bound(), "at least", "above");
        let upper = words(range.end_bound(), "at most", "below");
        let limits: Vec<String> = lower.into_iter().chain(upper).collect();
        self.refuse(name, &format!("must be {}, not {value}", limits.join(" and ")));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_value_out_of_range_is_reported() {
        let given = vec![Value::Number(0.5), Value::Numbers(vec![0.9, 1.0]), Value::Number(-1.0)];
        let mut params = Params::given(given);
        assert_eq!(params.number("lr", 0.1, 0.0.., ""), 0.5);
        params.numbers("betas", [0.9, 0.99], 0.0..1.0, "");
        params.number("eps", 0.1, 0.0.., "");
        let invalid = params.invalid.unwrap();
        assert_eq!(invalid.parameter, "betas");
        assert_eq!(invalid.reason, "must be at least 0 and below 1, not 1");
    }
}
