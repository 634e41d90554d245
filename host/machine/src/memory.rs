//! The memory of the machine that this process runs on, and how much of it the process may have.

use std::fs;
use std::path::Path;

use procfs::process::{MountInfo, MountInfos, StatM};
use procfs::{FromRead, ProcessCGroup, ProcessCGroups};

/// The kernel's boot id, which is the same for all its processes, in whichever container they are.
pub fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

/// The machine's RAM, in bytes.
pub fn physical_memory() -> u64 {
    let machine = rustix::system::sysinfo();
    (machine.totalram as u64).saturating_mul(machine.mem_unit.into())
}

/// The bytes that this process's cgroup may use, or the machine's if those are fewer.
pub fn available_memory() -> u64 {
    let groups = ProcessCGroups::from_file("/proc/self/cgroup").map_or(Vec::new(), |it| it.0);
    let mounts = MountInfos::from_file("/proc/self/mountinfo").map_or(Vec::new(), |it| it.0);
    cgroup_limit(&groups, &mounts).unwrap_or(u64::MAX).min(physical_memory())
}

/// This process's resident bytes, without file-backed pages, which the kernel can reclaim.
pub fn resident_memory() -> Option<u64> {
    let pages = StatM::from_file("/proc/self/statm").ok()?;
    Some(pages.resident.saturating_sub(pages.shared) * procfs::page_size())
}

/// The lowest memory limit of a process's cgroups and their ancestors, in cgroup v1 or v2.
fn cgroup_limit(groups: &[ProcessCGroup], mounts: &[MountInfo]) -> Option<u64> {
    let limit = |mount: &MountInfo| {
        let group = groups.iter().find(|group| match mount.fs_type.as_str() {
            "cgroup2" => group.hierarchy == 0,
            "cgroup" => {
                mount.super_options.contains_key("memory")
                    && group.controllers.iter().any(|it| it == "memory")
            }
            _ => false,
        })?;
        // A container's mount often begins at its own cgroup.
        let inside = Path::new(&group.pathname).strip_prefix(&mount.root).ok()?;
        inside.ancestors().filter_map(|path| own_limit(&mount.mount_point.join(path))).min()
    };
    mounts.iter().filter_map(limit).min()
}

/// One cgroup's limit. v2 has a number or `max`; v1 also covers ancestors hidden from a container.
fn own_limit(group: &Path) -> Option<u64> {
    let read = |name| fs::read_to_string(group.join(name)).unwrap_or_default();
    let files = ["memory.max", "memory.limit_in_bytes"].map(read);
    let statistics = read("memory.stat");
    let inherited =
        statistics.lines().filter_map(|it| it.strip_prefix("hierarchical_memory_limit"));
    files.iter().map(String::as_str).chain(inherited).filter_map(|it| it.trim().parse().ok()).min()
}

/// Gives the allocator's free pages back to the kernel, which glibc does only at a heap's end.
///
/// Without it, a server that hands over three quarters of 60 MiB in small blocks keeps all 60, and
/// a busy master's resident memory creeps up for hours while its heap stays the same.
#[allow(unsafe_code)]
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes the allocator's own locks, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `mount` is the hierarchy's root as it is mounted, and its type with its options.
    fn limit(cgroup: &str, (root, kind): (&str, &str), files: &[(&str, &str)]) -> Option<u64> {
        let folder = tempfile::tempdir().unwrap();
        for (name, content) in files {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        let line = format!("30 20 0:26 {root} {} rw - {kind}", folder.path().display());
        let groups = ProcessCGroups::from_read(cgroup.as_bytes()).unwrap();
        cgroup_limit(&groups.0, &[MountInfo::from_line(&line).unwrap()])
    }

    #[test]
    fn the_least_limit_of_a_cgroup_and_its_ancestors_holds() {
        let (first, second) = ("cgroup cgroup rw,memory", "cgroup2 cgroup2 rw");
        let files = [("a/memory.max", "700\n"), ("a/b/memory.max", "max\n"), ("c/memory.max", "5")];
        assert_eq!(limit("0::/a/b", ("/", second), &files), Some(700));
        assert_eq!(limit("0::/", ("/", second), &files), None);
        assert_eq!(limit("0::/", ("/", second), &[("memory.max", "300\n")]), Some(300));

        let files = [("a/memory.limit_in_bytes", "900\n"), ("a/b/memory.limit_in_bytes", "800\n")];
        assert_eq!(limit("3:cpu:/\n4:memory:/a/b\n0::/", ("/", first), &files), Some(800));
        let files = [("memory.stat", "rss 1\nhierarchical_memory_limit 600\n")];
        assert_eq!(limit("4:memory:/pods/own", ("/pods/own", first), &files), Some(600));
    }
}
