//! Preconditions (RFC 9110, 13).

use crate::range::{self, Selection};
use crate::{Known, Method, Request, field};

/// What identifies the current version of a file.
#[derive(Clone, Copy, Debug)]
pub struct Validators<'a> {
    /// A strong entity tag, with its quotes.
    pub etag: &'a [u8],
    /// `Last-Modified`, in whole seconds since 1970.
    pub modified: u64,
}

/// What the preconditions decide.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Carry out the request.
    Proceed,
    /// 304.
    NotModified,
    /// 412.
    Failed,
}

#[derive(Clone, Copy, PartialEq)]
enum Comparison {
    Strong,
    Weak,
}

/// Evaluates every precondition but `If-Range`, in the order of section 13.2.2. `current` is
/// `None` if the file does not exist.
pub fn evaluate(request: &Request<'_>, current: Option<Validators<'_>>) -> Verdict {
    let matches = |known, comparison| {
        current.is_some_and(|current| {
            request.values(known).any(|list| holds(list, current.etag, comparison))
        })
    };
    let modified_since = |known| Some(current?.modified > field::date(request.value(known)?)?);
    let reads = matches!(request.method, Method::Get | Method::Head);

    let changed = match request.has(Known::IfMatch) {
        true => !matches(Known::IfMatch, Comparison::Strong),
        false => modified_since(Known::IfUnmodifiedSince) == Some(true),
    };
    let already_has = match request.has(Known::IfNoneMatch) {
        true => matches(Known::IfNoneMatch, Comparison::Weak),
        false => reads && modified_since(Known::IfModifiedSince) == Some(false),
    };
    match (changed, already_has) {
        (false, false) => Verdict::Proceed,
        (false, true) if reads => Verdict::NotModified,
        _ => Verdict::Failed,
    }
}

/// The part of a file of `size` bytes that a request gets, by `Range` and `If-Range`.
///
/// `now` is the current second: a date is a strong validator only once it has passed, since until
/// then the file can change again within it.
pub fn selection<'a>(
    request: &Request<'a>,
    current: Validators<'_>,
    size: u64,
    now: u64,
) -> Selection<'a> {
    let Some(ranges) = request.value(Known::Range).filter(|_| request.method == Method::Get) else {
        return Selection::Whole;
    };
    let same = |value: &[u8]| {
        value == current.etag
            || (field::date(value) == Some(current.modified) && current.modified < now)
    };
    if request.has(Known::IfRange) && !request.value(Known::IfRange).is_some_and(same) {
        return Selection::Whole;
    }
    range::select(ranges, size)
}

/// Whether a list of entity tags, or `*`, covers `etag`. A tag may hold commas, but ours never
/// does, and no piece of a tag cut at one has both quotes.
fn holds(list: &[u8], etag: &[u8], comparison: Comparison) -> bool {
    list == b"*"
        || field::members(list).any(|tag| {
            tag == etag || (comparison == Comparison::Weak && tag.strip_prefix(b"W/") == Some(etag))
        })
}
