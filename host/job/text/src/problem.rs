//! What is wrong with a job file or a scenario, and where.

use std::fmt;

/// One problem, in the form `job.toml:7: what is wrong`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// A file with its line, or a `--set` argument.
    pub place: String,
    pub message: String,
}

/// Every problem that was found, so that one round of edits can mend them all.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Problems(pub Vec<Problem>);

impl From<Problem> for Problems {
    fn from(problem: Problem) -> Self {
        Self(vec![problem])
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines = self.0.iter().map(|Problem { place, message }| format!("{place}: {message}"));
        f.write_str(&lines.collect::<Vec<_>>().join("\n"))
    }
}
