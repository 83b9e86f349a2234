//! Storing, renaming and deleting. Everything here blocks, so it runs off the loops.
//!
//! A body goes to a staging file and takes the target's name only once it is whole and synced.
//! With `Content-Range` it is one part of a file whose staging outlives the request.

mod digest;
mod direct;
mod live;
mod receiver;
mod rename;
mod staging;
mod target;

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use pagepass::relay::Pump;
use pagepass::{Method, Progress, Side, Stop};
use pagepass_http::{Known, OwnedRequest, Request, Status, field, path, range};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, recv};

use super::body::{Identity, dispose};
use super::files::status_of;
use super::halt::Halt;
use super::live::{Broadcast, Form, Turn};
use super::response::Response;
use super::root::errno_of;
use super::site::Site;
use digest::Digests;
pub use receiver::{BodyReader, Receiver};
use staging::Staging;
use target::Target;

const TOO_LARGE: Halt =
    Halt::Refuse(Status::CONTENT_TOO_LARGE, "the file is over this server's max-upload");

const CUT_SHORT: Halt = Halt::Refuse(Status::BAD_REQUEST, "the body was cut short");

const UNNAMED: Halt = Halt::Refuse(
    Status::PRECONDITION_REQUIRED,
    "name the file's version in every part, by ?upload=HASH or by Repr-Digest",
);

/// The receiving end of one PUT. Dropping it leaves the target as it was.
pub struct Upload {
    /// `None` only once it is finished or dropped.
    staging: Option<Staging>,
    target: Target,
    request: OwnedRequest,
    /// Where the next byte goes, up to where this request may write.
    room: Range<u64>,
    /// The whole file's size, if this request is a part.
    total: Option<u64>,
    /// Where this request began to write.
    start: u64,
    /// Of this request's body, and of the whole file.
    digests: (Digests, Digests),
    /// Spliced and copied bytes not yet counted.
    moved: (u64, u64),
    /// In a live site.
    broadcast: Option<Broadcast>,
    /// The offset at which the staging file begins. Only a window moves it.
    base: u64,
}

/// Begins a PUT, or answers at once one that only asks how far its upload has got.
pub fn put(
    request: &Request<'_>,
    site: &Arc<Site>,
    path: &[u8],
    only_adds: bool,
    ticket: u64,
    response: &mut Response,
) -> Result<Option<Box<Upload>>, Halt> {
    if request.list(Known::ContentEncoding).any(|coding| !coding.eq_ignore_ascii_case(b"identity"))
    {
        return Err(Halt::Refuse(
            Status::UNSUPPORTED_MEDIA_TYPE,
            "send the file without Content-Encoding",
        ));
    }
    let mut target = Target::new(site, path)?;
    (target.only_adds, target.turn) = (only_adds, Turn::new(site, path, ticket));
    let (current, digests) = (target.check_replaceable(request)?, Digests::of(request)?);
    let (limit, len) =
        (site.upload.unwrap_or(0), request.value(Known::ContentLength).and_then(field::number));
    // A body with a length or a digest has an end, and is meant to be kept.
    let is_open = len.is_none() && digests.0.is_empty() && digests.1.is_empty() && !only_adds;
    let window = site.live.as_ref().filter(|_| is_open).and_then(|live| live.window_for(path));
    let (mut staging, room, total) = match parts(request)? {
        None if window.is_some() => {
            (Staging::fresh(target.nearest_directory()?, None)?, 0..u64::MAX, None)
        }
        None if len.is_some_and(|len| len > limit) => return Err(TOO_LARGE),
        None => (Staging::fresh(target.nearest_directory()?, len)?, 0..limit, None),
        Some((_, total)) if total > limit => return Err(TOO_LARGE),
        Some((Some(part), _)) if len.is_some_and(|len| len != part.end - part.start) => {
            return Err(Halt::Refuse(
                Status::BAD_REQUEST,
                "Content-Length and Content-Range disagree",
            ));
        }
        Some((part, total)) => {
            let id = path::parameter(request.query(), "upload").unwrap_or_default();
            let name = staging::name_of_parts(target.name(), total, id);
            // What is held may be of another version, unless a name or a digest can tell.
            let may_join = !id.is_empty() || !digests.1.is_empty();
            if !may_join && part.as_ref().is_some_and(|part| part.start > 0) {
                return Err(UNNAMED);
            }
            let directory = target.directory().ok().filter(|_| may_join);
            let held = directory.map_or(0, |directory| staging::held(&directory, &name));
            let Some(part) = part.clone().filter(|part| part.start <= held) else {
                response.field("Upload-Offset", held.to_string());
                current
                    .iter()
                    .for_each(|current| response.field("ETag", Identity::of(current).etag(None)));
                response.status = Status::ACCEPTED;
                let gap = Halt::Refuse(
                    Status::CONFLICT,
                    "the part would leave a gap; send from Upload-Offset",
                );
                return if part.is_some() { Err(gap) } else { Ok(None) };
            };
            (Staging::resume(target.make_directory()?, name, part.start)?, part, Some(total))
        }
    };
    let form = if total.is_some() { Form::Parts } else { window.map_or(Form::Whole, Form::Window) };
    let held = (&staging.staged.file, room.start);
    let broadcast =
        site.live.as_ref().map(|_| Broadcast::begin((site, path), form, held, only_adds));
    let broadcast = broadcast.transpose().map_err(errno_of)?;
    staging.is_read = broadcast.is_some();
    staging.expect(len.unwrap_or(0), room.start);
    let request = OwnedRequest::new(request);
    Ok(Some(Box::new(Upload {
        staging: Some(staging),
        target,
        request,
        start: room.start,
        digests,
        room,
        total,
        moved: (0, 0),
        broadcast,
        base: 0,
    })))
}

