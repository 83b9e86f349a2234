//! Rotates in a random scheme under a random pattern, while the follower runs, is frozen, is stopped
//! and is killed. Each line must arrive once and in order.
//!
//! `PAGEPASS_MODEL_SEEDS=100..600` runs other seeds.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use pagepass_testkit::{Daemon, Signal, need, run};

use crate::rig::{Rig, lines, stderr, stop};
use crate::schemes::{Naming, Scheme};

const STEPS: usize = 40;

/// Each generation starts alike, as it does when a program logs a header to every new file.
const HEADER: &[u8] = b"#Version: 1.0\n";

struct Writer {
    next_line: u64,
    has_header: bool,
    is_file_empty: bool,
    written: Vec<u8>,
}

impl Writer {
    fn write(&mut self, rig: &Rig, name: &str, rng: &mut Rng) {
        let count = if rng.bool() { rng.u64(1..4) } else { rng.u64(20..300) };
        let header = if self.has_header && self.is_file_empty { HEADER } else { b"" };
        let text = [header, &lines(self.next_line..self.next_line + count)].concat();
        rig.append(name, &text);
        (self.next_line, self.is_file_empty) = (self.next_line + count, false);
        self.written.extend(text);
    }
}

fn trial(seed: u64) {
    let (rig, mut rng) = (Rig::new(), Rng::with_seed(seed));
    let mut scheme = Scheme::random(&mut rng);
    let is_daily = scheme.naming == Naming::Daily;
    let pattern = ["*", "*.log", "app*", "app.log"][rng.usize(..if is_daily { 3 } else { 4 })];
    let mut writer =
        Writer { next_line: 0, has_header: rng.bool(), is_file_empty: true, written: Vec::new() };
    // History, which `--from-end` must leave alone however it is compressed and renamed later.
    let history = rng.u32(0..4);
    for _ in 0..history {
        writer.write(&rig, &scheme.live(), &mut rng);
        scheme.rotate(&rig, || {});
        writer.is_file_empty = true;
    }
    writer.write(&rig, &scheme.live(), &mut rng);
    let mut flags = vec!["--plain", "--linger", ["0", "60s"][rng.usize(..2)]];
    if history > 0 {
        flags.push("--from-end");
        writer.written.clear();
    }
    let _collector = rig.collect_on_socket(&[]);
    let follow = || rig.follow(pattern, rig.socket(), &flags);
    let (mut follower, mut said) = (Some(follow()), Vec::new());
    for _ in 0..STEPS {
        match rng.u8(..100) {
            0..35 => writer.write(&rig, &scheme.live(), &mut rng),
            35..65 if rig.log(scheme.live()).exists() => {
                let pause =
                    || thread::sleep(Duration::from_millis([0, 0, 0, 1, 6][rng.usize(..5)]));
                scheme.rotate(&rig, pause);
                writer.is_file_empty = true;
            }
            65..71 => said.extend(follower.take().iter().flat_map(Daemon::lines)),
            71..76 => follower.iter().for_each(|running| running.signal(Signal::STOP)),
            76..82 => {
                follower.iter().for_each(|frozen| frozen.signal(Signal::CONT));
                said.extend(follower.iter().flat_map(Daemon::lines));
                follower.take().into_iter().for_each(stop);
            }
            _ => {
                follower.get_or_insert_with(follow).signal(Signal::CONT);
                thread::sleep(Duration::from_millis(1 << rng.u32(..6)));
            }
        }
    }
    said.extend(follower.take().iter().flat_map(Daemon::lines));
    // The second run would repeat whatever the first has forgotten.
    for _ in 0..2 {
        let output = run(rig.shipper(pattern, rig.socket(), &flags).arg("--once"));
        let names = rig.collected_names();
        let logs = names.iter().filter(|name| is_daily || *name == "app.log");
        let arrived: Vec<_> = logs.flat_map(|name| rig.collected(name)).collect();
        let sizes: Vec<_> = names.iter().map(|name| (name, rig.collected(name).len())).collect();
        let total: usize = sizes.iter().map(|(_, len)| len).sum();
        assert!(
            arrived == writer.written && total == arrived.len() && !stderr(&output).contains("gap"),
            "seed {seed}: {pattern} under {scheme:?}: expected {} bytes, and got {sizes:?}, of \
             which {} are right\n{said:#?}\n{}",
            writer.written.len(),
            arrived.iter().zip(&writer.written).take_while(|(a, b)| a == b).count(),
            stderr(&output),
        );
    }
}

#[test]
fn each_line_arrives_once_and_in_order_under_every_scheme() {
    need!("gzip", "zstd", "xz", "bzip2");
    let seeds = std::env::var("PAGEPASS_MODEL_SEEDS").unwrap_or("0..60".into());
    let (first, end) = seeds.split_once("..").expect("seeds are written FIRST..END");
    let (next, end) = (AtomicU64::new(first.parse().unwrap()), end.parse().unwrap());
    thread::scope(|scope| {
        for _ in 0..6 {
            let seeds = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
            scope.spawn(move || seeds.take_while(|&seed| seed < end).for_each(trial));
        }
    });
}
