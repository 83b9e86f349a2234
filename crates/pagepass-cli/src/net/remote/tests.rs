//! Peers that a real far end would never be: one with bad names, and one without the token.

use std::ffi::CString;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::frames::{COMMIT, DATA, DIRECTORY, FINISH, NODE, OFFER, ROOT, head};
use super::*;
use crate::fs::transfer::data::Engine;
use crate::fs::transfer::entry::{Entry, Meta, Name};
use crate::fs::transfer::landing::{Aim, Landing};
use crate::fs::transfer::mirror::{Deletion, Mirror};
use crate::fs::transfer::options::Options;
use crate::fs::transfer::report::{Count, Event, Report, Voice};
use crate::net::wire::{Channel, Writer};

struct Mute;

impl Voice for Mute {
    fn tell(&self, _: Event) {}
}

/// Lets `script` play the sender of `src` into `dir`. Returns the errors, if the session held.
fn receive(dir: &Path, inplace: bool, script: impl FnOnce(&mut Writer)) -> Result<u64, Error> {
    let options = Options { recursive: true, inplace, ..Options::default() };
    receive_with(options, Landing::find(dir, Aim::Into).unwrap(), "src", script)
}

fn receive_with(
    options: Options,
    landing: Landing,
    source: &str,
    script: impl FnOnce(&mut Writer),
) -> Result<u64, Error> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair().unwrap();
    let (ours, theirs) = (Channel::socket(ours).unwrap(), Channel::socket(theirs).unwrap());
    let closer = theirs.closer();
    let accepted = std::thread::spawn(|| control_settings(None).accept(theirs).unwrap());
    let (mut sender, control) =
        (control_settings(None).connect(ours).unwrap(), accepted.join().unwrap());
    script(&mut sender.writer);
    sender
        .writer
        .send(FINISH, &[], br#"{"source_errors": 0, "empty_sources": 0}"#)
        .and_then(|()| sender.writer.flush())
        .unwrap();

    let options = Arc::new(options);
    let engine = Engine::new(options.clone(), Report::new(&options, Arc::new(Mute)));
    let session = Session::new(control.writer, closer, None);
    let receiver =
        receive::Receiver::new(&session, &engine, landing, &[PathBuf::from(source)]).unwrap();
    receiver.run(Connections::new(&session, control.reader, Vec::new()))?;
    Ok(engine.report.counts.get(Count::Errors))
}

fn tell(writer: &mut Writer, kind: u8, ids: [u64; 2], name: &str, text: &Path) {
    let mode = match kind {
        DIRECTORY => 0o040_755,
        NODE => 0o120_777,
        _ => 0o100_644,
    };
    let (name, meta) =
        (Name::new(CString::new(name).unwrap()), Meta { mode, size: 3, ..Meta::default() });
    let mut fields =
        frames::put_entry(&Entry { name: name.clone(), meta, xattrs: Vec::new() }, &name.to);
    fields.bytes(text.as_os_str().as_encoded_bytes());
    writer.send(kind, head(ids).as_flattened(), &fields).unwrap();
    if kind == OFFER {
        writer.send(DATA, head([ids[0], 0]).as_flattened(), b"new").unwrap();
        writer.send(COMMIT, head([ids[0], 3, 0]).as_flattened(), &[]).unwrap();
    }
}

#[test]
fn names_that_leave_the_directory_or_were_not_asked_for_end_the_copy() {
    let temp = tempfile::tempdir().unwrap();
    let (dir, none) = (temp.path().join("in"), Path::new(""));
    std::fs::create_dir_all(dir.join("src")).unwrap();
    let absolute = temp.path().join("absolute");
    let nested = ["..", ".", "", "../../up", absolute.to_str().unwrap(), ".f.pagepass-part"];
    for (parent, name) in
        nested.map(|name| (1, name)).into_iter().chain([(ROOT, "other"), (9, "f")])
    {
        for kind in [DIRECTORY, NODE, OFFER] {
            let result = receive(&dir, false, |writer| {
                tell(writer, DIRECTORY, [1, ROOT], "src", none);
                tell(writer, kind, [2, parent], name, none);
            });
            assert!(matches!(result, Err(Error::Malformed)), "{name:?} gave {result:?}");
        }
    }
    let count = |dir: &Path| std::fs::read_dir(dir).unwrap().count();
    assert_eq!([temp.path(), &dir, &dir.join("src")].map(count), [1, 1, 0]);
}

