//! Zip files and selections.

use std::fs;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::process::Command;

use pagepass_testkit::{age, bytes, need, run};

use super::{contains, zipped};
use crate::support::{Client, Site};

#[test]
fn a_zip_unpacks_to_the_folder_and_a_selection_to_its_part() {
    need!("python3", "unzip");
    let site = Site::new();
    for (name, len) in
        [("d/né", 10), ("d/a b+c", 0), ("d/sub/large", 1 << 20), ("d/sub/live", 300_000)]
    {
        site.write(name, bytes(len as u64, len));
    }
    age(&site.path("d/sub/large"));
    fs::create_dir(site.path("d/empty")).unwrap();
    let mut site = Some(site);
    for flags in [&[][..], &["--immutable"]] {
        let server = site.take().unwrap().serve(flags);
        let reply = server.get("/d/?zip", &[]);
        assert_eq!(reply.field("content-disposition"), Some("attachment; filename=\"d.zip\""));
        let script = "unzip -qo d.zip && diff -r d root/d";
        server.write_beside("d.zip", reply.body);
        run(Command::new("sh")
            .args(["-c", script])
            .env("LC_ALL", "C.UTF-8")
            .current_dir(server.beside("")));
        let part = server.get("/d/?zip&only=sub/&only=a+b%2Bc&only=n%C3%A9", &[]).body;
        let expected = ["d/a b+c", "d/né", "d/sub/", "d/sub/large", "d/sub/live"];
        assert_eq!(zipped(&server.write_beside("part.zip", part)), expected);
        site = Some(server.site);
    }
}

#[test]
fn a_selection_reaches_only_what_is_listed() {
    let site = Site::new();
    ["d/.hidden", "d/inner/x", "d/sub/x"].into_iter().for_each(|name| site.write(name, "SECRET"));
    site.write("d/..\\up", "");
    site.write("d/a\\..\\..\\up", "");
    site.write_beside("c.toml", "[[serve.site]]\npath = '/d/inner'\ndeny = '0.0.0.0/0'");
    let server = site.serve(&["--config", "c.toml"]);
    for name in [".hidden", "..", "../F", "sub/x", "", "inner/x"] {
        assert_eq!(server.get(&format!("/d/?tar&only={name}"), &[]).status, 404, "{name}");
    }
    assert!(!contains(&server.get("/d/?tar&only=inner", &[]), "SECRET"));
    assert_eq!(
        ["only=%", "rows=x", "rows=0.AA"]
            .map(|it| server.get(&format!("/d/?zip&{it}"), &[]).status),
        [400, 400, 409]
    );
    assert!(contains(&server.get("/d/?zip", &[]), "d/a_.._.._up"));
}

#[test]
fn a_file_that_is_rewritten_cuts_its_zip() {
    let site = Site::new();
    site.write("d/f", vec![1; 32 << 20]);
    age(&site.path("d/f"));
    let server = site.serve(&[]);
    let (mut client, mut rest) = (Client::narrow(server.address), Vec::new());
    client.begin("GET", "/d/?zip", &["Connection: close"]).head();
    client.bytes(1000);
    fs::File::options()
        .write(true)
        .open(server.path("d/f"))
        .unwrap()
        .write_all_at(b"2", 0)
        .unwrap();
    let _ = client.0.read_to_end(&mut rest);
    assert!(memchr::memmem::find(&rest, b"PK\x05\x06").is_none() && !rest.ends_with(b"0\r\n\r\n"));
}
