//! This crate's only `unsafe` code.

#![allow(unsafe_code)]

use axum::body::{Body, HttpBody};

/// Tells a body from every other that is alive, including one that wraps it.
///
/// An axum body is a boxed trait object, with no way to ask what is inside. But wrapping it makes
/// a new box, so its two pointers are its identity. They are compared and never followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Identity([usize; 2]);

impl Identity {
    /// `None` for a body that is empty or of unknown length.
    pub(crate) fn of(body: &Body) -> Option<Self> {
        type Words = [*const (); 2];
        // If axum's body is no longer a box and its vtable, this crate does not compile.
        const {
            assert!(
                size_of::<Body>() == size_of::<Words>()
                    && align_of::<Body>() == align_of::<Words>()
            )
        };
        let is_boxed = body.size_hint().exact()? > 0;
        // SAFETY: the sizes are equal. A type that can hold any boxed body needs both words for
        // that, so both are initialised pointers; only an empty body could be stored in less.
        let words = is_boxed.then(|| unsafe { std::mem::transmute_copy::<Body, Words>(body) })?;
        Some(Self(words.map(<*const ()>::addr)))
    }
}
