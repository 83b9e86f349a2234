//! Keying material for TLS 1.3 (RFC 8446, section 7.5).
//!
//! rustls's unbuffered connections have no exporter, but they pass its secret to the key log. That
//! call names no connection; it does happen on the thread that drives the handshake, which takes
//! the secret before it turns to anything else.

use std::cell::Cell;

use rustls::crypto::tls13::OkmBlock;
use rustls::{KeyLog, Tls13CipherSuite};

const LOG_LABEL: &str = "EXPORTER_SECRET";

thread_local! {
    static CAPTURED: Cell<Option<OkmBlock>> = const { Cell::new(None) };
}

#[derive(Debug)]
pub(crate) struct Capture;

impl KeyLog for Capture {
    fn will_log(&self, label: &str) -> bool {
        label == LOG_LABEL
    }

    fn log(&self, label: &str, _client_random: &[u8], secret: &[u8]) {
        if label == LOG_LABEL {
            CAPTURED.set(Some(OkmBlock::new(secret)));
        }
    }
}

/// The secret that the last call into rustls on this thread derived, if it did.
pub(crate) fn take_captured() -> Option<OkmBlock> {
    CAPTURED.take()
}

/// Fills `output`, with an empty context. `None` if the label or the output is too long.
pub(crate) fn export(
    suite: &Tls13CipherSuite,
    secret: &OkmBlock,
    label: &[u8],
    output: &mut [u8],
) -> Option<()> {
    let empty_hash = suite.common.hash_provider.hash(&[]);
    let expand_label = |secret: &OkmBlock, label: &[u8], output: &mut [u8]| {
        let context = empty_hash.as_ref();
        let output_len = u16::try_from(output.len()).ok()?.to_be_bytes();
        let label_len = [u8::try_from(b"tls13 ".len() + label.len()).ok()?];
        let info = [&output_len[..], &label_len, b"tls13 ", label, &[context.len() as u8], context];
        suite.hkdf_provider.expander_for_okm(secret).expand_slice(&info, output).ok()
    };
    let derived = &mut [0; OkmBlock::MAX_LEN][..empty_hash.as_ref().len()];
    expand_label(secret, label, derived)?;
    expand_label(&OkmBlock::new(derived), b"exporter", output)
}
