//! Trials of what the kernel offers whatever the file system.

use std::io::{self, Read};
use std::net::Ipv4Addr;

use pagepass::BufferSender;
use pagepass::internal::Pipe;
use rustix::pipe::{fcntl_setpipe_size, pipe};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use super::finding::{Finding, Status, sysctl_command};
use crate::base::failure::reason;
use crate::base::machine::{OPENAT2_REMEDY, sysctl_number, text, try_openat2};
use crate::net::loopback;
use crate::sys::rdma::Pair;

/// What `pagepass pipe` and the network copy ask for.
const LARGE_PIPE: usize = 1 << 20;

pub fn try_all() -> Vec<Finding> {
    vec![
        openat2(),
        pipes(),
        kernel_tls(),
        io_uring(),
        Finding::tried("msg-zerocopy", zero_copy_send()),
        rdma(),
    ]
}

fn openat2() -> Finding {
    let trial = try_openat2().map(|()| "serve can open files without waiting, and cache them");
    let mut finding = Finding::tried("openat2", trial.map_err(Into::into));
    if finding.status == Status::Missing {
        finding.detail += &format!("; the file cache of serve is off ({OPENAT2_REMEDY})");
    }
    finding
}

fn pipes() -> Finding {
    let too_low = sysctl_number("fs.pipe-max-size").is_some_and(|most| most < LARGE_PIPE as u64);
    let fix = match too_low {
        true => sysctl_command("fs.pipe-max-size", LARGE_PIPE),
        false => sysctl_command("fs.pipe-user-pages-soft", 1 << 18),
    };
    let Some(pooled) = Pipe::take() else {
        let why = "this user's pipes have used up their allowance, so bytes are copied";
        return Finding::new("pipes", Status::Missing, why).or_run(Some(fix));
    };
    let grown = pipe().and_then(|(_reader, writer)| fcntl_setpipe_size(writer, LARGE_PIPE));
    let size = crate::base::units::Size(grown.unwrap_or(pooled.capacity()) as u64);
    let finding = Finding::new("pipes", Status::Ok, format_args!("they grow to {size}"));
    finding.warn_if(grown.is_err(), "1 MiB saves wake-ups", fix)
}

fn kernel_tls() -> Finding {
    // With this capability the trial would load the module. Only this thread gives it up.
    let trial = std::thread::spawn(|| {
        if let Ok(mut sets) = capabilities(None) {
            sets.effective -= CapabilitySet::NET_ADMIN;
            let _ = set_capabilities(None, sets);
        }
        pagepass_tls::kernel_support()
    });
    let outcome = trial.join().expect("it does not panic").map_err(io::Error::other);
    let detail = outcome.map(|support| match support.key_updates {
        true => "it takes keys, and TLS 1.3 key updates",
        false => "it takes keys, but no TLS 1.3 key update",
    });
    Finding::tried("ktls", detail).or_run(Some("sudo modprobe tls"))
}

fn io_uring() -> Finding {
    let trial = io_uring::IoUring::new(2).and_then(|ring| {
        let mut operations = io_uring::Probe::new();
        ring.submitter().register_probe(&mut operations)?;
        Ok(match operations.is_supported(io_uring::opcode::SendZc::CODE) {
            true => "a ring can be made, with zero-copy send; pagepass does not need it",
            false => "a ring can be made; pagepass does not need it",
        })
    });
    let mut finding = Finding::tried("io-uring", trial);
    if finding.status == Status::Missing {
        finding.detail += "; pagepass does not need it";
    }
    finding
}

fn zero_copy_send() -> io::Result<&'static str> {
    let ((near, mut far), bytes) = (loopback()?, vec![7; 64 << 10]);
    near.set_write_timeout(Some(std::time::Duration::from_secs(5)))?;
    let reader = std::thread::spawn(move || {
        let mut received = Vec::new();
        far.read_to_end(&mut received).map(|_| received)
    });
    let mut sender = BufferSender::new(near);
    sender.send(bytes.clone()).and_then(|()| sender.flush())?;
    let lent = sender.lent();
    drop(sender);
    match (reader.join().expect("it does not panic")? == bytes, lent) {
        (false, _) => Err(io::Error::other("it delivered WRONG BYTES")),
        (_, 0) => Err(io::Error::other("the kernel would not borrow a buffer")),
        _ => Ok("buffers are lent and returned; only a real card can skip the copy"),
    }
}

fn rdma() -> Finding {
    let devices = std::fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    let describe = |device: std::fs::DirEntry| {
        let about = |name| text(device.path().join("ports/1").join(name)).unwrap_or_default();
        let (name, state) = (device.file_name(), about("state").to_lowercase());
        let state = state.rsplit(' ').next().unwrap_or_default();
        format!("{} ({}, {state})", name.display(), about("link_layer"))
    };
    let devices = devices.map(describe).collect::<Vec<_>>().join(", ");
    if devices.is_empty() {
        return Finding::new("rdma", Status::Missing, "there is no RDMA device");
    }
    let fix = match cfg!(feature = "rdma") {
        true => "sudo apt-get install rdma-core ibverbs-providers",
        false => "cargo install pagepass-cli --features rdma",
    };
    let opened = Pair::open(Ipv4Addr::UNSPECIFIED.into(), 1 << 20, 1);
    let why = opened.as_ref().err().map(reason).unwrap_or_default();
    Finding::new("rdma", Status::Ok, devices).warn_if(opened.is_err(), why, fix)
}
