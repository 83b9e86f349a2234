//! The servers that `bench/crates.py` races, each on a runtime of one thread. The two of a pair
//! differ only in the lines that a user would change.
//!
//! ```text
//! contestant (pagepass | pagepass-reads | tower-http) PORT ROOT
//! contestant (pagepass-proxy | tokio-proxy | tokio-proxy-128k) PORT BACKEND_PORT
//! ```

use std::io;

use axum::Router;
use axum::serve::ListenerExt;
use tokio::net::{TcpListener, TcpStream};

#[tokio::main(flavor = "current_thread")]
async fn main() -> io::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [name, port, target] = &arguments[..] else {
        return Err(io::Error::other("usage: contestant NAME PORT (ROOT | BACKEND_PORT)"));
    };
    let listener = TcpListener::bind(format!("127.0.0.1:{port}")).await?;
    let ours = Router::new().fallback_service(pagepass_hyper::ServeDir::new(target));
    let theirs = Router::new().fallback_service(tower_http::services::ServeDir::new(target));
    let no_delay = |socket: &mut TcpStream| drop(socket.set_nodelay(true));
    match name.as_str() {
        "pagepass" => pagepass_hyper::serve(listener, ours).await,
        "pagepass-reads" => axum::serve(listener.tap_io(no_delay), ours).await,
        "tower-http" => axum::serve(listener.tap_io(no_delay), theirs).await,
        _ => loop {
            let (client, _) = listener.accept().await?;
            tokio::spawn(proxy(name.clone(), client, format!("127.0.0.1:{target}")));
        },
    }
}

async fn proxy(name: String, mut a: TcpStream, backend: String) -> io::Result<(u64, u64)> {
    let mut b = TcpStream::connect(backend).await?;
    a.set_nodelay(true)?;
    b.set_nodelay(true)?;
    match name.as_str() {
        "pagepass-proxy" => pagepass::tokio::copy_bidirectional(&mut a, &mut b).await,
        "tokio-proxy" => tokio::io::copy_bidirectional(&mut a, &mut b).await,
        _ => tokio::io::copy_bidirectional_with_sizes(&mut a, &mut b, 128 << 10, 128 << 10).await,
    }
}
