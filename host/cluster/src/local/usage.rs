//! What a container's processes use, taken together.

use std::collections::BTreeMap;
use std::fs;

use rustix::param::{clock_ticks_per_second, page_size};

use super::process::{self, Process, Stat};
use crate::Usage;

/// The machine's processes at one moment, by their parents.
pub(super) struct Census(BTreeMap<u32, Vec<(u32, Stat)>>);

impl Census {
    pub(super) fn take() -> Self {
        let mut children: BTreeMap<u32, Vec<_>> = BTreeMap::new();
        process::all()
            .for_each(|(pid, stat)| children.entry(stat.parent).or_default().push((pid, stat)));
        Self(children)
    }

    /// All descendants of the shim above `first`. It adopts orphans, so none can leave.
    fn container(&self, first: Process) -> Vec<&(u32, Stat)> {
        let children = |parent: u32| self.0.get(&parent).into_iter().flatten();
        // Process 1 is the parent only if the shim is gone.
        let shim = first.stat().map(|stat| stat.parent).filter(|&parent| parent > 1);
        let mut found: Vec<_> = shim.into_iter().flat_map(children).collect();
        let mut visited = 0;
        while let Some((pid, _)) = found.get(visited) {
            found.extend(children(*pid).filter(|(child, _)| Some(*child) != shim));
            visited += 1;
        }
        found
    }

    pub(super) fn usage(&self, first: Process) -> Option<Usage> {
        let processes = self.container(first);
        let memory_bytes = (!processes.is_empty()).then(|| memory(&processes))?;
        let ticks = processes.iter().map(|(_, stat)| stat.ticks + stat.reaped_ticks).sum();
        Some(Usage { memory_bytes, cpu_seconds: seconds(ticks) })
    }

    pub(super) fn alone(&self, process: Process) -> Option<Usage> {
        let process = (process.pid, process.stat()?);
        Some(Usage { memory_bytes: memory(&[&process]), cpu_seconds: seconds(process.1.ticks) })
    }

    pub(super) fn exceeds(&self, first: Process, limit: u64) -> bool {
        let processes = self.container(first);
        // The first sum is too high, but far cheaper to get.
        processes.iter().map(|(_, stat)| resident(stat)).sum::<u64>() > limit
            && memory(&processes) > limit
    }
}

fn resident(stat: &Stat) -> u64 {
    stat.resident_pages * page_size() as u64
}

fn seconds(ticks: u64) -> f64 {
    ticks as f64 / clock_ticks_per_second() as f64
}

/// Pages of files do not count, since the kernel can take them back. Pages that forked workers share
/// count once, which takes a walk through their page tables.
fn memory(processes: &[&(u32, Stat)]) -> u64 {
    match processes {
        [only] => sum_of(only, "status", ["RssAnon:", "RssShmem:"]),
        _ => {
            processes.iter().map(|it| sum_of(it, "smaps_rollup", ["Pss_Anon:", "Pss_Shmem:"])).sum()
        }
    }
}

/// The bytes in some lines of a process's `file`.
fn sum_of((pid, stat): &(u32, Stat), file: &str, kinds: [&str; 2]) -> u64 {
    let summary = match fs::read(format!("/proc/{pid}/{file}")) {
        Ok(summary) => String::from_utf8_lossy(&summary).into_owned(),
        Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
            return resident(stat);
        }
        Err(_) => return 0,
    };
    let values =
        summary.lines().filter_map(|line| kinds.iter().find_map(|it| line.strip_prefix(it)));
    values.filter_map(|value| value.trim().strip_suffix(" kB")?.parse::<u64>().ok()).sum::<u64>()
        << 10
}
