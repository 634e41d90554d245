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
    match fs::read(format!("/proc/{pid}/{file}")) {
        Ok(summary) => bytes_in(&String::from_utf8_lossy(&summary), kinds),
        Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => resident(stat),
        Err(_) => 0,
    }
}

fn bytes_in(summary: &str, kinds: [&str; 2]) -> u64 {
    let values =
        summary.lines().filter_map(|line| kinds.iter().find_map(|it| line.strip_prefix(it)));
    let values = values.filter_map(|value| value.trim().strip_suffix(" kB")?.parse().ok());
    values.fold(0, u64::saturating_add).saturating_mul(1024)
}

#[cfg(test)]
mod properties {
    use sateen_property::check;

    use super::*;

    #[test]
    fn only_the_wanted_kinds_of_memory_are_added_up() {
        check(2000, |case| {
            let ([own, file, shared], kinds) =
                ([(); 3].map(|()| case.u64(..1 << 40)), ["RssAnon:", "RssShmem:"]);
            let status =
                format!("RssAnon:\t{own:8} kB\nRssFile:\t{file:8} kB\nRssShmem:\t{shared:8} kB\n");
            assert_eq!(bytes_in(&status, kinds), (own + shared) * 1024);
            bytes_in(&case.damage_text(&status), kinds);
        });
    }
}
