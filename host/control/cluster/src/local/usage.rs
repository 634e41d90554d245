//! What a container's processes use, taken together.

use std::collections::BTreeMap;
use std::fs;

use procfs::process::{Stat, Status};
use procfs::{FromRead, ProcError, page_size, ticks_per_second};

use super::process::{self, Process};
use crate::Usage;

/// A snapshot of the machine's processes, by parent id.
pub(super) struct ProcessTree(BTreeMap<i32, Vec<Stat>>);

impl ProcessTree {
    pub(super) fn take() -> Self {
        let mut children: BTreeMap<i32, Vec<_>> = BTreeMap::new();
        process::all().for_each(|(_, stat)| children.entry(stat.ppid).or_default().push(stat));
        Self(children)
    }

    /// All descendants of the shim that is `first`'s parent. It adopts orphans, so none can escape.
    fn container(&self, first: Process) -> Vec<&Stat> {
        let children = |parent: i32| self.0.get(&parent).into_iter().flatten();
        // Process 1 is the parent only if the shim is gone.
        let shim = first.stat().map(|stat| stat.ppid).filter(|&parent| parent > 1);
        let mut found: Vec<_> = shim.into_iter().flat_map(children).collect();
        let mut visited = 0;
        while let Some(next) = found.get(visited) {
            found.extend(children(next.pid).filter(|child| Some(child.pid) != shim));
            visited += 1;
        }
        found
    }

    pub(super) fn usage(&self, first: Process) -> Option<Usage> {
        let processes = self.container(first);
        let memory_bytes = (!processes.is_empty()).then(|| memory(&processes))?;
        let ticks =
            processes.iter().map(|it| it.utime + it.stime + (it.cutime + it.cstime) as u64).sum();
        Some(Usage { memory_bytes, cpu_seconds: seconds(ticks) })
    }

    pub(super) fn alone(&self, process: Process) -> Option<Usage> {
        let process = process.stat()?;
        Some(Usage {
            memory_bytes: memory(&[&process]),
            cpu_seconds: seconds(process.utime + process.stime),
        })
    }

    pub(super) fn exceeds(&self, first: Process, limit: u64) -> bool {
        let processes = self.container(first);
        // The sum of resident sizes is an overestimate, but far cheaper to get.
        processes.iter().map(|stat| resident(stat)).sum::<u64>() > limit
            && memory(&processes) > limit
    }
}

fn resident(stat: &Stat) -> u64 {
    stat.rss * page_size()
}

fn seconds(ticks: u64) -> f64 {
    ticks as f64 / ticks_per_second() as f64
}

/// The memory that `processes` use. File-backed pages do not count, since the kernel can reclaim
/// them. Pages that forked workers share count once, which takes a walk through their page tables.
fn memory(processes: &[&Stat]) -> u64 {
    let measure = |stat: &Stat| {
        let process = procfs::process::Process::new(stat.pid)?;
        if processes.len() == 1 {
            // The file has the process's name, which need not be UTF-8.
            let text = fs::read(format!("/proc/{}/status", stat.pid))?;
            let status = Status::from_read(String::from_utf8_lossy(&text).as_bytes())?;
            return Ok([status.rssanon, status.rssshmem].iter().flatten().sum::<u64>() * 1024);
        }
        let sums = process.smaps_rollup()?.memory_map_rollup;
        let sums = sums
            .iter()
            .flat_map(|it| ["Pss_Anon", "Pss_Shmem"].map(|kind| it.extension.map.get(kind)));
        Ok(sums.flatten().sum())
    };
    let or_estimate = |stat: &&Stat| match measure(stat) {
        Ok(bytes) => bytes,
        // The process is another user's.
        Err(ProcError::PermissionDenied(_)) => resident(stat),
        Err(_) => 0,
    };
    processes.iter().map(or_estimate).sum()
}
