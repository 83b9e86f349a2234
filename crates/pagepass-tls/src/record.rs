//! Sealing and opening one record (RFC 8446, section 5; RFC 5288; RFC 7905). No I/O.

use rustls::{AlertDescription, ConnectionTrafficSecrets};

use crate::Version;
use crate::aead::{Aead, Library, NONCE_LEN, TAG};

pub(crate) const HEADER: usize = 5;
const EXPLICIT_NONCE: usize = 8;
/// The most plaintext in one record.
pub(crate) const MAX_PLAIN: usize = 1 << 14;
/// The most that sealing adds to it.
pub(crate) const MAX_OVERHEAD: usize = HEADER + EXPLICIT_NONCE + TAG;
/// The longest record that a peer may send, with its header: TLS 1.3 lets it pad.
pub(crate) const MAX_SEALED: usize = HEADER + MAX_PLAIN + 256;

/// Content types.
pub(crate) const ALERT: u8 = 21;
pub(crate) const HANDSHAKE: u8 = 22;
pub(crate) const DATA: u8 = 23;

/// The length, with its header, of the record that `bytes` start with.
pub(crate) fn record_len(bytes: &[u8]) -> Option<usize> {
    let &[_, _, _, high, low] = bytes.first_chunk()?;
    Some(HEADER + usize::from(u16::from_be_bytes([high, low])))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cipher {
    Aes128Gcm,
    Aes256Gcm,
    Chacha20Poly1305,
}

/// One direction's key as plain bytes, which the kernel needs.
pub(crate) struct Material<'a> {
    pub version: Version,
    pub cipher: Cipher,
    pub key: &'a [u8],
    pub iv: [u8; NONCE_LEN],
    pub sequence: u64,
}

/// One direction's key, and the number of the next record under it.
pub(crate) struct Keys {
    aead: Aead,
    key: rustls::crypto::cipher::AeadKey,
    iv: [u8; NONCE_LEN],
    cipher: Cipher,
    pub version: Version,
    /// Part of the nonce: it never repeats under one key.
    pub sequence: u64,
}

impl Keys {
    pub fn new(
        version: Version,
        (sequence, secrets): (u64, ConnectionTrafficSecrets),
    ) -> Result<Self, rustls::Error> {
        use ConnectionTrafficSecrets as Secrets;
        let unusable = || rustls::Error::General("the cipher has no record layer here".into());
        let (cipher, key, iv) = match secrets {
            Secrets::Aes128Gcm { key, iv } => (Cipher::Aes128Gcm, key, iv),
            Secrets::Aes256Gcm { key, iv } => (Cipher::Aes256Gcm, key, iv),
            Secrets::Chacha20Poly1305 { key, iv } => (Cipher::Chacha20Poly1305, key, iv),
            _ => return Err(unusable()),
        };
        let aead =
            Aead::new(Library::fastest(cipher), cipher, key.as_ref()).ok_or_else(unusable)?;
        let iv = iv.as_ref().try_into().map_err(|_| unusable())?;
        Ok(Self { aead, key, iv, cipher, version, sequence })
    }

