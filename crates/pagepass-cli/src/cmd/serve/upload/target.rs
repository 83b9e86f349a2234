//! The name that a request changes.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pagepass_http::conditional::{self, Validators, Verdict};
use pagepass_http::{Known, Request, Status};
use rustix::fs::{self, AtFlags, FileType, Mode, Stat};
use rustix::io::{Errno, Result as SysResult};

use super::staging;
use crate::cmd::serve::body::Identity;
use crate::cmd::serve::files::with_descriptors;
use crate::cmd::serve::halt::Halt;
use crate::cmd::serve::live::Turn;
use crate::cmd::serve::response::Response;
use crate::cmd::serve::root::OpenRoot;
use crate::cmd::serve::site::Site;
use crate::fs::publish::{Staged, needs_copy, sync_directory};

/// Held from a precondition's last check to the change, so that of two writers with the same
/// `If-Match` exactly one wins.
pub fn lock_names() -> MutexGuard<'static, ()> {
    static COMMIT: Mutex<()> = Mutex::new(());
    COMMIT.lock().unwrap_or_else(PoisonError::into_inner)
}

const NAME_MAX: usize = 255;

pub struct Target {
    pub site: Arc<Site>,
    /// The decoded URL path.
    pub path: Vec<u8>,
    /// Whether a file that is there must stay.
    pub only_adds: bool,
    pub turn: Option<Turn>,
    root: OpenRoot,
}

impl Target {
    pub fn new(site: &Arc<Site>, path: &[u8]) -> Result<Self, Halt> {
        if path.split(|&byte| byte == b'/').any(|name| name.len() > NAME_MAX) {
            return Err(Errno::NAMETOOLONG.into());
        }
        Ok(Self {
            site: Arc::clone(site),
            path: path.into(),
            only_adds: false,
            turn: None,
            root: with_descriptors(|| site.root.open_to_write())?,
        })
    }

    pub fn name(&self) -> &[u8] {
        self.split().1
    }

    /// The directory that holds the name.
    pub fn directory(&self) -> SysResult<OwnedFd> {
        self.open(self.split().0)
    }

    /// The deepest directory on the way that exists. Staging there creates nothing yet.
    pub fn nearest_directory(&self) -> SysResult<OwnedFd> {
        let mut path = self.split().0;
        loop {
            match self.open(path) {
                Err(Errno::NOENT) if !path.is_empty() => path = split(path).0,
                opened => return opened,
            }
        }
    }

    /// Like [`directory`](Self::directory), creating what is missing.
    pub fn make_directory(&self) -> SysResult<OwnedFd> {
        let path = self.split().0;
        match self.open(path) {
            Err(Errno::NOENT) => {}
            opened => return opened,
        }
        let (mut directory, mut end) = (self.open(b"")?, 0);
        for name in path.split(|&byte| byte == b'/') {
            end += name.len() + 1;
            if self.open(&path[..end - 1]).err() == Some(Errno::NOENT) {
                match fs::mkdirat(&directory, name, Mode::from_raw_mode(0o777)) {
                    Ok(()) | Err(Errno::EXIST) => sync_directory(&directory)?,
                    Err(errno) => return Err(errno),
                }
            }
            directory = self.open(&path[..end - 1])?;
        }
        Ok(directory)
    }

    /// Checks that a file may be put here, and returns the status of what it would replace.
    pub fn check_replaceable(&self, request: &Request<'_>) -> Result<Option<Stat>, Halt> {
        let current = self.current()?;
        if self.path.ends_with(b"/")
            || current.is_some_and(|status| FileType::from_raw_mode(status.st_mode).is_dir())
        {
            return Err(Errno::ISDIR.into());
        } else if self.only_adds && current.is_some() {
            return Err(Halt::Refuse(Status::PRECONDITION_FAILED, "this link replaces no file"));
        }
        check_preconditions(request, current.as_ref()).map(|()| current)
    }

    /// Syncs the staged file, and puts it in place if the preconditions still hold.
    pub fn publish(&self, staging: &mut Staged, request: &Request<'_>) -> Result<Response, Halt> {
        if let Some(old) = self.check_replaceable(request)? {
            staging.set_mode(old.st_mode)?;
        }
        staging.sync()?;
        let directory = self.make_directory()?;
        match self.rename(staging, &directory, request)? {
            Err(errno) if needs_copy(errno) => {
                staging.copy_into(self.directory()?)?;
                Ok(self.rename(staging, &directory, request)??)
            }
            renamed => Ok(renamed?),
        }
    }

