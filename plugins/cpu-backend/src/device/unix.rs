//! The processor's name and the memory limits, from `/proc` and the process's cgroups.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

pub(super) fn model() -> Option<String> {
    field("/proc/cpuinfo", "model name")
}

pub(super) fn total_memory() -> Option<u64> {
    memory_groups().into_iter().map(|group| group.limit).chain(meminfo("MemTotal")).min()
}

pub(super) fn available_memory() -> Option<u64> {
    let in_groups = memory_groups().into_iter().map(|group| group.limit.saturating_sub(group.used));
    in_groups.chain(meminfo("MemAvailable")).min()
}

/// The value of the first `name: value` or `name value` line of a file.
fn field(path: impl AsRef<Path>, name: &str) -> Option<String> {
    BufReader::new(fs::File::open(path).ok()?).lines().map_while(Result::ok).find_map(|line| {
        let rest = line.strip_prefix(name)?;
        let value = rest.trim_start_matches([' ', '\t', ':']);
        (value.len() < rest.len()).then(|| value.to_owned())
    })
}

fn meminfo(name: &str) -> Option<u64> {
    let kibibytes: u64 = field("/proc/meminfo", name)?.strip_suffix(" kB")?.parse().ok()?;
    Some(kibibytes * 1024)
}

#[derive(Debug, PartialEq)]
struct MemoryGroup {
    limit: u64,
    /// Not counting file pages that the kernel would drop first.
    used: u64,
}

fn memory_groups() -> Vec<MemoryGroup> {
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    limited_groups(Path::new("/sys/fs/cgroup"), &membership)
}

/// The process's cgroup and all above it that limit memory, in either version of cgroups.
fn limited_groups(root: &Path, membership: &str) -> Vec<MemoryGroup> {
    let number = |path: PathBuf| fs::read_to_string(path).ok()?.trim().parse::<u64>().ok();
    let mut groups = Vec::new();
    for line in membership.lines() {
        let (mount, limit, usage, droppable, path) = match *line.splitn(3, ':').collect::<Vec<_>>()
        {
            [_, "", path] => ("", "memory.max", "memory.current", "inactive_file", path),
            [_, controllers, path] if controllers.split(',').any(|name| name == "memory") => (
                "memory",
                "memory.limit_in_bytes",
                "memory.usage_in_bytes",
                "total_inactive_file",
                path,
            ),
            _ => continue,
        };
        // In a container the named path may not exist: the mount's root is then the group.
        for group in Path::new(path.trim_start_matches('/')).ancestors() {
            let dir = root.join(mount).join(group);
            let Some(limit) = number(dir.join(limit)) else { continue };
            let droppable = field(dir.join("memory.stat"), droppable).and_then(|n| n.parse().ok());
            let used = number(dir.join(usage)).unwrap_or(0).saturating_sub(droppable.unwrap_or(0));
            groups.push(MemoryGroup { limit, used });
        }
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;

    fn groups(membership: &str, files: &[(&str, &str)]) -> Vec<MemoryGroup> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        limited_groups(root.path(), membership)
    }

    #[test]
    fn a_parent_groups_limit_counts() {
        let files = [
            ("pod/app/memory.max", "max\n"),
            ("pod/memory.max", "1000\n"),
            ("pod/memory.current", "700\n"),
            ("pod/memory.stat", "anon 400\ninactive_file 300\n"),
        ];
        assert_eq!(groups("0::/pod/app\n", &files), [MemoryGroup { limit: 1000, used: 400 }]);
    }

    #[test]
    fn a_container_sees_its_version_1_group_at_the_root() {
        let files = [("memory/memory.limit_in_bytes", "2048\n")];
        let found = groups("5:cpu:/docker/1\n4:memory:/docker/1\n", &files);
        assert_eq!(found, [MemoryGroup { limit: 2048, used: 0 }]);
    }
}
