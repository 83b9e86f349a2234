//! Keeping an upload's readers up to date, and an endless one within its window.

use pagepass_http::Status;

use super::Upload;
use super::staging::Staging;
use crate::cmd::serve::halt::Halt;
use crate::cmd::serve::live::Broadcast;
use crate::cmd::serve::response::Response;
use crate::cmd::serve::root::errno_of;

const DISMISSED: Halt = Halt::Refuse(
    Status::CONFLICT,
    "another upload took this stream's place, or the server is stopping",
);

impl Upload {
    /// How many of `len` more bytes fit the staging file. A window gets a new one if that is full.
    pub(super) fn make_room(&mut self, len: u64) -> Result<u64, Halt> {
        let Some(broadcast) = &self.broadcast else { return Ok(len) };
        let Some(size) = broadcast.form().file_size() else { return Ok(len) };
        if broadcast.is_dismissed() {
            return Err(DISMISSED);
        }
        if self.room.start - self.base == size {
            let mut staging = Staging::fresh(self.target.nearest_directory()?, None)?;
            staging.is_read = true;
            broadcast.roll(self.room.start, &staging.staged.file).map_err(errno_of)?;
            (self.staging, self.base) = (Some(staging), self.room.start);
        }
        Ok(len.min(size - (self.room.start - self.base)))
    }

    /// Counts `len` more bytes as written.
    pub(super) fn advance(&mut self, len: u64) {
        self.room.start += len;
        self.broadcast.iter().filter(|_| len > 0).for_each(|it| it.publish(self.room.start));
    }

    /// Ends an upload that has a window, and so leaves no file. `None` for any other.
    pub(super) fn end_stream(&self) -> Option<Result<Response, Halt>> {
        let stream = self.broadcast.as_ref().filter(|it| it.form().file_size().is_some())?;
        stream.finish(self.room.start);
        let ended = Response::new(Status::NO_CONTENT);
        Some(if stream.is_dismissed() { Err(DISMISSED) } else { Ok(ended) })
    }

    pub(super) fn revoke(&self) {
        self.broadcast.iter().for_each(Broadcast::revoke);
    }
}
