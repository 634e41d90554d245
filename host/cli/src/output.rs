//! Printing, which never panics when the reader has gone, as `head` does.

use std::fmt::Display;
use std::io::{self, Write};

use sateen_master::Error;
use sateen_spec::Plugins;
use serde::Serialize;

use crate::Result;

/// Prints a result.
pub(crate) fn say(text: impl Display) -> Result {
    unless_closed(writeln!(io::stdout(), "{text}"))
}

pub(crate) fn say_json(value: &impl Serialize) -> Result {
    say(serde_json::to_string_pretty(value).map_err(Error::failed)?)
}

/// Prints progress.
pub(crate) fn note(text: impl Display) {
    // There is nowhere left to report a failure.
    let _ = writeln!(io::stderr(), "{text}");
}

pub(crate) fn warn(warning: impl Display) {
    note(format_args!("warning: {warning}"));
}

pub(crate) fn unless_closed(written: io::Result<()>) -> Result {
    match written {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Lines up columns under `header`.
pub(crate) fn table<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let rows: Vec<[String; N]> = [header.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells: String =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        cells.trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

pub(crate) fn bytes(count: u64) -> String {
    bytesize::ByteSize(count).to_string()
}

/// A line for each.
pub(crate) fn plugins(all: &Plugins) -> impl Iterator<Item = String> {
    all.iter().map(|(role, name, active)| format!("{role} {name}: {active}"))
}

/// Four decimals, unless they would hide the value.
pub(crate) fn metric(value: Option<f64>) -> String {
    match value {
        None => "not finite".into(),
        Some(value) if value.fract() == 0.0 && value.abs() < 1e15 => format!("{value}"),
        Some(value) if (1e-2..1e9).contains(&value.abs()) => format!("{value:.4}"),
        Some(value) => format!("{value:.3e}"),
    }
}
