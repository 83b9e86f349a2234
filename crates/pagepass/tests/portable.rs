//! The blocking copy as other systems than Linux have it. `PAGEPASS_PORTABLE=1` runs these on Linux.

#![cfg(not(zero_copy))]

use std::io::{ErrorKind, Read, Seek, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use pagepass::copy::{Copier, Reason, Span, copy};
use pagepass::{Method, Side};
use pagepass_testkit::{assert_same, bytes};

fn tcp() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0)
}

#[test]
fn a_file_passes_through_a_socket_into_another_at_offsets() {
    let data = bytes(1, 9 << 20);
    for nonblocking in [false, true] {
        let (mut source, mut sink) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
        source.write_all(&data).unwrap();
        let (near, far) = tcp();
        [&near, &far].iter().for_each(|end| end.set_nonblocking(nonblocking).unwrap());
        let sender = std::thread::spawn(move || {
            Copier::new().copy(source, near, Span::all().source_offset(5))
        });
        Copier::new().copy(&far, &sink, Span::all().sink_offset(2)).unwrap();
        let sent = sender.join().unwrap().unwrap();
        assert_eq!(sent.method(), Some(Method::ReadWrite));
        assert!(sent.skipped().map(|(_, why)| why).eq([Reason::NotLinux; 5]));

        let mut arrived = Vec::new();
        assert_eq!(sink.stream_position().unwrap(), 0);
        sink.read_to_end(&mut arrived).unwrap();
        assert_same(&arrived, &[&[0, 0], &data[5..]].concat());
    }
}

#[test]
fn a_timeout_holds_and_a_forced_method_says_why_not() {
    let ((_peer, silent), sink) = (tcp(), tempfile::tempfile().unwrap());
    silent.set_read_timeout(Some(Duration::from_millis(10))).unwrap();
    let error = copy(&silent, &sink).unwrap_err();
    assert_eq!((error.side(), error.cause().kind()), (Side::Source, ErrorKind::TimedOut));
    let error = Copier::new().only(Method::Splice).copy(&silent, &sink, Span::all()).unwrap_err();
    assert!(error.to_string().contains("only on Linux"));
}
