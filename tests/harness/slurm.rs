//! The cluster that `.ci/slurm` provides.

use std::process::{Command, Stdio};

use super::{Outcome, Site, eventually};

/// Runs one of Slurm's commands. `line` is split at spaces.
#[track_caller]
pub(crate) fn slurm(line: &str) -> String {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    command.args(words).stdout(Stdio::piped()).stderr(Stdio::piped());
    Outcome::of(command.spawn().unwrap()).succeeds()
}

impl Site {
    pub(crate) fn on_slurm() -> Self {
        // Or the tests would reach whichever cluster the user has.
        assert_eq!(rustix::system::uname().nodename(), c"head", "run this test with .ci/slurm");
        let mut site = Self::new();
        site.is_on_slurm = true;
        site
    }

    /// The id and the name of each of this site's jobs in the queue.
    pub(crate) fn tasks(&self) -> Vec<[String; 2]> {
        let own = format!("|{}", self.home().path().display());
        let all = slurm("squeue --noheader --format=%i|%j|%Z");
        let tasks = all.lines().filter_map(|line| line.strip_suffix(&own)?.split_once('|'));
        tasks.map(|(id, name)| [id.into(), name.into()]).collect()
    }

    /// The id of the latest job of `GROUP/ID`, once there is one.
    pub(crate) fn task(&self, container: &str) -> String {
        let part = format!(":{}:", container.replace('/', ":"));
        let own = || self.tasks().into_iter().filter(|[_, name]| name.contains(&part));
        eventually(container, || own().map(|[id, _]| id).max_by_key(|id| id.parse::<u32>().ok()))
    }
}
