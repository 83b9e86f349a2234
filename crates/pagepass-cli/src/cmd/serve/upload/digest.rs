//! The digests that a client sends with an upload: RFC 9530's, and the two older kinds.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use aws_lc_rs::digest::{self, Context};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use md5::{Digest as _, Md5};
use pagepass::internal::Buffer;
use pagepass_http::{Request, Status, field};

use crate::cmd::serve::halt::Halt;
use crate::cmd::serve::root::errno_of;

const MALFORMED: Halt = Halt::Refuse(Status::BAD_REQUEST, "write a digest as sha-256=:BASE64:");
const UNSUPPORTED: Halt =
    Halt::Refuse(Status::BAD_REQUEST, "the digest cannot be checked; use sha-256 or sha-512");
const IN_TRAILER: Halt =
    Halt::Refuse(Status::BAD_REQUEST, "send the digest as a header, not as a trailer");

/// What some bytes must hash to.
#[derive(Default)]
pub struct Digests(Vec<(Hasher, Vec<u8>)>);

#[derive(Clone)]
enum Hasher {
    Md5(Md5),
    Sha(Box<Context>),
}

impl Digests {
    /// Those of this request's body, and those of the whole file.
    pub fn of(request: &Request<'_>) -> Result<(Self, Self), Halt> {
        let (mut body, mut file) = (Self::default(), Self::default());
        let is_digest = |name: &[u8]| {
            name.to_ascii_lowercase().ends_with(b"digest")
                || name.eq_ignore_ascii_case(b"content-md5")
        };
        for line in request.fields {
            match &*line.name.to_ascii_lowercase() {
                "content-md5" => body.add(&[b"md5=", line.value].concat())?,
                "content-digest" => body.add(line.value)?,
                "repr-digest" | "digest" => file.add(line.value)?,
                "trailer" if field::members(line.value).any(is_digest) => return Err(IN_TRAILER),
                _ => {}
            }
        }
        Ok((body, file))
    }

    /// Adds the members of a list that name a known algorithm. At least one must.
    fn add(&mut self, list: &[u8]) -> Result<(), Halt> {
        let before = self.0.len();
        for member in field::members(list) {
            let member =
                str::from_utf8(member).unwrap_or_default().split(';').next().unwrap_or_default();
            let (name, value) = member.split_once('=').ok_or(MALFORMED)?;
            let sha = |algorithm| Hasher::Sha(Box::new(Context::new(algorithm)));
            let hasher = match &*name.trim().to_ascii_lowercase() {
                "md5" => Hasher::Md5(Md5::new()),
                "sha" => sha(&digest::SHA1_FOR_LEGACY_USE_ONLY),
                "sha-256" => sha(&digest::SHA256),
                "sha-512" => sha(&digest::SHA512),
                _ => continue,
            };
            let expected =
                STANDARD.decode(value.trim().trim_matches(':')).map_err(|_| MALFORMED)?;
            // Four algorithms, with room to spare, so that no request has a file hashed a thousand times.
            if self.0.len() >= 8 {
                return Err(MALFORMED);
            }
            self.0.push((hasher, expected));
        }
        if self.0.len() == before { Err(UNSUPPORTED) } else { Ok(()) }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether `range` of `file` has every one of them. Blocks.
    pub fn hold_for(&self, file: &File, range: Range<u64>) -> Result<bool, Halt> {
        let (mut digests, mut buffer) = (self.0.clone(), Buffer::take());
        for offset in range.clone().step_by(Buffer::SIZE).take_while(|_| !self.is_empty()) {
            let bytes = &mut buffer[..(range.end - offset).min(Buffer::SIZE as u64) as usize];
            file.read_exact_at(bytes, offset).map_err(errno_of)?;
            for (hasher, _) in &mut digests {
                match hasher {
                    Hasher::Md5(hasher) => hasher.update(&*bytes),
                    Hasher::Sha(hasher) => hasher.update(bytes),
                }
            }
        }
        Ok(digests.into_iter().all(|(hasher, expected)| match hasher {
            Hasher::Md5(hasher) => hasher.finalize()[..] == expected,
            Hasher::Sha(hasher) => hasher.finish().as_ref() == expected,
        }))
    }
}
