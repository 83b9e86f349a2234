//! What the kernel says of itself, and of the limits that it puts on this process.

use std::fs;
use std::path::{Path, PathBuf};

/// Such as `6.1.0-18-amd64`.
pub fn kernel() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

/// The cores that the affinity mask and the cgroup's CPU limit allow.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, std::num::NonZeroUsize::get)
}

/// Whether this process could make a file at `path`, in a folder that exists.
pub fn may_create(path: &Path) -> rustix::io::Result<()> {
    use rustix::fs::Access;
    rustix::fs::access(path.with_file_name("."), Access::WRITE_OK | Access::EXEC_OK)
}

/// Without `openat2`, `serve` caches nothing and opens every file on another thread.
pub fn try_openat2() -> rustix::io::Result<()> {
    use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    openat2(CWD, c"/", flags, Mode::empty(), ResolveFlags::empty()).map(drop)
}

pub const OPENAT2_REMEDY: &str = "it needs Linux 5.6 and a seccomp filter that allows it; \
    under systemd, use User= in place of DynamicUser=, and no RestrictSUIDSGID=";

/// A small file of `/proc` or `/sys`, with single spaces between its words.
pub fn text(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.split_whitespace().collect::<Vec<_>>().join(" "))
}

/// A setting such as `net.core.somaxconn`. A network namespace hides some.
pub fn sysctl(name: &str) -> Option<String> {
    text(format!("/proc/sys/{}", name.replace('.', "/")))
}

pub fn sysctl_number(name: &str) -> Option<u64> {
    sysctl(name)?.parse().ok()
}

/// The first number on the line of a file that starts with `name`.
pub fn field(path: &str, name: &str) -> Option<u64> {
    let text = fs::read_to_string(path).ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix(name))?;
    line.split_whitespace().next()?.parse().ok()
}

/// The memory that could be had without swapping, within the cgroup's limit.
pub fn available_memory() -> Option<u64> {
    let machine = field("/proc/meminfo", "MemAvailable:").map(|kibibytes| kibibytes << 10);
    machine.into_iter().chain(Cgroup::own().memory).min()
}

/// The tightest limits of a process's control group and those above it, in either version.
#[derive(Debug, PartialEq)]
pub struct Cgroup {
    pub cores: Option<f64>,
    pub memory: Option<u64>,
    pub tasks: Option<u64>,
}

impl Cgroup {
    pub fn own() -> Self {
        let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        Self::read(Path::new("/sys/fs/cgroup"), &membership)
    }

    fn read(root: &Path, membership: &str) -> Self {
        // In a container the hierarchy is mounted from the group down, so its root counts too.
        let mut groups = Vec::new();
        for line in membership.lines() {
            let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
                continue;
            };
            let within = Path::new(path.trim_start_matches('/')).ancestors();
            groups.extend(within.map(|group| root.join(controllers).join(group)));
        }
        let number = |group: &PathBuf, name: &str| text(group.join(name))?.parse::<u64>().ok();
        let least = |names: &[&'static str]| {
            let all = groups.iter().flat_map(|group| names.iter().filter_map(|n| number(group, n)));
            // Version 1 writes "none" as a number near 2 to the 63rd.
            all.filter(|&limit| limit < 1 << 62).min()
        };
        let cores = groups.iter().filter_map(|group| {
            let (quota, period) = match text(group.join("cpu.max")) {
                Some(both) => {
                    both.split_once(' ').map(|(q, p)| (q.parse().ok(), p.parse().ok()))?
                }
                None => (number(group, "cpu.cfs_quota_us"), number(group, "cpu.cfs_period_us")),
            };
            Some(quota? as f64 / period? as f64)
        });
        Self {
            cores: cores.min_by(f64::total_cmp),
            memory: least(&["memory.max", "memory.limit_in_bytes"]),
            tasks: least(&["pids.max"]),
        }
    }
}

/// Seconds since 1970, by a clock that costs a memory read.
pub fn unix_time() -> u64 {
    rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse)
        .tv_sec
        .try_into()
        .unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limits(membership: &str, files: &[(&str, &str)]) -> Cgroup {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        Cgroup::read(root.path(), membership)
    }

    #[test]
    fn the_tightest_limit_on_the_way_up_counts() {
        let files = [
            ("a/b/cpu.max", "max 100000\n"),
            ("a/cpu.max", "150000 100000\n"),
            ("a/b/memory.max", "4096\n"),
            ("a/memory.max", "8192\n"),
            ("a/b/pids.max", "max\n"),
        ];
        let expected = Cgroup { cores: Some(1.5), memory: Some(4096), tasks: None };
        assert_eq!(limits("0::/a/b\n", &files), expected);
    }

    #[test]
    fn version_1_is_read_as_a_container_mounts_it() {
        let files = [
            ("cpu,cpuacct/cpu.cfs_quota_us", "50000"),
            ("cpu,cpuacct/cpu.cfs_period_us", "100000"),
            ("memory/memory.limit_in_bytes", "9223372036854771712"),
            ("pids/pids.max", "64"),
        ];
        let membership = "3:cpu,cpuacct:/docker/x\n2:memory:/docker/x\n1:pids:/docker/x\n";
        assert_eq!(
            limits(membership, &files),
            Cgroup { cores: Some(0.5), memory: None, tasks: Some(64) }
        );
    }
}
