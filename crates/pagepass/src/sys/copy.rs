//! The calls behind [`crate::copy`] that rustix lacks or marks unsafe.
