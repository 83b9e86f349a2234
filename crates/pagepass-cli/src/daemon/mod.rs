//! What the servers share: the event loop, the life of the process, logs and metrics.

pub mod log;
pub mod metrics;
pub mod reactor;
pub mod systemd;
pub mod upgrade;
pub mod user;
