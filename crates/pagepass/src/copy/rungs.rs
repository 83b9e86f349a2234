//! One step by each method. A step adds what the sink took to [`Ends`], however it ends, and
//! leaves no byte in between, so the next step can use any other method.

use rustix::fs::{FileType, copy_file_range, fstat, sendfile};
use rustix::io::{Errno, read};
use rustix::pipe::{SpliceFlags, splice};

use super::Reason;
use super::ends::Ends;
use super::outcome::Halt;
use crate::sys::copy::clone_range;
use crate::sys::map::Window;
use crate::{Buffer, Error, Method, Pipe, Side};

/// How much of a file is mapped at once.
const WINDOW: usize = 4 << 20;

/// Moves up to `budget` bytes by `method`.
pub(super) fn step(
    method: Method,
    ends: &mut Ends<'_>,
    budget: usize,
    needs_pipe: &mut bool,
) -> Result<(), Halt> {
    let len = ends.remaining().min(budget as u64) as usize;
    let (mut from, mut to) = (ends.source_offset(), ends.sink_offset());
    let (source, sink) = (ends.source, ends.sink);
    let result = match method {
        Method::Sendfile | Method::Mmap if to.is_some() => {
            return Err(Halt::Unsupported(Reason::SinkOffset));
        }
        Method::Reflink => return reflink(ends),
        Method::CopyFileRange => copy_file_range(source, from.as_mut(), sink, to.as_mut(), len),
        Method::Sendfile => sendfile(sink, source, from.as_mut(), len),
        Method::Splice if *needs_pipe => return splice_through_pipe(ends, len),
        Method::Splice => {
            match splice(source, from.as_mut(), sink, to.as_mut(), len, SpliceFlags::empty()) {
                Err(Errno::INVAL) => {
                    *needs_pipe = true;
                    return splice_through_pipe(ends, len);
                }
                result => result,
            }
        }
        Method::Mmap => return write_mapped(ends, len),
        Method::ReadWrite => return read_and_write(ends, len),
    };
    let count = moved(result, |errno| ends.blame(errno))?;
    ends.advance(count as u64);
    Ok(())
}

/// Whether `errno` says "not for these ends". If it is really a fault, such as a descriptor that
/// is not open for writing, the last rung meets it too and reports it.
fn is_refusal(errno: Errno) -> bool {
    // EPERM is how seccomp filters deny a call; EBADF is copy_file_range's word for O_APPEND.
    use Errno as E;
    let refusals = [E::INVAL, E::XDEV, E::OPNOTSUPP, E::NOSYS, E::PERM, E::BADF, E::TXTBSY];
    refusals.contains(&errno) || [E::OVERFLOW, E::SPIPE].contains(&errno)
}

fn moved(result: Result<usize, Errno>, blame: impl FnOnce(Errno) -> Error) -> Result<usize, Halt> {
    match result {
        Ok(0) => Err(Halt::End),
        Ok(count) => Ok(count),
        Err(Errno::AGAIN) => Err(Halt::NotReady),
        Err(Errno::INTR) => Err(Halt::Interrupted),
        Err(errno) if is_refusal(errno) => Err(refused(errno)),
        Err(errno) => Err(blame(errno).into()),
    }
}

fn refused(errno: Errno) -> Halt {
    Halt::Unsupported(Reason::refused(errno))
}

/// The size of a source that is a regular file.
fn source_size(ends: &Ends<'_>) -> Result<u64, Halt> {
    let stat = fstat(ends.source).map_err(|errno| Error::new(Side::Source, errno))?;
    match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => Ok(stat.st_size as u64),
        _ => Err(Halt::Unsupported(Reason::NotAFile)),
    }
}

fn reflink(ends: &mut Ends<'_>) -> Result<(), Halt> {
    let size = source_size(ends)?;
    let from = ends.position(Side::Source).map_err(refused)?;
    let to = ends.position(Side::Sink).map_err(|_| refused(Errno::BADF))?;
    let len = ends.remaining().min(size.saturating_sub(from));
    if len == 0 {
        return Err(Halt::End);
    }
    match clone_range(ends.source, from, ends.sink, to, len) {
        Ok(()) => ends.advance(len),
        Err(Errno::INTR) => return Err(Halt::Interrupted),
        Err(errno @ (Errno::IO | Errno::NOSPC | Errno::DQUOT | Errno::FBIG)) => {
            return Err(ends.blame(errno).into());
        }
        // File systems have many ways to say no, and none of them has changed the sink.
        Err(errno) => return Err(refused(errno)),
    }
    ends.reposition(Side::Source, from + len)?;
    Ok(ends.reposition(Side::Sink, to + len)?)
}

/// Fills an empty pipe once, and drains it completely.
fn splice_through_pipe(ends: &mut Ends<'_>, len: usize) -> Result<(), Halt> {
    let mut pipe = Pipe::take().ok_or(Halt::Unsupported(Reason::NoPipe))?;
    let (mut from, flags) = (ends.source_offset(), SpliceFlags::empty());
    let filled = splice(ends.source, from.as_mut(), pipe.writer(), None, len, flags);
    let len = moved(filled, |errno| Error::new(Side::Source, errno))?;
    pipe.filled(len);

    let drained = ends.deliver(len, |ends, done| {
        let mut to = ends.sink_offset();
        let count = splice(pipe.reader(), None, ends.sink, to.as_mut(), len - done, flags)?;
        pipe.drained(count);
        Ok(count)
    });
    match drained {
        Ok(()) => Ok(()),
        // The source cannot take these bytes back, so they go on by copy.
        Err(errno) if is_refusal(errno) => {
            let mut buffer = Buffer::take();
            while !pipe.is_empty() {
                let count = read(pipe.reader(), &mut buffer[..]);
                let count = count.map_err(|errno| Error::new(Side::Source, errno))?;
                pipe.drained(count);
                ends.write_all(&buffer[..count])?;
            }
            Err(refused(errno))
        }
        Err(errno) => Err(Error::new(Side::Sink, errno).into()),
    }
}

fn write_mapped(ends: &mut Ends<'_>, len: usize) -> Result<(), Halt> {
    let size = source_size(ends)?;
    if size < ends.mapped_size {
        return Err(Error::shrank().into());
    }
    ends.mapped_size = size;
    let from = ends.position(Side::Source).map_err(refused)?;
    let len = size.saturating_sub(from).min(len.min(WINDOW) as u64) as usize;
    if len == 0 {
        return Err(Halt::End);
    }
    let window = Window::map(ends.source, from, len).map_err(refused)?;
    let before = ends.moved();
    let written = ends.deliver(len, |ends, done| window.write(done, ends.sink));
    ends.reposition(Side::Source, from + ends.moved() - before)?;
    // A cut inside the last page raises no fault: the rest of that page reads as zeros.
    if source_size(ends)? < from + len as u64 {
        return Err(Error::shrank().into());
    }
    written.map_err(|errno| match errno {
        Errno::FAULT => Error::new(Side::Source, Errno::IO).into(),
        errno => Error::new(Side::Sink, errno).into(),
    })
}

fn read_and_write(ends: &mut Ends<'_>, len: usize) -> Result<(), Halt> {
    let mut buffer = Buffer::take();
    match ends.read(&mut buffer[..len.min(Buffer::SIZE)]) {
        Ok(0) => Err(Halt::End),
        Ok(count) => Ok(ends.write_all(&buffer[..count])?),
        Err(Errno::AGAIN) => Err(Halt::NotReady),
        Err(Errno::INTR) => Err(Halt::Interrupted),
        Err(errno) => Err(Error::new(Side::Source, errno).into()),
    }
}
