//! What `collect` shows to Prometheus.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pagepass::Method;

use crate::daemon::metrics::Page;
use crate::net::wire::{Reader, Writer};

/// Shared by every connection's thread.
#[derive(Debug, Default)]
pub struct Counts {
    /// Connections that are still in their handshake, and those that have passed it.
    pub handshakes: AtomicU64,
    pub followers: AtomicU64,
    pub consumers: AtomicU64,
    pub refused: AtomicU64,
    pub failures: AtomicU64,
    gaps: AtomicU64,
    gap_bytes: AtomicU64,
    missed_bytes: AtomicU64,
    deleted_bytes: AtomicU64,
    sent: [AtomicU64; Method::ALL.len()],
    received: [AtomicU64; Method::ALL.len()],
}

impl Counts {
    pub fn receive(&self, method: Method, len: u64) {
        self.received[method as usize].fetch_add(len, Relaxed);
    }

    pub fn send(&self, method: Method, len: u64) {
        self.sent[method as usize].fetch_add(len, Relaxed);
    }

    pub fn miss(&self, len: u64) {
        self.missed_bytes.fetch_add(len, Relaxed);
    }

    pub fn delete(&self, len: u64) {
        self.deleted_bytes.fetch_add(len, Relaxed);
    }

    pub fn gap(&self, len: u64) {
        self.gaps.fetch_add(1, Relaxed);
        self.gap_bytes.fetch_add(len, Relaxed);
    }

    pub fn render(&self, page: &mut Page) {
        page.gauge("collect_followers", "Followers that are connected.")
            .sample(&[], self.followers.load(Relaxed));
        page.counter("collect_received_bytes_total", "Bytes received, by the way they arrived.");
        for method in Reader::METHODS {
            page.sample(&[("method", method.name())], self.received[method as usize].load(Relaxed));
        }
        page.gauge("collect_consumers", "Consumers that are connected.")
            .sample(&[], self.consumers.load(Relaxed));
        page.counter("collect_sent_bytes_total", "Bytes sent to consumers, by the way they left.");
        for method in Writer::METHODS {
            page.sample(&[("method", method.name())], self.sent[method as usize].load(Relaxed));
        }
        for (name, help, value) in [
            ("collect_missed_bytes_total", "Bytes gone when a consumer came.", &self.missed_bytes),
            ("collect_deleted_bytes_total", "Bytes deleted by age or size.", &self.deleted_bytes),
            ("collect_refused_total", "Connections that failed the handshake.", &self.refused),
            ("collect_failures_total", "Connections ended by a failure here.", &self.failures),
            ("collect_gaps_total", "Gaps that followers reported.", &self.gaps),
            ("collect_gap_bytes_total", "Bytes known to be missing in gaps.", &self.gap_bytes),
        ] {
            page.counter(name, help).sample(&[], value.load(Relaxed));
        }
    }
}
