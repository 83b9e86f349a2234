//! One direction's key, which rustls's record ciphers use until the kernel takes it over. No I/O.
//!
//! rustls's own connection cannot stay in charge: it gives up both directions at once, and before
//! Linux 6.14 a kernel that has the receiving one ends the session at the peer's next key update.

use rustls::crypto::cipher::{
    AeadKey, InboundOpaqueMessage, Iv, MessageDecrypter, MessageEncrypter, NONCE_LEN,
    OutboundChunks, OutboundPlainMessage,
};
use rustls::{
    AlertDescription, ConnectionTrafficSecrets, Error, ProtocolVersion, SupportedCipherSuite,
};

use crate::Version;

pub(crate) const HEADER: usize = 5;
/// The most plaintext in one record.
pub(crate) const MAX_PLAIN: usize = 1 << 14;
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

/// A key, and the number of the next record under it.
pub(crate) type Secret = (u64, ConnectionTrafficSecrets);

/// One direction's key, and the number of the next record under it.
pub(crate) struct Keys<Engine: ?Sized> {
    engine: Box<Engine>,
    /// Padded with zeros.
    key: AeadKey,
    iv: [u8; NONCE_LEN],
    cipher: Cipher,
    pub version: Version,
    /// Part of the nonce: it never repeats under one key.
    pub sequence: u64,
}

pub(crate) type SendKeys = Keys<dyn MessageEncrypter>;
pub(crate) type ReceiveKeys = Keys<dyn MessageDecrypter>;

impl<Engine: ?Sized> Keys<Engine> {
    /// `start` gets the key, and the nonce's fixed and explicit parts.
    fn with(
        suite: SupportedCipherSuite,
        (sequence, secrets): Secret,
        start: impl FnOnce(AeadKey, (&[u8], &[u8]), Iv) -> Box<Engine>,
    ) -> Result<Self, Error> {
        use ConnectionTrafficSecrets as Secrets;
        let (cipher, key, iv) = match secrets {
            Secrets::Aes128Gcm { key, iv } => (Cipher::Aes128Gcm, key, iv),
            Secrets::Aes256Gcm { key, iv } => (Cipher::Aes256Gcm, key, iv),
            Secrets::Chacha20Poly1305 { key, iv } => (Cipher::Chacha20Poly1305, key, iv),
            _ => return Err(Error::General("the cipher is not one that was offered".into())),
        };
        let (mut copy, mut nonce) = ([0; 32], [0; NONCE_LEN]);
        copy[..key.as_ref().len()].copy_from_slice(key.as_ref());
        nonce.copy_from_slice(iv.as_ref());
        let fixed = if cipher == Cipher::Chacha20Poly1305 { NONCE_LEN } else { 4 };
        let engine = start(key, nonce.split_at(fixed), iv);
        Ok(Self { engine, key: copy.into(), iv: nonce, cipher, version: suite.into(), sequence })
    }

    /// What the kernel needs to carry on from the next record.
    pub fn material(&self) -> Material<'_> {
        let Self { version, cipher, sequence, mut iv, .. } = *self;
        if version == Version::Tls12 && cipher != Cipher::Chacha20Poly1305 {
            // The kernel counts up from the explicit nonce that it is given, while rustls's so far
            // were that value XOR the sequence number: as it is, it would repeat the nonce of the
            // Finished message. So start where those never reach, and a count cannot carry back.
            iv[4] ^= 0x80;
            iv[6..].fill(0);
        }
        let key = &self.key.as_ref()[..if cipher == Cipher::Aes128Gcm { 16 } else { 32 }];
        Material { version, cipher, key, iv, sequence }
    }
}

impl SendKeys {
    pub fn new(suite: SupportedCipherSuite, secret: Secret) -> Result<Self, Error> {
        let mut keys = Self::with(suite, secret, |key, (fixed, explicit), iv| match suite {
            SupportedCipherSuite::Tls12(suite) => suite.aead_alg.encrypter(key, fixed, explicit),
            SupportedCipherSuite::Tls13(suite) => suite.aead_alg.encrypter(key, iv),
        })?;
        // AWS-LC guards against a repeated nonce, and takes the first that it sees for that of
        // record 0. So if rustls has sent that record, seal another and drop it.
        if keys.sequence > 0 {
            keys.engine.encrypt(message(DATA, OutboundChunks::new_empty()), 0)?;
        }
        Ok(keys)
    }

