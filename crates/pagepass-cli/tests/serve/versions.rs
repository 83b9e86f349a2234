//! Files that change while they are sent, by every way of changing and every way of reading.
//! `PAGEPASS_TRIALS=10000` runs more trials than the quick share.

use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use pagepass_testkit::http2::RST_STREAM;
use pagepass_testkit::{age, assert_same, eventually};
use rustix::fs::{FallocateFlags, fallocate};

use crate::http2::client::Http2;
use crate::support::{Client, Server, Site};
use crate::tls::client::{Trust, request};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Change {
    /// `cp` or `>`, with a file of this size.
    Recreate(usize),
    /// `dd conv=notrunc`: an offset and a length, which may reach past the end.
    Overwrite(usize, usize),
    /// `rsync --inplace -t`, from a file with the same size and time.
    OverwriteAndBackdate,
    /// To this size, and then back to the old one if the flag is set.
    Truncate(usize, bool),
    Punch(usize, usize),
    /// Another version comes and goes again.
    OverwriteAndRestore,
    Append,
    Touch,
    Chmod,
    Link,
    RenameOver,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Reader {
    Http1,
    Narrow,
    Range,
    Http2,
    Tls,
    Tar,
    Pipe,
    PipeIntoPipe,
    PipeWithTee,
    LibraryToUnix,
    LibraryToTcp,
}

#[derive(Clone, Copy, Debug)]
struct Trial {
    size: usize,
    is_fresh: bool,
    change: Change,
    /// The bytes that are read before the change.
    after: usize,
    /// Whether the sender is given time to queue all that it can first.
    is_slow: bool,
    reader: Reader,
}

impl Trial {
    fn draw(rng: &mut Rng) -> Self {
        use {Change::*, Reader::*};
        let readers = [
            Http1,
            Narrow,
            Range,
            Http2,
            Tls,
            Tar,
            Pipe,
            PipeIntoPipe,
            PipeWithTee,
            LibraryToUnix,
            LibraryToTcp,
        ];
        let reader = rng.choice(readers).unwrap();
        // A pipe's reader is lent nothing of a file under 9 MiB, nor a socket's under about 12.
        let largest = if readers[..6].contains(&reader) { 5 << 20 } else { 16 << 20 };
        let most = rng.choice([5000, 100_000, 600_000, 2 << 20, largest]).unwrap();
        let size = rng.usize(most / 2..most);
        let at = rng.usize(..size);
        let change = [
            Recreate(rng.usize(..2 * size)),
            Recreate(size),
            Overwrite(0, size + rng.usize(..size)),
            Overwrite(at, rng.usize(1..=size)),
            OverwriteAndBackdate,
            Truncate(at, rng.bool()),
            Punch(at, rng.usize(1..=size - at)),
            OverwriteAndRestore,
            Append,
            Touch,
            Chmod,
            Link,
            RenameOver,
        ];
        let after = [1, rng.usize(1..=size), size.saturating_sub(rng.usize(..400_000)).max(1)];
        let (change, after) = (rng.choice(change).unwrap(), rng.choice(after).unwrap());
        Self { size, is_fresh: rng.u8(..3) == 0, change, after, is_slow: rng.u8(..4) > 0, reader }
    }

    fn must_be_whole(&self) -> bool {
        use Change::*;
        matches!(self.change, Touch | Chmod | Link | RenameOver)
            || (self.change == Append && self.is_fresh)
    }

    fn apply(&self, path: &Path) {
        if self.is_slow {
            std::thread::sleep(Duration::from_millis(10));
        }
        let file = File::options().write(true).open(path).unwrap();
        let fill = |byte, at: usize, len| file.write_all_at(&vec![byte; len], at as u64).unwrap();
        match self.change {
            Change::Recreate(size) => fs::write(path, vec![b'B'; size]).unwrap(),
            Change::Overwrite(at, len) => fill(b'B', at, len),
            Change::OverwriteAndBackdate => {
                let time = file.metadata().unwrap().modified().unwrap();
                fill(b'B', 0, self.size);
                file.set_modified(time).unwrap();
            }
            Change::Truncate(size, regrows) => {
                file.set_len(size as u64).unwrap();
                file.set_len(if regrows { self.size } else { size } as u64).unwrap();
            }
            Change::Punch(at, len) => {
                let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                fallocate(&file, flags, at as u64, len as u64).unwrap();
            }
            Change::OverwriteAndRestore => {
                [b'B', b'A'].into_iter().for_each(|byte| fill(byte, 0, self.size))
            }
            Change::Append => fill(b'B', self.size, 100),
            Change::Touch => {
                let now = SystemTime::now();
                file.set_times(fs::FileTimes::new().set_accessed(now).set_modified(now)).unwrap();
            }
            Change::Chmod => file.set_permissions(Permissions::from_mode(0o604)).unwrap(),
            Change::Link => fs::hard_link(path, path.with_file_name(".link")).unwrap(),
            Change::RenameOver => {
                fs::write(path.with_file_name(".next"), "B").unwrap();
                fs::rename(path.with_file_name(".next"), path).unwrap();
            }
        }
    }

    /// Reads up to `len` bytes, and changes the file on the way.
    fn read(&self, mut source: impl Read, len: usize, path: &Path) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(len);
        let _ = (&mut source).take(self.after.min(len) as u64).read_to_end(&mut bytes);
        self.apply(path);
        let _ = source.take((len - bytes.len()) as u64).read_to_end(&mut bytes);
        bytes
    }

    /// The bytes, if the reader saw no error.
    fn run(&self, plain: &Server, secure: &Server, folder: &str) -> Option<Vec<u8>> {
        let server = if self.reader == Reader::Tls { secure } else { plain };
        let (url, size) = (format!("/{folder}/f"), self.size);
        let path = server.path(&url[1..]);
        let _ = fs::remove_dir_all(server.path(folder));
        server.write(&url[1..], vec![b'A'; size]);
        if !self.is_fresh {
            age(&path);
        }
        let exactly = |bytes: Vec<u8>, len| (bytes.len() == len).then_some(bytes);
        match self.reader {
            Reader::Http1 | Reader::Narrow | Reader::Range => {
                let mut client = if self.reader == Reader::Narrow {
                    Client::narrow(server.address)
                } else {
                    server.connect()
                };
                let skipped = if self.reader == Reader::Range { size / 5 } else { 0 };
                let range = format!("Range: bytes={skipped}-");
                client.begin("GET", &url, &[&*range][..skipped.min(1)]).head();
                exactly(self.read(client.0, size - skipped, &path), size - skipped)
            }
            Reader::Tls => {
                let mut client = Trust::of(server).connect(server);
                client.send(&request(&url, "")).unwrap();
                assert_eq!(client.head().unwrap(), size);
                exactly(self.read(client.0, size, &path), size)
            }
            Reader::Http2 => {
                let (mut client, mut is_changed) = (Http2::connect(server), false);
                let stream = client.request(&url, &[]);
                while !client.ended.contains(&stream) {
                    client.frame().filter(|frame| frame.kind != RST_STREAM)?;
                    if client.received(stream).len() >= self.after
                        && !std::mem::replace(&mut is_changed, true)
                    {
                        self.apply(&path);
                    }
                }
                Some(client.reply(stream).body)
            }
            Reader::Tar => {
                let mut client = server.connect();
                client.send(format!("GET /{folder}/?tar HTTP/1.0\r\n\r\n")).head();
                client.bytes(512);
                let len = size.next_multiple_of(512) + 1024;
                exactly(self.read(client.0, len, &path), len).map(|bytes| bytes[..size].to_vec())
            }
            Reader::Pipe | Reader::PipeIntoPipe | Reader::PipeWithTee => {
                let pipe = || {
                    let mut command = Command::new(env!("CARGO_BIN_EXE_pagepass"));
                    command.args(["pipe", "-q"]).stdout(Stdio::piped()).stderr(Stdio::null());
                    command
                };
                let tee = &["--tee", "/dev/null"]
                    [..if self.reader == Reader::PipeWithTee { 2 } else { 0 }];
                let mut children = vec![pipe().arg(&path).args(tee).spawn().unwrap()];
                if self.reader == Reader::PipeIntoPipe {
                    let output = children[0].stdout.take().unwrap();
                    children.push(pipe().stdin(output).spawn().unwrap());
                }
                let bytes =
                    self.read(children.last_mut().unwrap().stdout.take().unwrap(), 2 * size, &path);
                let failures = children
                    .iter_mut()
                    .filter_map(|child| child.wait().unwrap().code())
                    .sum::<i32>();
                (failures == 0).then_some(bytes)
            }
            Reader::LibraryToUnix | Reader::LibraryToTcp => {
                let (sink, source): (OwnedFd, OwnedFd) = if self.reader == Reader::LibraryToUnix {
                    UnixStream::pair().map(|(a, b)| (a.into(), b.into())).unwrap()
                } else {
                    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
                    (
                        TcpStream::connect(listener.local_addr().unwrap()).unwrap().into(),
                        listener.accept().unwrap().0.into(),
                    )
                };
                let file = File::open(&path).unwrap();
                let sender = std::thread::spawn(move || pagepass::copy::copy(file, sink));
                let bytes = self.read(File::from(source), 2 * size, &path);
                sender.join().unwrap().ok().map(|_| bytes)
            }
        }
    }
}

