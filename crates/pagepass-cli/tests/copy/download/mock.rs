//! A server that answers each request as the test says, and then hangs up.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

pub struct Mock {
    pub address: SocketAddr,
    requests: Arc<Mutex<Vec<Request>>>,
}

#[derive(Clone, Debug)]
pub struct Request {
    /// From 0, in the order of arrival.
    pub number: usize,
    pub lines: Vec<String>,
}

impl Mock {
    pub fn new(answer: impl Fn(&Request) -> Vec<u8> + Send + Sync + 'static) -> Self {
        Self::with_socket(move |request, mut socket| drop(socket.write_all(&answer(request))))
    }

    pub fn with_socket(answer: impl Fn(&Request, TcpStream) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self { address: listener.local_addr().unwrap(), requests: Arc::default() };
        let (answer, requests) = (Arc::new(answer), Arc::clone(&mock.requests));
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let lines = BufReader::new(&socket).lines().map_while(Result::ok);
                let lines = lines.take_while(|line| !line.is_empty()).collect();
                let mut requests = requests.lock().unwrap();
                let (request, answer) = (Request { number: requests.len(), lines }, answer.clone());
                requests.push(request.clone());
                std::thread::spawn(move || answer(&request, socket));
            }
        });
        mock
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}

impl Request {
    pub fn target(&self) -> &str {
        self.lines[0].split(' ').nth(1).unwrap()
    }

    pub fn field(&self, name: &str) -> Option<&str> {
        self.lines.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    /// The first and last byte asked for, of a file of `len` bytes.
    pub fn range(&self, len: usize) -> Option<(usize, usize)> {
        let (first, last) = self.field("Range")?.strip_prefix("bytes=")?.split_once('-')?;
        Some((first.parse().ok()?, last.parse().unwrap_or(len - 1)))
    }

    /// The right answer of a server that has `content` under the tag `"tag"`.
    pub fn answer(&self, content: &[u8], tag: &str) -> Vec<u8> {
        let (tag, fields) = (format!("\"{tag}\""), format!("ETag: \"{tag}\"\r\n"));
        match self.range(content.len()).filter(|_| self.field("If-Range").is_none_or(|t| t == tag))
        {
            Some((first, last)) => partial(content, first, last, &fields),
            None => response("200 OK", &fields, content),
        }
    }
}

pub fn response(status: &str, fields: &str, body: &[u8]) -> Vec<u8> {
    let head = format!("HTTP/1.1 {status}\r\n{fields}Content-Length: {}\r\n\r\n", body.len());
    [head.as_bytes(), body].concat()
}

pub fn partial(content: &[u8], first: usize, last: usize, fields: &str) -> Vec<u8> {
    let fields = format!("{fields}Content-Range: bytes {first}-{last}/{}\r\n", content.len());
    response("206 Partial Content", &fields, &content[first..=last])
}

pub fn redirect(location: &str) -> Vec<u8> {
    response("302 Found", &format!("Location: {location}\r\n"), b"")
}

/// At most the first `len` bytes of an answer.
pub fn cut(mut answer: Vec<u8>, len: usize) -> Vec<u8> {
    answer.truncate(len);
    answer
}
