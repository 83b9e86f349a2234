//! The capture file and its older generations. A file always ends on a whole block.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use super::packets::{block_lengths, file_header};

/// Where packets go, and how much of them is kept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rotation {
    pub path: PathBuf,
    /// The most that one file holds.
    pub size: u64,
    /// Older files, from `path.1` to `path.keep`.
    pub keep: u32,
}

pub struct Files {
    rotation: Rotation,
    /// A FIFO or a device is written as it is: never renamed, and without a cap.
    is_stream: bool,
    file: Option<File>,
    /// Up to the end of the last whole block. 0 until the header is written.
    len: u64,
}

impl Files {
    /// Starts a new file; one that exists becomes the first older one. A FIFO is left for the first
    /// write, because opening it waits for a reader.
    pub fn open(rotation: Rotation) -> io::Result<Self> {
        let kind = fs::metadata(&rotation.path).map(|metadata| metadata.file_type()).ok();
        if kind.is_some_and(|kind| kind.is_dir()) {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        let is_stream = kind.is_some_and(|kind| !kind.is_file());
        let mut files = Self { rotation, is_stream, file: None, len: 0 };
        if !is_stream {
            files.rotate()?;
            files.append(&[])?;
        }
        Ok(files)
    }

    /// Writes whole blocks, cutting them off the front of `blocks`.
    pub fn write(&mut self, blocks: &mut &[u8]) -> io::Result<()> {
        while !blocks.is_empty() {
            let room = if self.is_stream { u64::MAX } else { self.rotation.size - self.len };
            let ends = block_lengths(blocks).scan(0, |end, len| {
                *end += len;
                Some(*end)
            });
            match ends.take_while(|&end| end as u64 <= room).last() {
                Some(len) => {
                    self.append(&blocks[..len])?;
                    *blocks = &blocks[len..];
                }
                None => {
                    self.rotate()?;
                    self.append(&[])?;
                }
            }
        }
        Ok(())
    }

    fn append(&mut self, blocks: &[u8]) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            // The file holds whatever the clients sent, passwords too.
            none => none.insert(
                File::options().append(true).create(true).mode(0o600).open(&self.rotation.path)?,
            ),
        };
        let header = if self.len == 0 { file_header() } else { Vec::new() };
        let written = file.write_all(&header).and_then(|()| file.write_all(blocks));
        match written {
            Ok(()) => self.len += (header.len() + blocks.len()) as u64,
            // The next reader needs a header of its own.
            Err(_) if self.is_stream => (self.file, self.len) = (None, 0),
            Err(_) => file.set_len(self.len)?,
        }
        written
    }

    fn rotate(&mut self) -> io::Result<()> {
        let name = |generation: u32| {
            let mut name = self.rotation.path.clone().into_os_string();
            if generation > 0 {
                name.push(format!(".{generation}"));
            }
            PathBuf::from(name)
        };
        // Only up to the first free name: nothing is overwritten while there is room.
        let used =
            (0..=self.rotation.keep).take_while(|&number| name(number).exists()).count() as u32;
        if used > self.rotation.keep {
            fs::remove_file(name(self.rotation.keep))?;
        }
        for generation in (0..used.min(self.rotation.keep)).rev() {
            fs::rename(name(generation), name(generation + 1))?;
        }
        (self.file, self.len) = (None, 0);
        Ok(())
    }
}
