use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use pagepass_testkit::PATIENCE;
use rustix::net::{AddressFamily, SocketType, sockopt};

/// An HTTP/1 client that sends exactly the bytes that it is given.
pub struct Client(pub BufReader<TcpStream>);

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    /// With names in lower case.
    pub fields: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Client {
    pub fn connect(address: SocketAddr) -> Self {
        Self::new(TcpStream::connect(address).unwrap())
    }

    /// With a small receive buffer, so that the server's writes come up short.
    pub fn narrow(address: SocketAddr) -> Self {
        let socket = rustix::net::socket_with(
            AddressFamily::INET,
            SocketType::STREAM,
            rustix::net::SocketFlags::CLOEXEC,
            None,
        )
        .unwrap();
        sockopt::set_socket_recv_buffer_size(&socket, 8 << 10).unwrap();
        rustix::net::connect(&socket, &address).unwrap();
        Self::new(socket.into())
    }

    fn new(socket: TcpStream) -> Self {
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_write_timeout(Some(PATIENCE)).unwrap();
        Self(BufReader::new(socket))
    }

    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
        self
    }

    /// Sends a request's head. It adds `Host` unless `fields` has one.
    pub fn begin(&mut self, method: &str, path: &str, fields: &[&str]) -> &mut Self {
        let host = if fields.iter().any(|field| field.starts_with("Host:")) {
            ""
        } else {
            "Host: test\r\n"
        };
        let fields: String = fields.iter().flat_map(|field| [field, "\r\n"]).collect();
        self.send(format!("{method} {path} HTTP/1.1\r\n{host}{fields}\r\n"))
    }

    pub fn ask(&mut self, method: &str, path: &str, fields: &[&str], body: &[u8]) -> Reply {
        let length = format!("Content-Length: {}", body.len());
        let length: &[&str] = if body.is_empty() { &[] } else { &[&length] };
        self.begin(method, path, &[fields, length].concat()).send(body);
        if method == "HEAD" { self.head() } else { self.reply() }
    }

    pub fn get(&mut self, path: &str) -> Reply {
        self.ask("GET", path, &[], b"")
    }

    /// Reads a response's head, and leaves its body.
    pub fn head(&mut self) -> Reply {
        let line = self.line();
        let status =
            line.strip_prefix("HTTP/1.1 ").unwrap_or_else(|| panic!("not a status line: {line:?}"));
        let fields = std::iter::repeat_with(|| self.line())
            .take_while(|line| !line.is_empty())
            .map(|line| {
                let (name, value) = line.split_once(':').unwrap();
                (name.to_lowercase(), value.trim().to_owned())
            });
        Reply { status: status[..3].parse().unwrap(), fields: fields.collect(), body: Vec::new() }
    }

    pub fn reply(&mut self) -> Reply {
        let mut reply = self.head();
        if let Some(len) = reply.field("content-length") {
            reply.body = self.bytes(len.parse().unwrap());
        } else if reply.field("transfer-encoding") == Some("chunked") {
            while let len @ 1.. = usize::from_str_radix(&self.line(), 16).unwrap() {
                reply.body.extend(self.bytes(len));
                assert_eq!(self.line(), "");
            }
            assert_eq!(self.line(), "");
        } else if !matches!(reply.status, 100 | 204 | 304) {
            reply.body = self.rest();
        }
        reply
    }

    pub fn bytes(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    /// Everything up to a clean end; a reset fails the test.
    pub fn rest(&mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.0.read_to_end(&mut bytes).unwrap();
        bytes
    }

    fn line(&mut self) -> String {
        let mut line = String::new();
        self.0.read_line(&mut line).unwrap();
        line.strip_suffix("\r\n").unwrap_or_else(|| panic!("not a whole line: {line:?}")).into()
    }
}

impl Reply {
    pub fn field(&self, name: &str) -> Option<&str> {
        self.fields.iter().find(|(own, _)| own == name).map(|(_, value)| &**value)
    }

    /// A request field whose value is this reply's field `name`.
    pub fn echo(&self, name: &str, as_field: &str) -> String {
        format!("{as_field}: {}", self.field(name).unwrap())
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    /// The status and the body, to compare in one assertion.
    pub fn outcome(&self) -> (u16, &[u8]) {
        (self.status, &self.body)
    }
}
