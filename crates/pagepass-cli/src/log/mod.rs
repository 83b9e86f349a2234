//! Log lines, written off the loops.
