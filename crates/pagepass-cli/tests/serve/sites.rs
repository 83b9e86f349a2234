//! Hosts, mounts, rules, and who may ask.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use crate::lifecycle::{configured, refusal};
use crate::support::{F, Site};

const CONFIG: &str = r#"
version = 1
[serve]
listen = "127.0.0.1:0"
root = "root"
clean-urls = true
header = ["X-All: top", "*.js Cache-Control: max-age=600"]

[[serve.site]]
path = "/dl"
root = "downloads"
header = "X-All: mount"

[[serve.site]]
hosts = ["Example.com", "*.example.com"]
root = "example"

[[serve.site]]
hosts = "docs.example.com"
root = "docs"
"#;

#[test]
fn hosts_and_mounts_come_from_the_file_however_it_was_saved() {
    let windows = format!("\u{feff}{}", CONFIG.replace('\n', "\r\n"));
    let shouted = CONFIG
        .replace("serve", "Serve")
        .replace("clean-urls", "CLEAN_URLS")
        .replace("root =", "Root =");
    for config in [CONFIG, &windows, &shouted] {
        let site = Site::new();
        ["downloads", "example", "docs"]
            .into_iter()
            .for_each(|name| _ = site.write_beside(&format!("{name}/F"), name));
        site.write("dlx.html", "top");
        let server = configured(site, config);
        for (host, path, body) in [
            ("other", "/F", "0123456789"),
            ("other", "/dl/F", "downloads"),
            ("other", "/dl/../dlx", "top"),
            ("EXAMPLE.com.:8080", "/F", "example"),
            ("a.b.example.com", "/F", "example"),
            ("notexample.com", "/F", "0123456789"),
            ("docs.example.com", "/F", "docs"),
            ("example.com", "/dl/F", "404 Not Found\n"),
        ] {
            assert_eq!(server.get(path, &[&format!("Host: {host}")]).text(), body, "{host}{path}");
        }
        assert_eq!(server.get("/dl", &[]).field("location"), Some("/dl/"));
        assert_eq!(
            ["/F", "/dl/F"].map(|path| server.get(path, &[]).echo("x-all", "")),
            [": top", ": mount"]
        );
    }
}

#[test]
fn a_mistake_is_named_with_its_place_and_remedy() {
    let site = Site::new();
    for (config, said) in [
        ("root = 'root'\nlisen = 80", "c.toml:3: serve.lisen"),
        ("root = 'root'\nheader = 'Content-Length: 5'", "pagepass sets Content-Length itself"),
        ("root = 'root'\nheader = \"A: b\\r\\nC: d\"", "not a header rule"),
        ("root = 'root'\nredirect = '/a/* https://example.com*'", "choose the host"),
        ("root = 'root'\nupload = true", "add token-file or password-file"),
        ("root = 'root'\nproxy-protocol = true", "add trusted-proxy"),
        (
            "root = 'root'\n[[serve.site]]\npath = '/a'\nworkers = 2",
            "workers is for the whole server",
        ),
        ("root = 'root'\n[[serve.site]]\nroot = 'root'", "c.toml:3"),
        ("[[serve.site]]\nroot = 'gone'", "c.toml:2"),
        ("listen = 0", "nothing to serve"),
    ] {
        site.write_beside("c.toml", format!("[serve]\n{config}"));
        let (code, line) = refusal(&site, &["--config", "c.toml", "--check"]);
        assert!(code == 1 && line.contains(said), "{config}: {line}");
    }
    assert_eq!(refusal(&site, &["root", "--upload"]).0, 2);
    assert_eq!(refusal(&site, &["root", "--method", "splice"]).0, 2);
    assert_eq!(refusal(&site, &["root", "--config", "c.toml", "--check"]).0, 0);
}

#[test]
fn header_rules_reach_every_kind_of_response() {
    let site = Site::new();
    ["a.js", "assets/b.js", "assets/deep/c.css", "docs/index.html"]
        .into_iter()
        .for_each(|name| site.write(name, "x"));
    let rules = [
        "Access-Control-Allow-Origin: *",
        "*.js Cache-Control: max-age=60",
        "/assets/** Cache-Control: immutable",
        "*.css cache-control:",
        "*.html Cache-Control: no-cache",
    ];
    let server = site.serve(&rules.iter().flat_map(|rule| ["--header", rule]).collect::<Vec<_>>());
    let cached = |path| {
        server
            .get(path, &[])
            .fields
            .into_iter()
            .filter(|(name, _)| name == "cache-control")
            .map(|(_, value)| value)
            .collect::<String>()
    };
    assert_eq!(
        ["/a.js", "/assets/b.js", "/assets/deep/c.css", "/docs/", "/F"].map(cached),
        ["max-age=60", "immutable", "", "no-cache", ""]
    );
    // A 404 must not be kept for as long as the file would be.
    assert_eq!(cached("/assets/missing.js"), "");
    for (method, path, field) in [
        ("GET", "/F", "If-None-Match: *"),
        ("GET", "/F", "Range: bytes=0-0,2-2"),
        ("GET", "/nope", "A: b"),
        ("GET", "/", "A: b"),
        ("OPTIONS", "/F", "A: b"),
    ] {
        let reply = server.connect().ask(method, path, &[field], b"");
        assert_eq!(
            reply.fields.iter().filter(|(name, _)| name == "access-control-allow-origin").count(),
            1,
            "{method} {path} {field}"
        );
    }
}

