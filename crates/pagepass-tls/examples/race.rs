//! Races our record layer against rustls's unbuffered connection, both with AES-128-GCM.
//! Ours takes the faster of two cipher libraries, so rustls runs with each.
//!
//! Each server reads a request from a loopback socket and answers with a cached file, 128 KiB at a
//! time in both directions. The figure is the server thread's CPU time, as the median of rounds taken in turn.
//!
//! `taskset -c 1 cargo run --release -p pagepass-tls --example race`

use std::fs::File;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use pagepass_tls::{Certificates, Client, Identity, Server, Stream, Version};
use rustix::time::{ClockId, clock_gettime};
use rustls::SupportedCipherSuite;
use rustls::crypto::{aws_lc_rs, ring};
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::ConnectionState;

const BATCH: usize = 128 << 10;
const ROUNDS: usize = 41;

/// Receives so many bytes, then sends so many of the file.
type Respond = Box<dyn FnMut(&File, usize, usize)>;

fn in_batches(file: &File, len: usize, buffer: &mut [u8], mut send: impl FnMut(&[u8])) {
    for offset in (0..len).step_by(BATCH) {
        let batch = &mut buffer[..BATCH.min(len - offset)];
        file.read_exact_at(batch, offset as u64).unwrap();
        send(batch);
    }
}

fn ours(certificates: Certificates, socket: TcpStream) -> Respond {
    let server = Server::new(certificates, &[], Version::Tls13).unwrap();
    let mut stream = Stream::new(server.accept().unwrap(), socket).unwrap();
    let mut plain = vec![0; BATCH];
    Box::new(move |file, mut awaited, len| {
        while awaited > 0 {
            awaited -= stream.read(&mut plain).unwrap();
        }
        in_batches(file, len, &mut plain, |batch| stream.write_all(batch).unwrap());
    })
}

fn theirs(
    suite: SupportedCipherSuite,
    certificates: Certificates,
    mut socket: TcpStream,
) -> Respond {
    let mut provider = aws_lc_rs::default_provider();
    provider.cipher_suites = vec![suite];
    let config = rustls::ServerConfig::builder_with_provider(provider.into());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let config = config.with_cert_resolver(Arc::new(certificates));
    let mut connection = UnbufferedServerConnection::new(config.into()).unwrap();
    let [mut plain, mut input, mut output] = [BATCH, BATCH, 2 * BATCH].map(|len| vec![0; len]);
    let (mut start, mut filled) = (0, 0);
    Box::new(move |file, mut awaited, len| {
        let mut has_answered = false;
        while !has_answered {
            let status = connection.process_tls_records(&mut input[start..filled]);
            let (discard, mut needs_input) = (status.discard, false);
            match status.state.unwrap() {
                ConnectionState::EncodeTlsData(mut data) => {
                    let len = data.encode(&mut output).unwrap();
                    socket.write_all(&output[..len]).unwrap();
                }
                ConnectionState::TransmitTlsData(data) => data.done(),
                ConnectionState::ReadTraffic(mut traffic) => {
                    // As a reader must, into its caller's buffer.
                    let payload = traffic.next_record().unwrap().unwrap().payload;
                    plain[..payload.len()].copy_from_slice(payload);
                    awaited -= payload.len();
                }
                ConnectionState::WriteTraffic(mut traffic) if awaited == 0 => {
                    in_batches(file, len, &mut plain, |batch| {
                        let len = traffic.encrypt(batch, &mut output).unwrap();
                        socket.write_all(&output[..len]).unwrap();
                    });
                    has_answered = true;
                }
                _ => needs_input = true,
            }
            start += discard;
            if needs_input {
                input.copy_within(start..filled, 0);
                (start, filled) = (0, filled - start);
                filled += socket.read(&mut input[filled..]).unwrap();
            }
        }
    })
}

/// Starts a client that asks again whenever it has `len` bytes, and returns the server's socket.
fn connect(fingerprint: [u8; 32], request_len: usize, len: usize) -> TcpStream {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let server = listener.accept().unwrap().0;
    client.set_nodelay(true).and(server.set_nodelay(true)).unwrap();
    std::thread::spawn(move || {
        let session = Client::pinned(fingerprint).connect("localhost").unwrap();
        let (mut stream, mut body) = (Stream::new(session, client).unwrap(), vec![0; len]);
        let request = vec![b'?'; request_len];
        while stream.write_all(&request).and_then(|()| stream.read_exact(&mut body)).is_ok() {}
    });
    server
}

fn cpu_micros() -> f64 {
    let now = clock_gettime(ClockId::ThreadCPUTime);
    now.tv_sec as f64 * 1e6 + now.tv_nsec as f64 / 1e3
}

fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[values.len() * quarter / 4])
}

fn main() {
    let identity = Identity::self_signed(&["localhost"]).unwrap();
    let file = File::open(std::env::current_exe().unwrap()).unwrap();
    let sends = [(100, 4 << 10, 1000), (100, 16 << 10, 1000), (100, 1 << 20, 30)];
    for (request_len, len, count) in sends.into_iter().chain([(1 << 20, 100, 30)]) {
        let certificates = || Certificates::new(vec![identity.clone()]);
        let client = || connect(identity.fingerprint(), request_len, len);
        let mut servers = [
            ours(certificates(), client()),
            theirs(aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256, certificates(), client()),
            theirs(ring::cipher_suite::TLS13_AES_128_GCM_SHA256, certificates(), client()),
        ];
        let time = |respond: &mut Respond| {
            let start = cpu_micros();
            (0..count).for_each(|_| respond(&file, request_len, len));
            (cpu_micros() - start) / f64::from(count)
        };
        let rounds: Vec<_> = (0..ROUNDS).map(|_| servers.each_mut().map(time)).collect();
        for (side, library) in [(1, "AWS-LC"), (2, "ring")] {
            let [ours, theirs] = [0, side].map(|side| quartiles(rounds.iter().map(|r| r[side]))[1]);
            let [low, ratio, high] = quartiles(rounds.iter().map(|round| round[side] / round[0]));
            println!(
                "{request_len:7} in, {len:7} out: ours {ours:.1} µs, rustls with {library} {theirs:.1} µs, {ratio:.2}x ({low:.2} to {high:.2})"
            );
        }
    }
}
