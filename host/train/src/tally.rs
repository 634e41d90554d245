//! Counts the lines that are no record, and says when they are too many.

use crate::{Error, Result};

/// This many lines that are no record never fail a reader. More do, if they are over one in a
/// hundred of its lines.
pub(crate) const TOLERATED: u64 = 10;

#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) lines: u64,
    pub(crate) bad: u64,
    first: Option<String>,
}

impl Tally {
    pub(crate) fn count(&mut self, flaw: Option<String>) {
        self.lines += 1;
        self.bad += u64::from(flaw.is_some());
        self.first = self.first.take().or(flaw);
    }

    pub(crate) fn judge(&self, tolerated: u64) -> Result<()> {
        if self.bad > tolerated && self.bad * 100 > self.lines {
            Err(self.failure())
        } else {
            Ok(())
        }
    }

    pub(crate) fn failure(&self) -> Error {
        let Self { lines, bad, first } = self;
        Error::Input(format!(
            "{bad} of {lines} lines are no records; the first is {}",
            first.as_deref().unwrap_or("")
        ))
    }
}
