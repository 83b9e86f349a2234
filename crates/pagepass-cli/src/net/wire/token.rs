//! The secret that two ends share, and the file that holds it.

use std::fmt::{self, Write};
use std::fs::File;
use std::io::Read;
use std::path::Path;

use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::base::failure::Failure;
use crate::base::text;

/// The most that a token file may hold. Anything longer is some other file.
const MAX_FILE: u64 = 16 * 1024;

/// Below this length, a token can be found by trying all that are as short.
const STRONG_LEN: usize = 16;

const HOW_TO_MAKE: &str = "make one with: head -c 32 /dev/urandom | base64 > FILE";

/// A shared secret: one line of text.
#[derive(Clone)]
pub struct Token(String);

impl Token {
    /// Reads a token file. A byte order mark, line ends of any kind, and blank space around the
    /// token make no difference.
    pub fn read(path: &Path) -> Result<Self, Failure> {
        let mut bytes = Vec::new();
        File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes)).map_err(
            |error| {
                let is_closed = error.kind() == std::io::ErrorKind::PermissionDenied;
                Failure::cannot(format_args!("read the token file {}", path.display()), error)
                    .remedy(if is_closed { "let this user read it" } else { HOW_TO_MAKE })
            },
        )?;
        Self::parse(&bytes).map_err(|fault| {
            Failure::new(format_args!("the token file {} {fault}", path.display()))
                .remedy(HOW_TO_MAKE)
        })
    }

    /// Reads a token from the contents of a file. The error completes "the token file ...".
    pub fn parse(bytes: &[u8]) -> Result<Self, &'static str> {
        if bytes.len() as u64 > MAX_FILE {
            return Err("is larger than 16 KiB");
        }
        let (text, is_lossy) = text::decode(bytes)?;
        // 0x1a is the end-of-file mark that DOS tools append.
        let token = text.trim_matches(|c: char| c.is_whitespace() || "\u{feff}\x1a".contains(c));
        if token.is_empty() {
            Err("is empty")
        } else if token.contains(['\r', '\n']) {
            Err("has more than one line")
        } else if is_lossy || token.contains(char::is_control) {
            Err("is not text")
        } else {
            Ok(Self(token.to_owned()))
        }
    }

    /// A new token of 256 random bits.
    pub fn random() -> Self {
        Self(random::<32>().iter().fold(String::new(), |mut text, byte| {
            let _ = write!(text, "{byte:02x}");
            text
        }))
    }

    /// The token of ends that were given none. Anyone can prove to know it.
    pub fn none() -> Self {
        Self(String::new())
    }

    /// The secret itself.
    pub fn reveal(&self) -> &str {
        &self.0
    }

    /// Whether `offered` is this token, in a time that does not tell how much of it was right.
    pub fn matches(&self, offered: &[u8]) -> bool {
        blake3::hash(self.0.as_bytes()) == blake3::hash(offered)
    }

    /// Whether the token is short enough to be guessed.
    pub fn is_weak(&self) -> bool {
        self.0.len() < STRONG_LEN
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

/// Bytes from the kernel's generator, which gives up to 256 in one call. The TLS library's own
/// takes tens of milliseconds to start.
pub(super) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    let len = retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()));
    assert_eq!(len, Ok(N), "the kernel gives no random numbers");
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_as_people_save_it_reads_like_a_clean_one() {
        let wide = "\u{feff}s3cret/+=\r\n".encode_utf16();
        let little: Vec<u8> = wide.clone().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = wide.flat_map(u16::to_be_bytes).collect();
        let files: [&[u8]; 8] = [
            b"s3cret/+=",
            b"s3cret/+=\n",
            b"s3cret/+=\r\n",
            b"s3cret/+=\r\n\x1a",
            b"\xef\xbb\xbfs3cret/+=\r\n",
            b"\n  s3cret/+=\t\n\n",
            &little,
            &big,
        ];
        assert!(Token::parse(&little[2..]).unwrap_err().contains("save it as UTF-8"));
        for file in files {
            assert_eq!(Token::parse(file).unwrap().reveal(), "s3cret/+=", "{file:?}");
        }
    }

    #[test]
    fn a_file_that_holds_no_single_token_is_refused_with_the_reason() {
        assert_eq!(Token::parse(b" \r\n").unwrap_err(), "is empty");
        assert_eq!(Token::parse(b"one\ntwo\n").unwrap_err(), "has more than one line");
        assert_eq!(Token::parse(b"\x80\x81\x82").unwrap_err(), "is not text");
        let endless = Token::read(Path::new("/dev/zero")).unwrap_err();
        assert!(endless.to_string().contains("larger than 16 KiB"));
    }

    #[test]
    fn only_the_same_bytes_match() {
        let token = Token::random();
        assert!(token.matches(token.reveal().as_bytes()));
        assert!(!token.matches(&token.reveal().as_bytes()[1..]));
        assert!(!token.matches(Token::random().reveal().as_bytes()));
    }
}
