//! Sizes, rates and times as people type them.
