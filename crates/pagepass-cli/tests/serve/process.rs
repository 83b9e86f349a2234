//! The server's user, its sandbox, its supervisor and its successor.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use pagepass_testkit::{
    Daemon, PATIENCE, Signal, assert_same, bytes, eventually, is_root, need, run, skip,
};

use crate::lifecycle::{configured, refusal, under_load};
use crate::support::{Client, F, Server, Site};
use crate::uploads::TOKEN;

fn is_confined(server: &Server) -> bool {
    server.daemon.line("confined").contains("confined by Landlock")
}

#[test]
fn root_is_given_up_in_every_thread_after_binding() {
    if !is_root() {
        skip!("only root can change its user");
    }
    let site = Site::new();
    site.write("secret", "");
    fs::set_permissions(site.path("secret"), fs::Permissions::from_mode(0o600)).unwrap();
    assert!(refusal(&site, &["root", "--user", "no-such-user"]).1.contains("there is no user"));
    fs::set_permissions(site.beside(""), fs::Permissions::from_mode(0o755)).unwrap();
    let server = site.serve(&["--user", "65534:65534", "--access-log", "log"]);
    server.daemon.line("running as 65534:65534");
    assert_eq!(["/F", "/secret"].map(|path| server.get(path, &[]).status), [200, 403]);
    for task in fs::read_dir(format!("/proc/{}/task", server.daemon.pid())).unwrap() {
        let status = fs::read_to_string(task.unwrap().path().join("status")).unwrap();
        assert!(
            status.contains("Uid:\t65534\t65534\t65534")
                && status.contains("CapPrm:\t0000000000000000"),
            "{status}"
        );
    }
    assert_eq!(fs::metadata(server.beside("log")).unwrap().uid(), 65534);
}

#[test]
fn a_confined_server_swaps_its_root_uploads_and_rotates_but_reaches_nothing_else() {
    let site = Site::new();
    site.write_beside("app/releases/1/F", "one");
    site.write_beside("etc/token", TOKEN);
    site.write_beside("logs/.keep", "");
    symlink("releases/1", site.beside("app/current")).unwrap();
    symlink(site.path("F"), site.beside("app/releases/1/outside")).unwrap();
    let config = "[serve]\nroot = '../app/current'\nlisten = 0\nmetrics = 0\nsandbox = true\nfollow-symlinks = true\n\
                  upload = true\ntoken-file = 'token'\naccess-log = '../logs/access'\n";
    let mut command = site.command(&["--config", &site.write_beside("etc/pagepass.toml", config)]);
    let server = site.start(&mut command);
    if !is_confined(&server) {
        skip!("this kernel has no Landlock");
    }
    let mut client = server.connect();
    assert_eq!([(); 4].map(|()| client.get("/F").text()), ["one"; 4]);
    assert!(server.metric("cache_hits_total") > 0);
    assert_eq!(client.get("/outside").status, 403);

    server.write_beside("app/releases/2/F", "two");
    symlink("releases/2", server.beside("app/next"))
        .and_then(|()| fs::rename(server.beside("app/next"), server.beside("app/current")))
        .unwrap();
    assert_eq!(client.get("/F").text(), "two");
    let bearer = format!("Authorization: Bearer {TOKEN}");
    assert_eq!(
        [("PUT", "/a/b"), ("PUT", "/F"), ("DELETE", "/a/b")]
            .map(|(method, path)| client.ask(method, path, &[&bearer], F).status),
        [201, 204, 204]
    );

    fs::rename(server.beside("logs/access"), server.beside("logs/access.1")).unwrap();
    assert!(server.reload().ends_with("reloaded"));
    assert!(fs::exists(server.beside("logs/access")).unwrap());
    server.write_beside("etc/pagepass.toml", format!("{config}mount = '/more=../root'"));
    let refused = server.reload();
    assert!(refused.contains("the sandbox does not allow (restart)"), "{refused}");
    assert_eq!(client.get("/F").body, F);
}

/// Before Linux 6.4 the size of a page can be asked of `/proc`, which the sandbox closes.
#[test]
fn a_confined_server_sends_a_large_file() {
    let (site, content) = (Site::new(), bytes(1, 1 << 20));
    site.write("large", &content);
    let server = site.serve(&["--sandbox"]);
    if !is_confined(&server) {
        skip!("the kernel has no Landlock");
    }
    assert_same(server.get("/large", &[]).outcome().1, &content);
}

#[test]
fn a_confined_server_takes_a_renewed_certificate() {
    need!("openssl", "curl");
    let site = Site::new();
    let issue = |site: &Site, serial| {
        let script = format!(
            "mkdir -p live archive; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={serial} \
             -addext subjectAltName=IP:127.0.0.1 -keyout archive/key{serial} -out archive/cert{serial}
             ln -sf ../archive/key{serial} live/key; ln -sf ../archive/cert{serial} live/cert"
        );
        run(Command::new("sh").args(["-ec", &script]).current_dir(site.beside("")));
    };
    issue(&site, 1);
    let server = site.serve(&["--sandbox", "--tls-cert", "live/cert", "--tls-key", "live/key"]);
    if !is_confined(&server) {
        skip!("this kernel has no Landlock");
    }
    issue(&server, 2);
    assert!(server.reload().ends_with("reloaded"));
    let url = format!("https://{}/F", server.address);
    assert_eq!(
        run(Command::new("curl").args(["-fsS", "--cacert", &server.beside("archive/cert2"), &url]))
            .stdout,
        F
    );
}

