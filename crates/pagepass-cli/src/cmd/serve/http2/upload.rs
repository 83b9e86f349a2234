//! Request bodies. One that is wanted gathers here while a job writes the part before it, and the
//! client gets more window only as the disk or the upstream takes bytes.

use pagepass_http::Status;
use pagepass_http::http2::StreamId;

use super::{Http2, write};
use crate::cmd::serve::context::{Context, Done};
use crate::cmd::serve::downstream::Downstream;
use crate::cmd::serve::upload::Upload;

pub struct RequestBody {
    /// Away until the handler has accepted the request, and while a job writes to it.
    upload: Option<Box<Upload>>,
    /// At most a window.
    gathered: Vec<u8>,
    /// The bytes that a job is writing.
    writing: usize,
    is_whole: bool,
    /// The request's head did not end the stream.
    pub is_present: bool,
    expects_continue: bool,
}

impl RequestBody {
    pub fn new(has_body: bool, expects_continue: bool) -> Box<Self> {
        let (is_whole, expects_continue) = (!has_body, has_body && expects_continue);
        Box::new(Self {
            upload: None,
            gathered: Vec::new(),
            writing: 0,
            is_whole,
            is_present: has_body,
            expects_continue,
        })
    }

    /// Whether [`take`](Self::take) has bytes or the end to give.
    pub fn has_news(&self) -> bool {
        self.is_whole || !self.gathered.is_empty()
    }

    /// What has gathered, for an upstream, and whether that is the last.
    pub fn take(&mut self) -> (Vec<u8>, bool) {
        (std::mem::take(&mut self.gathered), self.is_whole)
    }

    /// The job that writes what has gathered, if one can start.
    fn next_job(&mut self) -> Option<impl FnOnce() -> Done + use<>> {
        let mut upload = self.upload.take_if(|_| self.is_whole || !self.gathered.is_empty())?;
        let (bytes, is_whole) = (std::mem::take(&mut self.gathered), self.is_whole);
        self.writing = bytes.len();
        Some(move || match upload.write(&bytes) {
            Err(response) => Done::Response(response),
            Ok(()) if is_whole => Done::Response(upload.finish()),
            Ok(()) => Done::Upload(upload),
        })
    }
}

impl Http2 {
    /// Keeps part of a body if it is wanted, and says whether it is.
    pub(super) fn take_body(
        &mut self,
        stream: StreamId,
        bytes: &[u8],
        last: bool,
        client: &mut Downstream,
        context: &mut Context<'_>,
    ) -> bool {
        let Some(body) = self.request_body(stream) else {
            write(client, context, |out| self.session.release(stream, bytes.len(), out));
            return false;
        };
        body.gathered.extend_from_slice(bytes);
        body.is_whole = last;
        true
    }

    /// Takes an upload that the handler has just opened, or that a job has written to.
    pub(super) fn resume_upload(
        &mut self,
        stream: StreamId,
        upload: Box<Upload>,
        client: &mut Downstream,
        context: &mut Context<'_>,
    ) {
        let Some(body) = self.request_body(stream) else { return };
        body.upload = Some(upload);
        let written = std::mem::take(&mut body.writing);
        let expects_continue = std::mem::take(&mut body.expects_continue);
        write(client, context, |out| {
            if expects_continue {
                self.session.respond(stream, Status::CONTINUE.0, false, out, |_| {});
            }
            self.session.release(stream, written, out);
        });
        self.start_writes(client, context);
    }

    pub(super) fn start_writes(&mut self, client: &Downstream, context: &mut Context<'_>) {
        for exchange in self.session.states() {
            let Some(body) = &mut exchange.request_body else { continue };
            let Some(job) = body.next_job() else { continue };
            context.stats().received_copied.add(body.writing as u64);
            self.jobs += 1;
            context.on_upload(client.token, exchange.stream, job);
        }
    }

    pub(super) fn request_body(&mut self, stream: StreamId) -> Option<&mut RequestBody> {
        self.session.state(stream)?.request_body.as_deref_mut()
    }
}
