//! The HTTP endpoint. It has its own threads, so a scrape never touches a worker.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::net::sockopt::{Timeout, set_socket_timeout};

use super::Page;
use crate::base::failure::Failure;
use crate::net::{AcceptThread, answer_each};

/// For a request to arrive, and for each write of the reply.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Answers `GET /metrics` on a listening socket with what `render` writes.
pub fn serve(
    listener: impl AsFd + Send + 'static,
    render: impl Fn(&mut Page) + Send + Sync + 'static,
) -> Result<AcceptThread, Failure> {
    answer_each("metrics", listener, move |client| drop(answer(client, &render)))
}

fn answer(client: OwnedFd, render: &dyn Fn(&mut Page)) -> io::Result<()> {
    set_socket_timeout(&client, Timeout::Recv, Some(TIMEOUT))?;
    set_socket_timeout(&client, Timeout::Send, Some(TIMEOUT))?;
    let mut client = File::from(client);
    let (method, path) = request(&mut client)?;
    let (status, body) = match (method.as_str(), path.split('?').next()) {
        ("GET" | "HEAD", Some("/metrics" | "/")) => {
            let mut page = Page::default();
            let version = [("version", env!("CARGO_PKG_VERSION"))];
            page.gauge("build_info", "The running version.").sample(&version, 1);
            render(&mut page);
            ("200 OK", page.text)
        }
        ("GET" | "HEAD", _) => ("404 Not Found", "The metrics are at /metrics.\n".to_owned()),
        _ => ("405 Method Not Allowed\r\nAllow: GET, HEAD", "Use GET.\n".to_owned()),
    };
    let reply = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if method == "HEAD" { "" } else { &body },
    );
    client.write_all(reply.as_bytes())
}

/// Reads a request's head, and returns its method and path.
fn request(client: &mut File) -> io::Result<(String, String)> {
    let (start, mut head, mut len) = (Instant::now(), vec![0; 16 << 10], 0);
    while start.elapsed() < TIMEOUT {
        match client.read(&mut head[len..])? {
            0 => break,
            read => len += read,
        }
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut request = httparse::Request::new(&mut headers);
        if request.parse(&head[..len]).map_err(io::Error::other)?.is_complete() {
            let owned = |text: Option<&str>| text.unwrap_or_default().to_owned();
            return Ok((owned(request.method), owned(request.path)));
        }
    }
    Err(io::ErrorKind::InvalidData.into())
}

#[test]
fn a_scrape_sums_the_workers_while_another_client_is_silent() {
    use std::net::{TcpListener, TcpStream};

    let counters = super::PerWorker::<super::Counter>::new(2);
    counters.of(0).add(5);
    counters.handle(1).sub(2);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let render = move |page: &mut Page| {
        page.gauge("open", "Open.").sample(&[("a", "x\"\n"), ("b", "y")], counters.sum(|c| c));
    };
    serve(listener, render).unwrap();

    let _silent = TcpStream::connect(address).unwrap();
    let mut client = TcpStream::connect(address).unwrap();
    client.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
    let reply = io::read_to_string(client).unwrap();
    assert!(reply.ends_with(" gauge\npagepass_open{a=\"x\\\"\\n\",b=\"y\"} 3\n"), "{reply}");
}
