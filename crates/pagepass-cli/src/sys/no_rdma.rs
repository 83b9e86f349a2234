//! What stands for RDMA in a build without it: a queue pair that cannot be made.

use std::io;
use std::net::IpAddr;
use std::ops::Range;
use std::time::Duration;

pub enum Pair {}

impl Pair {
    pub fn open(_: IpAddr, _: usize, _: u32) -> io::Result<Self> {
        Err(io::Error::other("this pagepass has no RDMA (build it with --features rdma)"))
    }

    pub fn address(&self) -> Vec<u8> {
        match *self {}
    }

    pub fn connect(&mut self, _: &[u8]) -> io::Result<()> {
        match *self {}
    }

    pub fn memory(&mut self, _: Range<usize>) -> &mut [u8] {
        match *self {}
    }

    pub fn write(&mut self, _: Range<usize>) -> io::Result<()> {
        match *self {}
    }

    pub fn expect(&mut self) -> io::Result<()> {
        match *self {}
    }

    pub fn completion(&mut self, _: Duration) -> io::Result<Option<usize>> {
        match *self {}
    }
}
