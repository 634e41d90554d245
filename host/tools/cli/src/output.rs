//! Printing. It never panics when the reader closes the pipe, as `head` does, and it passes no
//! control characters on to the terminal.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};

use clap::builder::styling::{AnsiColor, Style};
use sateen_model::{Error, Plugins, printable, printable_json};
use sateen_status::Status;
use serde::Serialize;

use crate::Result;

pub(crate) fn plain(text: impl Display) -> String {
    Vec::from_iter(text.to_string().split('\n').map(printable)).join("\n")
}

/// Prints a result.
pub(crate) fn say(text: impl Display) -> Result {
    unless_closed(writeln!(io::stdout(), "{}", plain(text)))
}

pub(crate) fn say_json(value: &impl Serialize) -> Result {
    let json = serde_json::to_string_pretty(value).map_err(Error::failed)?;
    unless_closed(writeln!(io::stdout(), "{}", printable_json(&json)))
}

pub(crate) fn json_line(value: &impl Serialize) -> io::Result<String> {
    Ok(printable_json(&serde_json::to_string(value)?))
}

/// Prints progress.
pub fn note(text: impl Display) {
    // There is nowhere left to report a failure.
    let _ = writeln!(io::stderr(), "{}", plain(text));
}

pub(crate) fn warn(warning: impl Display) {
    labelled("warning", AnsiColor::Yellow, warning);
}

pub(crate) fn complain(error: impl Display) {
    labelled("error", AnsiColor::Red, error);
}

/// Prints to standard error, in colour only on a terminal and without NO_COLOR.
fn labelled(label: &str, colour: AnsiColor, text: impl Display) {
    let style = Style::new().bold().fg_color(Some(colour.into()));
    let _ = writeln!(anstream::stderr(), "{style}{label}:{style:#} {}", plain(text));
}

/// A progress bar, redrawn in place and erased on drop. Without a terminal, a line for each change.
#[derive(Default)]
pub(crate) struct Bar {
    shown: String,
}

impl Bar {
    const WIDTH: usize = 20;
    /// Clears the line, and turns line wrapping off until [`Self::END`].
    const BEGIN: &str = "\r\x1b[K\x1b[?7l";
    const END: &str = "\x1b[?7h";

    fn is_drawn() -> bool {
        io::stderr().is_terminal() && std::env::var_os("TERM").is_some_and(|it| it != "dumb")
    }

    pub(crate) fn show(&mut self, done: usize, all: usize, line: String) {
        if line != self.shown && Self::is_drawn() {
            let (bar, width) = ("=".repeat(done * Self::WIDTH / all.max(1)), Self::WIDTH);
            let _ = write!(io::stderr(), "{}[{bar:width$}] {line}{}", Self::BEGIN, Self::END);
        } else if line != self.shown {
            note(&line);
        }
        self.shown = line;
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        if !self.shown.is_empty() && Self::is_drawn() {
            let _ = write!(io::stderr(), "{}{}", Self::BEGIN, Self::END);
        }
    }
}

/// Writes a log line after `prefix`. Text that was redrawn with `\r` becomes several lines.
pub(crate) fn log_line(out: &mut dyn Write, prefix: impl Display, text: &str) -> io::Result<()> {
    let mut parts = text.trim_start_matches('\r').split('\r');
    parts.try_for_each(|part| out.write_all(format!("{prefix} | {}\n", printable(part)).as_bytes()))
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
    let rows = rows.map(|row| row.map(|cell| printable(&cell).into_owned()));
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

/// One line for each plugin.
pub(crate) fn plugins(all: &Plugins) -> impl Iterator<Item = String> {
    all.iter().map(|(role, name, active)| format!("{role} {name}: {active}"))
}

/// Each metric as text, such as "auc: 0.9200" where `between` is ": ".
pub(crate) fn metrics(status: &Status, between: &str) -> Vec<String> {
    let all = status.metrics.iter();
    all.map(|(name, value)| format!("{}{between}{}", printable(name), metric(*value))).collect()
}

/// Formats a metric with four decimals, unless they would hide the value.
fn metric(value: Option<f64>) -> String {
    match value {
        None => "not finite".into(),
        Some(value) if value.fract() == 0.0 && value.abs() < 1e15 => format!("{value}"),
        Some(value) if (1e-2..1e9).contains(&value.abs()) => format!("{value:.4}"),
        Some(value) => format!("{value:.3e}"),
    }
}