pub fn delete(
    request: &Request<'_>,
    site: &Arc<Site>,
    path: &[u8],
    response: &mut Response,
) -> Result<(), Halt> {
    Target::new(site, path)?.delete(request)?;
    response.status = Status::NO_CONTENT;
    Ok(())
}

pub fn make_folder(site: &Arc<Site>, path: &[u8], response: &mut Response) -> Result<(), Halt> {
    Target::new(site, path)?.make_folder()?;
    response.status = Status::CREATED;
    Ok(())
}

/// Moves what is at one URL path to another. `check` is given both paths of all that moves.
pub fn rename(
    request: &Request<'_>,
    site: &Arc<Site>,
    (from, to): (&[u8], &[u8]),
    check: impl Fn(&[u8], &[u8]) -> Result<(), Halt>,
    response: &mut Response,
) -> Result<(), Halt> {
    rename::rename(request, (&Target::new(site, from)?, &Target::new(site, to)?), check)?;
    response.status = Status::CREATED;
    Ok(())
}

/// A part, or none for `*`, and the whole size.
type Part = (Option<Range<u64>>, u64);

fn parts(request: &Request<'_>) -> Result<Option<Part>, Halt> {
    if !request.has(Known::ContentRange) {
        return Ok(None);
    }
    let value = request.value(Known::ContentRange).unwrap_or_default();
    let question =
        field::after("bytes */", value).and_then(field::number).map(|total| (None, total));
    let part = question
        .or_else(|| range::parse_content_range(value).map(|(part, total)| (Some(part), total)));
    part.map(Some)
        .ok_or(Halt::Refuse(Status::BAD_REQUEST, "write Content-Range as bytes FIRST-LAST/SIZE"))
}

impl Upload {
    /// Appends bytes of the body. An error is the response to send.
    pub fn write(&mut self, mut bytes: &[u8]) -> Result<(), Response> {
        while !bytes.is_empty() {
            let len = self.make_room(bytes.len() as u64).map_err(|halt| self.refusal(halt))?;
            let (piece, end) = (&bytes[..len as usize], self.room.start - self.base);
            let written = self.staging_for(len)?.write(piece, end);
            written.map_err(|error| self.failure(error))?;
            self.advance(len);
            self.moved.1 += len;
            bytes = &bytes[piece.len()..];
        }
        Ok(())
    }

    /// Appends up to `len` bytes of the body straight from a non-blocking socket.
    pub fn receive(&mut self, socket: BorrowedFd<'_>, len: u64) -> Result<Progress, Response> {
        let len = self.make_room(len).map_err(|halt| self.refusal(halt))?;
        let staging = self.staging_for(len)?;
        let Some(direct) = &mut staging.direct else { return self.splice(socket, len) };
        let count = match retry_on_intr(|| recv(socket, direct.room(len), RecvFlags::empty())) {
            Ok((count @ 1.., _)) => count,
            Err(Errno::AGAIN) => return Ok(Progress::new(0, Stop::SourceEmpty)),
            _ => return Err(self.refusal(CUT_SHORT)),
        };
        direct.advance(count, &staging.staged.file).map_err(|error| self.failure(error))?;
        self.advance(count as u64);
        self.moved.1 += count as u64;
        Ok(Progress::new(count as u64, Stop::BudgetSpent))
    }

    fn splice(&mut self, socket: BorrowedFd<'_>, len: u64) -> Result<Progress, Response> {
        let (end, mut pump) = (self.room.start - self.base, Pump::new());
        self.staging().write_behind(end).map_err(|error| self.failure(error))?;
        let file = &self.staging().staged.file;
        let result = pump.set_len(len).set_offset(end).run(socket, file, u64::MAX);
        self.advance(pump.moved());
        self.moved.0 += pump.moved_by(Method::Splice);
        self.moved.1 += pump.moved_by(Method::ReadWrite);
        result.map_err(|error| match error.side() {
            Side::Source => self.refusal(CUT_SHORT),
            Side::Sink => self.failure(error.into()),
        })
    }

