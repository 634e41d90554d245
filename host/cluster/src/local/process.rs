//! What Linux tells about a process.

use std::fs;
use std::sync::OnceLock;

use rustix::process::{self, Pid, PidfdFlags};
use sateen_spec::var;
use serde::{Deserialize, Serialize};

use crate::Signal;

/// With its start time, a process id names one process for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Process {
    pub(super) pid: u32,
    started: u64,
}

pub(super) struct Stat {
    zombie: bool,
    pub(super) parent: u32,
    group: u32,
    started: u64,
    pub(super) resident_pages: u64,
    /// Its own processor time, and that of the children that it has reaped.
    pub(super) ticks: u64,
    pub(super) reaped_ticks: u64,
}

impl Stat {
    fn of(pid: u32) -> Option<Self> {
        Self::parse(&String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/stat")).ok()?))
    }

    /// The fields are listed in proc_pid_stat(5).
    fn parse(text: &str) -> Option<Self> {
        // The second field is the program's name in brackets, and can hold anything.
        let fields: Vec<&str> = text.rsplit_once(") ")?.1.split(' ').collect();
        let field = |number: usize| fields.get(number - 3).copied();
        let sum = |a: usize, b: usize| {
            field(a)?.parse::<u64>().ok()?.checked_add(field(b)?.parse().ok()?)
        };
        Some(Self {
            zombie: field(3)? == "Z",
            parent: field(4)?.parse().ok()?,
            group: field(5)?.parse().ok()?,
            started: field(22)?.parse().ok()?,
            resident_pages: field(24)?.parse().ok()?,
            ticks: sum(14, 15)?,
            reaped_ticks: sum(16, 17)?,
        })
    }
}

impl Process {
    /// For this process, or a child that has not been reaped.
    pub(super) fn of(pid: u32) -> Self {
        Self { pid, started: Stat::of(pid).map_or(0, |stat| stat.started) }
    }

    pub(super) fn stat(&self) -> Option<Stat> {
        Stat::of(self.pid).filter(|stat| stat.started == self.started && !stat.zombie)
    }

    pub(super) fn is_alive(&self) -> bool {
        self.stat().is_some()
    }

    /// Signals this very process, though another may take its id at any moment.
    pub(super) fn signal(&self, signal: process::Signal) {
        let pid = Pid::from_raw(self.pid as i32);
        // The descriptor is of the process that had the id when it was opened, which is this one if
        // this one has it still.
        if let Some(Ok(held)) = pid.map(|pid| process::pidfd_open(pid, PidfdFlags::empty()))
            && self.is_alive()
        {
            // It fails only if the process has ended.
            let _ = process::pidfd_send_signal(held, signal);
        }
    }

    /// Signals the process group that this process leads. Only its parent knows that the id is
    /// still that group's.
    pub(super) fn signal_group(&self, signal: Signal) {
        let signals = match signal {
            // A paused process acts on SIGTERM only once it runs again.
            Signal::Terminate => &[process::Signal::TERM, process::Signal::CONT][..],
            Signal::Kill => &[process::Signal::KILL],
        };
        if let Some(group) = Pid::from_raw(self.pid as i32) {
            // It fails only if the group has ended.
            let _ =
                signals.iter().try_for_each(|&signal| process::kill_process_group(group, signal));
        }
    }
}

/// Every process of the machine, by its id.
pub(super) fn all() -> impl Iterator<Item = (u32, Stat)> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter_map(|pid| Some((pid, Stat::of(pid)?)))
}

/// What tells this run of the machine from every other.
pub(super) fn boot() -> &'static str {
    static BOOT: OnceLock<String> = OnceLock::new();
    let read = || fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    BOOT.get_or_init(read).trim()
}

/// The processes in the group of `first`, and those that have inherited `mark`.
pub(super) fn of_launch(first: Option<Process>, mark: &str) -> Vec<Process> {
    let variable = format!("{}={mark}", var::LAUNCH);
    let is_marked = |pid: u32| {
        let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        environment.split(|&byte| byte == 0).any(|entry| entry == variable.as_bytes())
    };
    let is_in_group = |stat: &Stat| first.is_some_and(|it| it.pid == stat.group && it.is_alive());
    let own = all().filter(|(pid, stat)| !stat.zombie && (is_in_group(stat) || is_marked(*pid)));
    own.map(|(pid, stat)| Process { pid, started: stat.started }).collect()
}

/// The children of this process, those that it has adopted included.
pub(super) fn children() -> Vec<Pid> {
    let own = all().filter(|(_, stat)| stat.parent == std::process::id());
    own.filter_map(|(pid, _)| Pid::from_raw(pid as i32)).collect()
}

#[cfg(test)]
mod properties {
    use sateen_property::check;

    use super::*;

    #[test]
    fn a_status_line_is_read_whatever_the_programs_name() {
        check(6000, |case| {
            let numbers = case.list(53..54, |it| u64::from(it.u32(..)));
            let fields = Vec::from_iter(numbers[4..].iter().map(u64::to_string)).join(" ");
            let (name, state) = (case.text() + ") Z 1 " + &case.text(), case.pick(&["R", "Z"]));
            let line = format!("7 ({name}) {state} {fields}\n");
            let read = Stat::parse(&line).unwrap();
            assert_eq!(read.zombie, state == "Z");
            assert_eq!(
                [read.parent.into(), read.group.into(), read.started, read.resident_pages],
                [4, 5, 22, 24].map(|field| numbers[field])
            );
            assert_eq!(
                [read.ticks, read.reaped_ticks],
                [14, 16].map(|it| numbers[it] + numbers[it + 1])
            );
            Stat::parse(&case.damage_text(&line));
        });
    }
}
