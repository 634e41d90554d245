//! What Linux tells about a process.

use std::fs;

use rustix::process::{self, Pid};
use serde::{Deserialize, Serialize};

use crate::Signal;

/// With its start time, a process id names one process for good.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Process {
    pub(super) pid: u32,
    started: u64,
}

struct Stat {
    zombie: bool,
    parent: u32,
    started: u64,
    resident_pages: u64,
}

impl Stat {
    /// The fields are listed in proc_pid_stat(5).
    fn of(pid: u32) -> Option<Self> {
        let bytes = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        // The second field is the program's name in brackets, and can hold anything.
        let fields: Vec<&str> = text.rsplit_once(") ")?.1.split(' ').collect();
        let field = |number: usize| fields.get(number - 3).copied();
        Some(Self {
            zombie: field(3)? == "Z",
            parent: field(4)?.parse().ok()?,
            started: field(22)?.parse().ok()?,
            resident_pages: field(24)?.parse().ok()?,
        })
    }
}

impl Process {
    /// For a child that has not been reaped.
    pub(super) fn of_child(pid: u32) -> Self {
        Self { pid, started: Stat::of(pid).map_or(0, |stat| stat.started) }
    }

    fn stat(&self) -> Option<Stat> {
        Stat::of(self.pid).filter(|stat| stat.started == self.started && !stat.zombie)
    }

    pub(super) fn is_alive(&self) -> bool {
        self.stat().is_some()
    }

    pub(super) fn resident_bytes(&self) -> Option<u64> {
        Some(self.stat()?.resident_pages * rustix::param::page_size() as u64)
    }

    /// Signals the process group that this process leads.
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

/// The children of this process, those that it has adopted included.
pub(super) fn children() -> Vec<Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let own =
        pids.filter(|&pid| Stat::of(pid).is_some_and(|stat| stat.parent == std::process::id()));
    own.filter_map(|pid| Pid::from_raw(pid as i32)).collect()
}
