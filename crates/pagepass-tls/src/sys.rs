//! The socket options and control messages of kernel TLS (Documentation/networking/tls.rst).

use std::os::fd::{AsRawFd, BorrowedFd};
use std::{io, mem, ptr};

use libc::c_int;

use crate::Version;
use crate::record::{Cipher, DATA, Material};

#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Send = libc::TLS_TX as isize,
    Receive = libc::TLS_RX as isize,
}

/// Puts the TLS layer on a connected TCP socket. Until it has keys, bytes pass unchanged.
pub(crate) fn attach(socket: BorrowedFd<'_>) -> io::Result<()> {
    match set_option(socket, libc::SOL_TCP, libc::TCP_ULP, b"tls") {
        Err(error) if error.raw_os_error() == Some(libc::EEXIST) => Ok(()),
        result => result,
    }
}

/// The longest `tls12_crypto_info_*`: version, cipher, 12 bytes of nonce, key, sequence number.
const MAX_INFO: usize = 4 + 12 + 32 + 8;

/// Gives the kernel one direction's key, or its next one.
pub(crate) fn set_key(
    socket: BorrowedFd<'_>,
    direction: Direction,
    material: &Material<'_>,
) -> io::Result<()> {
    let version = match material.version {
        Version::Tls12 => libc::TLS_1_2_VERSION,
        Version::Tls13 => libc::TLS_1_3_VERSION,
    };
    let (cipher, salt_len) = match material.cipher {
        Cipher::Aes128Gcm => (libc::TLS_CIPHER_AES_GCM_128, 4),
        Cipher::Aes256Gcm => (libc::TLS_CIPHER_AES_GCM_256, 4),
        Cipher::Chacha20Poly1305 => (libc::TLS_CIPHER_CHACHA20_POLY1305, 0),
    };
    let (salt, iv) = material.iv.split_at(salt_len);
    let sequence = material.sequence.to_be_bytes();
    // Every cipher's struct has these fields in this order, with no padding.
    let fields = [&version.to_ne_bytes(), &cipher.to_ne_bytes(), iv, material.key, salt, &sequence];
    let (mut info, mut len) = ([0; MAX_INFO], 0);
    for field in fields {
        info[len..][..field.len()].copy_from_slice(field);
        len += field.len();
    }
    set_option(socket, libc::SOL_TLS, direction as c_int, &info[..len])
}

/// How many records the kernel has sealed under its present key, which is `key_len` bytes long.
pub(crate) fn send_sequence(socket: BorrowedFd<'_>, key_len: usize) -> io::Result<u64> {
    let (mut info, size) = ([0u8; MAX_INFO], (4 + 12 + key_len + 8).min(MAX_INFO));
    let mut len = size as libc::socklen_t;
    let (fd, value) = (socket.as_raw_fd(), info.as_mut_ptr().cast());
    // SAFETY: the kernel writes at most `len` bytes, and `info` has at least that many.
    check(unsafe { libc::getsockopt(fd, libc::SOL_TLS, libc::TLS_TX, value, &mut len) } as isize)?;
    Ok(u64::from_be_bytes(*info[..size].last_chunk().expect("the struct ends with the number")))
}

/// Lets unsent bytes fill the whole send buffer.
pub(crate) fn lift_unsent_limit(socket: BorrowedFd<'_>) -> io::Result<()> {
    set_option(socket, libc::SOL_TCP, libc::TCP_NOTSENT_LOWAT, &c_int::MAX.to_ne_bytes())
}

fn set_option(socket: BorrowedFd<'_>, level: c_int, name: c_int, value: &[u8]) -> io::Result<()> {
    let (pointer, len) = (value.as_ptr().cast(), value.len() as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes, which `value` has.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, pointer, len) } as isize)?;
    Ok(())
}

/// A control message whose value is a record's content type.
#[repr(C)]
struct RecordType {
    header: libc::cmsghdr,
    kind: u8,
}

impl RecordType {
    fn zeroed() -> Self {
        // SAFETY: the struct is made of integers.
        unsafe { mem::zeroed() }
    }

    fn message(&mut self, data: &mut libc::iovec) -> libc::msghdr {
        // SAFETY: the struct is made of integers and pointers that may be null.
        let mut message: libc::msghdr = unsafe { mem::zeroed() };
        message.msg_iov = data;
        message.msg_iovlen = 1;
        message.msg_control = ptr::from_mut(self).cast();
        message.msg_controllen = size_of::<Self>() as _;
        message
    }
}

/// Sends a short record that is not application data.
pub(crate) fn send_record(socket: BorrowedFd<'_>, kind: u8, payload: &[u8]) -> io::Result<()> {
    let mut control = RecordType { kind, ..RecordType::zeroed() };
    control.header.cmsg_len = (mem::offset_of!(RecordType, kind) + 1) as _;
    control.header.cmsg_level = libc::SOL_TLS;
    control.header.cmsg_type = libc::TLS_SET_RECORD_TYPE;
    let iov_base = payload.as_ptr().cast_mut().cast();
    let mut data = libc::iovec { iov_base, iov_len: payload.len() };
    let message = control.message(&mut data);
    // SAFETY: `message` points at `control`, `data` and `payload`, which outlive the call and
    // which the kernel only reads.
    let sent = check(unsafe { libc::sendmsg(socket.as_raw_fd(), &message, libc::MSG_NOSIGNAL) })?;
    if sent == payload.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
}

/// Receives plaintext from records of one content type; returns that type and the length.
pub(crate) fn receive_record(
    socket: BorrowedFd<'_>,
    buffer: &mut [u8],
    flags: rustix::net::RecvFlags,
) -> io::Result<(u8, usize)> {
    let mut control = RecordType::zeroed();
    let mut data = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let mut message = control.message(&mut data);
    // SAFETY: `message` points at `control`, `data` and `buffer`, which outlive the call, are
    // borrowed by nothing else, and are as long as it says.
    let len = check(unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message, flags.bits() as _) })?;
    let typed = (control.header.cmsg_level, control.header.cmsg_type)
        == (libc::SOL_TLS, libc::TLS_GET_RECORD_TYPE);
    Ok((if typed { control.kind } else { DATA }, len))
}

fn check(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}