#[test]
fn a_complete_transfer_is_the_version_that_it_began_with() {
    let trials: u64 =
        std::env::var("PAGEPASS_TRIALS").map_or(300, |trials| trials.parse().unwrap());
    let (plain, secure) = (Site::new().serve(&[]), crate::tls::secure(Site::new(), &[]));
    let run_share = |thread: u64| {
        let mut cut = 0;
        for seed in (thread..trials).step_by(3) {
            let trial = Trial::draw(&mut Rng::with_seed(seed));
            let Some(bytes) = trial.run(&plain, &secure, &format!("t{thread}")) else {
                assert!(!trial.must_be_whole(), "seed {seed} was cut: {trial:?}");
                cut += 1;
                continue;
            };
            let len = trial.size - if trial.reader == Reader::Range { trial.size / 5 } else { 0 };
            assert!(bytes == vec![b'A'; len], "seed {seed} gave wrong bytes: {trial:?}");
        }
        cut
    };
    let cut: u64 = std::thread::scope(|scope| {
        [0, 1, 2]
            .map(|thread| scope.spawn(move || run_share(thread)))
            .map(|thread| thread.join().unwrap())
            .iter()
            .sum()
    });
    println!("{trials} trials: {cut} cut, the others whole");
    assert!(cut > trials / 20 && cut < trials * 2 / 3, "{cut} of {trials} were cut");
}

