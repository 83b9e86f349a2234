//! TLS for pagepass. Internal: the API may change in any release.
