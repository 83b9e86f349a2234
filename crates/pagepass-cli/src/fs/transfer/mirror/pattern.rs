//! One of rsync's patterns. Names are bytes, and so is what `?` matches.

#[derive(Clone, Debug)]
pub struct Pattern {
    tokens: Vec<Token>,
    start: Start,
    only_directories: bool,
    /// It ends in `/***`, and so matches that directory as well as what is inside.
    includes_directory: bool,
}

/// Where in a path the match begins. It always ends at the end.
#[derive(Clone, Copy, Debug)]
enum Start {
    Top,
    /// This many names before the last.
    NamesBack(usize),
    AnyName,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Token {
    Byte(u8),
    Set(Box<[bool; 256]>),
    Star,
    /// `**`, which matches slashes too.
    Stars,
}

impl Pattern {
    pub fn new(text: &[u8]) -> Self {
        let stripped = text.strip_suffix(b"/").filter(|rest| !rest.is_empty());
        let (text, only_directories) = (stripped.unwrap_or(text), stripped.is_some());
        let anchored = text.strip_prefix(b"/");
        let has_stars = text.windows(2).any(|pair| pair == b"**");
        let body = match anchored {
            Some(body) => body,
            None => text.strip_prefix(b"**/").unwrap_or(text),
        };
        let start = match anchored {
            Some(_) => Start::Top,
            None if has_stars => Start::AnyName,
            None => Start::NamesBack(text.iter().filter(|&&byte| byte == b'/').count()),
        };
        // A backslash is an escape only in a pattern that has wildcards.
        let tokens = match text.iter().any(|byte| b"*?[".contains(byte)) {
            true => tokens(body),
            false => body.iter().copied().map(Token::Byte).collect(),
        };
        Self { tokens, start, only_directories, includes_directory: text.ends_with(b"/***") }
    }

