//! Files that are read while they grow.

mod ffmpeg;
mod files;
mod readers;
mod uploads;

use std::fs::OpenOptions;
use std::io::{BufRead, Read, Write};

use pagepass_testkit::eventually;

use crate::support::{Client, Reply, Server, Site};

const TOKEN: &str = "0123456789abcdef0123456789";
const AUTH: &str = "Authorization: Bearer 0123456789abcdef0123456789";

/// A live site that takes uploads.
fn serve(flags: &[&str]) -> Server {
    let site = Site::new();
    let token = site.write_beside("token", TOKEN);
    site.serve(&[&["--live", "--upload", "--token-file", &token], flags].concat())
}

fn append(site: &Site, name: &str, bytes: impl AsRef<[u8]>) {
    let mut file = OpenOptions::new().append(true).open(site.path(name)).unwrap();
    file.write_all(bytes.as_ref()).unwrap();
}

/// A client that reads a chunked response as it comes.
struct Viewer {
    client: Client,
    head: Reply,
    /// Received and not yet expected.
    unread: Vec<u8>,
}

#[derive(Debug, PartialEq)]
enum Ending {
    Whole,
    Cut,
}

impl Viewer {
    fn new(server: &Server, path: &str, fields: &[&str]) -> Self {
        Self::on(server.connect(), path, fields)
    }

    fn on(mut client: Client, path: &str, fields: &[&str]) -> Self {
        let head = client.begin("GET", path, fields).head();
        assert_eq!(head.field("transfer-encoding"), Some("chunked"), "{head:?}");
        Self { client, head, unread: Vec::new() }
    }

    fn offset(&self) -> usize {
        self.head.field("live-offset").unwrap().parse().unwrap()
    }

    /// Reads one chunk, or as much as there is of it.
    fn chunk(&mut self) -> Result<(), Ending> {
        let cut = |error: std::io::Error| {
            assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
            Ending::Cut
        };
        let mut line = String::new();
        self.client.0.read_line(&mut line).map_err(cut)?;
        let size = line.strip_suffix("\r\n").ok_or(Ending::Cut)?;
        let len = u64::from_str_radix(size, 16).unwrap();
        (&mut self.client.0).take(len).read_to_end(&mut self.unread).map_err(cut)?;
        self.client.0.read_exact(&mut [0; 2]).map_err(|_| Ending::Cut)?;
        if len == 0 { Err(Ending::Whole) } else { Ok(()) }
    }

    #[track_caller]
    fn expect(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        let bytes = bytes.as_ref();
        while self.unread.len() < bytes.len() {
            self.chunk().unwrap();
        }
        pagepass_testkit::assert_same(self.unread.drain(..bytes.len()).as_slice(), bytes);
        self
    }

    fn rest(&mut self) -> (Vec<u8>, Ending) {
        let ending = std::iter::repeat_with(|| self.chunk()).find_map(Result::err).unwrap();
        (std::mem::take(&mut self.unread), ending)
    }

    #[track_caller]
    fn ends(&mut self, ending: Ending) {
        assert_eq!(self.rest(), (Vec::new(), ending));
    }
}

/// A chunked PUT that the server has taken on.
struct Sender(Client);

impl Sender {
    fn new(server: &Server, path: &str, fields: &[&str]) -> Self {
        let own = [AUTH, "Transfer-Encoding: chunked", "Expect: 100-continue"];
        let mut client = server.connect();
        assert_eq!(client.begin("PUT", path, &[&own, fields].concat()).head().status, 100);
        Self(client)
    }

    fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        let bytes = bytes.as_ref();
        self.0.send(format!("{:x}\r\n", bytes.len())).send(bytes).send("\r\n");
        self
    }

    fn finish(&mut self) -> u16 {
        self.0.send("0\r\n\r\n").reply().status
    }
}

/// Waits until `len` bytes of `path` have arrived.
fn await_len(server: &Server, path: &str, len: usize) {
    eventually("the bytes arrive", || {
        let reply = server.connect().ask("HEAD", path, &["Range: bytes=0-"], b"");
        reply.field("content-range").is_some_and(|it| it.ends_with(&format!("-{}/*", len - 1)))
    });
}
