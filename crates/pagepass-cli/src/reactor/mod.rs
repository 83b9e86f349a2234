//! The event loop that the servers share.
