//! Sets `cfg(zero_copy)` on Linux. `PAGEPASS_PORTABLE=1` leaves it out, which builds on Linux
//! exactly what other systems get, so that it can be tested there.

use std::env;

fn main() {
    println!("cargo::rustc-check-cfg=cfg(zero_copy)");
    println!("cargo::rerun-if-env-changed=PAGEPASS_PORTABLE");
    let is_linux = env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux");
    if is_linux && !env::var("PAGEPASS_PORTABLE").is_ok_and(|value| value == "1") {
        println!("cargo::rustc-cfg=zero_copy");
    }
}
