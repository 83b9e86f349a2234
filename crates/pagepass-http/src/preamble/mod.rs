//! What can come first on a connection: a PROXY header, or a TLS ClientHello.
