//! What a shared cache may keep, and for how long (RFC 9111 and RFC 5861).
//!
//! Times are whole seconds since 1970. A response's fields come as lines, as [`field::push`]
//! writes them. Where a value can be read in two ways, the one that shares less wins.

use crate::{Field, Status, field, hop};

/// Larger numbers of seconds count as this (section 1.2.2).
const FOREVER: u64 = 1 << 31;
/// The longest lifetime that is guessed from `Last-Modified`.
const LONGEST_GUESS: u64 = 86_400;

/// The `Cache-Control` of a request or a response. Each field is the directive of its name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Directives {
    pub no_store: bool,
    pub no_cache: bool,
    pub private: bool,
    pub public: bool,
    pub must_revalidate: bool,
    pub proxy_revalidate: bool,
    pub must_understand: bool,
    pub only_if_cached: bool,
    pub max_age: Option<u64>,
    pub s_maxage: Option<u64>,
    pub min_fresh: Option<u64>,
    pub max_stale: Option<u64>,
    pub stale_while_revalidate: Option<u64>,
    pub stale_if_error: Option<u64>,
}

impl Directives {
    /// Takes in one line. A malformed time is 0, and of two the shorter counts. `private` and
    /// `no-cache` apply to the whole response even where they name fields.
    pub fn add(&mut self, line: &[u8]) {
        let (mut is_quoted, mut is_escaped) = (false, false);
        let members = line.split(|&byte| {
            let is_plain = !std::mem::take(&mut is_escaped);
            is_escaped = is_plain && is_quoted && byte == b'\\';
            is_quoted ^= is_plain && byte == b'"';
            byte == b',' && !is_quoted
        });
        members.for_each(|member| self.add_member(member.trim_ascii()));
        // The open quote may have swallowed anything.
        self.no_store |= is_quoted;
    }

    fn add_member(&mut self, member: &[u8]) {
        let mut halves = member.splitn(2, |&byte| byte == b'=');
        let (name, value) = (halves.next().unwrap_or_default().trim_ascii(), halves.next());
        let bare = value
            .map(|it| it.strip_prefix(b"\"").and_then(|it| it.strip_suffix(b"\"")).unwrap_or(it));
        let seconds = bare.and_then(field::number).unwrap_or(0).min(FOREVER);
        let lower = |time: &mut Option<u64>| *time = Some(time.unwrap_or(seconds).min(seconds));
        match &name.to_ascii_lowercase()[..] {
            b"no-store" => self.no_store = true,
            b"no-cache" => self.no_cache = true,
            b"private" => self.private = true,
            b"public" => self.public = true,
            b"must-revalidate" => self.must_revalidate = true,
            b"proxy-revalidate" => self.proxy_revalidate = true,
            b"must-understand" => self.must_understand = true,
            b"only-if-cached" => self.only_if_cached = true,
            b"max-age" => lower(&mut self.max_age),
            b"s-maxage" => lower(&mut self.s_maxage),
            b"min-fresh" => self.min_fresh = Some(seconds),
            b"max-stale" if value.is_none() => self.max_stale = Some(FOREVER),
            b"max-stale" => lower(&mut self.max_stale),
            b"stale-while-revalidate" => lower(&mut self.stale_while_revalidate),
            b"stale-if-error" => lower(&mut self.stale_if_error),
            _ => {}
        }
    }
}

/// What in a request tells the origin who is asking. Later ones share less.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Credentials {
    /// Nothing.
    #[default]
    None,
    /// `Authorization`, whose rules are in section 3.5.
    Authorization,
    /// A cookie, or anything else whose origin may not have thought of those rules.
    Other,
}

/// What a response's fields say about keeping it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Policy {
    /// Its `Cache-Control`.
    pub directives: Directives,
    /// The lifetime that the origin has stated.
    pub stated: Option<u64>,
    /// Its `Date`, or else when it came.
    pub date: u64,
    /// Its `Last-Modified`.
    pub modified: Option<u64>,
    /// Its `Age`.
    age: u64,
    sets_cookie: bool,
    varies_by_all: bool,
}

impl Policy {
    /// Reads the fields of a response that came at `received`.
    pub fn of(lines: &[u8], received: u64) -> Self {
        let mut policy = Self { date: received, ..Self::default() };
        let (mut expires, mut age, mut has_control, mut has_pragma) = (None, None, false, false);
        for (name, value) in field::lines(lines) {
            let is = |own: &str| name.eq_ignore_ascii_case(own.as_bytes());
            if is("cache-control") {
                policy.directives.add(value);
                has_control = true;
            } else if is("date") {
                policy.date = field::date(value).unwrap_or(received);
            } else if is("expires") {
                expires = Some(field::date(value).filter(|_| expires.is_none()).unwrap_or(0));
            } else if is("age") {
                age = Some(field::number(value).filter(|_| age.is_none()).unwrap_or(FOREVER));
            } else if is("last-modified") {
                policy.modified = field::date(value);
            }
            has_pragma |= is("pragma") && value.eq_ignore_ascii_case(b"no-cache");
            policy.sets_cookie |= is_cookie(name);
            policy.varies_by_all |= is("vary") && field::members(value).any(|it| it == b"*");
        }
        let directives = &mut policy.directives;
        directives.no_cache |= has_pragma && !has_control;
        let until_expiry = expires.map(|expires| expires.saturating_sub(policy.date));
        let stated = directives.s_maxage.or(directives.max_age).or(until_expiry);
        policy.stated = if directives.no_cache { Some(0) } else { stated };
        policy.age = age.unwrap_or(0).min(FOREVER);
        policy
    }

