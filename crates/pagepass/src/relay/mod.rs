//! One-way pumps between descriptors, and fan-out by tee.