#[test]
fn an_activated_socket_is_served_and_the_supervisor_is_told_each_state() {
    let (site, listener) = (Site::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let supervisor = UnixDatagram::bind(site.beside("notify")).unwrap();
    supervisor.set_read_timeout(Some(PATIENCE)).unwrap();
    let told = || {
        let mut state = [0; 100];
        let len = supervisor.recv(&mut state).unwrap();
        String::from_utf8_lossy(&state[..len]).lines().next().unwrap().to_owned()
    };
    let mut early = Client::connect(listener.local_addr().unwrap());
    let mut command = Command::new("sh");
    command.args([
        "-c",
        "LISTEN_PID=$$ LISTEN_FDS=1 exec \"$0\" serve \"$1\" --sandbox 3<&0 </dev/null",
        env!("CARGO_BIN_EXE_pagepass"),
    ]);
    command
        .arg(site.path(""))
        .env("NOTIFY_SOCKET", site.beside("notify"))
        .stdin(std::os::fd::OwnedFd::from(listener));
    let server = site.start(&mut command);
    assert_eq!((told(), early.get("/F").body), ("READY=1".into(), F.into()));
    server.reload();
    assert_eq!([told(), told()], ["RELOADING=1", "READY=1"]);
    assert_eq!(server.get("/F", &[]).body, F);
    assert_eq!(server.daemon.lines().iter().filter(|line| line.contains("serving")).count(), 1);
    server.daemon.signal(Signal::TERM);
    assert_eq!(told(), "STOPPING=1");
}

#[test]
fn an_upgrade_refuses_no_connection_and_a_failed_one_changes_nothing() {
    let (site, content) = (Site::new(), bytes(1, 4 << 20));
    site.write("large", &content);
    let mut server = configured(
        site,
        "[serve]\nroot = 'root'\nlisten = 0\nmetrics = 0\nsandbox = true\nupgrade-socket = 'upgrade'",
    );
    let (address, config) = (server.address, server.beside("pagepass.toml"));
    let mut download = Client::narrow(address);
    download.begin("GET", "/large", &["Connection: close"]).head();
    let mut successors = Vec::new();
    under_load(address, || {
        assert_eq!(refusal(&server, &["--config", &config, "--access-log", "no/such/log"]).0, 1);
        server.daemon.line("this one carries on");
        for generation in 1..=3 {
            let header = format!("X-Generation: {generation}");
            successors.push(Daemon::start(
                &mut server.command(&["--config", &config, "--header", &header]),
            ));
            assert_eq!(successors[generation - 1].address("serving"), address);
            eventually("it answers", || {
                server.get("/F", &[]).field("x-generation") == Some(&generation.to_string())
            });
            successors[..generation - 1].iter_mut().for_each(|old| assert!(old.wait().success()));
            server.daemon.line("a new server has taken over");
        }
    });
    assert_same(&download.rest(), &content);
    drop(download);
    assert!(server.daemon.wait().success());
}

#[test]
fn a_certificate_opens_no_folder_to_the_sandbox_and_can_still_be_renamed_over() {
    let site = Site::new();
    let issue = |site: &Site| {
        let pem = pagepass_tls::Identity::self_signed_pem(&["localhost"]).unwrap();
        fs::rename(site.write_beside("new", &pem), site.beside("cert.pem")).unwrap();
        pagepass_tls::Identity::from_pem(pem.as_bytes()).unwrap().fingerprint()
    };
    issue(&site);
    symlink(site.write_beside("neighbour", "secret"), site.path("link")).unwrap();
    let server = site.serve(&["--sandbox", "--follow-symlinks", "--tls-cert", "cert.pem"]);
    if !is_confined(&server) {
        skip!("this kernel has no Landlock");
    }
    assert!(server.daemon.line("confined").contains(&format!("reads {};", server.beside("root"))));
    let renewed = pagepass_tls::Client::pinned(issue(&server));
    assert!(server.reload().ends_with("reloaded"));
    let (session, mut answer) = (renewed.connect("localhost").unwrap(), String::new());
    let mut client = pagepass_tls::Stream::new(session, server.connect().0.into_inner()).unwrap();
    std::io::Write::write_all(&mut client, b"GET /link HTTP/1.0\r\n\r\n").unwrap();
    std::io::Read::read_to_string(&mut client, &mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.1 403"), "{answer}");
}

#[test]
fn the_start_says_when_the_cache_is_off_for_lack_of_openat2() {
    need!("strace");
    let site = Site::new();
    let mut command = Command::new("strace");
    // With -D the server stays our child, so it is the one that is ended.
    command.args([
        "-Dfqq",
        "-o",
        "/dev/null",
        "-e",
        "trace=openat2",
        "-e",
        "inject=openat2:error=ENOSYS",
    ]);
    command.args([env!("CARGO_BIN_EXE_pagepass"), "serve", "--listen=0"]).arg(site.path(""));
    let server = site.start(&mut command);
    assert!(server.daemon.line("the file cache is off").contains("DynamicUser"));
    assert_eq!(server.get("/F", &[]).body, F);
    assert!(!Site::new().serve(&[]).daemon.lines().concat().contains("because openat2"));
}
