//! How keys may be spelled, and what to suggest for one that is unknown.

/// Our keys, each with the nginx directives that it stands for.
const FROM_NGINX: &[(&str, &str)] = &[
    ("site", "server location"),
    ("hosts", "server_name"),
    ("root", "alias"),
    ("mime", "types"),
    ("clean-urls", "try_files"),
    ("header", "add_header expires proxy_hide_header"),
    ("redirect", "return rewrite"),
    ("listing", "autoindex"),
    ("compress", "gzip"),
    ("precompressed", "gzip_static"),
    ("tls-cert", "ssl_certificate"),
    ("tls-key", "ssl_certificate_key"),
    ("tls-min-version", "ssl_protocols"),
    ("password-file", "auth_basic auth_basic_user_file"),
    ("upload", "dav_methods"),
    ("max-upload", "client_max_body_size"),
    ("rate-limit", "limit_rate"),
    ("max-connections-per-client", "limit_conn"),
    ("idle-timeout", "keepalive_timeout proxy_timeout"),
    ("header-timeout", "client_header_timeout"),
    ("stall-timeout", "send_timeout"),
    ("trusted-proxy", "set_real_ip_from"),
    ("workers", "worker_processes"),
    ("max-connections", "worker_connections"),
    ("metrics", "stub_status"),
    ("proxy", "upstream proxy_pass grpc_pass"),
    ("proxy-header", "proxy_set_header"),
    ("proxy-timeout", "proxy_read_timeout proxy_send_timeout"),
    ("proxy-balance", "least_conn ip_hash"),
    ("proxy-cacert", "proxy_ssl_trusted_certificate"),
    ("proxy-tls-name", "proxy_ssl_name"),
    ("spool-requests", "proxy_request_buffering"),
    ("spool-size", "proxy_max_temp_file_size"),
    ("accel-redirect", "internal"),
    ("forward-auth", "auth_request"),
    ("request-rate", "limit_req limit_req_zone"),
    ("tls-client-ca", "ssl_client_certificate ssl_verify_client"),
    ("to", "upstream proxy_pass"),
    ("balance", "least_conn hash"),
    ("server-name", "ssl_preread"),
    ("connect-timeout", "proxy_connect_timeout"),
];
/// The nginx directives for what pagepass does by itself.
const AUTOMATIC: &str = "sendfile tcp_nopush tcp_nodelay open_file_cache aio http2 \
    proxy_http_version proxy_buffering proxy_redirect";

/// A word without its letter case and separators.
pub fn folded(word: &str) -> String {
    word.to_ascii_lowercase().replace(['-', '_', ' '], "")
}

pub fn same_word(a: &str, b: &str) -> bool {
    folded(a) == folded(b)
}

/// The known spelling of `word`.
pub fn spelled(word: &str, known: &'static [&'static str]) -> Option<&'static str> {
    let exact = known.iter().find(|name| **name == word);
    exact.or_else(|| known.iter().find(|name| same_word(name, word))).copied()
}

/// What to write in place of `unknown`, in a table that takes the `known` keys.
pub fn advice(unknown: &str, known: &[&str]) -> String {
    let is_among = |directives: &str| directives.split(' ').any(|name| same_word(name, unknown));
    let mut equivalents = FROM_NGINX.iter().filter(|(key, _)| known.contains(key));
    if let Some((key, _)) = equivalents.find(|(_, directives)| is_among(directives)) {
        return format!("that is an nginx directive; the equivalent is {key}");
    }
    if is_among(AUTOMATIC) {
        return "that is an nginx directive; pagepass needs no setting for it, so remove it".into();
    }
    let likeness = |key: &str| strsim::jaro_winkler(&folded(unknown), &folded(key));
    let mut keys = known.to_vec();
    keys.sort_by(|a, b| likeness(b).total_cmp(&likeness(a)));
    // Under 0.7 words share letters by chance. A key far behind the best would only distract.
    let least = keys.first().map_or(0.0, |best| likeness(best) - 0.05).max(0.7);
    keys.retain(|key| likeness(key) >= least);
    keys.truncate(3);
    if keys.is_empty() {
        return "the keys are named like the flags that --help lists".into();
    }
    format!("did you mean {}?", keys.join(" or "))
}
