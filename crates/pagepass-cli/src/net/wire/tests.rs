use std::fs::File;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::thread;

use pagepass::Method;
use pagepass_testkit::{assert_same, bytes, seeded, skip};
use proptest::prelude::*;

use super::*;

const LARGE: usize = 3 << 20;

fn settings(token: &str, security: Security) -> Settings {
    Settings::new(Job::Follow, Token::parse(token.as_bytes()).unwrap(), security)
}

fn sockets() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    (near, listener.accept().unwrap().0)
}

fn tcp() -> (Channel, Channel) {
    let (near, far) = sockets();
    (Channel::socket(near).unwrap(), Channel::socket(far).unwrap())
}

fn pipes() -> (Channel, Channel) {
    let (there, back) = (std::io::pipe().unwrap(), std::io::pipe().unwrap());
    (Channel::pipes(back.0, there.1).unwrap(), Channel::pipes(there.0, back.1).unwrap())
}

type Outcome = Result<Connection, Error>;

fn shake(
    (near, far): (Channel, Channel),
    client: &Settings,
    server: &Settings,
) -> (Outcome, Outcome) {
    thread::scope(|scope| {
        let accepted = scope.spawn(|| server.accept(far));
        (client.connect(near), accepted.join().unwrap())
    })
}

fn pair(channels: (Channel, Channel), settings: &Settings) -> (Connection, Connection) {
    let (near, far) = shake(channels, settings, settings);
    (near.unwrap(), far.unwrap())
}

fn file_of(bytes: &[u8]) -> File {
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(bytes, 0).unwrap();
    file
}

fn contents(mut file: &File) -> Vec<u8> {
    let mut contents = Vec::new();
    file.read_to_end(&mut contents).unwrap();
    contents
}

/// Sends a large file, and checks the bytes and that nearly all of them took these methods.
fn carries_a_file(channels: (Channel, Channel), settings: &Settings, methods: (Method, Method)) {
    let ((mut near, mut far), data) = (pair(channels, settings), bytes(1, LARGE));
    let (source, sink) = (file_of(&data), file_of(b"ab"));
    thread::scope(|scope| {
        scope.spawn(|| near.writer.send_file(7, b"head", &source, 5, LARGE as u64 - 5).unwrap());
        let frame = far.reader.frame().unwrap();
        assert_eq!((frame.kind, &frame.head[..]), (7, &b"head"[..]));
        far.reader.payload_to_file(&sink, 2).unwrap();
    });
    assert_same(&contents(&sink), &[b"ab", &data[5..]].concat());
    assert_eq!(near.writer.sent_by(methods.0), LARGE as u64 - 5);
    assert!(far.reader.received_by(methods.1) > LARGE as u64 * 9 / 10);
    assert_eq!(near.writer.is_zero_copy(), methods.0 == Method::Sendfile);
}

#[test]
fn every_path_carries_the_same_bytes_and_names_its_method() {
    let plain = settings("token", Security::Plain);
    let forced = |method| Settings { method: Some(method), ..plain.clone() };
    let copied = (Method::ReadWrite, Method::ReadWrite);
    carries_a_file(tcp(), &plain, (Method::Sendfile, Method::Splice));
    carries_a_file(pipes(), &plain, (Method::Sendfile, Method::Splice));
    carries_a_file(tcp(), &forced(Method::Mmap), (Method::Mmap, Method::ReadWrite));
    carries_a_file(tcp(), &forced(Method::ReadWrite), copied);
    carries_a_file(tcp(), &settings("token", Security::Tls), copied);
}

#[test]
fn kernel_tls_keeps_sendfile_and_splice() {
    let support = match pagepass_tls::kernel_support() {
        Ok(support) => support,
        Err(why) => skip!("{why}"),
    };
    let arrival = if support.key_updates { Method::Splice } else { Method::ReadWrite };
    let settings = Settings { kernel_tls: true, ..settings("token", Security::Tls) };
    carries_a_file(tcp(), &settings, (Method::Sendfile, arrival));
}