#[test]
fn nothing_is_written_through_a_link_that_the_sender_made() {
    for (exists, inplace) in [(false, false), (true, false), (false, true), (true, true)] {
        let temp = tempfile::tempdir().unwrap();
        let (dir, outside, none) = (temp.path().join("in"), temp.path().join("out"), Path::new(""));
        std::fs::create_dir_all(dir.join(if exists { "src" } else { "" })).unwrap();
        std::fs::create_dir(&outside).unwrap();
        std::fs::write(outside.join("f"), "old").unwrap();
        let errors = receive(&dir, inplace, |writer| {
            tell(writer, DIRECTORY, [1, ROOT], "src", none);
            tell(writer, NODE, [2, 1], "d", &outside);
            tell(writer, DIRECTORY, [3, 1], "d", none);
            tell(writer, OFFER, [4, 3], "f", none);
            tell(writer, NODE, [5, 1], "f", &outside.join("f"));
            tell(writer, OFFER, [6, 1], "f", none);
        });
        assert!(errors.unwrap() >= 1);
        assert_eq!(std::fs::read(outside.join("f")).unwrap(), b"old");
        assert_eq!(std::fs::read_dir(&outside).unwrap().count(), 1);
    }
}

/// Lets `script` play the far sender of `sync -a --delete HOST:SOURCE TEMP/DESTINATION`, from inside
/// the top directory. Returns whether the session held. Nothing outside `TEMP/in` may change.
fn pull(
    source: &str,
    destination: &str,
    says_one_file: bool,
    script: impl FnOnce(&mut Writer, &Path),
) -> bool {
    let temp = tempfile::tempdir().unwrap();
    let (inside, outside) = (temp.path().join("in"), temp.path().join("out"));
    for dir in [&inside, &outside] {
        std::fs::create_dir(dir).and_then(|()| std::fs::write(dir.join("f"), "old")).unwrap();
    }
    let rules = Mirror {
        symlinks: true,
        deletion: Deletion::Last,
        clears_directories: true,
        ..Mirror::default()
    };
    let options = Options { recursive: true, mirror: Some(rules), ..Options::default() };
    let landing =
        Landing::for_mirror(&temp.path().join(destination), says_one_file, &options).unwrap();
    let result = receive_with(options, landing, source, |writer| {
        tell(writer, DIRECTORY, [1, ROOT], ".", &outside);
        script(writer, &outside);
    });
    assert_eq!(std::fs::read(outside.join("f")).unwrap(), b"old");
    assert_eq!([temp.path(), &outside].map(|dir| dir.read_dir().unwrap().count()), [2, 1]);
    assert!(source.ends_with('/') || inside.join("f").exists());
    result.is_ok()
}

fn list_nothing(writer: &mut Writer, dir: u64) {
    writer.send(frames::LISTING, head([dir, listing::COMPLETES]).as_flattened(), &[0; 4]).unwrap();
}

#[test]
fn the_sender_of_a_sync_reaches_only_what_was_asked_for() {
    assert!(pull("src/", "in", false, |writer, _| list_nothing(writer, 1)));
    assert!(pull("src", "in", false, |writer, out| tell(writer, OFFER, [2, 1], "src", out)));
    for kind in [DIRECTORY, NODE, OFFER] {
        for name in ["..", ".", "../out/f", ""] {
            assert!(!pull("src/", "in", false, |writer, out| tell(
                writer,
                kind,
                [2, 1],
                name,
                out
            )));
        }
        assert!(!pull("src/", "in", false, |writer, out| tell(writer, kind, [2, ROOT], "f", out)));
        assert!(!pull("src", "in", false, |writer, out| tell(writer, kind, [2, 1], "other", out)));
    }
    // It may not have the destination's other names deleted, nor those beside the destination.
    assert!(!pull("src", "in", false, |writer, _| list_nothing(writer, 1)));
    assert!(!pull("src/", "in", false, |writer, _| list_nothing(writer, ROOT)));
    assert!(!pull("src/", "new", true, |writer, _| list_nothing(writer, 1)));
    assert!(!pull("src/", "new", true, |writer, out| tell(writer, DIRECTORY, [2, 1], "out", out)));
    assert!(pull("src/", "in", false, |writer, out| {
        tell(writer, NODE, [2, 1], "d", out);
        tell(writer, DIRECTORY, [3, 1], "d", out);
        list_nothing(writer, 3);
        tell(writer, OFFER, [4, 3], "f", out);
    }));
}

#[test]
fn the_port_admits_only_the_token_and_strangers_do_not_block_it() {
    let settings = |token| Settings::new(Job::Copy, token, Security::Tls);
    let (right, home) = (settings(Token::random()), Some(Ipv4Addr::LOCALHOST.into()));
    let data_listener = streams::DataListener::open(home, 0, right.clone()).unwrap();
    let port = data_listener.address().unwrap().1;
    let _silent = std::net::TcpStream::connect(("127.0.0.1", port)).unwrap();
    let wrong = streams::dial((home, "127.0.0.1", port), 2, &settings(Token::random()));
    assert!(matches!(wrong, Err(Error::WrongToken)));
    let dialled = streams::dial((home, "127.0.0.1", port), 2, &right).unwrap();
    assert_eq!((dialled.len(), data_listener.collect(2).unwrap().len()), (2, 2));
}
