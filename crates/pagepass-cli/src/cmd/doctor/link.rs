//! The socket buffers that a link needs.
//!
//! A stream fills a link only if a round trip's worth of bytes can be in flight. The kernel counts
//! its own overhead against a buffer, up to half, so the buffer must be twice that.

use std::str::FromStr;
use std::time::Duration;

use serde::Serialize;

use super::finding::{Finding, Status, sysctl_command};
use crate::base::machine::sysctl;
use crate::base::units::{Size, Time};

/// The largest value of the settings. It also covers TCP's largest window, 1 GiB.
const LARGEST: u64 = i32::MAX as u64;

/// In bytes a second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bandwidth(u64);

impl FromStr for Bandwidth {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (typed, lower) = (text.trim(), text.trim().to_ascii_lowercase());
        // Only the case of the B tells Gb/s from GB/s.
        let in_bits =
            ["bit/s", "bits/s", "bits", "bit"].iter().find_map(|unit| lower.strip_suffix(unit));
        let in_bits =
            in_bits.or(["bps", "b/s", "b"].iter().find_map(|unit| typed.strip_suffix(unit)));
        let bytes = match in_bits {
            Some(bits) => format!("{bits}B").parse().map(|Size(bits)| bits / 8),
            None => typed.strip_suffix("ps").unwrap_or(typed).parse().map(|Size(bytes)| bytes),
        };
        let wrong = || format!("{text:?} is not a link's speed (write it like 10Gbit or 125MB/s)");
        bytes.ok().filter(|&bytes| bytes > 0).map(Self).ok_or_else(wrong)
    }
}

/// Elsewhere a bare number is seconds, but nobody means that here.
pub fn parse_rtt(text: &str) -> Result<Time, String> {
    match text.parse()? {
        Time(Duration::ZERO) => Err("a round trip takes some time (write it like 80ms)".into()),
        _ if text.trim().parse::<f64>().is_ok() => {
            Err(format!("give the unit, as in {}ms", text.trim()))
        }
        time => Ok(time),
    }
}

/// The settings for one direction.
#[derive(Clone, Copy)]
pub struct Buffers {
    pub name: &'static str,
    /// Its three numbers bound the kernel's own sizing, which is all that pagepass uses.
    pub setting: &'static str,
    pub fixed_setting: &'static str,
}

impl Buffers {
    pub const ALL: [Self; 2] = [
        Self {
            name: "send-buffer",
            setting: "net.ipv4.tcp_wmem",
            fixed_setting: "net.core.wmem_max",
        },
        Self {
            name: "receive-buffer",
            setting: "net.ipv4.tcp_rmem",
            fixed_setting: "net.core.rmem_max",
        },
    ];

    /// The least, the first and the most.
    pub fn sizes(self) -> Option<[u64; 3]> {
        let sizes: Vec<u64> = sysctl(self.setting)?.split(' ').flat_map(str::parse).collect();
        sizes.try_into().ok()
    }

    pub fn raise_to(self, most: u64) -> String {
        let [least, first, _] = self.sizes().unwrap_or([4096, 131_072, 0]);
        sysctl_command(self.setting, format_args!("{least} {first} {most}"))
    }
}

#[derive(Serialize)]
pub struct Link {
    pub bytes_per_second: u64,
    pub rtt_seconds: f64,
    /// The bandwidth-delay product.
    pub bytes_in_flight: u64,
    pub buffer_bytes: u64,
    /// That it takes to fill the link with the buffers as they are.
    pub streams: Option<u64>,
    pub findings: Vec<Finding>,
}

impl Link {
    pub fn new(Bandwidth(bytes_per_second): Bandwidth, rtt: Duration) -> Self {
        let in_flight = (u128::from(bytes_per_second) * rtt.as_nanos()).div_ceil(1_000_000_000);
        let bytes_in_flight = u64::try_from(in_flight).unwrap_or(u64::MAX);
        let buffer_bytes = bytes_in_flight.saturating_mul(2);
        let judge = |buffers: Buffers| {
            let Some([.., most]) = buffers.sizes() else {
                return Finding::new(buffers.name, Status::Unknown, "it cannot be read here");
            };
            let carried = bits(most as f64 / 2.0 / rtt.as_secs_f64());
            let detail = format!("{} lets a stream carry {carried}", Size(most));
            let fix = buffers.raise_to(buffer_bytes.min(LARGEST));
            let is_short = most < buffer_bytes.min(LARGEST);
            Finding::new(buffers.name, Status::Ok, detail).warn_if(
                is_short,
                "raise it at both ends",
                fix,
            )
        };
        let smaller = Buffers::ALL.iter().filter_map(|buffers| Some(buffers.sizes()?[2])).min();
        Self {
            bytes_per_second,
            rtt_seconds: rtt.as_secs_f64(),
            bytes_in_flight,
            buffer_bytes,
            streams: smaller.map(|most| buffer_bytes.div_ceil(most.max(1))),
            findings: Buffers::ALL.map(judge).into(),
        }
    }
}

/// A rate of bytes as links are spoken of: `2.5 Gbit/s`.
pub fn bits(bytes_per_second: f64) -> String {
    let bits = bytes_per_second * 8.0;
    let units = [(1e12, "Tbit/s"), (1e9, "Gbit/s"), (1e6, "Mbit/s")];
    let (scale, unit) =
        units.into_iter().find(|(scale, _)| bits >= *scale).unwrap_or((1e3, "kbit/s"));
    format!("{} {unit}", (bits / scale * 10.0).round() / 10.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bits_and_bytes_are_told_apart() {
        for text in ["1Gbit", "1 Gbit/s", "1gbps", "1Gb/s", "1Gb", "1000MBIT", "125MB/s", "125MBps"]
        {
            assert_eq!(text.parse(), Ok(Bandwidth(125_000_000)), "{text}");
        }
        assert_eq!("1.5G".parse(), Ok(Bandwidth(3 << 29)));
        for text in ["", "fast", "0", "3bit", "-1Gbit"] {
            assert!(text.parse::<Bandwidth>().is_err(), "{text}");
        }
    }
}