    /// What the kernel needs to carry on from the next record.
    pub fn material(&self) -> Material<'_> {
        let mut iv = self.iv;
        if self.explicit_len() > 0 {
            // The kernel counts up from the explicit nonce that it is given, while ours so far
            // were that value XOR the sequence number: as it is, it would repeat the nonce of the
            // Finished message. So start where ours never reach, and a count cannot carry back.
            iv[4] ^= 0x80;
            iv[6..].fill(0);
        }
        let Self { version, cipher, sequence, .. } = *self;
        Material { version, cipher, key: self.key.as_ref(), iv, sequence }
    }

    /// Writes one record to the front of `sealed`, and returns its length.
    ///
    /// `plain` is at most [`MAX_PLAIN`] long, and `sealed` at least [`MAX_OVERHEAD`] longer.
    pub fn seal(&mut self, kind: u8, plain: &[u8], sealed: &mut [u8]) -> usize {
        let (outer_kind, inner_kind): (_, &[u8]) = match self.version {
            Version::Tls12 => (kind, &[]),
            Version::Tls13 => (DATA, &[kind]),
        };
        let explicit = self.explicit_len();
        let body_len = explicit + plain.len() + inner_kind.len() + TAG;
        let header = header(outer_kind, body_len);
        let nonce = self.nonce();

        let (front, body) = sealed[..HEADER + body_len].split_at_mut(HEADER + explicit);
        front[..HEADER].copy_from_slice(&header);
        front[HEADER..].copy_from_slice(&nonce[NONCE_LEN - explicit..]);
        let mut aad = [0; 13];
        let aad = self.aad(&header, plain.len(), &mut aad);
        self.aead.seal(nonce, aad, (plain, inner_kind), body);
        self.sequence += 1;
        HEADER + body_len
    }

    /// The room that [`open`](Self::open) needs for a record of this length.
    pub fn opened_len(&self, record_len: usize) -> usize {
        record_len.saturating_sub(HEADER + self.explicit_len() + TAG)
    }

    /// Opens one whole record into the front of `plain`; returns its content type and length.
    pub fn open(
        &mut self,
        record: &[u8],
        plain: &mut [u8],
    ) -> Result<(u8, usize), AlertDescription> {
        let explicit = self.explicit_len();
        if record.len() < HEADER + explicit + TAG {
            return Err(AlertDescription::BadRecordMac);
        }
        let (header, body) = record.split_at(HEADER);
        let mut nonce = self.nonce();
        nonce[NONCE_LEN - explicit..].copy_from_slice(&body[..explicit]);
        let (ciphertext, tag) = body[explicit..].split_at(self.opened_len(record.len()));
        let plain = &mut plain[..ciphertext.len()];
        let mut aad = [0; 13];
        let aad = self.aad(header, plain.len(), &mut aad);
        self.aead
            .open(nonce, aad, (ciphertext, tag), plain)
            .ok_or(AlertDescription::BadRecordMac)?;
        self.sequence += 1;

        let (kind, len) = match self.version {
            Version::Tls12 => (header[0], plain.len()),
            // The content type is the last byte before the padding.
            Version::Tls13 => match plain.iter().rposition(|&byte| byte != 0) {
                Some(len) if header[0] == DATA => (plain[len], len),
                _ => return Err(AlertDescription::UnexpectedMessage),
            },
        };
        if len > MAX_PLAIN { Err(AlertDescription::RecordOverflow) } else { Ok((kind, len)) }
    }

    /// Only AES-GCM in TLS 1.2 sends part of the nonce along.
    fn explicit_len(&self) -> usize {
        match (self.version, self.cipher) {
            (Version::Tls12, Cipher::Aes128Gcm | Cipher::Aes256Gcm) => EXPLICIT_NONCE,
            _ => 0,
        }
    }

    fn nonce(&self) -> [u8; NONCE_LEN] {
        let mut nonce = self.iv;
        for (byte, count) in nonce[4..].iter_mut().zip(self.sequence.to_be_bytes()) {
            *byte ^= count;
        }
        nonce
    }

    fn aad<'a>(&self, header: &'a [u8], plain_len: usize, room: &'a mut [u8; 13]) -> &'a [u8] {
        if self.version == Version::Tls13 {
            return header;
        }
        room[..8].copy_from_slice(&self.sequence.to_be_bytes());
        room[8..11].copy_from_slice(&header[..3]);
        room[11..].copy_from_slice(&(plain_len as u16).to_be_bytes());
        room
    }
}

fn header(kind: u8, body_len: usize) -> [u8; HEADER] {
    let [high, low] = (body_len as u16).to_be_bytes();
    [kind, 3, 3, high, low]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys(version: Version, chacha: bool) -> Keys {
        let (key, iv) = ([7; 32].into(), [9; 12].into());
        let secrets = match chacha {
            true => ConnectionTrafficSecrets::Chacha20Poly1305 { key, iv },
            false => ConnectionTrafficSecrets::Aes256Gcm { key, iv },
        };
        Keys::new(version, (1, secrets)).unwrap()
    }

    #[test]
    fn a_change_to_any_byte_and_a_replay_are_refused() {
        for version in [Version::Tls12, Version::Tls13] {
            for chacha in [false, true] {
                let (mut record, mut plain) = (vec![0; 64], [0; 64]);
                let len = keys(version, chacha).seal(DATA, b"text\0\0", &mut record);
                record.truncate(len);
                // The two bytes of the length are the caller's: they say where the record ends.
                for at in (0..3).chain(HEADER..len) {
                    let mut changed = record.clone();
                    changed[at] ^= 1;
                    assert!(keys(version, chacha).open(&changed, &mut plain).is_err(), "{at}");
                }
                for cut in HEADER..len {
                    assert!(keys(version, chacha).open(&record[..cut], &mut plain).is_err());
                }
                let mut opener = keys(version, chacha);
                assert_eq!(opener.open(&record, &mut plain), Ok((DATA, 6)));
                assert_eq!(&plain[..6], b"text\0\0");
                assert_eq!(opener.open(&record, &mut plain), Err(AlertDescription::BadRecordMac));
            }
        }
    }

    #[test]
    fn the_kernel_never_repeats_a_tls12_nonce_of_ours() {
        let keys = keys(Version::Tls12, false);
        let explicit = |iv: [u8; 12]| u64::from_be_bytes(iv[4..].try_into().unwrap());
        let (ours, first) = (explicit(keys.iv), explicit(keys.material().iv));
        // Ours differ from `ours` only in their low bits, as do the kernel's from `first`.
        assert_ne!(ours >> 48, first >> 48);
        assert_eq!(first >> 48, (first + (1 << 40)) >> 48);
    }
}
