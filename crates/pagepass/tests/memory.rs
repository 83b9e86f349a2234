//! `BufferSender`. Loopback always copies in the end, but only when the peer's socket takes the
//! packet, so buffers that wait behind a closed window are really lent.

use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::thread;

use pagepass::BufferSender;
use pagepass_testkit::{assert_same, bytes};

fn tcp() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0)
}

fn read_all(mut from: TcpStream) -> Vec<u8> {
    let mut all = Vec::new();
    from.read_to_end(&mut all).unwrap();
    all
}

/// Wipes its bytes when it is dropped, as reused memory would be.
struct Wiped(Vec<u8>, std::sync::mpsc::Sender<Vec<u8>>);

impl AsRef<[u8]> for Wiped {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Wiped {
    fn drop(&mut self) {
        self.0.fill(0);
        let _ = self.1.send(std::mem::take(&mut self.0));
    }
}

#[test]
fn buffers_of_all_sizes_arrive_and_lending_stops_once_the_kernel_copies() {
    let ((socket, peer), (pool, returned)) = (tcp(), std::sync::mpsc::channel());
    let reader = thread::spawn(|| read_all(peer));
    let buffers = [1 << 20, 0, 1, 20_000, 3 << 20].map(|len| bytes(len as u64, len));
    let mut sender = BufferSender::new(socket);
    assert_eq!(sender.is_zero_copy(), cfg!(zero_copy));
    buffers.iter().for_each(|buffer| sender.send(Wiped(buffer.clone(), pool.clone())).unwrap());
    sender.flush().unwrap();
    assert_eq!((sender.held(), returned.try_iter().count()), (0, 5));
    assert_eq!((sender.lent() > 0, sender.is_zero_copy()), (cfg!(zero_copy), false));

    let lent = sender.lent();
    sender.send(Wiped(buffers[0].clone(), pool)).unwrap();
    assert_eq!((sender.lent(), sender.held()), (lent, 0));
    drop(sender);
    assert_same(&reader.join().unwrap(), &[buffers.concat(), buffers[0].clone()].concat());
}

#[cfg(zero_copy)]
#[test]
fn a_buffer_in_flight_outlives_its_sender() {
    let ((socket, peer), (pool, returned)) = (tcp(), std::sync::mpsc::channel());
    socket.set_nonblocking(true).unwrap();
    let (data, mut sender) = (bytes(1, 32 << 20), BufferSender::new(socket));
    let full = sender.send(Wiped(data.clone(), pool)).unwrap_err();
    assert_eq!(full.kind(), std::io::ErrorKind::WouldBlock);
    let lent = sender.lent() as usize;
    drop(sender);
    assert!(returned.try_recv().is_err(), "the kernel still refers to it");
    let arrived = read_all(peer);
    assert_same(&arrived, &data[..arrived.len().max(lent)]);
    returned.recv_timeout(pagepass_testkit::PATIENCE).unwrap();
}

#[test]
fn a_peer_that_resets_is_an_error() {
    let (socket, peer) = tcp();
    let mut sender = BufferSender::new(socket);
    thread::spawn(move || peer.peek(&mut [0]));
    assert!(sender.send(vec![1; 64 << 20]).and_then(|()| sender.flush()).is_err());
}
