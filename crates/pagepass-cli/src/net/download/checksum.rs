//! `--checksum`: what a download must hash to.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::str::FromStr;

use aws_lc_rs::digest::{self, Context};
use pagepass::internal::Buffer;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checksum {
    algorithm: Algorithm,
    /// In lower case.
    pub hex: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Algorithm {
    Sha1,
    Sha256,
    Sha384,
    Sha512,
    Blake3,
}

/// With their names and the number of their hex digits. A bare hash is the first of its length.
const ALGORITHMS: [(Algorithm, &str, usize); 5] = [
    (Algorithm::Sha1, "sha1", 40),
    (Algorithm::Sha256, "sha256", 64),
    (Algorithm::Sha384, "sha384", 96),
    (Algorithm::Sha512, "sha512", 128),
    (Algorithm::Blake3, "blake3", 64),
];

impl FromStr for Checksum {
    type Err = String;

    /// `sha256:HEX`, `SHA-256=HEX`, a bare `HEX`, or a whole line of `sha256sum`.
    fn from_str(text: &str) -> Result<Self, String> {
        let text = crate::base::text::decode(text.as_bytes())?.0.trim().to_ascii_lowercase();
        let word = text.split_whitespace().next().unwrap_or_default();
        let (name, rest) = match word.find([':', '=']) {
            Some(at) => (Some(text[..at].replace(['-', '_'], "")), &text[at + 1..]),
            None => (None, word),
        };
        let hex = rest.split_whitespace().next().unwrap_or_default();
        let fits = |&(_, known, len): &(_, &str, _)| match &name {
            Some(name) => name == known,
            None => hex.len() == len,
        };
        let Some((algorithm, name, len)) = ALGORITHMS.into_iter().find(fits) else {
            return Err("write sha256:HEX, or sha1, sha384, sha512 or blake3 in its place".into());
        };
        if hex.len() != len || !hex.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(format!("a {name} hash is {len} hexadecimal digits"));
        }
        Ok(Self { algorithm, hex: hex.into() })
    }
}

impl Checksum {
    /// Reads the first `len` bytes of `file`, and returns how they differ, if they do.
    pub fn mismatch(&self, file: &File, len: u64) -> io::Result<Option<String>> {
        let sha = |algorithm| {
            let mut context = Context::new(algorithm);
            scan(file, len, |bytes| context.update(bytes))?;
            io::Result::Ok(context.finish().as_ref().iter().map(|b| format!("{b:02x}")).collect())
        };
        let found: String = match self.algorithm {
            Algorithm::Sha1 => sha(&digest::SHA1_FOR_LEGACY_USE_ONLY)?,
            Algorithm::Sha256 => sha(&digest::SHA256)?,
            Algorithm::Sha384 => sha(&digest::SHA384)?,
            Algorithm::Sha512 => sha(&digest::SHA512)?,
            Algorithm::Blake3 => blake3_of(file, len)?.to_string(),
        };
        let name = ALGORITHMS[self.algorithm as usize].1;
        Ok((found != self.hex).then(|| format!("its {name} is {found}, not {}", self.hex)))
    }
}

pub fn blake3_of(file: &File, len: u64) -> io::Result<blake3::Hash> {
    let mut hasher = blake3::Hasher::new();
    scan(file, len, |bytes| _ = hasher.update(bytes))?;
    Ok(hasher.finalize())
}

fn scan(file: &File, len: u64, mut take: impl FnMut(&[u8])) -> io::Result<()> {
    let mut buffer = Buffer::take();
    for offset in (0..len).step_by(Buffer::SIZE) {
        let piece = &mut buffer[..(len - offset).min(Buffer::SIZE as u64) as usize];
        file.read_exact_at(piece, offset)?;
        take(piece);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hash_reads_as_release_pages_print_it() {
        let (hex, upper) = ("ab".repeat(32), "AB".repeat(32));
        let expected = Ok(Checksum { algorithm: Algorithm::Sha256, hex: hex.clone() });
        for text in [
            format!("sha256:{hex}"),
            format!("SHA-256={upper}"),
            format!("SHA256: {hex}"),
            format!(" {hex}\r\n"),
            format!("{hex} *a=b:c.iso"),
        ] {
            assert_eq!(text.parse(), expected, "{text}");
        }
        for text in ["", "sha256:ab", &format!("md5:{}", &hex[..32]), &hex.replace('a', "g")] {
            assert!(text.parse::<Checksum>().is_err(), "{text}");
        }
    }
}
