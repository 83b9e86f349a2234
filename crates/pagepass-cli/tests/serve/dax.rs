//! A root on persistent memory, which has no page cache to look in or to send from.

use std::fs;
use std::os::unix::fs::FileExt;
use std::process::Command;

use pagepass_testkit::{assert_same, bytes, need, run, skip};

use crate::support::Site;

#[test]
fn every_method_serves_and_takes_uploads_on_a_dax_mount() {
    let Some(mount) = std::env::var_os("PAGEPASS_TEST_DAX") else {
        skip!("there is no DAX mount (scripts/guest has one)");
    };
    need!("curl");
    for flags in [&[][..], &["--method=sendfile"], &["--method=mmap"], &["--method=read-write"]] {
        let (site, root) = (Site::new(), tempfile::tempdir_in(&mount).unwrap());
        site.write_beside("token", "0123456789abcdef");
        let mut command = site.command(&["--listen=0", "--upload", "--token-file=token"]);
        let server = site.start(command.arg(root.path()).args(flags));
        for len in [1, 5000, 3_000_001] {
            let mut data = bytes(len as u64, len);
            let put = server.connect().ask(
                "PUT",
                "/f",
                &["Authorization: Bearer 0123456789abcdef"],
                &data,
            );
            assert!([201, 204].contains(&put.status));
            (0..3).for_each(|_| assert_same(server.get("/f", &[]).outcome().1, &data));
            data[0] ^= 1;
            let file = fs::File::options().write(true).open(root.path().join("f")).unwrap();
            file.write_all_at(&data[..1], 0).unwrap();
            let curl = ["-sS", "--noproxy", "*", "--http2-prior-knowledge", &server.url("/f")];
            assert_same(&run(Command::new("curl").args(curl)).stdout, &data);
        }
    }
}