    /// The bytes spliced and the bytes copied since the last call.
    pub fn take_moved(&mut self) -> (u64, u64) {
        std::mem::take(&mut self.moved)
    }

    /// The body has ended: makes it durable, and publishes the file if it is whole.
    pub fn finish(mut self: Box<Self>) -> Response {
        match self.end_stream().unwrap_or_else(|| self.commit()) {
            Ok(response) => self.with_rules(response),
            Err(halt) => {
                self.revoke();
                self.refusal(halt)
            }
        }
    }

    fn commit(&mut self) -> Result<Response, Halt> {
        let mut staging = self.staging.take().expect("finished once");
        staging.flush().map_err(errno_of)?;
        if self.total.is_some() && !self.room.is_empty() {
            return Err(Halt::Refuse(
                Status::BAD_REQUEST,
                "the body is shorter than its Content-Range",
            ));
        }
        let is_last = self.total.is_none_or(|total| self.room.end == total);
        let wrong = Halt::Refuse(
            Status::BAD_REQUEST,
            "the bytes do not match their digest, and were not kept",
        );
        if !self.digests.0.hold_for(&staging.staged.file, self.start..self.room.start)? {
            return staging.discard_from(self.start).map_err(Halt::from).and(Err(wrong));
        } else if is_last && !self.digests.1.hold_for(&staging.staged.file, 0..self.room.start)? {
            return staging.discard_from(0).map_err(Halt::from).and(Err(wrong));
        } else if !is_last {
            staging.staged.sync()?;
            let mut response = Response::new(Status::ACCEPTED);
            response.field("Upload-Offset", self.room.end.to_string());
            return Ok(response);
        }
        let stored =
            self.request.with(|request| self.target.publish(&mut staging.staged, request))?;
        // If this fails, the file is stored all the same, and its readers are cut.
        self.broadcast.iter().for_each(|broadcast| _ = broadcast.seal(&staging.staged.file));
        Ok(stored)
    }

    /// The file, if `len` more bytes may go to it.
    fn staging_for(&mut self, len: u64) -> Result<&mut Staging, Response> {
        let (start, Range { start: end, end: limit }) = (self.start, self.room.clone());
        if len > limit - end {
            let too_long =
                Halt::Refuse(Status::BAD_REQUEST, "the body is longer than its Content-Range");
            return Err(self.refusal(self.total.map_or(TOO_LARGE, |_| too_long)));
        }
        self.staging().expect(end - start + len, end);
        Ok(self.staging())
    }

    fn staging(&mut self) -> &mut Staging {
        self.staging.as_mut().expect("present until finished")
    }

    fn failure(&self, error: io::Error) -> Response {
        self.refusal(errno_of(error).into())
    }

    fn refusal(&self, halt: Halt) -> Response {
        self.with_rules(match halt {
            Halt::Refuse(status, why) => Response::explained(status, why),
            Halt::WouldBlock(_) => Response::explained(Status::INTERNAL_SERVER_ERROR, ""),
        })
    }

    fn with_rules(&self, mut response: Response) -> Response {
        self.target.site.headers.push_matching(
            &self.target.path,
            response.status,
            &mut response.extra,
        );
        response
    }
}

impl Drop for Upload {
    /// A loop drops the upload of a client that left, and must not wait while its blocks are freed.
    fn drop(&mut self) {
        self.staging.take().into_iter().for_each(dispose);
    }
}

impl From<Errno> for Halt {
    /// What a failed change to the file system means to the client.
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::NOSPC | Errno::DQUOT | Errno::FBIG => {
                Self::Refuse(status_of(errno), "there is no room for the file")
            }
            Errno::NOTDIR | Errno::EXIST => Self::Refuse(Status::CONFLICT, "a file is in the way"),
            Errno::ISDIR => Self::Refuse(
                Status::CONFLICT,
                "a directory has that name; add the file's name to the URL",
            ),
            Errno::NOTEMPTY => Self::Refuse(Status::CONFLICT, "the directory is not empty"),
            Errno::NAMETOOLONG => Self::Refuse(Status::URI_TOO_LONG, "a name may have 255 bytes"),
            Errno::XDEV | Errno::LOOP => {
                Self::Refuse(Status::FORBIDDEN, "the path leads outside this site")
            }
            Errno::ACCESS | Errno::PERM | Errno::ROFS => {
                Self::Refuse(Status::FORBIDDEN, "the server may not write there")
            }
            _ => Self::Refuse(status_of(errno), ""),
        }
    }
}
