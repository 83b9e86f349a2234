//! The cipher behind a key, from whichever library runs it faster on this processor.
//!
//! AWS-LC has the widest code for AES-GCM (AVX-512), and works from one buffer into another. But it
//! has nothing for processors whose vector AES is 256 bits wide, such as Zen 3 and Alder Lake.
//! There ring is twice as fast, which more than pays for the copy that its in-place calls need.

use aws_lc_rs::aead as aws;

use crate::record::Cipher;

pub(crate) const NONCE_LEN: usize = 12;
pub(crate) const TAG: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Library {
    AwsLc,
    Ring,
}

impl Library {
    pub fn fastest(cipher: Cipher) -> Self {
        #[cfg(target_arch = "x86_64")]
        let has_narrow_vaes = is_x86_feature_detected!("vaes")
            && is_x86_feature_detected!("vpclmulqdq")
            && !is_x86_feature_detected!("avx512vl");
        #[cfg(not(target_arch = "x86_64"))]
        let has_narrow_vaes = false;
        if has_narrow_vaes && cipher != Cipher::Chacha20Poly1305 { Self::Ring } else { Self::AwsLc }
    }
}

pub(crate) enum Aead {
    AwsLc(aws::LessSafeKey),
    Ring(Box<ring::aead::LessSafeKey>),
}

impl Aead {
    /// `None` if the key has the wrong length.
    pub fn new(library: Library, cipher: Cipher, key: &[u8]) -> Option<Self> {
        let (by_aws, by_ring) = match cipher {
            Cipher::Aes128Gcm => (&aws::AES_128_GCM, &ring::aead::AES_128_GCM),
            Cipher::Aes256Gcm => (&aws::AES_256_GCM, &ring::aead::AES_256_GCM),
            Cipher::Chacha20Poly1305 => (&aws::CHACHA20_POLY1305, &ring::aead::CHACHA20_POLY1305),
        };
        Some(match library {
            Library::AwsLc => {
                Self::AwsLc(aws::LessSafeKey::new(aws::UnboundKey::new(by_aws, key).ok()?))
            }
            Library::Ring => {
                let key = ring::aead::UnboundKey::new(by_ring, key).ok()?;
                Self::Ring(Box::new(ring::aead::LessSafeKey::new(key)))
            }
        })
    }

    /// Fills `sealed` with `plain` and `suffix` encrypted, and then the tag. The nonce must be new.
    pub fn seal(
        &self,
        nonce: [u8; NONCE_LEN],
        aad: &[u8],
        (plain, suffix): (&[u8], &[u8]),
        sealed: &mut [u8],
    ) {
        match self {
            Self::AwsLc(key) => {
                let (nonce, aad) = (aws::Nonce::assume_unique_for_key(nonce), aws::Aad::from(aad));
                let (ciphertext, tail) = sealed.split_at_mut(plain.len());
                key.seal_out_of_place_scatter(nonce, aad, plain, ciphertext, suffix, tail)
                    .expect("the lengths agree");
            }
            Self::Ring(key) => {
                let (text, tag) = sealed.split_at_mut(plain.len() + suffix.len());
                copy(plain, text);
                text[plain.len()..].copy_from_slice(suffix);
                let nonce = ring::aead::Nonce::assume_unique_for_key(nonce);
                let made = key.seal_in_place_separate_tag(nonce, ring::aead::Aad::from(aad), text);
                tag.copy_from_slice(made.expect("a record is short enough").as_ref());
            }
        }
    }

    /// Decrypts into `plain`, which is as long as `ciphertext`. `None` if the tag is wrong.
    pub fn open(
        &self,
        nonce: [u8; NONCE_LEN],
        aad: &[u8],
        (ciphertext, tag): (&[u8], &[u8]),
        plain: &mut [u8],
    ) -> Option<()> {
        match self {
            Self::AwsLc(key) => {
                let (nonce, aad) = (aws::Nonce::assume_unique_for_key(nonce), aws::Aad::from(aad));
                key.open_separate_gather(nonce, aad, ciphertext, tag, plain).ok()
            }
            Self::Ring(key) => {
                copy(ciphertext, plain);
                let nonce = ring::aead::Nonce::assume_unique_for_key(nonce);
                let (aad, tag) = (ring::aead::Aad::from(aad), tag.try_into().ok()?);
                key.open_in_place_separate_tag(nonce, aad, tag, plain, 0..).ok().map(drop)
            }
        }
    }
}

/// In pieces too short for glibc to use `rep movsb`, which on Zen 3 is ten times slower when the two
/// addresses lie just apart within their pages, as a record's header makes them.
fn copy(source: &[u8], sink: &mut [u8]) {
    const PIECE: usize = 2048;
    for (from, to) in source.chunks(PIECE).zip(sink.chunks_mut(PIECE)) {
        to[..from.len()].copy_from_slice(from);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_libraries_give_the_same_bytes_and_refuse_the_same_damage() {
        for (cipher, key_len) in
            [(Cipher::Aes128Gcm, 16), (Cipher::Aes256Gcm, 32), (Cipher::Chacha20Poly1305, 32)]
        {
            let keys = [Library::AwsLc, Library::Ring]
                .map(|library| Aead::new(library, cipher, &[7; 32][..key_len]).unwrap());
            for len in [0, 1, 15, 16, 2047, 2048, 2049, 16_384] {
                let plain = pagepass_testkit::bytes(len as u64, len);
                let [mut sealed, other] = keys.each_ref().map(|key| {
                    let mut sealed = vec![0; len + 1 + TAG];
                    key.seal([3; 12], b"head", (&plain, b"!"), &mut sealed);
                    sealed
                });
                assert_eq!(sealed, other);
                let mut opened = vec![0; len + 1];
                for key in &keys {
                    key.open([3; 12], b"head", sealed.split_at(len + 1), &mut opened).unwrap();
                    assert_eq!(opened, [&plain[..], b"!"].concat());
                }
                sealed[len / 2] ^= 1;
                for key in &keys {
                    let damaged = key.open([3; 12], b"head", sealed.split_at(len + 1), &mut opened);
                    assert_eq!(damaged, None);
                }
            }
        }
    }
}
