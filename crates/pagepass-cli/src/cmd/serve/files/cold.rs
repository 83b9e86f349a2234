//! Files that a loop could not open or read without waiting.
//!
//! A thread for each costs more in switches than the disk does in system calls. So one thread takes
//! several, starts the reads of all, and only then waits for the first.

use std::sync::Arc;

use pagepass::guard::CHUNK;
use pagepass_http::Status;
use pagepass_http::coding::Coding;
use rustix::io::Errno;

use super::document::{Document, Node, Source};
use crate::cmd::serve::root::{OpenRoot, Patience};
use crate::cmd::serve::site::Site;

/// One lookup, begun after its request arrived and so as fresh as the request needs.
pub struct Cold {
    site: Arc<Site>,
    path: Box<[u8]>,
    root: Arc<OpenRoot>,
    /// The siblings that there may be.
    codings: &'static [Coding],
    opened: Option<Source>,
    found: Option<Node>,
}

impl Cold {
    pub(super) fn new(
        site: &Arc<Site>,
        path: &[u8],
        root: &Arc<OpenRoot>,
        codings: &'static [Coding],
    ) -> Box<Self> {
        let (site, root) = (Arc::clone(site), Arc::clone(root));
        Box::new(Self { site, path: path.into(), root, codings, opened: None, found: None })
    }

    /// Opens the file, and starts to read it. Blocks. What is no plain file on the root's own disk
    /// is left to an ordinary lookup.
    pub fn start(&mut self) {
        match self.root.open_nearby(self.site.inside(&self.path)).and_then(Source::of) {
            Ok(source) => self.opened.insert(source).ask_for(CHUNK as u64),
            Err(Errno::NOENT) => self.found = Some(Node::Absent(Status::NOT_FOUND)),
            Err(_) => {}
        }
    }

    /// Blocks.
    pub fn finish(&mut self) {
        let Self { site, path, root, codings, opened, found } = self;
        let read = |source| Document::read(source, codings, root, site, path, Patience::Wait).ok();
        if let Some(document) = opened.take().and_then(read) {
            *found = Some(Node::File(Arc::new(document)));
        }
    }

    /// What is at `path`, if this was its lookup.
    pub(super) fn found(self, site: &Site, path: &[u8]) -> Option<Node> {
        self.found.filter(|_| self.site.id == site.id && *self.path == *path)
    }
}
