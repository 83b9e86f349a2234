//! The gateway's settings as people write them.

use crate::support::Site;

fn check(flags: &[&str]) -> (bool, String) {
    let output = Site::new().command(&[flags, &["--check"]].concat()).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn an_upstream_reads_as_it_is_pasted() {
    for (rule, site, backend) in [
        ("/api/*=HTTP://LocalHost:3000;", "/api/", "localhost:3000"),
        (" api/ = grpc://[::1] , max=2", "/api/", "[::1]:80"),
        ("unix:///run/a.sock", "/", "unix:/run/a.sock"),
        ("/=h2c://unix:/run/a.sock", "/", "unix:/run/a.sock"),
    ] {
        let (is_valid, text) = check(&["--proxy", rule]);
        assert!(
            is_valid
                && text.starts_with(&format!("{site} on any other host\n  proxy  {backend}\n")),
            "{text}"
        );
        assert!(!text.contains("root"), "{text}");
    }
}

#[test]
fn a_mistake_is_refused_with_its_remedy() {
    for (flags, remedy) in [
        ("--proxy=/a=127.0.0.1:3000", "http://127.0.0.1:3000"),
        ("--proxy=/a=ftp://b", "use http, https"),
        ("--proxy=/a=http://me:pw@b", "proxy-header"),
        ("--proxy=/a=http://b/$1", "no query or variable"),
        ("--proxy=/a/*.php=http://b", "no pattern"),
        ("--proxy=/a=http://b|--proxy=/a=https://c", "differ only in host and port"),
        ("--proxy=/a=http://b|--proxy=/a=http://b:80", "with a weight"),
        ("--proxy=/a=h2c://b|--proxy-health=/up", "proxy-health-port"),
        ("--proxy=/a=http://b|--proxy-header=Upgrade: $http_upgrade", "leave the rule out"),
        ("--proxy=/a=http://b|--proxy-header=A: $cookie_a", "$remote_addr"),
        ("--proxy=/a=http://b|--accel-redirect=/p=missing", "a directory that exists"),
        ("--proxy=/a=http://b|--spool-dir=missing", "spool-dir"),
        ("--proxy=/a=http://b|--error-page=502=/a.html", "needs a root"),
        ("--reply=/a 301", "use redirect"),
        ("--request-rate=fast", "10/s"),
        ("--require-client-cert", "tls-client-ca"),
        ("--socket-mode=999", "octal"),
    ] {
        let (is_valid, text) = check(&flags.split('|').collect::<Vec<_>>());
        assert!(!is_valid && text.contains(remedy), "{flags}: {text}");
    }
}