/// Also shows that the trials can fail.
#[test]
fn a_broken_promise_of_immutability_mixes_versions() {
    let server = Site::new().serve(&["--immutable"]);
    let (size, change) = (5 << 20, Change::Overwrite(0, 5 << 20));
    let trial =
        Trial { size, is_fresh: false, change, after: 1, is_slow: true, reader: Reader::Http1 };
    let bytes = trial.run(&server, &server, "d").unwrap();
    assert_eq!((bytes[0], bytes[size - 1]), (b'A', b'B'));
    eventually("all is counted", || server.sent_by("sendfile") == size as u64);
}

#[test]
fn the_last_byte_waits_for_a_reader_on_this_host_and_the_cut_is_reported() {
    let server = Site::new().serve(&[]);
    server.write("f", vec![b'A'; 1 << 20]);
    age(&server.path("f"));
    let mut client = server.connect();
    // Room for the whole file, so that the server has all of it acknowledged.
    rustix::net::sockopt::set_socket_recv_buffer_size_force(client.0.get_ref(), 8 << 20).ok();
    client.begin("GET", "/f", &[]).head();
    eventually("the rest is queued", || {
        server.sent_by("sendfile") == (768 << 10) - 1 && server.sent_by("memory") >= 256 << 10
    });
    std::thread::sleep(Duration::from_millis(200));
    File::options()
        .write(true)
        .open(server.path("f"))
        .unwrap()
        .write_all(&[b'B'; 500_000])
        .unwrap();
    assert_eq!(client.rest().len(), (1 << 20) - 1);
    assert_eq!(server.metric("cut_total"), 1);
    eventually("the operator is told", || {
        server.daemon.lines().iter().any(|line| line.contains("/f: it changed"))
    });
}

