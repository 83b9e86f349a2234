//! The TOML file that the servers share.
