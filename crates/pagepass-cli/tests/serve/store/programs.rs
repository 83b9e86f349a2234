//! Real package managers and downloaders: through the store, and again with its origin gone.

use std::fs;
use std::process::Command;

use pagepass_testkit::{Daemon, assert_same, bytes, need, run};

use super::origin::Origin;
use super::*;

/// Runs a script beside the root, with no settings of this machine's user.
fn shell(site: &Site, url: &str, script: &str) {
    let mut bash = Command::new("bash");
    bash.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", site.beside(""));
    run(bash.env("URL", url).current_dir(site.beside("")).args(["-euc", script]));
}

/// Serves what `publish` puts in the root, and runs `install` with and without that origin.
fn mirror(publish: &str, install: &str) {
    let site = Site::new();
    let address = format!("unix:{}", site.beside("socket"));
    let server = cache(&address, &[]);
    shell(&site, &server.url(""), publish);
    let origin = Daemon::start(&mut site.command(&["root", "--listen", &address]));
    origin.line("serving");
    shell(&Site::new(), &server.url(""), install);
    drop(origin);
    shell(&Site::new(), &server.url(""), install);
    let count = |result| server.metric(&format!("store_requests_total{{result=\"{result}\"}}"));
    assert!(count("stale") + count("hit") >= 2);
}

#[test]
fn apt_downloads_a_package() {
    need!("apt-get", "dpkg-deb", "dpkg-scanpackages");
    let publish = r#"
        mkdir -p p/DEBIAN && chmod 755 p/DEBIAN && seq 90000 >p/numbers
        printf 'Package: demo\nVersion: 1\nArchitecture: all\nMaintainer: a\nDescription: a\n' >p/DEBIAN/control
        dpkg-deb -Znone --build p root/demo_1_all.deb
        cd root && dpkg-scanpackages . >Packages
        printf 'Date: %s\nSHA256:\n %s %s Packages\n' "$(date -Ru)" $(sha256sum <Packages | cut -c-64) $(wc -c <Packages) >InRelease"#;
    let install = r#"
        mkdir -p etc/apt/{apt.conf.d,preferences.d} var/lib/{apt/lists,dpkg} var/cache/apt/archives
        touch var/lib/dpkg/status
        echo "deb [trusted=yes] $URL/ ./" >etc/apt/sources.list
        echo "Dir \"$PWD/\"; APT::Sandbox::User \"$(id -un)\"; Acquire::Retries 0;" >apt.conf
        export APT_CONFIG=$PWD/apt.conf
        apt-get update --error-on=any && apt-get download demo
        dpkg-deb -x demo_1_all.deb p && seq 90000 | cmp - p/numbers"#;
    mirror(publish, install);
}

#[test]
fn pip_installs_a_wheel() {
    need!("pip3");
    let publish = r#"
        mkdir -p demo-1.dist-info root/simple/demo && seq 90000 >demo.py
        printf 'Metadata-Version: 2.1\nName: demo\nVersion: 1\n' >demo-1.dist-info/METADATA
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >demo-1.dist-info/WHEEL
        touch demo-1.dist-info/RECORD
        /usr/bin/python3 -m zipfile -c root/demo-1-py3-none-any.whl demo.py demo-1.dist-info
        echo '<!DOCTYPE html><a href="/demo-1-py3-none-any.whl">demo-1-py3-none-any.whl</a>' >root/simple/demo/index.html"#;
    let install = r#"
        PIP_CONFIG_FILE=/dev/null /usr/bin/python3 -m pip install --disable-pip-version-check --no-compile \
            --retries 0 --index-url $URL/simple --target lib demo
        seq 90000 | cmp - lib/demo.py"#;
    mirror(publish, install);
}

#[test]
fn npm_installs_a_package() {
    need!("npm");
    let publish = r#"
        mkdir package && seq 90000 >package/numbers
        echo '{"name":"demo","version":"1.0.0"}' >package/package.json
        tar -czf root/demo-1.0.0.tgz package
        printf '{"name":"demo","dist-tags":{"latest":"1.0.0"},"versions":{"1.0.0":
            {"name":"demo","version":"1.0.0","dist":{"tarball":"%s/demo-1.0.0.tgz"}}}}' $URL >root/demo"#;
    let install = r#"
        echo '{}' >package.json
        npm install --globalconfig /dev/null --no-audit --no-fund --no-update-notifier --fetch-retries 0 --registry $URL demo
        seq 90000 | cmp - node_modules/demo/numbers"#;
    mirror(publish, install);
}

#[test]
fn aria2_with_eight_connections_has_the_object_fetched_once() {
    need!("aria2c");
    let (origin, body) = (Origin::new(), bytes(1, 32 << 20));
    origin.put("/a", &body);
    let server = cache(&origin, &[]);
    for _ in 0..2 {
        let site = Site::new();
        shell(
            &site,
            &server.url("/a"),
            "aria2c -q -x8 -s8 -k1M --max-tries=1 --file-allocation=none $URL",
        );
        assert_same(&fs::read(site.beside("a")).unwrap(), &body);
        origin.state().is_down = true;
    }
    // A fetch that meets another's range may have read one pipe too many.
    assert!(server.metric("store_fetched_bytes_total") < body.len() as u64 * 3 / 2);
}
