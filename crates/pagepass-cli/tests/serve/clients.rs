//! Programs that people really point at a file server.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use pagepass_testkit::{assert_same, bytes, need, run};

use crate::support::{Server, Site};
use crate::uploads::{TOKEN, writable};

/// Runs a shell script beside the root, with the server's address in `$URL`.
fn shell(server: &Server, script: &str) -> String {
    let mut command = Command::new("sh");
    command
        .args(["-ec", script])
        .current_dir(server.beside(""))
        .env("URL", server.url(""))
        .env("HOME", server.beside(""));
    String::from_utf8_lossy(&run(command.env("no_proxy", "*").env("NO_PROXY", "*")).stdout).into()
}

fn with_large_file() -> (Server, Vec<u8>) {
    let (site, content) = (Site::new(), bytes(1, 6 << 20));
    site.write("large", &content);
    (writable(site, &[]), content)
}

#[test]
fn curl_resumes_decodes_and_uploads() {
    need!("curl", "gzip");
    let (server, content) = with_large_file();
    server.write_beside("got", &content[..1_000_001]);
    shell(&server, "curl -fsS -C - -o got $URL/large");
    assert_same(&fs::read(server.beside("got")).unwrap(), &content);
    assert_eq!(
        shell(
            &server,
            "gzip -k root/F; curl -fsS --compressed -w ' %header{content-encoding}' $URL/F"
        ),
        "0123456789 gzip"
    );
    shell(
        &server,
        &format!(
            "curl -fsS -u :{TOKEN} -T got $URL/fixed; curl -fsS --oauth2-bearer {TOKEN} -T - $URL/chunked < got"
        ),
    );
    ["fixed", "chunked"]
        .into_iter()
        .for_each(|name| assert_same(&fs::read(server.path(name)).unwrap(), &content));
}

#[test]
fn aria2_downloads_in_segments() {
    need!("aria2c");
    let (server, content) = with_large_file();
    // The limit keeps the first connection from finishing before the others start.
    shell(&server, "aria2c -q -x4 -s4 -k1M --max-download-limit=8M -o got $URL/large");
    assert_same(&fs::read(server.beside("got")).unwrap(), &content);
    assert!(server.metric("connections_total") > 1);
}

#[test]
fn zsync_fetches_only_the_blocks_that_differ() {
    need!("zsync", "zsyncmake");
    let (server, content) = with_large_file();
    let mut old = content.clone();
    old.iter_mut().step_by(50_000).for_each(|byte| *byte ^= 1);
    server.write_beside("old", old);
    shell(&server, "(cd root; zsyncmake -u large large); zsync -q -i old -o got $URL/large.zsync");
    assert_same(&fs::read(server.beside("got")).unwrap(), &content);
    assert!(server.sent_by("sendfile") < 1 << 20);
}

#[test]
fn httplint_finds_no_fault() {
    need!("httplint");
    let site = Site::new();
    site.write("d/a.html", "<p>hello");
    let server = site.serve(&["--header", "Cache-Control: max-age=60"]);
    let lint = |response: &[u8]| {
        let mut lint =
            Command::new("httplint").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        lint.stdin.take().unwrap().write_all(response).unwrap();
        String::from_utf8(lint.wait_with_output().unwrap().stdout).unwrap()
    };
    let is_faulty = |notes: &str| notes.contains("[BAD]") || notes.contains("doesn't conform");
    assert!(is_faulty(&lint(b"HTTP/1.1 200 OK\r\nETag: unquoted\r\nContent-Length: 0\r\n\r\n")));
    // Not a multipart reply: httplint wants a Content-Range there, which RFC 9110 forbids.
    for (path, field) in [
        ("/d/a.html", "A: b"),
        ("/F", "Range: bytes=1-2"),
        ("/F", "Range: bytes=99-"),
        ("/F", "If-None-Match: *"),
        ("/d", "A: b"),
        ("/d/", "A: b"),
        ("/nope", "A: b"),
    ] {
        let notes =
            lint(&server.connect().begin("GET", path, &[field, "Connection: close"]).rest());
        assert!(!notes.is_empty() && !is_faulty(&notes), "{path} {field}\n{notes}");
    }
}

#[test]
fn apt_installs_from_it() {
    need!("apt-get", "dpkg-deb");
    let server = Site::new().serve(&[]);
    server.write_beside("package/DEBIAN/control", "Package: sample\nVersion: 1:1.0+a~b\nArchitecture: all\nMaintainer: pagepass\nDescription: a sample\n");
    server.write_beside("package/opt/sample", "installed");
    let installed = shell(
        &server,
        r#"deb=sample_1.0+a~b_all.deb
        chmod 755 package/DEBIAN; dpkg-deb -b package root/$deb >/dev/null
        (cd root; dpkg-deb -f $deb; echo "Filename: $deb"; echo "Size: $(wc -c < $deb)"; echo "SHA256: $(sha256sum < $deb | cut -c-64)") > Packages
        gzip < Packages > root/Packages.gz
        mkdir -p t/etc/apt/preferences.d t/etc/apt/apt.conf.d t/var/lib/apt/lists/partial t/var/cache/apt/archives/partial t/var/log/apt t/var/lib/dpkg/updates t/var/lib/dpkg/info
        touch t/var/lib/dpkg/status
        echo "deb [trusted=yes] $URL/ ./" > t/etc/apt/sources.list
        echo "Dir \"$PWD/t\"; Dir::State::status \"$PWD/t/var/lib/dpkg/status\"; APT::Sandbox::User \"$(id -un)\";
              DPkg::Options { \"--root=$PWD/t\"; \"--force-not-root\"; \"--force-bad-path\"; \"--log=/dev/null\"; };" > apt.conf
        export APT_CONFIG=$PWD/apt.conf
        { apt-get update; apt-get update; apt-get install -y sample; } >&2
        cat t/opt/sample"#,
    );
    assert_eq!(installed, "installed");
}

#[test]
fn uv_installs_from_a_listing() {
    need!("uv", "python3");
    let server = Site::new().serve(&[]);
    server.write_beside("wheel/sample.py", "installed");
    for (name, content) in [
        ("METADATA", "Metadata-Version: 2.1\nName: sample\nVersion: 1.0+local\n"),
        ("WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"),
        ("RECORD", ""),
    ] {
        server.write_beside(&format!("wheel/sample-1.0+local.dist-info/{name}"), content);
    }
    let installed = shell(
        &server,
        "mkdir -p root/simple/sample
         (cd wheel; python3 -m zipfile -c ../root/simple/sample/sample-1.0+local-py3-none-any.whl *)
         unset UV_INDEX_URL UV_DEFAULT_INDEX UV_INDEX UV_EXTRA_INDEX_URL
         uv pip install -q --no-config --no-cache --python \"$(python3 -c 'import sys; print(sys.executable)')\" --target t --default-index $URL/simple sample
         cat t/sample.py",
    );
    assert_eq!(installed, "installed");
}

#[test]
fn rclone_mirrors_a_listing() {
    need!("rclone");
    let (server, _) = with_large_file();
    ["a b/c:d", "a b/é#/+%41", "<b>&"].into_iter().for_each(|name| server.write(name, name));
    assert_eq!(
        shell(&server, "rclone -q sync --http-url $URL :http: mirror; diff -r root mirror"),
        ""
    );
}