    /// When its age was 0, given when it was asked for and when it came (section 4.2.3).
    pub fn birth(&self, asked: u64, received: u64) -> u64 {
        self.date.min(asked.min(received).saturating_sub(self.age))
    }

    /// Whether the origin lets others have its answer to a request with `credentials`.
    pub fn is_shared(&self, credentials: Credentials) -> bool {
        let Directives { private, public, s_maxage, must_revalidate, .. } = self.directives;
        let is_implied = match credentials {
            Credentials::None => true,
            Credentials::Authorization => must_revalidate,
            Credentials::Other => false,
        };
        !private && (is_implied || public || s_maxage.is_some())
    }

    /// Whether it may be stored (section 3). One that sets a cookie never is.
    pub fn is_storable(&self, status: Status, credentials: Credentials) -> bool {
        // These answer something in the request that is no part of the key.
        let is_particular =
            matches!(status.0, ..200 | 304 | 401 | 407 | 408 | 412 | 416 | 417 | 431);
        let is_understood = is_guessable(status) || matches!(status.0, 302 | 303 | 307);
        !(is_particular || self.directives.no_store || self.sets_cookie || self.varies_by_all)
            && (is_understood || !self.directives.must_understand)
            && (is_guessable(status) || self.stated.is_some() || self.directives.public)
            && self.is_shared(credentials)
    }

    /// How long it is fresh. `rule` gives the operator's choice for an origin that states none, which
    /// is never applied to an error.
    pub fn lifetime(&self, status: Status, rule: impl FnOnce() -> Option<u64>) -> u64 {
        let guess = self.modified.map_or(0, |modified| self.date.saturating_sub(modified) / 10);
        let ruled = || rule().filter(|_| status < Status::BAD_REQUEST);
        self.stated.or_else(ruled).unwrap_or(guess.min(LONGEST_GUESS))
    }

    /// Whether it may ever be used stale (section 4.2.4).
    pub fn may_be_stale(&self) -> bool {
        let it = &self.directives;
        !(it.no_cache || it.must_revalidate || it.proxy_revalidate || it.s_maxage.is_some())
    }
}

/// The statuses that may be kept without a stated lifetime (RFC 9110, section 15.1).
fn is_guessable(status: Status) -> bool {
    matches!(status.0, 200 | 203 | 204 | 206 | 300 | 301 | 308 | 404 | 405 | 410 | 414 | 501)
}

/// Whether a response's field of this name sets a cookie.
pub fn is_cookie(name: &[u8]) -> bool {
    matches!(field::after("set-cookie", name), Some(b"" | b"2"))
}

/// The value of the first line called `name`.
pub fn value<'a>(lines: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let found = field::lines(lines).find(|(own, _)| own.eq_ignore_ascii_case(name.as_bytes()));
    found.map(|(_, value)| value)
}

/// Appends the lines whose name `is_kept`.
pub fn push_lines(out: &mut Vec<u8>, lines: &[u8], is_kept: impl Fn(&[u8]) -> bool) {
    let kept = field::lines(lines).filter(|(name, _)| is_kept(name));
    kept.for_each(|(name, value)| field::push_bytes(out, name, value));
}

/// Whether `name` is one of `names`, in any letter case.
pub fn is_among(name: &[u8], names: &[&str]) -> bool {
    names.iter().any(|own| name.eq_ignore_ascii_case(own.as_bytes()))
}

/// The `stored` lines once a 304 or a 206 has brought `newer` ones (section 3.2). Those that describe
/// the stored bytes stay.
pub fn updated(stored: &[u8], newer: &[u8]) -> Vec<u8> {
    const OF_BYTES: [&str; 5] =
        ["content-encoding", "content-range", "content-md5", "content-digest", "etag"];
    let is_taken = |name: &[u8]| !is_among(name, &OF_BYTES) && !is_cookie(name);
    let is_replaced = |name: &[u8]| {
        is_taken(name) && field::lines(newer).any(|(new, _)| new.eq_ignore_ascii_case(name))
    };
    let mut lines = Vec::new();
    push_lines(&mut lines, stored, |name| !is_replaced(name));
    push_lines(&mut lines, newer, is_taken);
    lines
}

/// The names in `Vary`: in lower case, sorted, and joined by commas.
pub fn vary(lines: &[u8]) -> Vec<u8> {
    let lists = field::lines(lines).filter(|(name, _)| name.eq_ignore_ascii_case(b"vary"));
    let mut names: Vec<_> =
        lists.flat_map(|(_, list)| field::members(list)).map(<[u8]>::to_ascii_lowercase).collect();
    names.sort();
    names.dedup();
    names.join(&b',')
}

/// What a request has in the fields that [`vary`] named, in a form that is equal for two requests
/// if they match (section 4.1). Fields that the origin would not get do not count.
pub fn selector(names: &[u8], fields: &[Field<'_>]) -> Vec<u8> {
    let mut text = Vec::new();
    for name in field::members(names) {
        let start = text.len();
        text.extend_from_slice(name);
        let lines =
            hop::end_to_end(fields).filter(|it| name.eq_ignore_ascii_case(it.name.as_bytes()));
        for line in lines {
            // A comma in quotes is no separator, and the space around it matters.
            let is_list = !line.value.contains(&b'"');
            for member in line.value.split(|&byte| byte == b',' && is_list) {
                text.push(b',');
                text.extend_from_slice(member.trim_ascii());
            }
        }
        if is_among(name, &["accept-encoding", "accept-language"]) {
            text[start..].make_ascii_lowercase();
        }
        text.push(b'\n');
    }
    text
}
