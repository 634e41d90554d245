//! Processes that a test started, directly or through a job.

use std::fs;
use std::path::Path;

pub(crate) use rustix::process::Signal;
use rustix::process::{Pid, kill_process};

use super::until;

pub(crate) fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

fn state(pid: u32) -> Option<char> {
    fs::read_to_string(format!("/proc/{pid}/stat")).ok()?.rsplit_once(") ")?.1.chars().next()
}

pub(crate) fn parent(pid: u32) -> u32 {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    stat.rsplit_once(") ").unwrap().1.split(' ').nth(1).unwrap().parse().unwrap()
}

pub(crate) fn is_alive(pid: u32) -> bool {
    state(pid).is_some_and(|state| state != 'Z')
}

pub(crate) fn pause(pid: u32) {
    signal(pid, Signal::STOP);
    until("a process to pause", || state(pid) == Some('T'));
}

/// Dropping it wakes the process, so that a failed test can still stop its job.
pub(crate) struct Paused(u32);

impl Paused {
    pub(crate) fn new(pid: u32) -> Self {
        pause(pid);
        Self(pid)
    }
}

impl Drop for Paused {
    fn drop(&mut self) {
        if state(self.0) == Some('T') {
            signal(self.0, Signal::CONT);
        }
    }
}

/// Every process that has inherited `home` as its `SATEEN_HOME`.
pub(crate) fn under(home: &Path) -> Vec<u32> {
    let mark = format!("SATEEN_HOME={}", home.display());
    let is_marked = |pid: &u32| {
        let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        environment.split(|&byte| byte == 0).any(|entry| entry == mark.as_bytes())
    };
    let entries = fs::read_dir("/proc").unwrap().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(is_marked).collect()
}

/// Kills those of them whose command line begins so.
pub(crate) fn kill_all(home: &Path, command: &str) {
    for pid in under(home) {
        if fs::read(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|it| it.starts_with(command.as_bytes()))
        {
            // It may have ended since.
            let _ = kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL);
        }
    }
}

/// The command lines and environments of those processes, except for the master's shim, which has
/// the user's own.
pub(crate) fn descriptions(home: &Path) -> String {
    let read = |pid: u32, file: &str| fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let describe = |pid: u32| match read(pid, "cmdline") {
        line if line.ends_with(b"/master/0\0") => line,
        line => [line, read(pid, "environ")].concat(),
    };
    String::from_utf8_lossy(&Vec::from_iter(under(home).into_iter().flat_map(describe))).into()
}
