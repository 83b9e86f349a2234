//! What `follow` shows to Prometheus.

use std::sync::atomic::Ordering::Relaxed;

use pagepass::Method;

use super::shared::Shared;
use crate::daemon::metrics::Page;

pub fn render(shared: &Shared, page: &mut Page) {
    let (counts, failing) = shared.track(|tracker| {
        page.gauge("follow_lag_bytes", "Bytes of a file that the receiver does not have yet.");
        for (path, lag) in tracker.lags() {
            // Names that are not UTF-8 must stay distinct, or the whole page is invalid.
            let escaped = || path.as_os_str().as_encoded_bytes().escape_ascii().to_string();
            page.sample(&[("file", &path.to_str().map_or_else(escaped, str::to_owned))], lag);
        }
        page.gauge("follow_files", "Paths that are followed.").sample(&[], tracker.lags().count());
        (tracker.counts, tracker.failing())
    });
    let traffic = &shared.traffic;
    page.gauge("follow_failing_files", "Files that cannot be read, or that the collector refuses.")
        .sample(&[], failing);
    page.gauge("follow_connected", "Whether the receiver is connected.")
        .sample(&[], u8::from(traffic.is_connected.load(Relaxed)));
    page.counter("follow_sent_bytes_total", "Bytes sent, by the way they left.");
    for method in [Method::Sendfile, Method::Mmap, Method::ReadWrite] {
        page.sample(&[("method", method.name())], traffic.sent(method).get());
    }
    for (name, help, value) in [
        ("follow_connections_total", "Connections made.", traffic.connections.get()),
        ("follow_rotations_total", "Files replaced by another.", counts.rotations),
        ("follow_truncations_total", "Files truncated.", counts.truncations),
        ("follow_recoveries_total", "Rotated copies found and read.", counts.recoveries),
        ("follow_withdrawn_total", "Chunks that changed in flight.", traffic.withdrawn.get()),
        ("follow_gaps_total", "Times that bytes could not be shipped.", counts.gaps),
        ("follow_gap_bytes_total", "Bytes known to be missing in gaps.", counts.gap_bytes),
    ] {
        page.counter(name, help).sample(&[], value);
    }
}
