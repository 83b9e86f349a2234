//! Kills either end, cuts the connection and rotates at random, and then compares every byte.
//!
//! `PAGEPASS_SOAK_SEEDS=100..200` runs other seeds.

use std::fs;
use std::io;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use pagepass_testkit::{Daemon, Signal, need, run};

use crate::rig::{Rig, lines, metric, stop};

const STEPS: usize = 250;

/// Passes TCP connections on to the collector's socket, and can cut them.
struct Wire {
    address: SocketAddr,
    /// Held weakly: one that stayed open unread would stall the follower for a minute.
    open: Arc<Mutex<Vec<Weak<TcpStream>>>>,
}

impl Wire {
    fn to(socket: String) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let wire = Self { address: listener.local_addr().unwrap(), open: Arc::default() };
        let open = Arc::clone(&wire.open);
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Ok(far) = UnixStream::connect(&socket) else { continue };
                near.set_nodelay(true).unwrap();
                let near = Arc::new(near);
                open.lock().unwrap().push(Arc::downgrade(&near));
                thread::spawn(move || pass(&near, &far));
            }
        });
        wire
    }

    fn cut(&self) {
        let open = std::mem::take(&mut *self.open.lock().unwrap());
        open.iter().filter_map(Weak::upgrade).for_each(|near| drop(near.shutdown(Shutdown::Both)));
    }
}

fn pass(near: &TcpStream, far: &UnixStream) {
    // Boxed, so that std copies and does not splice.
    let copy = |mut from: Box<dyn io::Read>, mut to: Box<dyn io::Write>| {
        let _ = io::copy(&mut from, &mut to);
        let _ = (near.shutdown(Shutdown::Both), far.shutdown(Shutdown::Both));
    };
    let copy = &copy;
    thread::scope(|scope| {
        scope.spawn(move || {
            copy(Box::new(near.try_clone().unwrap()), Box::new(far.try_clone().unwrap()))
        });
        copy(Box::new(far.try_clone().unwrap()), Box::new(near.try_clone().unwrap()));
    });
}

struct Log {
    name: String,
    written: Vec<u8>,
    next_line: u64,
    rotations: u32,
}

impl Log {
    /// Two writes, so that the file is sometimes seen in the middle of a line.
    fn write(&mut self, rig: &Rig, rng: &mut Rng, count: u64) {
        let text = lines(self.next_line..self.next_line + count);
        let (first, second) = text.split_at(rng.usize(..text.len()));
        rig.append(&self.name, first);
        rig.append(&self.name, second);
        self.next_line += count;
        self.written.extend(text);
    }

    fn rotate(&mut self, rig: &Rig, rng: &mut Rng) {
        let numbered = |number, end| rig.log(format!("{}.{number}{end}", self.name));
        for (number, end) in (1..=self.rotations).rev().flat_map(|n| [(n, ""), (n, ".gz")]) {
            let _ = fs::rename(numbered(number, end), numbered(number + 1, end));
        }
        self.rotations += 1;
        if rng.bool() {
            fs::rename(rig.log(&self.name), numbered(1, "")).unwrap();
            rig.writer(&self.name);
        } else {
            fs::copy(rig.log(&self.name), numbered(1, "")).unwrap();
            rig.truncate(&self.name, 0);
        }
        if rng.u8(..4) == 0 {
            run(Command::new("gzip").arg("-1").arg(numbered(1, "")));
        }
    }
}

fn soak(seed: u64) {
    let (rig, mut rng) = (Rig::new(), Rng::with_seed(seed));
    let wire = Wire::to(rig.socket());
    let mut logs = [0, 1].map(|n| {
        let name = format!("{n}.log");
        rig.writer(&name);
        Log { name, written: Vec::new(), next_line: n * 1_000_000_000, rotations: 0 }
    });
    let flags = [if seed.is_multiple_of(3) { "--ktls" } else { "--plain" }, "--linger", "100ms"];
    let pattern = if seed.is_multiple_of(2) { "*.log" } else { "*" };
    let follow = || rig.follow(pattern, wire.address, &flags);
    let collect = || rig.collect_on_socket(&["--rotate-size", "1M", "--sync-interval", "30ms"]);
    let (mut collector, mut follower) = (Some(collect()), Some(follow()));
    for _ in 0..STEPS {
        let log = &mut logs[rng.usize(..2)];
        match rng.u8(..100) {
            0..40 => {
                let count = rng.u64(1..200);
                log.write(&rig, &mut rng, count);
            }
            40..46 => log.write(&rig, &mut rng, 20_000),
            46..62 => log.rotate(&rig, &mut rng),
            62..65 => follower = None,
            65..66 => follower.take().into_iter().for_each(|old: Daemon| old.signal(Signal::TERM)),
            66..69 => collector = None,
            69..72 => wire.cut(),
            _ => {
                collector.get_or_insert_with(collect);
                follower.get_or_insert_with(follow);
                thread::sleep(Duration::from_millis(1 << rng.u32(..8)));
            }
        }
    }
    let (collector, follower) =
        (collector.unwrap_or_else(collect), follower.unwrap_or_else(follow));
    logs.iter().for_each(|log| rig.expect(&log.name, &log.written));
    assert_eq!(metric(&follower, "follow_gap_bytes_total"), 0);
    stop(follower);
    // Whatever was about to be repeated has had its chance.
    run(&mut rig.shipper(pattern, wire.address, &["--once"]));
    logs.iter().for_each(|log| rig.expect(&log.name, &log.written));
    assert!(rig.collected_names().iter().all(|name| name.len() == 5 || name.contains(".log.0")));
    stop(collector);
}

#[test]
fn every_byte_arrives_once_whatever_happens() {
    need!("gzip");
    let seeds = std::env::var("PAGEPASS_SOAK_SEEDS").unwrap_or("0..4".into());
    let (first, end) = seeds.split_once("..").expect("seeds are written FIRST..END");
    let seeds: Vec<u64> = (first.parse().unwrap()..end.parse().unwrap()).collect();
    for batch in seeds.chunks(4) {
        thread::scope(|scope| {
            for &seed in batch {
                let thread = thread::Builder::new().name(format!("seed {seed}"));
                thread.spawn_scoped(scope, move || soak(seed)).unwrap();
            }
        });
    }
}