#[test]
fn a_log_that_is_being_written_downloads_whole() {
    let server = Site::new().serve(&[]);
    let mut log = File::create(server.path("log")).unwrap();
    log.write_all(&pagepass_testkit::bytes(1, 3 << 20)).unwrap();
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| [(); 8].map(|()| Client::narrow(server.address).get("/log")));
        while !reader.is_finished() {
            log.write_all(b"one more line\n").unwrap();
            std::thread::sleep(Duration::from_micros(200));
        }
        let written = fs::read(server.path("log")).unwrap();
        for reply in reader.join().unwrap() {
            assert!(reply.status == 200 && reply.body.len() >= 3 << 20);
            assert_same(&reply.body, &written[..reply.body.len()]);
        }
    });
}

#[test]
fn a_popular_file_is_sent_from_a_snapshot_that_no_write_reaches() {
    let (server, content) = (Site::new().serve(&[]), pagepass_testkit::bytes(2, 1 << 20));
    // A response that misses the snapshot's second is cut instead, and the test begins again.
    eventually("a response outlives a write to its file", || {
        server.replace("f", &content);
        age(&server.path("f"));
        (0..20).for_each(|_| assert_same(&server.get("/f", &[]).body, &content));
        let mut client = Client::narrow(server.address);
        client.begin("GET", "/f", &["Connection: close"]).head();
        File::options()
            .write(true)
            .open(server.path("f"))
            .unwrap()
            .write_all(&vec![0; 1 << 20])
            .unwrap();
        let body = client.rest();
        assert!(body.len() < content.len() || body == content);
        body == content
    });
    assert_same(&server.get("/f", &[]).body, &vec![0; 1 << 20]);
}

#[test]
fn a_snapshot_that_is_joined_to_a_head_goes_only_with_that_head() {
    let (server, content) = (Site::new().serve(&[]), pagepass_testkit::bytes(4, 20_000));
    server.replace("f", &content);
    age(&server.path("f"));
    let mut client = server.connect();
    eventually("a head is joined", || {
        (0..200).for_each(|_| assert_same(&client.get("/f").body, &content));
        server.daemon.descriptors().iter().any(|name| name.contains("pagepass-response"))
    });
    let whole_range = client.ask("GET", "/f", &["Range: bytes=0-"], b"");
    assert_eq!(whole_range.outcome(), (206, &content[..]));
    assert_eq!(
        client.get("/f?download").field("content-disposition").map(|v| &v[..10]),
        Some("attachment")
    );
    server.replace("f", "new");
    assert_eq!(client.get("/f").body, b"new");
}

#[test]
fn several_ranges_come_from_one_version() {
    let (server, content) = (Site::new().serve(&[]), pagepass_testkit::bytes(3, 6 << 20));
    for (is_fresh, is_changed) in [(false, false), (true, false), (false, true), (true, true)] {
        server.replace("f", &content);
        if !is_fresh {
            age(&server.path("f"));
        }
        let mut client = Client::narrow(server.address);
        let head = client
            .begin("GET", "/f", &["Range: bytes=0-4999999,6000000-6000009", "Connection: close"])
            .head();
        if is_changed {
            File::options()
                .write(true)
                .open(server.path("f"))
                .unwrap()
                .write_all_at(b"new", 6_000_000)
                .unwrap();
        }
        let (body, len) = (client.rest(), head.field("content-length").unwrap().parse().unwrap());
        assert_eq!(body.len() < len, is_changed);
        let holds = |part: &[u8]| {
            memchr::memmem::find(&body, &[b"\r\n\r\n", part, b"\r\n--"].concat()).is_some()
        };
        assert!(
            is_changed || (holds(&content[..5_000_000]) && holds(&content[6_000_000..6_000_010]))
        );
    }
}
