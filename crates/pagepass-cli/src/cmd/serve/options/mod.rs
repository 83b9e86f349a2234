//! The settings as people give them. Each is a flag, and under the same name a key of the file.

mod access;
mod file;
mod gateway;
mod inherit;
mod live;
pub mod mount;
mod rules;
mod setting;
mod store;
mod tls;

use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::path::PathBuf;

use pagepass::Method;

pub use self::access::{AccessRule, Who};
use self::gateway::{AuthServer, ProxyRule, RequestRate};
pub use self::gateway::{RequestRule, UpstreamUrl, Variable};
pub use self::inherit::site_options;
pub use self::live::WindowRule;
use self::rules::{ErrorPage, HeaderRule, Named};
pub use self::rules::{FixedReply, HeaderRules, PathGlob, Redirect};
use self::setting::Setting;
pub use self::store::{FollowedHost, LifetimeRule};
pub use self::tls::{Challenge, Oldest};
use crate::base::config::{Located, Parsed};
use crate::base::units::{Size, Time};
use crate::cmd::serve::access_log;
use crate::cmd::serve::body::EtagSource;
use crate::daemon::upstream::{Balance, Health};
use crate::net::{Address, Network, SocketMode};

/// Declares [`Options`] once for clap and serde, and the operations that go over every field.
macro_rules! options {
    ($($scope:ident $heading:literal {
        $($(#[$meta:meta])* $name:ident: $type:ty,)*
        $(; $($(#[$switch_meta:meta])* $switch:ident,)*)?
    })*) => {
        #[derive(Clone, Default, clap::Args, serde::Deserialize)]
        #[serde(default, rename_all = "kebab-case")]
        #[group(skip)]
        pub struct Options {
            /// The directory to serve [default: ., or none with --proxy]
            pub root: Option<PathBuf>,
            /// The `[[serve.site]]` tables. Each inherits the top level's site settings.
            #[arg(skip)]
            pub site: Vec<Located<Options>>,
            /// In a site: the host names that it answers to.
            #[arg(skip)]
            pub hosts: Vec<String>,
            /// In a site: the URL path that it is mounted at.
            #[arg(skip)]
            pub path: Option<String>,
            /// In a site that has no root: the root that holds its error pages.
            #[arg(skip)]
            #[serde(skip)]
            pub pages: Option<PathBuf>,
            $(
                $($(#[$meta])* #[arg(long, help_heading = $heading)] pub $name: $type,)*
                $($(
                    $(#[$switch_meta])*
                    #[arg(long, help_heading = $heading, value_name = "BOOL", hide_possible_values = true)]
                    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
                    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
                    pub $switch: Option<bool>,
                )*)?
            )*
        }

        impl Options {
            /// Fills in what is not set here from `outer`.
            pub fn inherit(&mut self, outer: &Self) {
                self.root.inherit(&outer.root);
                $(
                    $(self.$name.inherit(&outer.$name);)*
                    $($(self.$switch.inherit(&outer.$switch);)*)?
                )*
            }

            /// A setting given here that belongs to the whole server, not to one site.
            pub fn server_wide(&self) -> Option<String> {
                let given = [$(
                    $((stringify!($scope), stringify!($name), self.$name.is_set()),)*
                    $($((stringify!($scope), stringify!($switch), self.$switch.is_set()),)*)?
                )*];
                let found = given.into_iter().find(|&(scope, _, is_set)| is_set && scope == "server");
                found.map(|(_, name, _)| name.replace('_', "-"))
            }
        }
    };
}

options! {
    server "Listening" {
        /// PORT, HOST:PORT, :PORT for every address, or unix:PATH; repeatable [default: 127.0.0.1:8080, or :443 with --acme]
        #[arg(short, value_name = "ADDR")]
        listen: Vec<Address>,
        /// The permissions of the Unix sockets of --listen, such as 660 [default: by the umask]
        #[arg(value_name = "MODE")]
        socket_mode: Option<SocketMode>,
        /// The group of those sockets
        #[arg(value_name = "GROUP")]
        socket_group: Option<String>,
        /// Event loops [default: one per core]
        #[arg(value_name = "N")]
        workers: Option<NonZeroUsize>,
        /// Also serve DIR at this URL path; repeatable
        #[arg(value_name = "/PATH=DIR")]
        mount: Vec<Named>,
        /// Serve DIR to this host name, or to *.NAME; repeatable
        #[arg(value_name = "NAME=DIR")]
        vhost: Vec<Named>,
        /// Believe X-Forwarded-For and PROXY headers from these addresses; repeatable
        #[arg(value_name = "NETWORK")]
        trusted_proxy: Vec<Network>,
        ;
        /// Require a PROXY header from each trusted proxy
        proxy_protocol,
    }
    server "HTTPS" {
        /// Speak HTTPS with this PEM chain; repeatable, and chosen by the client's server name
        #[arg(value_name = "FILE")]
        tls_cert: Vec<PathBuf>,
        /// The key of each --tls-cert, in the same order [default: in the same file]
        #[arg(value_name = "FILE")]
        tls_key: Vec<PathBuf>,
        /// 1.2 or 1.3 [default: 1.2]
        #[arg(value_name = "VERSION")]
        tls_min_version: Option<Oldest>,
        /// Ask clients for a certificate from one of the authorities in this file, which may hold CRLs too
        #[arg(value_name = "FILE")]
        tls_client_ca: Option<PathBuf>,
        /// Beside HTTPS, take plain HTTP here and redirect it; repeatable
        #[arg(value_name = "ADDR")]
        listen_http: Vec<Address>,
        /// The port that redirects name [default: the first of --listen]
        #[arg(value_name = "PORT")]
        https_port: Option<NonZeroU16>,
        /// Speak HTTPS with a certificate for this name, got by ACME under the authority's terms; repeatable
        #[arg(value_name = "NAME")]
        acme: Vec<String>,
        /// The contact of the ACME account
        #[arg(value_name = "ADDRESS")]
        acme_email: Option<String>,
        /// The authority [default: Let's Encrypt]
        #[arg(value_name = "URL")]
        acme_directory: Option<String>,
        /// Trust these certificates for the authority's own HTTPS [default: the system's]
        #[arg(value_name = "FILE")]
        acme_cacert: Option<PathBuf>,
        /// How the authority checks a name [default: tls-alpn-01]
        #[arg(value_name = "KIND", ignore_case = true)]
        acme_challenge: Option<Challenge>,
        /// Keep the account and the certificate here [default: /var/lib/pagepass/acme, or under ~/.local/state]
        #[arg(value_name = "DIR")]
        acme_state: Option<PathBuf>,
        ;
        /// Speak HTTPS with a certificate made at the start, which browsers warn of
        tls_self_signed,
        /// With =false, --listen-http serves the files too [default: true]
        redirect_http,
        /// Let the kernel encrypt, so that files leave by sendfile under HTTPS
        ktls,
    }
    site "Content" {
        /// What a directory's URL serves; repeatable [default: index.html]
        #[arg(value_name = "NAME")]
        index: Vec<String>,
        /// Serve this page for paths that match no file, for a single-page app
        #[arg(value_name = "/PAGE", num_args = 0..=1, require_equals = true, default_missing_value = "/index.html")]
        spa: Option<String>,
        /// Add a field to responses whose path matches: '*.js Cache-Control: max-age=600', or +NAME to repeat one; repeatable
        #[arg(value_name = "[GLOB] NAME: VALUE")]
        header: Vec<HeaderRule>,
        /// Give an extension a type: 'ts=text/plain'; repeatable
        #[arg(value_name = "EXT=TYPE")]
        mime: Vec<Named>,
        /// Send this page with an error: '404=/404.html'; repeatable
        #[arg(value_name = "STATUS=/PAGE")]
        error_page: Vec<ErrorPage>,
        /// '/old /new', or '/docs/* https://example.com/* 302'; repeatable
        #[arg(value_name = "FROM TO [STATUS]")]
        redirect: Vec<Redirect>,
        /// Answer with a fixed status: '/old/* 410', or '/* 503 Back at noon'; repeatable
        #[arg(value_name = "PATH STATUS [TEXT]")]
        reply: Vec<FixedReply>,
        ;
        /// List directories that have no index [default: true]
        listing,
        /// Serve /page from /page.html
        clean_urls,
        /// Serve FILE.br, FILE.zst or FILE.gz to clients that accept them [default: true]
        precompressed,
        /// Compress text that has no such sibling, once
        compress,
        /// Promise that no file is written in place, so that none is checked or copied as it is sent
        immutable,
        /// Serve names that start with a dot
        hidden,
        /// Follow symlinks that lead out of the root
        follow_symlinks,
    }
    site "Live files" {
        /// Take a PUT of no stated length here as an endless stream, and keep only its last SIZE; repeatable
        #[arg(value_name = "GLOB SIZE")]
        live_window: Vec<WindowRule>,
        /// The least time between two sends to a reader that keeps up; more saves CPU [default: 10ms]
        #[arg(value_name = "TIME")]
        live_delay: Option<Time>,
        ;
        /// Allow GET /FILE?follow, and reading an upload as it arrives
        live,
    }
    site "Gateway" {
        /// Pass requests below PATH to this upstream; repeat it to balance among several
        #[arg(value_name = "/PATH=URL[,weight=N][,max=N][,backup]")]
        proxy: Vec<ProxyRule>,
        /// Set a field of requests to the upstream, or with no value remove it; repeatable
        #[arg(value_name = "[GLOB] NAME: VALUE")]
        proxy_header: Vec<RequestRule>,
        /// How a backend is chosen [default: round-robin]
        #[arg(value_name = "HOW", ignore_case = true)]
        proxy_balance: Option<Balance>,
        /// Check backends by connecting (tcp), or by a GET of a path (/healthz)
        #[arg(value_name = "tcp|PATH")]
        proxy_health: Option<Health>,
        /// Check this port in place of each backend's own
        #[arg(value_name = "PORT")]
        proxy_health_port: Option<NonZeroU16>,
        /// The time between checks [default: 2s]
        #[arg(value_name = "TIME")]
        proxy_health_interval: Option<Time>,
        /// For each attempt to connect, and for each health check [default: 5s]
        #[arg(value_name = "TIME")]
        proxy_connect_timeout: Option<Time>,
        /// How long an upstream may be silent [default: 60s]
        #[arg(value_name = "TIME")]
        proxy_timeout: Option<Time>,
        /// Trust these certificates for upstreams [default: the system's]
        #[arg(value_name = "FILE")]
        proxy_cacert: Option<PathBuf>,
        /// The name that upstreams' certificates must have [default: the URL's host]
        #[arg(value_name = "NAME")]
        proxy_tls_name: Option<String>,
        /// Show upstreams this client certificate
        #[arg(value_name = "FILE")]
        proxy_cert: Option<PathBuf>,
        /// Its key [default: in the same file]
        #[arg(value_name = "FILE")]
        proxy_key: Option<PathBuf>,
        /// Let an upstream's X-Accel-Redirect to PATH send the files in DIR; repeatable
        #[arg(value_name = "/PATH=DIR")]
        accel_redirect: Vec<Named>,
        ;
        /// Take a request's whole body before passing it on, however large [default: only up to 64KiB]
        spool_requests,
    }
    server "Store" {
        /// Keep the upstreams' responses in this folder, as a shared HTTP cache
        #[arg(value_name = "DIR")]
        store: Option<PathBuf>,
        /// The most that it holds [default: a quarter of its disk]
        #[arg(value_name = "SIZE")]
        store_size: Option<Size>,
    }
    site "Store" {
        /// How long a response is fresh if its origin does not say: '*.deb 30d'; repeatable
        #[arg(value_name = "[GLOB] TIME")]
        store_lifetime: Vec<LifetimeRule>,
        /// How long a stale response may stand in for an origin that fails [default: 7d]
        #[arg(value_name = "TIME")]
        store_stale: Option<Time>,
        /// Follow redirects to this host or *.NAME, and store the result under the first URL; repeatable
        #[arg(value_name = "HOST")]
        store_follow: Vec<FollowedHost>,
        /// A file that holds the bearer token for PURGE requests
        #[arg(value_name = "FILE")]
        purge_token_file: Option<PathBuf>,
        ;
        /// In a site: do not use the store
        store_bypass,
    }
    site "Access" {
        /// Serve only these addresses; repeatable
        #[arg(value_name = "NETWORK")]
        allow: Vec<Network>,
        /// Refuse these addresses, even if allowed; repeatable
        #[arg(value_name = "NETWORK")]
        deny: Vec<Network>,
        /// A file of bearer tokens, one a line; a line [NAME] names those below it
        #[arg(value_name = "FILE")]
        token_file: Option<PathBuf>,
        /// A file of USER:PASSWORD lines; a password may be a bcrypt hash, as from htpasswd -B
        #[arg(value_name = "FILE")]
        password_file: Option<PathBuf>,
        /// Who may read: names, networks, users, anyone or nobody; '/hr=alice,bob' covers some paths; repeatable
        #[arg(value_name = "[GLOB=]WHO,...")]
        readers: Vec<AccessRule>,
        /// Which readers may write, in the same form [default: users]
        #[arg(value_name = "[GLOB=]WHO,...")]
        writers: Vec<AccessRule>,
        /// Honour links that are signed with a key in this file, and let users make them
        #[arg(value_name = "FILE")]
        link_key_file: Option<PathBuf>,
        /// Ask this URL about each request, and go on only if it answers 2xx
        #[arg(value_name = "URL")]
        forward_auth: Option<AuthServer>,
        /// Copy this field of its answer into the request to the upstream; repeatable
        #[arg(value_name = "NAME")]
        forward_auth_header: Vec<String>,
        /// Answer one address's requests beyond this with 429: 10/s or 100/m
        #[arg(value_name = "N/TIME")]
        request_rate: Option<RequestRate>,
        /// How many requests it may make at once [default: the N of the rate]
        #[arg(value_name = "N")]
        request_burst: Option<NonZeroU32>,
        /// The largest upload, or body for an upstream [default: 1TiB]
        #[arg(value_name = "SIZE")]
        max_upload: Option<Size>,
        ;
        /// Let clients with a token or a password store, rename and delete files
        upload,
        /// Let uploaded pages run with the site's own rights
        trust_uploads,
        /// Ask for the token or a password for reads too [default: true if one is set without --upload]
        private,
        /// Refuse clients without a certificate [default: true with --tls-client-ca]
        require_client_cert,
    }
    server "Limits" {
        /// Answer connections beyond this with 503 [default: 100000]
        #[arg(value_name = "N")]
        max_connections: Option<NonZeroUsize>,
        /// Answer one address's connections beyond this with 429
        #[arg(value_name = "N")]
        max_connections_per_client: Option<NonZeroUsize>,
        /// The most bytes a second that each connection is sent
        #[arg(value_name = "RATE")]
        rate_limit: Option<Size>,
        /// How long a connection may wait between requests [default: 75s]
        #[arg(value_name = "TIME")]
        idle_timeout: Option<Time>,
        /// How long a request's head may take to arrive [default: 20s]
        #[arg(value_name = "TIME")]
        header_timeout: Option<Time>,
        /// How long a transfer may make no progress [default: 60s]
        #[arg(value_name = "TIME")]
        stall_timeout: Option<Time>,
        /// How long a WebSocket, event stream or gRPC call may be silent [default: 1h]
        #[arg(value_name = "TIME")]
        stream_timeout: Option<Time>,
        /// Disk for bodies between slow clients and upstreams; 0 turns it off [default: 1GiB]
        #[arg(value_name = "SIZE")]
        spool_size: Option<Size>,
        /// Where those bodies wait, in files without a name [default: $TMPDIR, or /var/tmp]
        #[arg(value_name = "DIR")]
        spool_dir: Option<PathBuf>,
        /// How long transfers may go on after SIGTERM [default: 30s]
        #[arg(value_name = "TIME")]
        drain_timeout: Option<Time>,
    }
    server "Tuning" {
        /// Send every file by sendfile, mmap or read-write [default: small ones from memory, others by sendfile]
        #[arg(value_name = "METHOD")]
        method: Option<Parsed<Method>>,
        /// Memory for each worker's file cache; 0 turns it off [default: 128MiB]
        #[arg(value_name = "SIZE")]
        cache_size: Option<Size>,
        /// The most inotify watches, for all workers [default: a quarter of the user's]
        #[arg(value_name = "N")]
        cache_watches: Option<usize>,
        /// Memory for what --compress makes [default: 64MiB]
        #[arg(value_name = "SIZE")]
        compress_cache_size: Option<Size>,
        /// Load the files whose URL path matches into the page cache at start; repeatable
        #[arg(value_name = "GLOB")]
        warm: Vec<String>,
    }
    server "Operating" {
        /// Append a line per response to FILE; - is stderr, off is nowhere [default: stderr if a terminal]
        #[arg(value_name = "FILE")]
        access_log: Option<PathBuf>,
        /// The access log's form [default: combined]
        #[arg(value_name = "FORMAT")]
        log_format: Option<access_log::Format>,
        /// The fields of a json or text line, or those to add to a combined one
        #[arg(value_name = "NAME,...", value_delimiter = ',', ignore_case = true, hide_possible_values = true)]
        log_fields: Vec<access_log::Field>,
        /// Append a line per fault to FILE; - is stderr [default: stderr]
        #[arg(value_name = "FILE")]
        error_log: Option<PathBuf>,
        /// Serve Prometheus metrics here
        #[arg(value_name = "ADDR")]
        metrics: Option<Address>,
        /// What ETags are made of; mtime makes them agree between replicas [default: inode]
        #[arg(value_name = "SOURCE", ignore_case = true)]
        etag: Option<EtagSource>,
        /// Answer 200 at this URL path while every root is there, for load balancers
        #[arg(value_name = "/PATH")]
        health: Option<String>,
        /// Take over the listeners of the server that answers on this Unix socket, then answer on it
        #[arg(value_name = "PATH")]
        upgrade_socket: Option<PathBuf>,
        /// Become this user once the ports are bound
        #[arg(value_name = "USER[:GROUP]")]
        user: Option<String>,
        /// Let the sandbox read this folder too; repeatable
        #[arg(value_name = "DIR")]
        sandbox_read: Vec<PathBuf>,
        ;
        /// Confine the process with Landlock to the places that the settings name
        sandbox,
    }
}
