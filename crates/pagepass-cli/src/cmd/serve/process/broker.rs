//! A second process that stays outside the sandbox, to read the certificates and look up names.
//!
//! A Landlock rule for a file is lost when another file is renamed over it, which is how both a
//! certificate and `/etc/resolv.conf` are renewed. A rule for their folders would open `/etc`, or
//! `/`. The broker reads only the files that it was started with, as the server's user, and ends
//! with the server.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, PoisonError};

use crate::base::failure::{Failure, reason};
use crate::daemon::lifecycle::Account;
use crate::daemon::reactor::Signals;

/// A request is its kind and a path or name. An answer is its kind and the bytes or the reason.
const READ: u8 = 1;
const LOOK_UP: u8 = 2;
const DONE: u8 = 3;
const FAILED: u8 = 4;
/// Above the largest certificate file that is taken, so that the caller still sees it as too large.
const MAX_MESSAGE: u32 = 9 << 20;

pub struct Broker {
    files: Vec<PathBuf>,
    child: Mutex<Child>,
}

impl Broker {
    pub fn start(files: Vec<PathBuf>, user: Option<&str>) -> Result<Self, Failure> {
        let mut command = Command::new("/proc/self/exe");
        std::os::unix::process::CommandExt::arg0(&mut command, "pagepass");
        command.args(["serve", "--sandbox-broker"]).args(user.map(|user| format!("--user={user}")));
        for file in &files {
            command.arg([OsStr::new("--tls-cert="), file.as_os_str()].join(OsStr::new("")));
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let child =
            command.spawn().map_err(|e| Failure::cannot("start the sandbox's broker", e))?;
        Ok(Self { files, child: Mutex::new(child) })
    }

    pub fn has(&self, file: &Path) -> bool {
        self.files.iter().any(|own| own == file)
    }

    pub fn read(&self, file: &Path) -> io::Result<Vec<u8>> {
        self.ask(READ, file.as_os_str().as_bytes())
    }

    pub fn look_up(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        let found = self.ask(LOOK_UP, host.as_bytes())?;
        let addresses = String::from_utf8_lossy(&found).into_owned();
        Ok(addresses
            .lines()
            .filter_map(|ip| Some(SocketAddr::new(ip.parse().ok()?, port)))
            .collect())
    }

    fn ask(&self, kind: u8, request: &[u8]) -> io::Result<Vec<u8>> {
        let child = &mut *self.child.lock().unwrap_or_else(PoisonError::into_inner);
        let (input, output) =
            child.stdin.as_mut().zip(child.stdout.as_mut()).expect("both are pipes");
        match send(input, kind, request).and_then(|()| receive(output)) {
            Ok((DONE, answer)) => Ok(answer),
            Ok((_, why)) => Err(io::Error::other(String::from_utf8_lossy(&why))),
            Err(_) => Err(io::Error::other("the sandbox's broker has ended (restart the server)")),
        }
    }
}

/// The broker's side.
pub fn run(files: &[PathBuf], user: Option<&str>) -> Result<(), Failure> {
    // Signals for the server often reach all processes of its name or group.
    let _ignored = Signals::catch()?;
    user.map(|user| Account::find(user)?.assume()).transpose()?;
    while let Ok((kind, request)) = receive(io::stdin()) {
        let (kind, answer) = match answer(kind, &request, files) {
            Ok(answer) => (DONE, answer),
            Err(error) => (FAILED, reason(&error).into_bytes()),
        };
        send(io::stdout(), kind, &answer).map_err(|e| Failure::cannot("answer the server", e))?;
    }
    Ok(())
}

fn answer(kind: u8, request: &[u8], files: &[PathBuf]) -> io::Result<Vec<u8>> {
    let mut answer = Vec::new();
    if kind == LOOK_UP {
        for address in (&*String::from_utf8_lossy(request), 0).to_socket_addrs()? {
            writeln!(answer, "{}", address.ip())?;
        }
    } else {
        let file = files.iter().find(|file| *file == Path::new(OsStr::from_bytes(request)));
        let file = File::open(file.ok_or(io::ErrorKind::PermissionDenied)?)?;
        file.take(MAX_MESSAGE.into()).read_to_end(&mut answer)?;
    }
    Ok(answer)
}

fn send(mut to: impl Write, kind: u8, bytes: &[u8]) -> io::Result<()> {
    to.write_all(&[&[kind], &(bytes.len() as u32).to_be_bytes()[..], bytes].concat())?;
    to.flush()
}

fn receive(mut from: impl Read) -> io::Result<(u8, Vec<u8>)> {
    let mut head = [0; 5];
    from.read_exact(&mut head)?;
    let [kind, len @ ..] = head;
    let len = Some(u32::from_be_bytes(len)).filter(|&len| len <= MAX_MESSAGE);
    let mut bytes = vec![0; len.ok_or(io::ErrorKind::InvalidData)? as usize];
    from.read_exact(&mut bytes).map(|()| (kind, bytes))
}

#[test]
fn only_the_named_files_are_read() {
    let folder = tempfile::tempdir().unwrap();
    let [named, other] = ["named", "other"].map(|name| folder.path().join(name));
    [&named, &other].iter().for_each(|path| std::fs::write(path, "text").unwrap());
    let read =
        |path: &Path| answer(READ, path.as_os_str().as_bytes(), std::slice::from_ref(&named));
    assert_eq!(read(&named).unwrap(), b"text");
    assert_eq!(read(&other).unwrap_err().kind(), io::ErrorKind::PermissionDenied);
}
