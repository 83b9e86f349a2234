//! The offloads of the network interfaces that are up.

use serde::Serialize;

use super::finding::{Finding, Status, quoted};
use crate::base::failure::reason;
use crate::sys::ethtool::{Feature, features};

/// A host of containers has an interface for each.
const MOST_CARDS: usize = 16;

/// The name in the report, how the kernel's names start, ethtool's name, and what is lost without.
const OFFLOADS: [(&str, &str, &str, &str); 4] = [
    ("scatter-gather", "tx-scatter-gather", "sg", "the kernel copies what sendfile gives it"),
    ("checksum", "tx-checksum-ip", "tx", "the CPU reads every byte that is sent"),
    ("segmentation", "tx-tcp-segmentation", "tso", "the CPU cuts the packets"),
    ("tls", "tls-hw-tx-offload", "tls-hw-tx-offload", "--ktls encrypts on the CPU"),
];

#[derive(Serialize)]
pub struct Card {
    pub name: String,
    pub offloads: Vec<Finding>,
}

/// Real cards first.
pub fn survey() -> Vec<Card> {
    // Unlike /sys, this always shows the process's own network namespace.
    let table = std::fs::read_to_string("/proc/self/net/dev").unwrap_or_default();
    let names = table.lines().filter_map(|line| Some(line.rsplit_once(':')?.0.trim()));
    let about =
        |name: &str, what: &str| std::path::Path::new("/sys/class/net").join(name).join(what);
    let is_down =
        |name| crate::base::machine::text(about(name, "operstate")).is_some_and(|s| s == "down");
    let mut names: Vec<_> = names.filter(|&name| !is_down(name)).collect();
    names.sort_by_key(|name| (!about(name, "device").exists(), *name == "lo"));
    names.into_iter().take(MOST_CARDS).map(examine).collect()
}

fn examine(name: &str) -> Card {
    let features = features(name);
    let judge = |(offload, prefix, switch, loss): (&str, &str, &str, &str)| {
        let is_meant = |feature: &&Feature| {
            feature.name.starts_with(prefix) && !feature.name.ends_with("fraglist")
        };
        let found: Vec<_> = match &features {
            Ok(features) => features.iter().filter(is_meant).collect(),
            Err(error) => return Finding::new(offload, Status::Unknown, reason(error)),
        };
        if found.iter().any(|feature| feature.is_on) {
            Finding::new(offload, Status::Ok, "on")
        } else if found.iter().any(|feature| feature.can_change) {
            let fix = format!("sudo ethtool -K {} {switch} on", quoted(name));
            Finding::new(offload, Status::Ok, "off").warn_if(true, loss, fix)
        } else {
            Finding::new(offload, Status::Missing, format_args!("the card has none, so {loss}"))
        }
    };
    Card { name: name.to_owned(), offloads: OFFLOADS.map(judge).into() }
}
