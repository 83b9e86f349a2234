//! The calls behind [`crate::relay`] that rustix lacks or marks unsafe.
