//! Compressed files, which are told by their first bytes and never shipped as they are.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::Path;

use pagepass::internal::Buffer;

use super::file::LogFile;
use super::mark::HEAD;
use crate::fs::scratch::scratch_file;

/// The most memory that an xz file may ask for. `xz -9` needs 65 MiB.
const XZ_MEMORY_KIB: u32 = 128 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Gzip,
    Zstd,
    Xz,
    Bzip2,
    /// lz4, zip or compress.
    Other,
}

/// Why a file was not unpacked.
#[derive(Debug)]
pub enum Error {
    /// It is damaged or in another format. Trying again will not help.
    Unreadable(io::Error),
    /// A disk failed or is full.
    Io(io::Error),
}

impl Error {
    fn of_decoder(error: io::Error) -> Self {
        if error.raw_os_error().is_some() { Self::Io(error) } else { Self::Unreadable(error) }
    }
}

impl Format {
    pub fn of(file: &File) -> io::Result<Option<Self>> {
        let mut start = [0; 10];
        let len = file.read_at(&mut start, 0)?;
        Ok(Some(match &start[..len] {
            [0x1f, 0x8b, 8, ..] => Self::Gzip,
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Self::Xz,
            [b'B', b'Z', b'h', b'1'..=b'9', block @ ..]
                if block == b"1AY&SY" || block == b"\x17rE8P\x90" =>
            {
                Self::Bzip2
            }
            [4, 0x22, 0x4d, 0x18, ..] | [b'P', b'K', 3, 4, ..] | [0x1f, 0x9d, ..] => Self::Other,
            _ => return Ok(None),
        }))
    }

    fn decoder(self, mut file: &File) -> io::Result<Box<dyn Read + '_>> {
        file.rewind()?;
        let input = BufReader::new(file);
        Ok(match self {
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(input)),
            Self::Zstd => Box::new(zstd::Decoder::with_buffer(input)?),
            Self::Xz => Box::new(lzma_rust2::XzReader::new_mem_limit(input, true, XZ_MEMORY_KIB)),
            Self::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(input)),
            Self::Other => return Err(io::Error::other("only gzip, zstd, xz and bzip2 are read")),
        })
    }

    /// The first bytes that `file` unpacks to.
    pub fn head(self, file: &File) -> Result<Vec<u8>, Error> {
        let mut head = Vec::new();
        let read = self.decoder(file).and_then(|all| all.take(HEAD).read_to_end(&mut head));
        read.map(|_| head).map_err(Error::of_decoder)
    }

    /// The unpacked length modulo 2^32, if the format tells it without being unpacked.
    pub fn stated_len(self, file: &File) -> Option<u32> {
        let (mut len, end) = ([0; 4], file.metadata().ok()?.len());
        file.read_exact_at(&mut len, end.checked_sub(4)?).ok()?;
        (self == Self::Gzip).then(|| u32::from_le_bytes(len))
    }

    /// Unpacks into a file without a name, which goes when its generation is done.
    pub fn unpack(self, file: &File, directory: &Path) -> Result<LogFile, Error> {
        let mut decoder = self.decoder(file).map_err(Error::of_decoder)?;
        let unpacked = scratch_file(directory).map_err(Error::Io)?;
        let (mut buffer, mut len, mut is_hole) = (Buffer::take(), 0, true);
        loop {
            let count = decoder.read(&mut buffer).map_err(Error::of_decoder)?;
            if count == 0 {
                let log = unpacked.set_len(len).and_then(|()| LogFile::new(unpacked));
                return log.map_err(Error::Io);
            }
            // The hole that a writer without `O_APPEND` left stays a hole.
            is_hole = is_hole && buffer[..count].iter().all(|&byte| byte == 0);
            if !is_hole {
                unpacked.write_all_at(&buffer[..count], len).map_err(Error::Io)?;
            }
            len += count as u64;
        }
    }
}
