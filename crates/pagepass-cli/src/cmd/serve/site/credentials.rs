//! The token and passwords of a site, and checking a request against them.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use base64::Engine;
use pagepass_http::field;

use crate::base::config;
use crate::base::failure::Failure;
use crate::net::wire::Token;

pub struct Credentials {
    token: Option<Token>,
    users: Vec<User>,
    /// Where the two were read from.
    files: [Option<PathBuf>; 2],
}

struct User {
    name: String,
    bcrypt: Option<String>,
    /// The hash of `name:password`; hashes compare in constant time. For a bcrypt user it is
    /// learned at the first good login, so that the slow check runs once.
    known: OnceLock<blake3::Hash>,
}

/// What a request's secret has turned out to be.
pub enum Admitted<'a> {
    No,
    Token,
    User(&'a str),
}

impl Credentials {
    /// `None` if neither file is given.
    pub fn read(token: Option<&Path>, passwords: Option<&Path>) -> Result<Option<Self>, Failure> {
        let files = [token, passwords].map(|path| path.map(Into::into));
        let users = passwords.map(read_users).transpose()?.unwrap_or_default();
        let token = token.map(Token::read).transpose()?;
        Ok((token.is_some() || !users.is_empty()).then_some(Self { token, users, files }))
    }

    /// Whether an `Authorization` value holds the token, as a bearer token or as any user's
    /// password, or a user's own password. `None` if it takes a slow hash to tell, unless `may_hash`.
    pub fn admit(&self, value: &[u8], may_hash: bool) -> Option<Admitted<'_>> {
        let is_token = |offered| self.token.as_ref().is_some_and(|token| token.matches(offered));
        if let Some(bearer) = field::after("bearer ", value) {
            return Some(if is_token(bearer.trim_ascii()) {
                Admitted::Token
            } else {
                Admitted::No
            });
        }
        let basic = field::after("basic ", value).unwrap_or_default().trim_ascii();
        let pair = base64::engine::general_purpose::STANDARD.decode(basic).unwrap_or_default();
        let Some(colon) = pair.iter().position(|&byte| byte == b':') else {
            return Some(Admitted::No);
        };
        let (name, password, hash) = (&pair[..colon], &pair[colon + 1..], blake3::hash(&pair));
        // Every user is compared, so that the time does not tell which one it is.
        let known = self.users.iter().filter(|user| user.known.get() == Some(&hash));
        match (known.fold(None, |_, user| Some(user)), is_token(password)) {
            (Some(user), _) => return Some(Admitted::User(&user.name)),
            (None, true) => return Some(Admitted::Token),
            (None, false) => {}
        }
        // An unknown name costs as much as a known one, so that the time does not tell which it is.
        let hashed = || self.users.iter().filter(|user| user.bcrypt.is_some());
        let Some(user) = hashed().find(|user| user.name.as_bytes() == name).or(hashed().next())
        else {
            return Some(Admitted::No);
        };
        may_hash.then_some(())?;
        let verified = user
            .bcrypt
            .as_ref()
            .is_some_and(|stored| bcrypt::verify(password, stored).unwrap_or(false));
        let admitted = verified && user.name.as_bytes() == name;
        if admitted {
            user.known.get_or_init(|| hash);
        }
        Some(if admitted { Admitted::User(&user.name) } else { Admitted::No })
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
        Ok(User { name: user.into(), bcrypt: is_bcrypt.then(|| password.into()), known })
    });
    match users.collect::<Result<Vec<_>, _>>()? {
        users if users.is_empty() => {
            Err(Failure::new(format_args!("{name} names no user"))
                .remedy("write USER:PASSWORD lines"))
        }
        users => Ok(users),
    }
}
