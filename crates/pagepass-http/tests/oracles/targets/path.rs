//! Path decoding against the plain way to do it: decode everything, then walk the segments.

use pagepass_http::path;

pub fn check(input: &[u8]) -> bool {
    let mut decoded = b"left over".to_vec();
    let result = path::decode(input, &mut decoded).map(|()| decoded);
    assert_eq!(result.as_ref().ok(), model(input).as_ref());
    let Ok(decoded) = result else { return false };

    let (mut link, mut again) = (Vec::new(), Vec::new());
    path::encode(&decoded, &mut link);
    assert!(link.iter().all(|byte| byte.is_ascii_alphanumeric() || b"/%-._~".contains(byte)));
    assert!(!link.starts_with(b"//"), "a browser would read that as a host");
    path::decode(&link, &mut again).unwrap();
    assert_eq!(again, decoded, "a link names the file that it was made for");

    link.clear();
    path::tidy(input, &mut link);
    path::decode(&link, &mut again).unwrap();
    assert!(again == decoded && link.iter().all(u8::is_ascii_graphic));
    true
}

fn model(input: &[u8]) -> Option<Vec<u8>> {
    let mut pieces = input.split(|&byte| byte == b'%');
    let mut bytes = pieces.next()?.to_vec();
    for piece in pieces {
        let digits = piece.get(..2).filter(|digits| digits.iter().all(u8::is_ascii_hexdigit))?;
        bytes.push(u8::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?);
        bytes.extend(&piece[2..]);
    }
    if bytes.contains(&0) || input.first().is_some_and(|&first| first != b'/') {
        return None;
    }
    let (mut kept, mut is_directory) = (Vec::new(), true);
    for segment in bytes.split(|&byte| byte == b'/') {
        is_directory = matches!(segment, b"" | b"." | b"..");
        match segment {
            b"" | b"." => {}
            b".." => drop(kept.pop()?),
            name => kept.push([b"/", name].concat()),
        }
    }
    kept.extend(is_directory.then(|| b"/".to_vec()));
    Some(kept.concat())
}

pub fn seeds() -> Vec<Vec<u8>> {
    super::owned(&[
        b"/a/b/../c/./d//e/",
        b"/%2e%2e%2f%2E./x",
        b"/a/b/%2e%2E%2f..",
        b"/.well-known/...%5c+%252e%ff\xc3\xa9",
        b"//host/<b>?%00",
    ])
}
