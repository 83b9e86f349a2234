//! A response's fields, as a cache reads them. No other field may undo one that forbids sharing.

use pagepass_http::caching::{self, Credentials, Policy};
use pagepass_http::{Field, Status};

const NOW: u64 = 1_700_000_000;

pub fn check(input: &[u8]) -> bool {
    let is_storable =
        |lines: &[u8], credentials| Policy::of(lines, NOW).is_storable(Status::OK, credentials);
    for ban in [
        "Cache-Control: No-Store",
        "cache-control: private=\"a, b\"",
        "Set-Cookie: a",
        "Vary: a, *",
    ] {
        for order in [[input, ban.as_bytes()], [ban.as_bytes(), input]] {
            assert!(!is_storable(&order.join(&b"\r\n"[..]), Credentials::None));
        }
    }
    let lower = input.to_ascii_lowercase();
    let has = |word: &str| lower.windows(word.len()).any(|it| it == word.as_bytes());
    assert!(!is_storable(input, Credentials::Other) || has("public") || has("s-maxage"));

    let policy = Policy::of(input, NOW);
    assert!(policy.birth(NOW - 5, NOW) <= NOW - 5);
    let shortened = Policy::of(&[input, b"\r\nCache-Control: s-maxage=7\r\n"].concat(), NOW);
    assert!(shortened.lifetime(Status::OK, || Some(99)) <= 7);
    let updated = caching::updated(b"ETag: \"a\"\r\n", input);
    assert_eq!(caching::value(&updated, "etag"), Some(&b"\"a\""[..]));
    assert_eq!(caching::value(&updated, "set-cookie"), None);

    let present = [Field { name: "A", value: input }];
    assert_ne!(caching::selector(b"a", &present), caching::selector(b"a", &[]));
    policy.lifetime(Status::OK, || None) > 0
}

pub fn seeds() -> Vec<Vec<u8>> {
    super::owned(&[
        b"Cache-Control: public, max-age=\"60\", a=\"b\\\", c\"\r\nAge: 3\r\nVary: A, b\r\n",
        b"Date: Tue, 14 Nov 2023 22:13:20 GMT\r\nExpires: Wed, 15 Nov 2023 22:13:20 GMT\r\n",
        b"Last-Modified: Sun, 06 Nov 1994 08:49:37 GMT\r\nETag: \"b\"\r\nPragma: no-cache\r\n",
        b"Cache-Control: s-maxage=9, must-revalidate, stale-if-error=99999999999999999999\r\n",
    ])
}
