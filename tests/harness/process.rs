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

pub(crate) fn is_alive(pid: u32) -> bool {
    state(pid).is_some_and(|state| state != 'Z')
}

pub(crate) fn pause(pid: u32) {
    signal(pid, Signal::STOP);
    until("a process to pause", || state(pid) == Some('T'));
}

/// Every process that has inherited `home` as its `SATEEN_HOME`.
pub(super) fn under(home: &Path) -> Vec<u32> {
    let mark = format!("SATEEN_HOME={}", home.display());
    let is_marked = |pid: &u32| {
        let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        environment.split(|&byte| byte == 0).any(|entry| entry == mark.as_bytes())
    };
    let entries = fs::read_dir("/proc").unwrap().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).filter(is_marked).collect()
}
