//! An HTTP client, for downloads and ACME.
