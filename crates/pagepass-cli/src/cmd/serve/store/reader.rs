//! The body of a response from an object that is not all there. It has what is missing fetched.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::Store;
use super::fetch::Source;
use super::fill::Fill;
use super::object::{Interest, Object, Supply};
use super::tasks::Order;
use crate::cmd::serve::body::{Follow, Producer, Queue, Then};
use crate::cmd::serve::root::Patience;
use crate::daemon::reactor::Waker;

pub struct Reader {
    store: &'static Store,
    source: Arc<Source>,
    follow: Follow,
    interest: Interest,
}

impl Reader {
    /// A `range` that ends at `u64::MAX` ends with the object.
    pub fn new(
        store: &'static Store,
        source: Arc<Source>,
        object: &Arc<Object>,
        range: Range<u64>,
    ) -> Self {
        let end = Some(range.end).filter(|&end| end < u64::MAX);
        let follow = Follow::new(Arc::clone(&object.file), range.start, end);
        Self { store, source, follow, interest: object.interest(range) }
    }
}

impl Producer for Reader {
    fn len(&self) -> Option<u64> {
        self.follow.len()
    }

    fn produce(&mut self, out: &mut Queue, patience: Patience) -> io::Result<Option<Then>> {
        let then = self.follow.produce(out, patience)?;
        self.interest.reach(self.follow.offset());
        if then != Some(Then::Await) {
            return Ok(then);
        }
        match self.interest.supply() {
            Supply::Coming => {}
            Supply::Memory(bytes, range) => {
                self.follow.skip(range.len() as u64);
                self.interest.reach(self.follow.offset());
                out.push_shared(bytes, range);
                return Ok(Some(Then::More));
            }
            Supply::Fetch(claim) => {
                let (store, source) = (self.store, Arc::clone(&self.source));
                store
                    .orders
                    .place(Order::Fill(Box::new(move || Fill::new(store, source, claim, false))));
            }
            Supply::Failed(_) if !out.is_empty() => return Ok(Some(Then::More)),
            Supply::Failed(why) => return Err(io::Error::other(&*why)),
        }
        Ok(then)
    }

    fn has_news(&mut self, waker: &dyn Fn() -> Waker) -> bool {
        self.follow.has_news(waker)
    }
}
