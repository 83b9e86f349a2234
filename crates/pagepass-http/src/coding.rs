//! Content codings, and which of them a client accepts (RFC 9110, 12.5.3).

use crate::{Known, Request, field};

/// A compressed form of a file. Where a client likes several equally, the earlier one wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Coding {
    Brotli,
    Zstd,
    Gzip,
}

impl Coding {
    /// Every coding; `coding as usize` indexes it.
    pub const ALL: [Self; 3] = [Self::Brotli, Self::Zstd, Self::Gzip];

    /// The name in `Content-Encoding`.
    pub const fn name(self) -> &'static str {
        ["br", "zstd", "gzip"][self as usize]
    }

    /// What a precompressed sibling adds to a file's name.
    pub const fn suffix(self) -> &'static str {
        [".br", ".zst", ".gz"][self as usize]
    }
}

/// The coding that the client likes best among those on offer; `None` for the plain bytes.
pub fn choose(request: &Request<'_>, on_offer: impl Fn(Coding) -> bool) -> Option<Coding> {
    let (mut weights, mut others, mut identity) = ([None; 3], 0, 0);
    for member in request.list(Known::AcceptEncoding) {
        let mut parts = member.splitn(2, |&byte| byte == b';').map(<[u8]>::trim_ascii);
        let name = parts.next().unwrap_or_default();
        let weight = parts.next().map_or(Some(1000), weight).unwrap_or(0);
        let name = field::after("x-", name).unwrap_or(name);
        match Coding::ALL.iter().find(|coding| name.eq_ignore_ascii_case(coding.name().as_bytes()))
        {
            Some(&coding) => weights[coding as usize] = Some(weight),
            None if name == b"*" => others = weight,
            None if name.eq_ignore_ascii_case(b"identity") => identity = weight,
            None => {}
        }
    }
    let weight = |coding: &Coding| weights[*coding as usize].unwrap_or(others);
    let offered = Coding::ALL.into_iter().rev().filter(|&coding| on_offer(coding));
    offered.max_by_key(weight).filter(|best| weight(best) >= identity.max(1))
}

/// `q=0.5` in thousandths.
fn weight(parameter: &[u8]) -> Option<u64> {
    let mut parts = field::after("q=", parameter)?.splitn(2, |&byte| byte == b'.');
    let whole = field::number(parts.next()?)?.min(1);
    let mut digits = *b"000";
    digits.iter_mut().zip(parts.next().unwrap_or_default()).for_each(|(to, from)| *to = *from);
    Some((whole * 1000 + field::number(&digits)?).min(1000))
}
