use std::fs;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use pagepass_testkit::{Daemon, assert_same, bytes, eventually, need};
use pagepass_tls::Identity;

use super::Folder;
use super::mock::Mock;

const LEN: usize = 12 << 20;

/// Serves one file under several rules, with and without TLS.
struct Nginx {
    folder: Folder,
    ports: [u16; 2],
    _daemon: Daemon,
}

impl Nginx {
    fn start() -> Self {
        let folder = Folder::new();
        let free = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let ports @ [plain, secure] = free.map(|listener| listener.local_addr().unwrap().port());
        let root = folder.0.path().display();
        let config = format!(
            "daemon off; master_process off; pid pid; events {{}}
            http {{
                log_format short '$status $http_range'; access_log log short;
                client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t;
                uwsgi_temp_path t; scgi_temp_path t;
                limit_conn_zone $binary_remote_addr zone=clients:1m;
                server {{
                    listen 127.0.0.1:{plain}; listen 127.0.0.1:{secure} ssl;
                    ssl_protocols TLSv1.2 TLSv1.3; ssl_certificate pem; ssl_certificate_key pem;
                    location /fast/ {{ alias {root}/; }}
                    location /slow/ {{ alias {root}/; limit_rate 2m; }}
                    location /lone/ {{ alias {root}/; limit_rate 4m; limit_conn clients 1; }}
                    location /whole/ {{ alias {root}/; max_ranges 0; }}
                    location /down/ {{ return 302 http://localhost:{plain}/fast/f; }}
                }}
            }}"
        );
        let pem = Identity::self_signed_pem(&["localhost", "files.test"]).unwrap();
        for (name, content) in [
            ("conf", config.into()),
            ("pem", pem.into()),
            ("f", bytes(1, LEN)),
            ("empty", Vec::new()),
        ] {
            fs::write(folder.path(name), content).unwrap();
        }
        let mut command = Command::new("nginx");
        let _daemon =
            Daemon::start(command.args(["-e", "stderr", "-c", "conf", "-p"]).arg(folder.0.path()));
        eventually("nginx listens", || TcpStream::connect(("127.0.0.1", secure)).is_ok());
        Self { folder, ports, _daemon }
    }

    fn http(&self, path: &str) -> String {
        format!("http://localhost:{}{path}", self.ports[0])
    }

    fn https(&self, path: &str) -> String {
        format!("https://localhost:{}{path}", self.ports[1])
    }

    fn cacert(&self) -> String {
        format!("--cacert={}", self.folder.path("pem").display())
    }

    fn logged(&self, start: &str) -> usize {
        let log = fs::read_to_string(self.folder.path("log")).unwrap();
        log.lines().filter(|line| line.starts_with(start)).count()
    }
}

#[test]
fn each_way_gives_the_same_bytes_and_says_which_ran() {
    need!("nginx");
    let nginx = Nginx::start();
    for (url, flag, method) in [
        (nginx.http("/fast/f"), "--jobs=4", "splice"),
        (nginx.http("/fast/f"), "--method=read-write", "read-write"),
        (nginx.http("/whole/f"), "--jobs=4", "splice"),
        (nginx.https("/fast/f"), &nginx.cacert(), "read-write"),
    ] {
        let folder = Folder::new();
        let totals = folder.download(&[&url, ".", flag]);
        assert_same(&folder.read("f"), &bytes(1, LEN));
        assert!(
            totals["methods"][method]["bytes"].as_u64() > Some(LEN as u64 * 9 / 10),
            "{totals}"
        );
        assert_eq!(
            (&totals["bytes"], &totals["methods"][method]["files"]),
            (&LEN.into(), &1.into())
        );
    }
    let folder = Folder::new();
    folder.download(&[&nginx.http("/fast/empty"), "."]);
    assert_eq!(folder.read("empty"), b"");
}

#[test]
fn a_slow_server_is_asked_for_several_ranges_at_once() {
    need!("nginx");
    let (nginx, folder) = (Nginx::start(), Folder::new());
    let totals = folder.download(&[&nginx.https("/slow/f"), ".", "--jobs=4", &nginx.cacert()]);
    assert_same(&folder.read("f"), &bytes(1, LEN));
    assert_eq!(totals["bytes"], LEN);
    eventually("nginx has logged the ranges", || nginx.logged("206 bytes=") >= 3);
}

#[test]
fn a_server_that_allows_one_connection_gets_one() {
    need!("nginx");
    let (nginx, folder) = (Nginx::start(), Folder::new());
    folder.download(&[&nginx.http("/lone/f"), ".", "--jobs=4"]);
    assert_same(&folder.read("f"), &bytes(1, LEN));
    assert!((1..10).contains(&nginx.logged("503")), "{}", nginx.logged("503"));
}

#[test]
fn a_killed_download_resumes() {
    need!("nginx");
    let (nginx, folder) = (Nginx::start(), Folder::new());
    let url = nginx.http("/fast/f");
    let killed = Daemon::start(&mut folder.command(&[&url, ".", "--rate-limit=1M"]));
    let part = folder.path(".f.pagepass-part");
    eventually("some has arrived", || {
        fs::read(&part).is_ok_and(|part| part.starts_with(&bytes(1, LEN)[..200_000]))
    });
    drop(killed);
    assert!(!folder.path("f").exists());
    let totals = folder.download(&[&url, "."]);
    let [resumed, moved] = ["resumed_bytes", "bytes"].map(|key| totals[key].as_u64().unwrap());
    assert!(resumed > 0 && resumed + moved == LEN as u64, "{totals}");
    assert_same(&folder.read("f"), &bytes(1, LEN));
    assert_eq!(folder.names(), ["f"]);
}

#[test]
fn https_is_verified_and_not_left_without_a_checksum() {
    need!("nginx");
    let (nginx, folder) = (Nginx::start(), Folder::new());
    let (url, cacert) = (nginx.https("/fast/f"), nginx.cacert());
    fs::write(nginx.folder.path("other"), Identity::self_signed_pem(&["localhost"]).unwrap())
        .unwrap();
    folder.fails(1, &[&url, ".", &cacert.replace("/pem", "/other")], "no trusted authority");
    folder.fails(1, &[&url.replace("localhost", "127.0.0.1"), ".", &cacert], "not valid for name");
    folder.fails(
        1,
        &[&nginx.http("/fast/f").replace("http:", "https:"), ".", &cacert],
        "use http://",
    );
    folder.fails(1, &[&nginx.https("/down/f"), ".", &cacert], "not encrypted");
    assert!(folder.names().is_empty());

    let checksum = format!("--checksum=blake3:{}", blake3::hash(&bytes(1, LEN)));
    folder.download(&[&nginx.https("/down/f"), ".", &cacert, &checksum]);
    pagepass_testkit::run(
        folder.command(&[&url, "g"]).env("SSL_CERT_FILE", nginx.folder.path("pem")),
    );
    assert_same(&folder.read("f"), &folder.read("g"));
}

#[test]
fn https_tunnels_through_a_proxy() {
    need!("nginx");
    let (nginx, folder) = (Nginx::start(), Folder::new());
    let port = nginx.ports[1];
    let proxy = Mock::with_socket(move |_, near| {
        let far = TcpStream::connect(("127.0.0.1", port)).unwrap();
        (&near).write_all(b"HTTP/1.1 200 Connected\r\n\r\n").unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| std::io::copy(&mut &near, &mut &far));
            let _ = std::io::copy(&mut &far, &mut &near);
        });
    });
    let mut command = folder.command(&["https://files.test/fast/f", ".", &nginx.cacert()]);
    pagepass_testkit::run(command.env("https_proxy", proxy.url("")));
    assert_eq!(proxy.requests()[0].lines[0], "CONNECT files.test:443 HTTP/1.1");
    assert_same(&folder.read("f"), &bytes(1, LEN));
}
