//! The frames in which a sync lists a directory, and names its owners.

use std::collections::HashMap;
use std::ffi::CString;

use nix::unistd::{Gid, Group, Uid, User};

use super::frames::{get_name, get_time, get_xattrs, put_time, put_xattrs};
use crate::fs::transfer::entry::{Entry, Meta, Name};
use crate::fs::transfer::mirror::Item;
use crate::net::wire::{Decoder, Encoder, Malformed};

/// The flags in the head of a listing.
pub const COMPLETES: u64 = 1;
pub const FOLLOWS_ERROR: u64 = 2;
pub const IS_EMPTY_SOURCE: u64 = 4;

/// The flags of an item: what follows its time.
const HAS_OWNER: u8 = 1;
const HAS_TEXT: u8 = 2;
const HAS_DEVICE: u8 = 4;
const HAS_XATTRS: u8 = 8;
const HAS_LINKS: u8 = 16;

pub fn put_filter_files(out: &mut Encoder, files: &[Option<Vec<u8>>]) {
    out.u32(files.len() as u32);
    for file in files {
        out.u8(file.is_some().into()).bytes(file.as_deref().unwrap_or_default());
    }
}

pub fn get_filter_files(from: &mut Decoder<'_>) -> Result<Vec<Option<Vec<u8>>>, Malformed> {
    (0..from.u32()?).map(|_| Ok((from.u8()? != 0).then_some(from.bytes()?.to_vec()))).collect()
}

/// Only what it takes to see that nothing has changed. `owner` is that of the item before.
pub fn put_item(out: &mut Encoder, Item { entry, text }: &Item, owner: &mut (u32, u32)) {
    let meta = &entry.meta;
    let parts = [
        (std::mem::replace(owner, meta.owner) != meta.owner, HAS_OWNER),
        (text.is_some(), HAS_TEXT),
        (meta.device != 0, HAS_DEVICE),
        (!entry.xattrs.is_empty(), HAS_XATTRS),
        (meta.links > 1, HAS_LINKS),
    ];
    let flags: u8 = parts.iter().filter(|(has, _)| *has).map(|(_, flag)| flag).sum();
    out.bytes(entry.name.to.to_bytes()).u8(flags).u32(meta.mode).u64(meta.size);
    put_time(out, meta.modified);
    if flags & HAS_OWNER != 0 {
        out.u32(meta.owner.0).u32(meta.owner.1);
    }
    text.iter().for_each(|text| _ = out.bytes(text.to_bytes()));
    if flags & HAS_DEVICE != 0 {
        out.u64(meta.device);
    }
    if flags & HAS_XATTRS != 0 {
        put_xattrs(out, &entry.xattrs);
    }
}

pub fn get_item(from: &mut Decoder<'_>, owner: &mut (u32, u32)) -> Result<Item, Malformed> {
    let (name, flags) = (Name::new(get_name(from)?), from.u8()?);
    let (mode, size, modified) = (from.u32()?, from.u64()?, get_time(from)?);
    let has = |flag| flags & flag != 0;
    if has(HAS_OWNER) {
        *owner = (from.u32()?, from.u32()?);
    }
    let text: Option<CString> = has(HAS_TEXT).then(|| get_name(from)).transpose()?;
    let device = if has(HAS_DEVICE) { from.u64()? } else { 0 };
    let xattrs = if has(HAS_XATTRS) { get_xattrs(from)? } else { Vec::new() };
    let links = 1 + u64::from(has(HAS_LINKS));
    let meta = Meta { mode, size, modified, owner: *owner, device, links, ..Meta::default() };
    Ok(Item { entry: Entry { name, meta, xattrs }, text })
}

/// Users, then groups: from the sender's ids to this machine's, where both know the name.
#[derive(Default)]
pub struct Owners([HashMap<u32, u32>; 2]);

impl Owners {
    /// Far more than one tree has.
    const MOST: usize = 1 << 20;

    /// The name of a user (0) or group (1). Root is root everywhere, whatever it is called.
    pub fn name(kind: u64, id: u32) -> Option<String> {
        match kind {
            _ if id == 0 => None,
            0 => Some(User::from_uid(Uid::from_raw(id)).ok()??.name),
            _ => Some(Group::from_gid(Gid::from_raw(id)).ok()??.name),
        }
    }

    pub fn learn(&mut self, kind: u64, id: u64, name: &[u8]) -> Result<(), Malformed> {
        let known = self.0.get_mut(kind as usize).filter(|known| known.len() < Self::MOST);
        let (known, name) = (known.ok_or(Malformed)?, String::from_utf8_lossy(name));
        let own = match kind {
            0 => User::from_name(&name).ok().flatten().map(|user| user.uid.as_raw()),
            _ => Group::from_name(&name).ok().flatten().map(|group| group.gid.as_raw()),
        };
        known.extend(own.map(|own| (id as u32, own)));
        Ok(())
    }

    pub fn translate(&self, (user, group): (u32, u32)) -> (u32, u32) {
        let own = |kind: usize, id| self.0[kind].get(&id).copied().unwrap_or(id);
        (own(0, user), own(1, group))
    }
}
