//! Addresses, listeners and connecting.
