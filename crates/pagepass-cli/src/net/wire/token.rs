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

const SEVERAL_LINES: &str = "has more than one line";

const HOW_TO_MAKE: &str = "make one with: head -c 32 /dev/urandom | base64 > FILE";

/// A shared secret: one line of text.
#[derive(Clone)]
pub struct Token(String);

impl Token {
    /// Reads a token file. A byte order mark, line ends of any kind, and blank space around the
    /// token make no difference.
    pub fn read(path: &Path) -> Result<Self, Failure> {
        Self::read_by(path, Self::parse)
    }

    /// Reads a file of one token a line, with comments. A line `[NAME]` names those below it.
    pub fn read_all(path: &Path) -> Result<Vec<(Option<String>, Self)>, Failure> {
        Self::read_by(path, Self::parse_all)
    }

    fn read_by<T>(path: &Path, parse: fn(&[u8]) -> Result<T, &'static str>) -> Result<T, Failure> {
        let mut bytes = Vec::new();
        File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes)).map_err(
            |error| {
                let is_closed = error.kind() == std::io::ErrorKind::PermissionDenied;
                Failure::cannot(format_args!("read the token file {}", path.display()), error)
                    .remedy(if is_closed { "let this user read it" } else { HOW_TO_MAKE })
            },
        )?;
        parse(&bytes).map_err(|fault| {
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
        let token = text.trim_matches(is_padding);
        if token.is_empty() {
            Err("is empty")
        } else if token.contains(['\r', '\n']) {
            Err(SEVERAL_LINES)
        } else if is_lossy || token.contains(char::is_control) {
            Err("is not text")
        } else {
            Ok(Self(token.to_owned()))
        }
    }

    fn parse_all(bytes: &[u8]) -> Result<Vec<(Option<String>, Self)>, &'static str> {
        let is_alone = match Self::parse(bytes) {
            Err(SEVERAL_LINES) => false,
            alone => alone.map(|_| true)?,
        };
        let (text, mut name, mut tokens) = (text::decode(bytes)?.0, None, Vec::new());
        for line in text.split(['\r', '\n']).map(|line| line.trim_matches(is_padding)) {
            // A lone token may start with a `#`.
            if line.is_empty() || line.starts_with(if is_alone { "# " } else { "#" }) {
                continue;
            }
            let token =
                Self::parse(line.as_bytes()).and_then(|token| match line.contains('\u{fffd}') {
                    true => Err("is not text"),
                    false => Ok(token),
                })?;
            match line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).map(str::trim) {
                Some("") => return Err("has a [] without a name"),
                Some(heading) => name = Some(heading.to_owned()),
                None if !is_alone && line.contains(char::is_whitespace) => {
                    return Err("has a space in a token; put a name on a line above it, as [NAME]");
                }
                None => tokens.push((name.clone(), token)),
            }
        }
        if tokens.is_empty() { Err("has no token") } else { Ok(tokens) }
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

/// 0x1a is the end-of-file mark that DOS tools append.
fn is_padding(c: char) -> bool {
    c.is_whitespace() || "\u{feff}\x1a".contains(c)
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
            assert_eq!(Token::parse_all(file).unwrap()[0].1.reveal(), "s3cret/+=", "{file:?}");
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
    fn neither_a_name_nor_a_comment_is_ever_a_token() {
        let read = |text: &str| {
            let tokens = Token::parse_all(text.as_bytes())?.into_iter();
            let shown =
                tokens.map(|(name, token)| format!("{}={}", name.unwrap_or_default(), token.0));
            Ok::<_, &str>(shown.collect::<Vec<_>>().join(","))
        };
        assert_eq!(read("a\r\n#old\r\n[ ci ]\r\nb\n\n c \n"), Ok("=a,ci=b,ci=c".into()));
        assert_eq!(read("#a b\n"), Ok("=#a b".into()));
        for text in ["[ci]\n", "# none yet\n", "[ci]\n#a\n", "[]\na", "ci a\nbot b"] {
            assert!(read(text).is_err(), "{text}");
        }
    }

    #[test]
    fn only_the_same_bytes_match() {
        let token = Token::random();
        assert!(token.matches(token.reveal().as_bytes()));
        assert!(!token.matches(&token.reveal().as_bytes()[1..]));
        assert!(!token.matches(Token::random().reveal().as_bytes()));
    }
}
