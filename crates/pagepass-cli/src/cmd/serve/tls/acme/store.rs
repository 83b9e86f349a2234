//! What ACME keeps on disk: `STATE/v1/AUTHORITY/{account.der, certificate.pem, progress.json}`.

use std::fs::{self, DirBuilder};
use std::io::{self};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING as ES256, EcdsaKeyPair};
use pagepass_tls::Identity;
use rustix::fs::Access;
use serde::{Deserialize, Serialize};

use super::order::Placed;
use crate::base::failure::{Failure, say};
use crate::fs::publish::replace_private;
use crate::net::http::Url;

/// The version of the layout and of the files in it.
const VERSION: &str = "v1";
const CERTIFICATE: &str = "certificate.pem";
const ACCOUNT: &str = "account.der";
const PROGRESS: &str = "progress.json";

/// Where matters stand with the authority.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Progress {
    /// The contact that the account is known to have.
    pub email: Option<String>,
    /// The names that the next two fields are about.
    pub names: Vec<String>,
    pub order: Option<Placed>,
    /// The authority has asked not to be called before this time, in seconds since 1970.
    pub retry_at: u64,
}

pub struct Store {
    /// One per authority, so that a staging certificate is never taken for a real one.
    folder: PathBuf,
}

impl Store {
    fn at(state: &Path, directory: &Url) -> Self {
        let authority = format!("{}{}", directory.authority(), directory.target());
        let authority = authority.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
        Self { folder: state.join(VERSION).join(authority) }
    }

    /// Fails where opening it and reading the account's key would, but creates nothing.
    pub fn check(state: &Path, directory: &Url) -> Result<(), Failure> {
        let store = Self::at(state, directory);
        if store.folder.join(ACCOUNT).exists() {
            return store.account_key().map(drop);
        }
        let mut inside = store.folder.ancestors().take_while(|path| path.starts_with(state));
        let Some(deepest) = inside.find(|path| path.exists()) else { return Ok(()) };
        rustix::fs::access(deepest.join("."), Access::WRITE_OK | Access::EXEC_OK).map_err(|errno| {
            Failure::cannot(format_args!("write in {}", deepest.display()), errno)
                .remedy("give the server's user the right")
        })
    }

    /// Makes the folders, private to the present user.
    pub fn open(state: &Path, directory: &Url) -> Result<Self, Failure> {
        let Self { folder } = Self::at(state, directory);
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
        created
            .map_err(|error| Failure::cannot(format_args!("create {}", folder.display()), error))?;
        Ok(Self { folder })
    }

    /// The account's key, which is made on first use.
    pub fn account_key(&self) -> Result<EcdsaKeyPair, Failure> {
        let path = self.folder.join(ACCOUNT);
        let damaged = || Failure::new(format_args!("{} is no P-256 key", path.display()));
        match fs::read(&path) {
            Ok(der) => EcdsaKeyPair::from_pkcs8(&ES256, &der)
                .map_err(|_| damaged().remedy("delete it to open a new account")),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let no_key = |_| Failure::new("cannot make a key for the ACME account");
                let key = EcdsaKeyPair::generate(&ES256).map_err(no_key)?;
                self.replace(&path, key.to_pkcs8v1().map_err(no_key)?.as_ref())?;
                Ok(key)
            }
            Err(error) => Err(Failure::cannot(format_args!("read {}", path.display()), error)),
        }
    }

    /// A damaged one is as good as none, since another can be ordered.
    pub fn certificate(&self) -> Option<Identity> {
        let path = Some(self.folder.join(CERTIFICATE)).filter(|path| path.exists())?;
        Identity::load(&path, &path).map_err(say).ok()
    }

    /// Chain and key share a file, so no crash can leave one without the other.
    pub fn save_certificate(&self, pem: &[u8]) -> Result<(), Failure> {
        self.replace(&self.folder.join(CERTIFICATE), pem)
    }

    /// Without the file, nothing is under way.
    pub fn progress(&self) -> Progress {
        let bytes = fs::read(self.folder.join(PROGRESS)).unwrap_or_default();
        serde_json::from_slice(&bytes).unwrap_or_default()
    }

    /// A failure is only reported: a full disk must not cost the site its certificate.
    pub fn save_progress(&self, progress: &Progress) {
        let json = serde_json::to_vec(progress).expect("it has only strings and numbers");
        self.replace(&self.folder.join(PROGRESS), &json).unwrap_or_else(say);
    }

    fn replace(&self, path: &Path, bytes: &[u8]) -> Result<(), Failure> {
        // Two servers share the folder for as long as an upgrade takes.
        let written = replace_private(path, format!(".new-{:016x}", fastrand::u64(..)), bytes);
        written
            .map(drop)
            .map_err(|error| Failure::cannot(format_args!("write {}", path.display()), error))
    }
}
