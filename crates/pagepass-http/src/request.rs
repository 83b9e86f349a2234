/// One header line: a name in any letter case, and a value without surrounding white space.
pub type Field<'a> = httparse::Header<'a>;

/// A request's head, borrowed from the bytes that it was parsed from. Both versions of the
/// protocol produce it, so one handler serves both.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// The method.
    pub method: Method,
    /// The method as it was sent, for logs.
    pub method_name: &'a str,
    /// The path and query, still encoded; or `*`.
    pub target: &'a [u8],
    /// The host and port asked for; empty if the client named none.
    pub authority: &'a [u8],
    /// The protocol.
    pub version: Version,
    /// Every header line, in order.
    pub fields: &'a [Field<'a>],
    /// A bit for each [`Known`] field that is present, so asking for an absent one costs nothing.
    present: u32,
}

/// The methods that a file server tells apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Method {
    Get,
    Head,
    Options,
    Put,
    Delete,
    /// POST, PATCH, TRACE or CONNECT: standard, but no use on a file.
    Unsupported,
    Unknown,
}

/// The version of HTTP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Version {
    Http10,
    Http11,
    Http2,
}

macro_rules! known_fields {
    ($($variant:ident $name:literal)*) => {
        /// The request fields that pagepass acts on.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Known {
            $(#[doc = $name] $variant,)*
        }

        impl Known {
            /// The name, in lower case.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }

            fn from_name(name: &str) -> Option<Self> {
                $(if is_named(name, $name) { return Some(Self::$variant); })*
                None
            }
        }
    };
}

known_fields! {
    Host "host"
    Accept "accept"
    AcceptEncoding "accept-encoding"
    UserAgent "user-agent"
    Connection "connection"
    Referer "referer"
    Range "range"
    IfNoneMatch "if-none-match"
    IfModifiedSince "if-modified-since"
    IfMatch "if-match"
    IfUnmodifiedSince "if-unmodified-since"
    IfRange "if-range"
    Authorization "authorization"
    ContentLength "content-length"
    ContentRange "content-range"
    ContentEncoding "content-encoding"
    TransferEncoding "transfer-encoding"
    Expect "expect"
    ForwardedFor "x-forwarded-for"
}

/// Setting bit 5 lowers a letter and keeps `-`, and turns no other token character into either.
#[inline(always)]
fn is_named(name: &str, lower: &str) -> bool {
    name.len() == lower.len()
        && name.bytes().zip(lower.bytes()).fold(0, |differs, (a, b)| differs | (a | 0x20) ^ b) == 0
}

impl<'a> Request<'a> {
    /// An empty `authority` is taken from the `Host` field.
    pub fn new(
        method: &'a str,
        target: &'a [u8],
        authority: &'a [u8],
        version: Version,
        fields: &'a [Field<'a>],
    ) -> Self {
        let (mut present, mut authority) = (0, authority);
        for field in fields {
            let Some(known) = Known::from_name(field.name) else { continue };
            present |= 1 << known as u32;
            if known == Known::Host && authority.is_empty() {
                authority = field.value;
            }
        }
        let (method, method_name) = (Method::from_name(method), method);
        Self { method, method_name, target, authority, version, fields, present }
    }

    /// Whether the field is present.
    pub fn has(&self, known: Known) -> bool {
        self.present & 1 << known as u32 != 0
    }

    /// The value of each line with this name.
    pub fn values(&self, known: Known) -> impl DoubleEndedIterator<Item = &'a [u8]> + use<'a> {
        let fields = if self.has(known) { self.fields } else { &[] };
        fields
            .iter()
            .filter(move |field| is_named(field.name, known.name()))
            .map(|field| field.value)
    }

    /// The value of a field that is not a list. Given twice, it has no one value.
    pub fn value(&self, known: Known) -> Option<&'a [u8]> {
        let mut values = self.values(known);
        values.next().filter(|_| values.next().is_none())
    }

    /// The members of a comma-separated list, across all its lines.
    pub fn list(&self, known: Known) -> impl DoubleEndedIterator<Item = &'a [u8]> + use<'a> {
        self.values(known).flat_map(crate::field::members)
    }

    /// The target up to its `?`, still encoded.
    pub fn path(&self) -> &'a [u8] {
        &self.target[..memchr::memchr(b'?', self.target).unwrap_or(self.target.len())]
    }

    /// The target from its `?` on; empty if it has none.
    pub fn query(&self) -> &'a [u8] {
        &self.target[self.path().len()..]
    }

    /// The authority without its port or a final dot.
    pub fn host(&self) -> &'a [u8] {
        let port = self.authority.iter().rposition(|byte| !byte.is_ascii_digit());
        let host = port
            .filter(|&at| self.authority[at] == b':')
            .map_or(self.authority, |at| &self.authority[..at]);
        host.strip_suffix(b".").unwrap_or(host)
    }
}

impl Method {
    fn from_name(name: &str) -> Self {
        match name {
            "GET" => Self::Get,
            "HEAD" => Self::Head,
            "OPTIONS" => Self::Options,
            "PUT" => Self::Put,
            "DELETE" => Self::Delete,
            "POST" | "PATCH" | "TRACE" | "CONNECT" => Self::Unsupported,
            _ => Self::Unknown,
        }
    }
}

impl Version {
    /// As in a request line: `HTTP/1.1`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Http10 => "HTTP/1.0",
            Self::Http11 => "HTTP/1.1",
            Self::Http2 => "HTTP/2.0",
        }
    }
}

/// A request that outlives the buffer that it arrived in.
#[derive(Debug)]
pub struct OwnedRequest {
    method: String,
    target: Vec<u8>,
    authority: Vec<u8>,
    version: Version,
    fields: Vec<(String, Vec<u8>)>,
}

impl OwnedRequest {
    /// Copies `request`.
    pub fn new(request: &Request<'_>) -> Self {
        Self {
            method: request.method_name.into(),
            target: request.target.into(),
            authority: request.authority.into(),
            version: request.version,
            fields: request
                .fields
                .iter()
                .map(|field| (field.name.into(), field.value.into()))
                .collect(),
        }
    }

    /// Lends the request out.
    pub fn with<T>(&self, then: impl FnOnce(&Request<'_>) -> T) -> T {
        let fields: Vec<_> =
            self.fields.iter().map(|(name, value)| Field { name, value }).collect();
        then(&Request::new(&self.method, &self.target, &self.authority, self.version, &fields))
    }
}