    /// The inner error is that of the rename itself.
    fn rename(
        &self,
        staging: &mut Staged,
        directory: &OwnedFd,
        request: &Request<'_>,
    ) -> Result<SysResult<Response>, Halt> {
        // Holding the old file open keeps the freeing of its blocks out of the lock.
        let _old = fs::openat(
            directory,
            self.name(),
            fs::OFlags::PATH | fs::OFlags::NOFOLLOW | fs::OFlags::CLOEXEC,
            Mode::empty(),
        );
        let lock = lock_names();
        let mut existed = self.check_replaceable(request)?.is_some();
        if existed && self.turn.as_ref().is_some_and(Turn::is_overtaken) {
            staging.is_kept = false;
            drop(lock);
            // Its successor must be durable before it is answered for.
            sync_directory(directory)?;
            return Ok(Ok(Response::new(Status::NO_CONTENT)));
        }
        match staging.rename(directory, self.name(), existed) {
            // Another program was quicker, or the name is a link to nothing.
            Err(Errno::EXIST) => {
                existed = self.check_replaceable(request)?.is_some();
                staging.rename(directory, self.name(), true)?;
            }
            Err(errno) => return Ok(Err(errno)),
            Ok(()) => {}
        }
        self.turn.iter().for_each(Turn::note_stored);
        let etag = Identity::of(&fs::fstat(&staging.file)?).etag(None);
        drop(lock);
        sync_directory(directory)?;
        let mut response =
            Response::new(if existed { Status::NO_CONTENT } else { Status::CREATED });
        response.field("ETag", etag);
        Ok(Ok(response))
    }

    /// Makes a directory of this name, and any that are missing above it.
    pub fn make_folder(&self) -> Result<(), Halt> {
        let taken = Halt::Refuse(Status::METHOD_NOT_ALLOWED, "the folder exists");
        if self.name().is_empty() {
            return Err(taken);
        }
        let directory = self.make_directory()?;
        match fs::mkdirat(&directory, self.name(), Mode::from_raw_mode(0o777)) {
            Err(Errno::EXIST) if self.open(self.site.inside(&self.path)).is_ok() => Err(taken),
            made => Ok(made.and_then(|()| sync_directory(&directory))?),
        }
    }

    /// Removes a file, a link, or an empty directory.
    pub fn delete(&self, request: &Request<'_>) -> Result<(), Halt> {
        if self.name().is_empty() {
            return Err(Halt::Refuse(Status::FORBIDDEN, "the root cannot be deleted"));
        }
        let missing = |errno| if errno == Errno::NOTDIR { Errno::NOENT } else { errno };
        let directory = self.directory().map_err(missing)?;
        let lock = lock_names();
        let current = self.root.status(self.site.inside(&self.path)).map_err(missing)?;
        check_preconditions(request, Some(&current))?;
        match fs::unlinkat(&directory, self.name(), AtFlags::empty()) {
            Err(Errno::ISDIR) => {
                let remove = || fs::unlinkat(&directory, self.name(), AtFlags::REMOVEDIR);
                remove().or_else(|errno| match errno {
                    Errno::NOTEMPTY => {
                        let folder = self.open(self.site.inside(&self.path));
                        folder.and_then(|it| staging::remove_if_alone(&it)).map_err(|_| errno)?;
                        remove()
                    }
                    errno => Err(errno),
                })?
            }
            removed => removed?,
        }
        drop(lock);
        Ok(sync_directory(&directory)?)
    }

    pub fn current(&self) -> SysResult<Option<Stat>> {
        match with_descriptors(|| self.root.status(self.site.inside(&self.path))) {
            Err(Errno::NOENT) => Ok(None),
            status => status.map(Some),
        }
    }

    fn open(&self, directory: &[u8]) -> SysResult<OwnedFd> {
        with_descriptors(|| self.root.directory(directory))
    }

    fn split(&self) -> (&[u8], &[u8]) {
        let inside = self.site.inside(&self.path);
        split(inside.strip_suffix(b"/").unwrap_or(inside))
    }
}

/// A relative path's directory and last name.
fn split(path: &[u8]) -> (&[u8], &[u8]) {
    memchr::memrchr(b'/', path).map_or((b"", path), |slash| (&path[..slash], &path[slash + 1..]))
}

pub fn check_preconditions(request: &Request<'_>, current: Option<&Stat>) -> Result<(), Halt> {
    let current = current.map(Identity::of).map(|identity| {
        // The tag of a compressed form starts like the file's own, and stands for the same version.
        let plain = identity.etag(None);
        let mut tags = request.list(Known::IfMatch).chain(request.list(Known::IfNoneMatch));
        let coded = tags
            .find(|tag| tag.strip_prefix(&plain[..17]).is_some_and(|rest| rest.starts_with(b"-")));
        (coded.unwrap_or(&plain).to_vec(), identity.last_modified())
    });
    match conditional::evaluate(
        request,
        current.as_ref().map(|(etag, modified)| Validators { etag, modified: *modified }),
    ) {
        Verdict::Proceed => Ok(()),
        _ => Err(Halt::Refuse(
            Status::PRECONDITION_FAILED,
            "the file is not the version that was named",
        )),
    }
}