#[test]
fn both_ends_learn_why_a_handshake_failed() {
    let refusals = |client: &Settings, server: &Settings| {
        let (near, far) = shake(tcp(), client, server);
        [near, far].map(|outcome| format!("{:?}", outcome.err().unwrap()))
    };
    for security in [Security::Plain, Security::Tls] {
        let (one, other) = (settings("one", security), settings("other", security));
        assert_eq!(refusals(&one, &other), ["WrongToken"; 2]);
        assert_eq!(refusals(&one, &Settings { job: Job::Copy, ..one.clone() }), ["OtherJob"; 2]);
    }
    let (plain, tls) = (settings("one", Security::Plain), settings("one", Security::Tls));
    assert_eq!(refusals(&plain, &tls), ["TlsRequired"; 2]);
    assert_eq!(shake(tcp(), &tls, &plain).1.unwrap().security, Security::Tls);
}

#[test]
fn a_peer_of_another_kind_is_named_from_its_first_bytes() {
    let against = |greeting: &[u8]| {
        let (near, mut far) = sockets();
        far.write_all(greeting).unwrap();
        let outcome = settings("one", Security::Tls).connect(Channel::socket(near).unwrap());
        outcome.err().unwrap().to_string()
    };
    assert!(against(b"PAGEPASS\0\x02").contains("speaks version 2"));
    assert!(against(b"hi\n").contains(r#"it sent "hi\n""#));
}

#[test]
fn a_silent_peer_is_given_up() {
    let (_near, far) = tcp();
    let timeout = Some(Duration::from_millis(20));
    let outcome = Settings { timeout, ..settings("one", Security::Tls) }.accept(far);
    assert!(outcome.err().unwrap().to_string().contains("timed out"));
}

#[test]
fn a_recorded_handshake_does_not_open_a_second_connection() {
    let settings = settings("token", Security::Plain);
    let ((near, mut from_near), (mut to_far, far)) = (sockets(), sockets());
    let channels = (Channel::socket(near).unwrap(), Channel::socket(far).unwrap());
    let recorder = thread::spawn(move || {
        let mut said = Vec::new();
        for (there, back) in [(44, 44), (32, 33)] {
            let (mut question, mut answer) = (vec![0; there], vec![0; back]);
            from_near.read_exact(&mut question).unwrap();
            to_far.write_all(&question).unwrap();
            to_far.read_exact(&mut answer).unwrap();
            from_near.write_all(&answer).unwrap();
            said.push((question, answer));
        }
        said.into_iter().unzip::<_, _, Vec<_>, Vec<_>>()
    });
    pair(channels, &settings);
    let (questions, answers) = recorder.join().unwrap();
    for (recording, side) in
        [(questions, Settings::accept as fn(_, _) -> _), (answers, Settings::connect)]
    {
        let (mut player, socket) = sockets();
        player.write_all(&recording.concat()).unwrap();
        let outcome = side(&settings, Channel::socket(socket).unwrap());
        assert!(matches!(outcome, Err(Error::WrongToken)));
    }
}

#[test]
fn a_proof_does_not_carry_over_to_another_tls_session() {
    use pagepass_tls::{Client, Identity, Server, Stream};
    let settings = settings("token", Security::Tls);
    let ((near, mut from_near), (mut to_far, far)) = (sockets(), sockets());
    let channels = (Channel::socket(near).unwrap(), Channel::socket(far).unwrap());
    let proxy = thread::spawn(move || {
        fn pass<const N: usize>(from: &mut impl Read, to: &mut impl Write) {
            let mut bytes = [0; N];
            from.read_exact(&mut bytes).unwrap();
            to.write_all(&bytes).unwrap();
        }
        pass::<44>(&mut from_near, &mut to_far);
        pass::<44>(&mut to_far, &mut from_near);
        let server = Server::private(Identity::self_signed(&["pagepass"]).unwrap());
        let mut from_near = Stream::new(server.accept().unwrap(), from_near).unwrap();
        let session = Client::unverified().connect("pagepass").unwrap();
        let mut to_far = Stream::new(session, to_far).unwrap();
        pass::<32>(&mut from_near, &mut to_far);
        pass::<1>(&mut to_far, &mut from_near);
    });
    let outcomes = shake(channels, &settings, &settings);
    assert!(matches!(outcomes, (Err(Error::WrongToken), Err(Error::WrongToken))));
    proxy.join().unwrap();
}

#[test]
fn a_failed_file_on_either_side_leaves_the_connection_in_step() {
    for (security, len) in
        [(Security::Plain, 100), (Security::Plain, LARGE), (Security::Tls, LARGE)]
    {
        let (mut near, mut far) = pair(tcp(), &settings("token", security));
        let (source, len) = (file_of(&bytes(2, len)), len as u64);
        thread::scope(|scope| {
            scope.spawn(|| {
                let short = near.writer.send_file(1, b"", &source, len / 2, len);
                assert!(matches!(short, Err(Error::File(_))));
                near.writer.send_file(2, b"", &source, 0, len).unwrap();
                near.writer.send(3, b"", b"last").unwrap();
                near.writer.close().unwrap();
            });
            assert_eq!(far.reader.frame().unwrap().payload_len, len);
            assert_eq!(far.reader.frame().unwrap().kind, 2);
            let full = File::options().write(true).open("/dev/full").unwrap();
            assert!(matches!(far.reader.payload_to_file(full, 0), Err(Error::File(_))));
            assert_eq!(far.reader.frame().unwrap().kind, 3);
            assert_eq!(far.reader.payload(4).unwrap(), b"last");
            assert!(matches!(far.reader.frame(), Err(Error::Closed)));
        });
    }
}

#[test]
fn an_abort_reaches_a_peer_that_is_still_sending() {
    let (mut near, far) = pair(tcp(), &settings("token", Security::Tls));
    let aborting = thread::spawn(|| far.abort("the disk is full"));
    near.writer.send(1, b"", &bytes(3, LARGE)).unwrap();
    assert!(matches!(near.reader.frame(), Err(Error::Aborted(why)) if why == "the disk is full"));
    drop(near);
    aborting.join().unwrap();
}

#[test]
fn a_closer_ends_a_wait_on_sockets_and_on_pipes() {
    for channels in [tcp(), pipes()] {
        let closer = channels.0.closer();
        let (mut near, _far) = pair(channels, &settings("token", Security::Plain));
        let waiting = thread::spawn(move || near.reader.frame().is_err());
        closer.close();
        assert!(waiting.join().unwrap());
    }
}

#[test]
fn a_payload_over_the_limit_is_refused_from_its_length() {
    let (near, mut far) = pair(tcp(), &settings("token", Security::Plain));
    rustix::io::write(&near.writer, &[1, 0, 0, 0, 4, 0, 0, 1]).unwrap();
    assert!(matches!(far.reader.frame(), Err(Error::Malformed)));
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn any_run_of_frames_arrives_as_it_was_sent(
        is_tls: bool,
        frames in prop::collection::vec(
            (0..70_usize, prop_oneof![0..64_usize, 0..200_000_usize], any::<bool>(), 0..3_u8),
            1..20,
        ),
    ) {
        let security = if is_tls { Security::Tls } else { Security::Plain };
        let (mut near, mut far) = pair(tcp(), &settings("token", security));
        let data = bytes(4, 200_000);
        let source = file_of(&data);
        thread::scope(|scope| {
            scope.spawn(|| {
                for &(head, len, from_file, _) in &frames {
                    let head = &data[..head * head * 13];
                    match from_file {
                        true => near.writer.send_file(1, head, &source, 0, len as u64).unwrap(),
                        false => near.writer.send(1, head, &data[..len]).unwrap(),
                    }
                }
                near.writer.flush().unwrap();
            });
            for &(head, len, _, taken) in &frames {
                assert_same(&far.reader.frame().unwrap().head, &data[..head * head * 13]);
                if taken == 0 {
                    assert_same(far.reader.payload(MAX_PAYLOAD).unwrap(), &data[..len]);
                } else if taken == 1 {
                    let sink = file_of(b"");
                    far.reader.payload_to_file(&sink, 0).unwrap();
                    assert_same(&contents(&sink), &data[..len]);
                }
            }
            far.reader.payload(MAX_PAYLOAD).unwrap();
        });
    }
}