    /// `path` is relative to the top of the transfer. An anchored pattern skips `base` bytes of it.
    pub fn matches(&self, path: &[u8], base: usize, is_directory: bool) -> bool {
        if self.only_directories && !is_directory {
            return false;
        }
        let fits = |start: usize| {
            let (name, tokens) = (&path[start..], &self.tokens[..]);
            let directory = || &tokens[..tokens.len().saturating_sub(2)];
            glob(tokens, name)
                || (is_directory && self.includes_directory && glob(directory(), name))
        };
        let slashes = path.iter().enumerate().rev().filter(|(_, byte)| **byte == b'/');
        let mut starts = slashes.map(|(at, _)| at + 1).chain([0]);
        match self.start {
            Start::Top => base <= path.len() && fits(base),
            Start::NamesBack(count) => starts.nth(count).is_some_and(fits),
            Start::AnyName => starts.any(fits),
        }
    }
}

fn tokens(mut text: &[u8]) -> Vec<Token> {
    let mut tokens = Vec::new();
    while let Some(&byte) = text.split_off_first() {
        tokens.push(match byte {
            b'*' if text.first() == Some(&b'*') => {
                text = &text[text.iter().take_while(|&&byte| byte == b'*').count()..];
                Token::Stars
            }
            b'*' => Token::Star,
            b'?' => set(|_| true),
            // As in rsync, a pattern that ends too early matches nothing.
            b'[' => class(&mut text).unwrap_or_else(|| set(|_| false)),
            b'\\' => {
                text.split_off_first().map_or_else(|| set(|_| false), |&byte| Token::Byte(byte))
            }
            byte => Token::Byte(byte),
        });
    }
    tokens
}

fn set(has: impl Fn(u8) -> bool) -> Token {
    Token::Set(Box::new(std::array::from_fn(|byte| byte as u8 != b'/' && has(byte as u8))))
}

/// Takes what follows a `[`, up to its `]`.
fn class(text: &mut &[u8]) -> Option<Token> {
    let is_negated = matches!(text.first(), Some(b'!' | b'^'));
    *text = &text[usize::from(is_negated)..];
    let next = |text: &mut &[u8]| match *text.split_off_first()? {
        b'\\' => text.split_off_first().copied(),
        byte => Some(byte),
    };
    let mut members = [false; 256];
    loop {
        let named = text.strip_prefix(b"[:").and_then(|rest| {
            let end = rest.iter().position(|&byte| byte == b']')?;
            Some((rest[..end].strip_suffix(b":")?, &rest[end + 1..]))
        });
        if let Some((name, rest)) = named {
            let has = named_class(name)?;
            (0..=u8::MAX).filter(has).for_each(|byte| members[usize::from(byte)] = true);
            *text = rest;
        } else {
            let (low, mut high) = next(text).map(|byte| (byte, byte))?;
            if matches!(text, [b'-', end, ..] if *end != b']') {
                *text = &text[1..];
                high = next(text)?.max(low);
            }
            members[usize::from(low)..=usize::from(high)].fill(true);
        }
        if let Some(rest) = text.strip_prefix(b"]") {
            *text = rest;
            return Some(set(|byte| members[usize::from(byte)] != is_negated));
        }
    }
}

fn named_class(name: &[u8]) -> Option<fn(&u8) -> bool> {
    Some(match name {
        b"alnum" => u8::is_ascii_alphanumeric,
        b"alpha" => u8::is_ascii_alphabetic,
        b"blank" => |byte| b" \t".contains(byte),
        b"cntrl" => u8::is_ascii_control,
        b"digit" => u8::is_ascii_digit,
        b"graph" => u8::is_ascii_graphic,
        b"lower" => u8::is_ascii_lowercase,
        b"print" => |byte| (b' '..=b'~').contains(byte),
        b"punct" => u8::is_ascii_punctuation,
        b"space" => |byte| b" \t\n\x0b\x0c\r".contains(byte),
        b"upper" => u8::is_ascii_uppercase,
        b"xdigit" => u8::is_ascii_hexdigit,
        _ => return None,
    })
}

/// After a mismatch only the last `*` need take more, and failing that the last `**`. So no pattern
/// takes exponential time.
fn glob(tokens: &[Token], name: &[u8]) -> bool {
    let (mut token, mut at) = (0, 0);
    let (mut star, mut stars) = (None, None);
    loop {
        let byte = name.get(at);
        let width = match (tokens.get(token), byte) {
            (None, None) => return true,
            (Some(Token::Star), _) => {
                star = Some((token + 1, at));
                Some(0)
            }
            (Some(Token::Stars), _) => {
                (star, stars) = (None, Some((token + 1, at)));
                Some(0)
            }
            (Some(Token::Byte(own)), Some(byte)) if own == byte => Some(1),
            (Some(Token::Set(members)), Some(&byte)) if members[usize::from(byte)] => Some(1),
            _ => None,
        };
        if let Some(width) = width {
            (token, at) = (token + 1, at + width);
            continue;
        }
        star = star.filter(|&(_, end)| name.get(end).is_some_and(|&byte| byte != b'/'));
        let Some(retry) = star.as_mut().or(stars.as_mut().filter(|(_, end)| *end < name.len()))
        else {
            return false;
        };
        retry.1 += 1;
        (token, at) = *retry;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_as_in_rsync() {
        for (pattern, yes, no) in [
            ("*.o", "a/b.o", "a.o/b"),
            ("/a", "a", "b/a"),
            ("a/*", "x/a/b", "a/b/c"),
            ("a/**", "x/a/b/c", "xa/b"),
            ("**/a", "a", "ba"),
            ("/a**z", "a/b/z", "b/az"),
            ("a/***", "a", "ab"),
            ("[!a-c]?", "dx", "bx"),
            ("[[:digit:]]]", "1]", "a]"),
            ("[]a]", "]", "b"),
            (r"a\b", r"a\b", "ab"),
            (r"a\*", "a*", "ab"),
            ("{a,b}", "{a,b}", "a"),
        ] {
            let matches =
                |path: &str| Pattern::new(pattern.as_bytes()).matches(path.as_bytes(), 0, true);
            assert_eq!((matches(yes), matches(no)), (true, false), "{pattern}");
        }
    }

    #[test]
    fn the_short_cuts_agree_with_trying_every_split() {
        fn slowly(tokens: &[Token], name: &[u8]) -> bool {
            let Some((first, rest)) = tokens.split_first() else { return name.is_empty() };
            (0..=name.len()).any(|len| {
                let takes = match first {
                    Token::Byte(byte) => name[..len] == [*byte],
                    Token::Set(members) => len == 1 && members[usize::from(name[0])],
                    Token::Star => !name[..len].contains(&b'/'),
                    Token::Stars => true,
                };
                takes && slowly(rest, &name[len..])
            })
        }
        let mut rng = fastrand::Rng::with_seed(1);
        let mut word = |letters: &[u8]| -> Vec<u8> {
            (0..rng.usize(..9)).map(|_| *rng.choice(letters).unwrap()).collect()
        };
        for _ in 0..50_000 {
            let (tokens, name) = (tokens(&word(b"ab/***")), word(b"ab/"));
            assert_eq!(glob(&tokens, &name), slowly(&tokens, &name), "{tokens:?} {name:?}");
        }
    }
}
