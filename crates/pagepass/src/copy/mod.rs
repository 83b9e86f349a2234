//! One blocking call that moves bytes between any two descriptors.