    /// One record, of at most [`MAX_PLAIN`] bytes.
    pub fn seal(&mut self, kind: u8, plain: OutboundChunks<'_>) -> Vec<u8> {
        let sealed = self.engine.encrypt(message(kind, plain), self.sequence);
        self.sequence += 1;
        sealed.expect("a record is short enough").encode()
    }
}

fn message(kind: u8, payload: OutboundChunks<'_>) -> OutboundPlainMessage<'_> {
    OutboundPlainMessage { typ: kind.into(), version: ProtocolVersion::TLSv1_2, payload }
}

impl ReceiveKeys {
    pub fn new(suite: SupportedCipherSuite, secret: Secret) -> Result<Self, Error> {
        Self::with(suite, secret, |key, (fixed, _), iv| match suite {
            SupportedCipherSuite::Tls12(suite) => suite.aead_alg.decrypter(key, fixed),
            SupportedCipherSuite::Tls13(suite) => suite.aead_alg.decrypter(key, iv),
        })
    }

    /// Opens one whole record in place, and returns its content type and plaintext.
    pub fn open<'a>(&mut self, record: &'a mut [u8]) -> Result<(u8, &'a [u8]), AlertDescription> {
        let (header, body) = record.split_at_mut(HEADER);
        if self.version == Version::Tls13 && header[0] != DATA {
            return Err(AlertDescription::UnexpectedMessage);
        }
        let version = u16::from_be_bytes([header[1], header[2]]).into();
        let sealed = InboundOpaqueMessage::new(header[0].into(), version, body);
        let plain = self.engine.decrypt(sealed, self.sequence).map_err(|error| match error {
            Error::DecryptError => AlertDescription::BadRecordMac,
            Error::PeerSentOversizedRecord => AlertDescription::RecordOverflow,
            _ => AlertDescription::UnexpectedMessage,
        })?;
        self.sequence += 1;
        Ok((plain.typ.into(), plain.payload))
    }
}

#[cfg(test)]
mod tests {
    use rustls::crypto::aws_lc_rs::cipher_suite::TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384 as SUITE;

    use super::*;

    /// Which library a session gets depends on the processor, so other tests see only one.
    #[test]
    fn both_libraries_go_on_from_any_record() {
        use rustls::crypto::{aws_lc_rs, ring};
        let suites = aws_lc_rs::ALL_CIPHER_SUITES.iter().chain(ring::ALL_CIPHER_SUITES);
        for (&suite, first) in suites.flat_map(|suite| (0..9).map(move |first| (suite, first))) {
            let secret = || {
                let (key, iv) = (AeadKey::from([7; 32]), Iv::from([9; 12]));
                match suite.suite().as_str().unwrap() {
                    name if name.contains("AES_256") => {
                        Some((first, ConnectionTrafficSecrets::Aes256Gcm { key, iv }))
                    }
                    name if name.contains("CHACHA20") => {
                        Some((first, ConnectionTrafficSecrets::Chacha20Poly1305 { key, iv }))
                    }
                    // rustls makes no key of 16 bytes for others.
                    _ => None,
                }
            };
            let Some((sent, received)) = secret().zip(secret()) else { continue };
            let mut sender = SendKeys::new(suite, sent).unwrap();
            let mut receiver = ReceiveKeys::new(suite, received).unwrap();
            for byte in 0..40 {
                let mut record = sender.seal(DATA, [byte][..].into());
                assert_eq!(receiver.open(&mut record), Ok((DATA, &[byte][..])), "{suite:?}");
            }
        }
    }

    #[test]
    fn the_kernel_never_repeats_a_tls12_nonce_that_was_used() {
        let secrets =
            ConnectionTrafficSecrets::Aes256Gcm { key: [7; 32].into(), iv: [9; 12].into() };
        let mut keys = SendKeys::new(SUITE, (1, secrets)).unwrap();
        let number = |bytes: &[u8]| u64::from_be_bytes(*bytes.first_chunk().unwrap());
        let (used, first) =
            (number(&keys.seal(DATA, b"x"[..].into())[HEADER..]), number(&keys.material().iv[4..]));
        // The used ones differ from `used` only in their low bits, as do the kernel's from `first`.
        assert_ne!(used >> 48, first >> 48);
        assert_eq!(first >> 48, (first + (1 << 40)) >> 48);
    }
}
