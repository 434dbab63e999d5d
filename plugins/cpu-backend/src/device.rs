//! What the processor is, and how much of the machine this process may use.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use hotbay_plugin_api::{Capabilities, DeviceFacts, DeviceKind, Devices, Language, Result};

use crate::Cpu;

/// The widest vector instructions that this processor has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Simd {
    /// What every processor of the architecture has.
    Baseline,
    Avx2,
    Avx512,
}

impl Simd {
    fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        match pulp::Arch::new() {
            pulp::Arch::V4(_) => return Self::Avx512,
            pulp::Arch::V3(_) => return Self::Avx2,
            _ => {}
        }
        Self::Baseline
    }

    /// Its name, after those of the levels that it includes.
    fn names(self) -> &'static [&'static str] {
        match self {
            Self::Avx512 => &["sse2", "avx2", "avx512"],
            Self::Avx2 => &["sse2", "avx2"],
            Self::Baseline if cfg!(target_arch = "x86_64") => &["sse2"],
            Self::Baseline if cfg!(target_arch = "aarch64") => &["neon"],
            Self::Baseline => &[],
        }
    }
}

pub(crate) struct Machine {
    model: String,
    pub(crate) simd: Simd,
    /// Bytes that the process may use, or 0 if that is unknown.
    pub(crate) memory: u64,
}

impl Machine {
    pub(crate) fn detect() -> Self {
        let model = field("/proc/cpuinfo", "model name");
        let limits = memory_groups().into_iter().map(|group| group.limit);
        Self {
            model: model.unwrap_or_else(|| format!("{} processor", std::env::consts::ARCH)),
            simd: Simd::detect(),
            memory: limits.chain(meminfo("MemTotal")).min().unwrap_or(0),
        }
    }
}

/// The standard library's count follows the affinity mask and the cgroup's quota.
pub(crate) fn usable_threads() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

impl Devices for Cpu {
    fn devices(&self) -> Result<Vec<DeviceFacts>> {
        let simd = self.machine.simd.names();
        let mut can = Capabilities::cpu_fallback();
        can.max_memory = self.pool.limit();
        can.features.extend(simd.iter().map(|&name| name.to_owned()));
        if let Ok(compiler) = &self.compiler {
            can.jit = true;
            can.cpu_debugging = self.config.debug_kernels;
            can.languages.insert(Language::PORTABLE);
            can.features.extend(compiler.has_vector_math().then(|| "libmvec".to_owned()));
        }
        let mut facts = DeviceFacts::new(0, "host", &self.machine.model, DeviceKind::Cpu);
        facts.total_memory = self.pool.limit();
        facts.capabilities = can;
        facts.details.insert("threads".to_owned(), self.workers.count().into());
        facts.details.insert("simd".to_owned(), simd.last().copied().into());
        Ok(vec![facts])
    }

    fn free_memory(&self, _: u32) -> Result<u64> {
        let (used, pooled) = self.pool.usage();
        let in_groups =
            memory_groups().into_iter().map(|group| group.limit.saturating_sub(group.used));
        let system = in_groups.chain(meminfo("MemAvailable")).min();
        let allowed = self.pool.limit().saturating_sub(used);
        Ok(system.map_or(allowed, |system| allowed.min(system.saturating_add(pooled))))
    }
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
