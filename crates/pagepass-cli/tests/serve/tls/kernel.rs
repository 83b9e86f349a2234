//! `--ktls`. Where the kernel has no TLS, `scripts/guest` runs these.

use pagepass_testkit::{need, skip};
use pagepass_tls::kernel_support;

use super::serving::{self, LARGE, with_large_file};

/// A line of the kernel's own statistics.
fn counter(name: &str) -> u64 {
    let all = std::fs::read_to_string("/proc/net/tls_stat").unwrap();
    all.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok()).unwrap()
}

#[test]
fn files_go_to_curl_by_sendfile_and_the_kernels_counters_rise() {
    need!("curl");
    let key_updates = match kernel_support() {
        Ok(support) => support.key_updates,
        Err(why) if std::env::var_os("PAGEPASS_TEST_GUEST").is_some() => panic!("{why}"),
        Err(why) => skip!("{why} (scripts/guest runs this)"),
    };
    let server = with_large_file(&["--ktls"]);
    assert_eq!(server.daemon.line("kernel TLS is on").contains("cannot change"), !key_updates);
    let before = counter("TlsTxSw");
    let fetches = serving::curl_fetches_in_every_cipher(&server);
    assert!(counter("TlsTxSw") >= before + fetches);
    assert_eq!(server.sent_by("sendfile"), fetches * (LARGE as u64 - 1));

    serving::a_slow_reader_gets_every_byte_and_then_close_notify(&server);
    serving::a_file_that_shrinks_ends_without_close_notify(&server);
    let before = key_updates.then(|| counter("TlsTxRekeyOk"));
    serving::a_key_update_in_the_middle_of_a_download_loses_nothing(&server);
    assert!(before.is_none_or(|before| counter("TlsTxRekeyOk") > before));
}

#[test]
fn without_kernel_tls_the_server_says_so_and_copies() {
    need!("curl");
    if kernel_support().is_ok() {
        skip!("this kernel has TLS");
    }
    let server = with_large_file(&["--ktls"]);
    server.daemon.line("kernel TLS is off");
    serving::curl_fetches_in_every_cipher(&server);
    assert_eq!(server.sent_by("sendfile"), 0);
}
