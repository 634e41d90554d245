//! What Linux tells about a process.

use std::ffi::OsStr;
use std::sync::OnceLock;

use procfs::FromRead;
use procfs::process::{Stat, all_processes};
use rustix::process::{self, Pid, PidfdFlags};
use sateen_spec::var;
use serde::{Deserialize, Serialize};

use crate::Signal;

const ZOMBIE: char = 'Z';

/// A process id with its start time, which together stay unique when the id is reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Process {
    pub(super) pid: u32,
    started: u64,
}

fn stat_of(pid: u32) -> Option<Stat> {
    Stat::from_file(format!("/proc/{pid}/stat")).ok()
}

impl Process {
    /// `pid` must be this process, or a child that has not been reaped.
    pub(super) fn of(pid: u32) -> Self {
        Self { pid, started: stat_of(pid).map_or(0, |stat| stat.starttime) }
    }

    pub(super) fn stat(&self) -> Option<Stat> {
        stat_of(self.pid).filter(|stat| stat.starttime == self.started && stat.state != ZOMBIE)
    }

    pub(super) fn is_alive(&self) -> bool {
        self.stat().is_some()
    }

    /// Signals exactly this process, even though its id may be reused at any moment.
    pub(super) fn signal(&self, signal: process::Signal) {
        let pid = Pid::from_raw(self.pid as i32);
        // A pidfd refers to the process that had the id when it was opened. That was this process,
        // if this process still has the id afterwards.
        if let Some(Ok(held)) = pid.map(|pid| process::pidfd_open(pid, PidfdFlags::empty()))
            && self.is_alive()
        {
            // It fails only if the process has ended.
            let _ = process::pidfd_send_signal(held, signal);
        }
    }

    /// Signals the process group that this process leads. Only its parent may call this, since
    /// nobody else knows that the id is still that group's.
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

pub(super) fn all() -> impl Iterator<Item = (procfs::process::Process, Stat)> {
    let all = all_processes().into_iter().flatten().flatten();
    all.filter_map(|process| process.stat().ok().map(|stat| (process, stat)))
}

/// The boot id, which changes each time the machine starts.
pub(super) fn boot() -> &'static str {
    static BOOT: OnceLock<String> = OnceLock::new();
    BOOT.get_or_init(sateen_machine::memory::boot_id).trim()
}

/// The processes in the group of `first`, and those that have inherited `mark`.
pub(super) fn of_launch(first: Option<Process>, mark: &str) -> Vec<Process> {
    let is_marked = |process: &procfs::process::Process| {
        process
            .environ()
            .is_ok_and(|all| all.get(OsStr::new(var::LAUNCH)).is_some_and(|it| it == mark))
    };
    let is_in_group =
        |stat: &Stat| first.is_some_and(|it| it.pid == stat.pgrp as u32 && it.is_alive());
    let own = all().filter(|(process, stat)| {
        stat.state != ZOMBIE && (is_in_group(stat) || is_marked(process))
    });
    own.map(|(_, stat)| Process { pid: stat.pid as u32, started: stat.starttime }).collect()
}

/// The children of this process, those that it has adopted included.
pub(super) fn children() -> Vec<Pid> {
    let own = all().filter(|(_, stat)| stat.ppid as u32 == std::process::id());
    own.filter_map(|(_, stat)| Pid::from_raw(stat.pid)).collect()
}
