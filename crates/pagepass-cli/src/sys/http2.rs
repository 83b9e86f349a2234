//! Unsafe calls.
