//! Socket to socket: one thread relays a few clients' messages to servers that echo them.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

use pagepass::relay::Pump;
use pagepass::{Method, Stop};
use rustix::event::{PollFd, PollFlags, poll};

use super::meter::{Meter, Sample};
use super::pattern;
use super::race::{Track, unsupported, wrong_bytes};
use super::report::Job;
use crate::base::failure::Failure;
use crate::net::loopback;

pub const METHODS: [Method; 2] = [Method::ReadWrite, Method::Splice];
/// No larger: bulk through a splicing relay on loopback has coincided with a machine going down.
pub const SIZES: [u64; 2] = [4 << 10, 64 << 10];
const CLIENTS: usize = 4;

pub fn race(track: &mut Track, size: u64) -> Result<(), Failure> {
    track.race((Job::Relay, size), &METHODS.map(Method::name), |index, meter, time| {
        turn(METHODS[index], size as usize, meter, time)
    })
}

fn turn(method: Method, size: usize, meter: Meter, time: Duration) -> io::Result<Sample> {
    std::thread::scope(|scope| {
        let (mut clients, mut pairs) = (Vec::new(), Vec::new());
        for _ in 0..CLIENTS {
            let ((client, front), (back, server)) = (loopback()?, loopback()?);
            front.set_nonblocking(true).and_then(|()| back.set_nonblocking(true))?;
            scope.spawn(move || echo(server, size));
            clients.push(scope.spawn(move || ask(client, size, time)));
            pairs.push([front, back]);
        }
        let relayed = meter.measure(|| relay(&pairs, method));
        // After a failure, this is what ends the other threads.
        drop(pairs);
        let mut sample = relayed?;
        for client in clients {
            sample.round_trips.extend(client.join().expect("it does not panic")?);
        }
        Ok(sample)
    })
}

/// Returns the bytes moved, both ways, once every stream has ended.
fn relay(pairs: &[[TcpStream; 2]], method: Method) -> io::Result<u64> {
    let both_ways = pairs.iter().flat_map(|[a, b]| [(a, b), (b, a)]);
    let start = |(source, sink)| (source, sink, Pump::starting_at(method), Stop::SourceEmpty);
    let (mut flows, mut moved): (Vec<_>, _) = (both_ways.map(start).collect(), 0);
    let mut polled = Vec::new();
    while !flows.is_empty() {
        polled.clear();
        polled.extend(flows.iter().map(|&(source, sink, _, stop)| match stop {
            Stop::SinkFull => PollFd::new(sink, PollFlags::OUT),
            _ => PollFd::new(source, PollFlags::IN),
        }));
        rustix::io::retry_on_intr(|| poll(&mut polled, None))?;
        let ready = flows.iter_mut().zip(&polled).filter(|(_, fd)| !fd.revents().is_empty());
        for ((source, sink, pump, stop), _) in ready {
            // As in `pagepass relay`. Polling by level makes it safe at the stream's end too.
            let progress = pump.trust_short_reads(true).run(*source, *sink, 1 << 20)?;
            (moved, *stop) = (moved + progress.bytes, progress.stop);
            if pump.moved_by(method) < pump.moved() {
                return Err(unsupported("the kernel gave no pipe, or refused to splice"));
            } else if *stop == Stop::Done {
                sink.shutdown(Shutdown::Write)?;
            }
        }
        flows.retain(|&(.., stop)| stop != Stop::Done);
    }
    Ok(moved)
}

fn echo(mut socket: TcpStream, size: usize) -> io::Result<()> {
    let mut message = vec![0; size];
    loop {
        socket.read_exact(&mut message)?;
        socket.write_all(&message)?;
    }
}

/// Sends a different message each time, and returns how long each took to come back.
fn ask(mut socket: TcpStream, size: usize, time: Duration) -> io::Result<Vec<Duration>> {
    let (mut message, mut reply, mut round_trips) = (vec![0; size], vec![0; size], Vec::new());
    let start = Instant::now();
    while round_trips.is_empty() || start.elapsed() < time {
        pattern::fill((round_trips.len() * size) as u64, &mut message);
        let sent = Instant::now();
        socket.write_all(&message)?;
        socket.read_exact(&mut reply)?;
        round_trips.push(sent.elapsed());
        if reply != message {
            return Err(wrong_bytes());
        }
    }
    Ok(round_trips)
}
