//! Writes each target's seeds into its folder under `corpus/`.

use std::{fs, io};

use pagepass_fuzz::targets::*;

// The oracles are instrumented, so this too needs libFuzzer's hooks.
use libfuzzer_sys as _;

fn main() -> io::Result<()> {
    for (target, seeds) in [
        ("http1", http1::seeds()),
        ("range", range::seeds()),
        ("path", path::seeds()),
        ("http2", http2::seeds()),
        ("hpack", hpack::seeds()),
        ("proxy", proxy::seeds()),
        ("hello", hello::seeds()),
        ("response", response::seeds()),
        ("http2_client", http2_client::seeds()),
        ("caching", caching::seeds()),
        ("record", vec![[&b"ppstore1"[..], &[0; 88]].concat()]),
        ("link", vec![b"1.read.1772960700.2.ann/inbox/a/b\x17".to_vec()]),
        ("mark", vec![b"\"00000000000000a1-1f40-00000000000000b2\"".to_vec()]),
        (
            "records",
            vec![
                b"2026-03-01T09:00:00.1Z stdout P a\n2026-03-01T09:00:00.2Z stdout F b\n".to_vec(),
                b"{\"log\":\"a\\n\",\"stream\":\"stderr\"}\nError\n\tat b\n".to_vec(),
            ],
        ),
        ("rotated", vec![b"a.log/a.log.1.gz".to_vec(), b"a.log/a-2026-03-01.2.log".to_vec()]),
        ("filter", vec![b"+ /a/**/[!b-c]*\nP,! *.o/\n!\nhide a/***\na/b.o".to_vec()]),
        (
            "listing",
            vec![
                br#"<title>Index of /</title><a href="a%20b/">a</a></html>"#.to_vec(),
                br#"{"entries":[{"url":"a","type":"file","size":1,"modified":2}]}"#.to_vec(),
            ],
        ),
    ] {
        fs::create_dir_all(format!("corpus/{target}"))?;
        for (number, seed) in seeds.iter().enumerate() {
            fs::write(format!("corpus/{target}/seed-{number}"), seed)?;
        }
    }
    Ok(())
}
