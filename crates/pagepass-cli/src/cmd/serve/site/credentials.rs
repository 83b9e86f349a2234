//! The tokens and passwords of a site, and checking a request against them.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use base64::Engine;
use pagepass_http::field;

use crate::base::config;
use crate::base::failure::Failure;
use crate::net::wire::Token;

/// What a token is called if its file gives it no name.
const UNNAMED: &str = "token";

pub struct Credentials {
    tokens: Vec<(Token, Arc<Holder>)>,
    users: Vec<User>,
    /// Where the two were read from.
    pub(super) files: [Option<PathBuf>; 2],
}

/// Whom a secret belongs to.
pub struct Holder {
    pub name: String,
    /// Of the name and the secret, as its file has them.
    pub(super) digest: blake3::Hash,
}

impl Holder {
    fn new(name: &str, secret: &str) -> Arc<Self> {
        let digest = blake3::hash(format!("{name}\n{secret}").as_bytes());
        Arc::new(Self { name: name.into(), digest })
    }

    /// Whether the name was given by a file.
    pub fn is_named(&self) -> bool {
        self.name != UNNAMED
    }
}

struct User {
    holder: Arc<Holder>,
    bcrypt: Option<String>,
    /// The hash of `name:password`; hashes compare in constant time. For a bcrypt user it is
    /// learned at the first good login, so that the slow check runs once.
    known: OnceLock<blake3::Hash>,
}

impl Credentials {
    /// `None` if neither file is given.
    pub fn read(token: Option<&Path>, passwords: Option<&Path>) -> Result<Option<Self>, Failure> {
        let files = [token, passwords].map(|path| path.map(Into::into));
        let users = passwords.map(read_users).transpose()?.unwrap_or_default();
        let tokens = token.map(Token::read_all).transpose()?.into_iter().flatten();
        let with_holder = |(name, token): (Option<String>, Token)| {
            let holder = Holder::new(name.as_deref().unwrap_or(UNNAMED), token.reveal());
            (token, holder)
        };
        let tokens: Vec<_> = tokens.map(with_holder).collect();
        Ok((!tokens.is_empty() || !users.is_empty()).then_some(Self { tokens, users, files }))
    }

    pub fn holders(&self) -> impl Iterator<Item = &Holder> {
        let of_tokens = self.tokens.iter().map(|(_, holder)| &**holder);
        self.users.iter().map(|user| &*user.holder).chain(of_tokens)
    }

    /// Whose secret an `Authorization` value holds, if anybody's: a token, as a bearer token or as any
    /// user's password, or a user's own password. `None` if it takes a slow hash to tell, unless `may_hash`.
    pub fn admit(&self, value: &[u8], may_hash: bool) -> Option<Option<&Arc<Holder>>> {
        let of_token = |offered| {
            let matching = self.tokens.iter().filter(|(token, _)| token.matches(offered));
            matching.fold(None, |_, (_, holder)| Some(holder))
        };
        if let Some(bearer) = field::after("bearer ", value) {
            return Some(of_token(bearer.trim_ascii()));
        }
        let basic = field::after("basic ", value).unwrap_or_default().trim_ascii();
        let pair = base64::engine::general_purpose::STANDARD.decode(basic).unwrap_or_default();
        let Some(colon) = pair.iter().position(|&byte| byte == b':') else {
            return Some(None);
        };
        let (name, password, hash) = (&pair[..colon], &pair[colon + 1..], blake3::hash(&pair));
        // Every user is compared, so that the time does not tell which one it is.
        let known = self.users.iter().filter(|user| user.known.get() == Some(&hash));
        if let Some(holder) = known.fold(None, |_, user| Some(&user.holder)).or(of_token(password))
        {
            return Some(Some(holder));
        }
        // An unknown name costs as much as a known one, so that the time does not tell which it is.
        let hashed = || self.users.iter().filter(|user| user.bcrypt.is_some());
        let Some(user) =
            hashed().find(|user| user.holder.name.as_bytes() == name).or(hashed().next())
        else {
            return Some(None);
        };
        may_hash.then_some(())?;
        let verified = user
            .bcrypt
            .as_ref()
            .is_some_and(|stored| bcrypt::verify(password, stored).unwrap_or(false));
        let admitted = verified && user.holder.name.as_bytes() == name;
        if admitted {
            user.known.get_or_init(|| hash);
        }
        Some(admitted.then_some(&user.holder))
    }
}

impl PartialEq for Credentials {
    fn eq(&self, other: &Self) -> bool {
        self.files == other.files
    }
}

fn read_users(path: &Path) -> Result<Vec<User>, Failure> {
    let name = path.display();
    let text = config::read_text(path)?;
    let lines = text
        .lines()
        .map(str::trim)
        .zip(1..)
        .filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
    let users = lines.map(|(line, number)| {
        let wrong =
            |why: &str, remedy| Failure::new(format_args!("{name}:{number}: {why}")).remedy(remedy);
        let pair = line.split_once(':').map(|(user, password)| (user.trim(), password.trim()));
        let pair = pair.filter(|(user, password)| !user.is_empty() && !password.is_empty());
        let (user, password) =
            pair.ok_or_else(|| wrong("not a user and a password", "write USER:PASSWORD"))?;
        let is_bcrypt = password.parse::<bcrypt::HashParts>().is_ok();
        // Taken for a plain password, a hash would let in whoever has read the file.
        let looks_hashed = password.starts_with("{S")
            || (password.starts_with('$') && password.matches('$').count() >= 3);
        if looks_hashed && !is_bcrypt {
            return Err(wrong(
                "this kind of hash is not supported",
                "set the password again with htpasswd -B",
            ));
        }
        let known = if is_bcrypt {
            OnceLock::new()
        } else {
            blake3::hash(format!("{user}:{password}").as_bytes()).into()
        };
        Ok(User {
            holder: Holder::new(user, password),
            bcrypt: is_bcrypt.then(|| password.into()),
            known,
        })
    });
    match users.collect::<Result<Vec<_>, _>>()? {
        users if users.is_empty() => {
            Err(Failure::new(format_args!("{name} names no user"))
                .remedy("write USER:PASSWORD lines"))
        }
        users => Ok(users),
    }
}
