//! How long things take.

use std::time::Duration;

use super::{Counter, Page, PerWorker};

/// The upper ends of the buckets, in microseconds.
const BOUNDS: [u64; 14] = [
    1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000, 2_500_000,
    5_000_000, 10_000_000, 60_000_000,
];

/// As with a [`Counter`], one thread changes it.
#[derive(Default)]
pub struct Histogram {
    /// The last is for what is above every bound.
    buckets: [Counter; BOUNDS.len() + 1],
    micros: Counter,
}

impl Histogram {
    pub fn observe(&self, time: Duration) {
        let micros = time.as_micros() as u64;
        self.buckets[BOUNDS.iter().take_while(|&&bound| bound < micros).count()].add(1);
        self.micros.add(micros);
    }

    /// Adds the family `name`, with the sum of one histogram over all workers.
    pub fn render<T>(
        page: &mut Page,
        (name, help): (&'static str, &str),
        all: &PerWorker<T>,
        pick: fn(&T) -> &Self,
    ) {
        page.family(name, "histogram", help);
        let (seconds, mut count) = (|micros: u64| micros as f64 / 1e6, 0);
        for at in 0..=BOUNDS.len() {
            count += all.sum(|own| &pick(own).buckets[at]);
            let bound = BOUNDS.get(at).map_or("+Inf".into(), |&it| seconds(it).to_string());
            page.series("_bucket", &[("le", &bound)], count);
        }
        page.series("_sum", &[], seconds(all.sum(|own| &pick(own).micros)));
        page.series("_count", &[], count);
    }
}
