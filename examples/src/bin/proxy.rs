//! A TCP proxy that says each second how much it has moved.
//!
//! ```sh
//! cargo run --bin proxy -- 127.0.0.1:8081 127.0.0.1:8080
//! ```

use std::time::Duration;
use std::{env, io};

use pagepass::tokio::Transfer;
use tokio::net::{TcpListener, TcpStream};

#[tokio::main]
async fn main() -> io::Result<()> {
    let (Some(address), Some(backend)) = (env::args().nth(1), env::args().nth(2)) else {
        return Err(io::Error::other("usage: proxy ADDRESS BACKEND"));
    };
    let listener = TcpListener::bind(address).await?;
    eprintln!("listening on {}", listener.local_addr()?);
    // Clones share their counts, so this one has the sum of all connections.
    let transfer = Transfer::new();
    tokio::spawn(report(transfer.clone()));
    loop {
        let (client, peer) = listener.accept().await?;
        let (backend, transfer) = (backend.clone(), transfer.clone());
        tokio::spawn(async move {
            match relay(client, &backend, &transfer).await {
                Ok((up, down)) => eprintln!("{peer} sent {up} bytes and got {down}"),
                Err(error) => eprintln!("{peer}: {error}"),
            }
        });
    }
}

async fn relay(
    mut client: TcpStream,
    backend: &str,
    transfer: &Transfer,
) -> io::Result<(u64, u64)> {
    let mut backend = TcpStream::connect(backend).await?;
    client.set_nodelay(true)?;
    backend.set_nodelay(true)?;
    transfer.copy_bidirectional(&mut client, &mut backend).await
}

async fn report(transfer: Transfer) {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let (up, down) = (transfer.forward(), transfer.backward());
        eprintln!("{} bytes up, {} down, mostly by {:?}", up.bytes(), down.bytes(), down.method());
    }
}
