//! What the servers share: the event loop, the life of the process, upstreams, logs and metrics.

pub mod batch;
pub mod bell;
pub mod lifecycle;
pub mod lines;
pub mod log;
pub mod metrics;
pub mod reactor;
pub mod socket;
pub mod upstream;
