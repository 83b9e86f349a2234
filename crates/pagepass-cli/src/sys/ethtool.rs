//! A network card's offloads, as `ethtool --show-features` finds them. It needs no privilege.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

// From linux/sockios.h and linux/ethtool.h.
const SIOCETHTOOL: u32 = 0x8946;
const GET_STRINGS: u32 = 0x1b;
const GET_SET_SIZES: u32 = 0x37;
const GET_FEATURES: u32 = 0x3a;
const FEATURE_NAMES: u32 = 4;
const NAME_WORDS: usize = 8;

pub struct Feature {
    pub name: String,
    pub is_on: bool,
    pub can_change: bool,
}

pub fn features(interface: &str) -> io::Result<Vec<Feature>> {
    let socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let mut sizes = [GET_SET_SIZES, 0, 0, 0, 0];
    let mask = (1_u64 << FEATURE_NAMES).to_ne_bytes();
    sizes[2..4].copy_from_slice(&[&mask[..4], &mask[4..]].map(word));
    // SAFETY: the answer is the header and one size for the one set that is asked about.
    unsafe { ask(&socket, interface, &mut sizes)? };
    let count = sizes[4] as usize;

    let mut names =
        [vec![GET_STRINGS, FEATURE_NAMES, sizes[4]], vec![0; count * NAME_WORDS]].concat();
    // SAFETY: the answer is the header and a name for each feature, whose number is a constant of
    // the kernel.
    unsafe { ask(&socket, interface, &mut names)? };
    let blocks = count.div_ceil(32);
    let mut bits = [vec![GET_FEATURES, blocks as u32], vec![0; blocks * 4]].concat();
    // SAFETY: the answer is the header and at most the four words a block that it asks for.
    unsafe { ask(&socket, interface, &mut bits)? };

    let feature = |(index, name): (usize, &[u32])| {
        let name: Vec<u8> = name.iter().flat_map(|word| word.to_ne_bytes()).collect();
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into();
        // Each block has what can be changed, what was asked for, what is on, and what never changes.
        let bit = |column: usize| bits[2 + index / 32 * 4 + column] >> (index % 32) & 1 == 1;
        Feature { name, is_on: bit(2), can_change: bit(0) }
    };
    Ok(names[3..].chunks(NAME_WORDS).enumerate().map(feature).collect())
}

fn word(bytes: &[u8]) -> u32 {
    u32::from_ne_bytes(bytes.try_into().expect("four bytes"))
}

/// # Safety
///
/// `message` must be long enough for the answer to the command in its first word.
unsafe fn ask(socket: &OwnedFd, interface: &str, message: &mut [u32]) -> io::Result<()> {
    // SAFETY: the struct is made of integers and a pointer that may be null.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    let name = request.ifr_name.iter_mut().take(libc::IFNAMSIZ - 1);
    name.zip(interface.bytes()).for_each(|(slot, byte)| *slot = byte as _);
    request.ifr_ifru.ifru_data = message.as_mut_ptr().cast();
    // SAFETY: `request` and `message` outlive the call, and the caller vouches for the length.
    match unsafe { libc::ioctl(socket.as_raw_fd(), SIOCETHTOOL as _, &raw mut request) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
