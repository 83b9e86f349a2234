//! The ciphers on offer.

use std::sync::{Arc, LazyLock};

use rustls::crypto::aws_lc_rs::{cipher_suite as suite, default_provider};
use rustls::crypto::{CryptoProvider, ring};

/// AES-128-GCM comes first: it is the fastest wherever AES is in hardware, and the one that every
/// kernel and network card with TLS offload has.
pub(crate) fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        let mut cipher_suites = vec![
            suite::TLS13_AES_128_GCM_SHA256,
            suite::TLS13_AES_256_GCM_SHA384,
            suite::TLS13_CHACHA20_POLY1305_SHA256,
            suite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,
            suite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
            suite::TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,
            suite::TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,
            suite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256,
            suite::TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256,
        ];
        if ring_is_faster() {
            for suite in &mut cipher_suites {
                let same =
                    ring::ALL_CIPHER_SUITES.iter().find(|same| same.suite() == suite.suite());
                *suite = *same.unwrap_or(suite);
            }
        }
        Arc::new(CryptoProvider { cipher_suites, ..default_provider() })
    });
    Arc::clone(&PROVIDER)
}

/// AWS-LC has the widest code for AES-GCM (AVX-512), but none for processors whose vector AES is 256
/// bits wide, such as Zen 3 and Alder Lake. There, ring sent and received 1 MiB for a tenth less.
fn ring_is_faster() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("vaes")
        && is_x86_feature_detected!("vpclmulqdq")
        && !is_x86_feature_detected!("avx512vl");
    #[cfg(not(target_arch = "x86_64"))]
    false
}
