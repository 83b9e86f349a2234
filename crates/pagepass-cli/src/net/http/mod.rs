//! A blocking HTTP/1.1 client, for downloads and ACME. It is our own because a download must
//! reach the socket to splice from it.

mod connection;
mod cookies;
mod error;
mod proxy;
mod response;
mod url;

use std::io;
use std::sync::OnceLock;
use std::time::Duration;

use pagepass_http::field;
use pagepass_tls::Client;

pub use connection::Connection;
pub use cookies::Cookies;
pub use error::{Busy, Untrusted, cause};
use proxy::Proxies;
pub use response::Response;
pub use url::Url;

/// Makes connections and requests. Threads may share one.
pub struct Agent {
    /// The system's authorities take milliseconds to read, so plain HTTP does without.
    tls: OnceLock<Result<Client, String>>,
    proxies: Proxies,
    /// How long a server may be silent.
    timeout: Duration,
}

pub struct Request<'a> {
    pub method: &'a str,
    pub url: &'a Url,
    /// No name or value may hold a line break.
    pub fields: &'a [(&'a str, &'a str)],
    pub body: Option<&'a [u8]>,
}

impl Agent {
    /// Without `tls`, it trusts the system's authorities. It uses the environment's proxies.
    pub fn new(tls: Option<Client>, timeout: Duration) -> Self {
        let tls = tls.map_or_else(OnceLock::new, |client| Ok(client).into());
        Self { tls, proxies: Proxies::new(|name| std::env::var(name).ok()), timeout }
    }

    /// Returns once the head of the response is here. `idle` is used if it leads to the same
    /// server; if that has closed it meanwhile, the request is sent again on a new connection.
    pub fn send(&self, request: &Request<'_>, idle: Option<Connection>) -> io::Result<Response> {
        if let Some(connection) = idle.filter(|idle| idle.url.same_origin(request.url)) {
            match self.exchange(request, connection) {
                Err(error) if is_hang_up(&error) => {}
                result => return result,
            }
        }
        self.exchange(request, self.connect(request.url)?)
    }

    fn exchange(&self, request: &Request<'_>, mut connection: Connection) -> io::Result<Response> {
        let url = request.url;
        let proxy = self.proxies.find(url)?.filter(|_| !url.is_https());
        let origin = if proxy.is_some() { url.origin() } else { String::new() };
        let mut out = head(request.method, &(origin + url.target()), &url.authority(), proxy);
        let is_given =
            |name| request.fields.iter().any(|(given, _)| given.eq_ignore_ascii_case(name));
        if !is_given("User-Agent") {
            field::push(&mut out, "User-Agent", concat!("pagepass/", env!("CARGO_PKG_VERSION")));
        }
        if let Some(credentials) = url.credentials().filter(|_| !is_given("Authorization")) {
            field::push(&mut out, "Authorization", credentials);
        }
        for (name, value) in request.fields {
            field::push(&mut out, name, value);
        }
        if let Some(body) = request.body {
            field::push_number(&mut out, "Content-Length", body.len() as u64);
        }
        out.extend_from_slice(b"\r\n");
        out.extend_from_slice(request.body.unwrap_or_default());
        connection.write_all(&out)?;
        Response::read(connection, request.method)
    }

    fn connect(&self, url: &Url) -> io::Result<Connection> {
        let proxy = self.proxies.find(url)?;
        let mut connection = Connection::open(proxy.unwrap_or(url), self.timeout)?;
        connection.url = url.clone();
        if !url.is_https() {
            return Ok(connection);
        }
        if proxy.is_some() {
            let far_end = url.host_and_port();
            connection.write_all(
                &[head("CONNECT", &far_end, &far_end, proxy), b"\r\n".into()].concat(),
            )?;
            let response = Response::read(connection, "CONNECT")?;
            if let Some(busy) = response.busy("the proxy") {
                return Err(io::Error::other(busy));
            }
            let refusal = format!("the proxy answered {}", response.status_line());
            connection = response.into_tunnel().ok_or_else(|| invalid(refusal))?;
        }
        let tls = self.tls.get_or_init(|| Client::system().map_err(|error| error.to_string()));
        connection.secure(tls.as_ref().map_err(invalid)?)?;
        Ok(connection)
    }
}

fn head(method: &str, target: &str, host: &str, proxy: Option<&Url>) -> Vec<u8> {
    let mut out = format!("{method} {target} HTTP/1.1\r\nHost: {host}\r\n").into_bytes();
    if let Some(credentials) = proxy.and_then(Url::credentials) {
        field::push(&mut out, "Proxy-Authorization", credentials);
    }
    out
}

fn is_hang_up(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}

/// An error that trying again will not cure.
pub fn invalid(message: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.to_string())
}
