//! An HTTPS client on rustls's own record layer, which the server does not use.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::support::Server;

/// Connections that are made with one of these resume each other.
#[derive(Clone)]
pub struct Trust(Arc<ClientConfig>);

pub struct Secure(pub BufReader<StreamOwned<ClientConnection, TcpStream>>);

impl Trust {
    /// In the certificates of these files, as they are now.
    pub fn new(files: &[&str]) -> Self {
        Self::with_versions(files, rustls::DEFAULT_VERSIONS)
    }

    pub fn with_versions(
        files: &[&str],
        versions: &[&'static rustls::SupportedProtocolVersion],
    ) -> Self {
        let mut roots = RootCertStore::empty();
        for file in files {
            roots.add(CertificateDer::from_pem_file(file).unwrap()).unwrap();
        }
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder =
            ClientConfig::builder_with_provider(provider).with_protocol_versions(versions).unwrap();
        Self(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()))
    }

    pub fn of(server: &Server) -> Self {
        Self::new(&[&server.beside("site.pem")])
    }

    pub fn connect(&self, server: &Server) -> Secure {
        self.over(server.connect().0.into_inner(), "localhost")
    }

    pub fn over(&self, socket: TcpStream, name: &str) -> Secure {
        let name = name.to_owned().try_into().unwrap();
        let connection = ClientConnection::new(Arc::clone(&self.0), name).unwrap();
        Secure(BufReader::new(StreamOwned::new(connection, socket)))
    }
}

impl Secure {
    pub fn tls(&mut self) -> &mut ClientConnection {
        &mut self.0.get_mut().conn
    }

    pub fn send(&mut self, text: &str) -> io::Result<()> {
        self.0.get_mut().write_all(text.as_bytes())?;
        self.0.get_mut().flush()
    }

    /// The body of a 200.
    pub fn get(&mut self, path: &str) -> io::Result<Vec<u8>> {
        self.send(&request(path, ""))?;
        self.body()
    }

    /// Reads the head of a 200, and returns its length.
    pub fn head(&mut self) -> io::Result<usize> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if self.0.read_line(&mut head)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        assert!(head.starts_with("HTTP/1.1 200"), "{head}");
        Ok(head
            .lines()
            .find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok())
            .unwrap())
    }

    pub fn body(&mut self) -> io::Result<Vec<u8>> {
        let mut body = vec![0; self.head()?];
        self.0.read_exact(&mut body).map(|()| body)
    }

    /// Whether close_notify comes next.
    pub fn ends_cleanly(&mut self) -> bool {
        matches!(self.0.read(&mut [0]), Ok(0))
    }
}

pub fn request(path: &str, fields: &str) -> String {
    format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n{fields}\r\n")
}
