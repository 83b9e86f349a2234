//! The settings and limits that decide how fast and how far pagepass can go.

use rustix::process::{Resource, getrlimit};

use super::finding::{Finding, Status, sysctl_command};
use super::link::Buffers;
use crate::base::machine::{self, Cgroup, sysctl, sysctl_number};
use crate::base::units::Size;

/// Enough for `serve` to keep 10,000 files open in its quarter, beside as many connections.
const DESCRIPTORS: u64 = 65_536;
/// Linux's default since 5.4.
const BACKLOG: u64 = 4096;
const WATCHES: u64 = 65_536;
/// More than this takes a disk many seconds to write, and a sync meanwhile waits.
const DIRTY: u64 = 8 << 30;

pub fn read() -> Vec<Finding> {
    let mut findings = Vec::from(Buffers::ALL.map(buffers));
    findings.extend([
        congestion(),
        at_least(
            "listen-backlog",
            "net.core.somaxconn",
            BACKLOG,
            "a burst of clients is turned away",
        ),
        dirty_pages(),
        descriptors(),
        at_least(
            "inotify-watches",
            "fs.inotify.max_user_watches",
            WATCHES,
            "serve caches at most a quarter as many files",
        ),
        pipe_allowance(),
    ]);
    findings.extend(container());
    findings
}

fn hidden(name: &str, setting: &str) -> Finding {
    Finding::new(name, Status::Unknown, format_args!("{setting} cannot be read here"))
}

fn at_least(name: &str, setting: &str, wanted: u64, loss: &str) -> Finding {
    let Some(value) = sysctl_number(setting) else { return hidden(name, setting) };
    Finding::new(name, Status::Ok, value).warn_if(
        value < wanted,
        loss,
        sysctl_command(setting, wanted),
    )
}

fn buffers(buffers: Buffers) -> Finding {
    /// The kernel's default for sending.
    const USUAL: u64 = 4 << 20;
    let Some([.., most]) = buffers.sizes() else { return hidden(buffers.name, buffers.setting) };
    let mut detail = format!("grows to {}", Size(most));
    if let Some(fixed) = sysctl_number(buffers.fixed_setting) {
        detail += &format!(", or {} if a program sets it", Size(fixed));
    }
    let finding = Finding::new(buffers.name, Status::Ok, detail);
    finding.warn_if(most < USUAL, "that is below the usual", buffers.raise_to(USUAL))
}

fn congestion() -> Finding {
    let (name, setting) = ("congestion-control", "net.ipv4.tcp_congestion_control");
    let Some(current) = sysctl(setting) else { return hidden(name, setting) };
    let others = sysctl("net.ipv4.tcp_available_congestion_control").unwrap_or_default();
    let paces_by_timers =
        current == "bbr" && sysctl("net.core.default_qdisc").is_some_and(|queue| queue != "fq");
    Finding::new(name, Status::Ok, format_args!("{current}, of {others}")).warn_if(
        paces_by_timers,
        "without the fq queue it paces by a timer for each socket",
        sysctl_command("net.core.default_qdisc", "fq"),
    )
}

fn dirty_pages() -> Finding {
    let threshold = |name| {
        let pages = machine::field("/proc/vmstat", name)?;
        Some(pages * rustix::param::page_size() as u64)
    };
    let (Some(start), Some(most)) =
        (threshold("nr_dirty_background_threshold "), threshold("nr_dirty_threshold "))
    else {
        return hidden("dirty-pages", "/proc/vmstat");
    };
    let detail = format!("writing starts at {}, and writers wait at {}", Size(start), Size(most));
    let fix = format!(
        "{} vm.dirty_bytes={}",
        sysctl_command("vm.dirty_background_bytes", 256 << 20),
        2_u64 << 30
    );
    Finding::new("dirty-pages", Status::Ok, detail).warn_if(
        most > DIRTY,
        "a large copy can stall every sync",
        fix,
    )
}

fn descriptors() -> Finding {
    let limit = getrlimit(Resource::Nofile);
    let [soft, hard] = [limit.current, limit.maximum].map(|limit| limit.unwrap_or(u64::MAX));
    let detail = format!("{soft}, which pagepass raises to the hard limit of {hard}");
    Finding::new("descriptors", Status::Ok, detail).warn_if(
        hard < DESCRIPTORS,
        "each connection, cached file and followed file takes one",
        "sudo prlimit --pid $$ --nofile=:524288",
    )
}

fn pipe_allowance() -> Finding {
    /// Linux's default, of which one pagepass takes at most half.
    const PAGES: u64 = 16_384;
    let (name, setting) = ("pipe-allowance", "fs.pipe-user-pages-soft");
    match sysctl_number(setting) {
        None => hidden(name, setting),
        Some(0) => Finding::new(name, Status::Ok, "none"),
        Some(pages) => {
            let size = Size(pages * rustix::param::page_size() as u64);
            let finding = Finding::new(name, Status::Ok, format_args!("{size} for each user"));
            finding.warn_if(
                pages < PAGES,
                "past it, bytes are copied",
                sysctl_command(setting, PAGES),
            )
        }
    }
}

fn container() -> [Finding; 4] {
    let (Cgroup { cores, memory, tasks }, workers) = (Cgroup::own(), machine::cores());
    let none = || "no limit".to_owned();
    let cpu = cores
        .map_or_else(none, |cores| format!("{cores} core{}", if cores == 1.0 { "" } else { "s" }));
    let is_filtered = machine::field("/proc/self/status", "Seccomp:").is_some_and(|mode| mode > 0);
    let memory =
        memory.map_or_else(none, |most| format!("{}, the page cache included", Size(most)));
    [
        ("cgroup-cpu", format!("{cpu}; workers: {workers}")),
        ("cgroup-memory", memory),
        ("cgroup-tasks", tasks.map_or_else(none, |tasks| tasks.to_string())),
        ("seccomp", if is_filtered { "a filter is in force" } else { "no filter" }.to_owned()),
    ]
    .map(|(name, detail)| Finding::new(name, Status::Ok, detail))
}