#[test]
fn fallbacks_error_pages_types_and_redirects() {
    let site = Site::new();
    ["index.html", "about.html", "about/team.html", "404.html", "a.ts"]
        .into_iter()
        .for_each(|name| site.write(name, name));
    let server = site.serve(&[
        "--spa",
        "--clean-urls",
        "--error-page",
        "404=/404.html",
        "--mime",
        ".TS=text/typescript",
        "--health",
        "/healthz",
        "--redirect",
        "/old /F",
        "--redirect",
        "/blog/* https://blog.example/* 302",
        "--redirect",
        "/go* /*",
        "--redirect",
        "/q /n?x=1#top",
    ]);
    for (path, status, body) in [
        ("/about", 200, "about.html"),
        ("/about/team", 200, "about/team.html"),
        ("/users/7", 200, "index.html"),
        ("/missing.js", 404, "404.html"),
        ("/healthz", 200, "healthy\n"),
    ] {
        assert_eq!(server.get(path, &[]).outcome(), (status, body.as_bytes()), "{path}");
    }
    assert_eq!(server.get("/view/a.pdf", &["Accept: text/html"]).text(), "index.html");
    assert_eq!(server.get("/a.ts", &[]).field("content-type"), Some("text/typescript"));
    for (path, status, location) in [
        ("/old?q=1", 301, "/F?q=1"),
        ("/q?y=2", 301, "/n?x=1&y=2#top"),
        ("/q", 301, "/n?x=1#top"),
        ("/blog/a%20b%0d", 302, "https://blog.example/a%20b%0D"),
        ("/go/evil.example", 301, "/evil.example"),
    ] {
        let reply = server.get(path, &[]);
        assert_eq!((reply.status, reply.field("location")), (status, Some(location)));
    }
}

#[test]
fn forwarded_addresses_count_only_from_a_trusted_proxy() {
    let rules = ["--allow", "192.0.2.0/24", "--deny", "192.0.2.66"];
    let statuses = |server: crate::support::Server| {
        ["192.0.2.1", "192.0.2.66", "192.0.2.1, 198.51.100.1", "192.0.2.1, 127.0.0.1", "unknown"]
            .map(|hops| server.get("/F", &[&format!("X-Forwarded-For: {hops}")]).status)
    };
    assert_eq!(statuses(Site::new().serve(&rules)), [403; 5]);
    assert_eq!(
        statuses(Site::new().serve(&[&rules[..], &["--trusted-proxy", "127.0.0.0/8"]].concat())),
        [200, 403, 403, 200, 403]
    );
}

#[test]
fn a_proxy_header_names_the_client_wherever_it_is_cut() {
    let server = Site::new().serve(&[
        "--proxy-protocol",
        "--trusted-proxy",
        "127.0.0.1",
        "--allow",
        "192.0.2.1",
    ]);
    let v1 = |client| format!("PROXY TCP4 {client} 192.0.2.9 1 80\r\n");
    let v2 = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\0\x02\x01\xc0\0\x02\x09\0\x01\0\x50";
    for cut in 1..v2.len() {
        let mut client = server.connect();
        client.send(&v2[..cut]);
        assert_eq!(server.connect().send(v1("192.0.2.2")).get("/F").status, 403);
        assert_eq!(client.send(&v2[cut..]).get("/F").body, F);
    }
    assert_eq!(server.connect().send(v1("192.0.2.1")).get("/F").body, F);
    assert_eq!(server.connect().begin("GET", "/F", &[]).0.read(&mut [0]).unwrap_or(0), 0);

    let wary = Site::new().serve(&["--proxy-protocol", "--trusted-proxy", "192.0.2.9"]);
    assert_eq!(wary.connect().send(v1("192.0.2.1")).get("/F").status, 400);
}

#[test]
fn several_listeners_and_a_unix_socket_serve_the_same_site() {
    let server = Site::new().serve(&["--listen", "127.0.0.2:0", "--listen", "unix:socket"]);
    assert_eq!(
        crate::support::Client::connect(server.daemon.address("127.0.0.2")).get("/F").body,
        F
    );
    let (mut socket, mut reply) =
        (UnixStream::connect(server.beside("socket")).unwrap(), Vec::new());
    socket
        .write_all(b"GET /F HTTP/1.0\r\n\r\n")
        .and_then(|()| socket.read_to_end(&mut reply))
        .unwrap();
    assert!(reply.ends_with(F));
}

#[test]
fn a_socket_in_a_config_file_starts_from_the_files_folder() {
    let site = Site::new();
    let config = "[serve]\nroot = '../root'\nlisten = [0, 'unix:s']\nmetrics = 'unix:m'";
    site.write_beside("etc/c.toml", config);
    let mut command = site.command(&["--config", "etc/c.toml"]);
    let server = site.start(&mut command);
    ["etc/s", "etc/m"]
        .iter()
        .for_each(|name| drop(UnixStream::connect(server.beside(name)).unwrap()));
}
