//! What every command needs: settings, units, errors, rates and progress.

pub mod backoff;
pub mod config;
pub mod failure;
pub mod html;
pub mod json;
pub mod machine;
pub mod progress;
pub mod rate;
pub mod text;
pub mod units;
