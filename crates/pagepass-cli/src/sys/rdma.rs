//! A reliable queue pair and the memory that it writes from or into, by way of rdma-core.

use std::error::Error;
use std::io;
use std::net::IpAddr;
use std::ops::Range;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use serde::{Deserialize, Serialize};
use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::address::{AddressHandleAttribute, Gid, GidEntry, GidType};
use sideway::ibverbs::completion::{
    BasicCompletionQueue, PollCompletionQueueError, WorkCompletionStatus,
};
use sideway::ibverbs::device::DeviceList;
use sideway::ibverbs::device_context::{DeviceContext, Mtu, PortState};
use sideway::ibverbs::memory_region::MemoryRegion;
use sideway::ibverbs::queue_pair::{
    BasicQueuePair, PostSendGuard, QueuePair, QueuePairAttribute, QueuePairState,
    SetScatterGatherEntry, WorkRequestFlags,
};

/// A completion that is due within this time is spun for. After that the thread naps as long.
const SPIN: Duration = Duration::from_micros(100);

/// One end of a connection. The two ends' memories are equally long, and a write goes to the same
/// place in the other that it comes from.
pub struct Pair {
    // Dropped in this order: nothing writes once the queue pair is gone.
    queue_pair: BasicQueuePair,
    completions: Arc<BasicCompletionQueue>,
    region: Arc<MemoryRegion>,
    memory: Memory,
    gid: GidEntry,
    own: Address,
    /// Where the other end's memory starts, and its key.
    other: (u64, u32),
}

/// What the other end must know.
#[derive(Serialize, Deserialize)]
struct Address {
    gid: [u8; 16],
    lid: u16,
    mtu: Mtu,
    queue_pair: u32,
    first_packet: u32,
    start: u64,
    key: u32,
}

impl Pair {
    /// On the device that has the address `near`, or else the first that is up. It registers `len`
    /// bytes, and has room for `depth` writes at once.
    pub fn open(near: IpAddr, len: usize, depth: u32) -> io::Result<Self> {
        let (device, gid) = choose(near).ok_or_else(|| {
            io::Error::other("no RDMA device is up (see `rdma link`, and install rdma-core)")
        })?;
        let port = device.query_port(gid.port_num() as u8).map_err(explain)?;
        let domain = device.alloc_pd().map_err(explain)?;
        let mut completions =
            device.create_cq_builder().setup_cqe(2 * depth).build().map_err(explain)?;
        // The poller drops what it has fetched and not yet yielded.
        let single = std::num::NonZeroU32::MIN;
        Arc::get_mut(&mut completions).expect("it is new").setup_poll_batch(single);

        let memory = Memory::map(len)?;
        let access = AccessFlags::LocalWrite | AccessFlags::RemoteWrite;
        // SAFETY: the mapping is `len` bytes long, and outlives the region.
        let region = unsafe { domain.reg_mr(memory.start.as_ptr().addr(), len, access) };
        let region = region.map_err(|error| {
            let why = explain(error);
            io::Error::other(format!("{why} (raise ulimit -l, or lower --jobs)"))
        })?;
        let mut builder = domain.create_qp_builder();
        builder.setup_max_send_wr(depth).setup_max_recv_wr(depth);
        builder.setup_send_cq(Arc::clone(&completions)).setup_recv_cq(Arc::clone(&completions));
        let mut queue_pair = builder.build().map_err(explain)?;
        let mut attribute = QueuePairAttribute::new();
        attribute.setup_state(QueuePairState::Init).setup_pkey_index(0);
        attribute.setup_port(gid.port_num() as u8).setup_access_flags(access);
        queue_pair.modify(&attribute).map_err(explain)?;

        let own = Address {
            gid: gid.gid().raw,
            lid: port.lid(),
            mtu: port.active_mtu(),
            queue_pair: queue_pair.qp_number(),
            first_packet: fastrand::u32(..1 << 24),
            start: region.get_ptr() as u64,
            key: region.rkey(),
        };
        Ok(Self { queue_pair, completions, region, memory, gid, own, other: (0, 0) })
    }

    /// For the other end's [`connect`](Self::connect). Whoever has it can write to the memory.
    pub fn address(&self) -> Vec<u8> {
        serde_json::to_vec(&self.own).expect("it has only numbers")
    }

    pub fn connect(&mut self, address: &[u8]) -> io::Result<()> {
        let other: Address = serde_json::from_slice(address)?;
        let mut route = AddressHandleAttribute::new();
        route.setup_dest_lid(other.lid).setup_port(self.gid.port_num() as u8);
        route.setup_grh_src_gid_index(self.gid.gid_index() as u8);
        route.setup_grh_dest_gid(&Gid { raw: other.gid }).setup_grh_hop_limit(64);

        let mut attribute = QueuePairAttribute::new();
        attribute.setup_state(QueuePairState::ReadyToReceive).setup_address_vector(&route);
        attribute.setup_path_mtu(self.own.mtu.min(other.mtu));
        attribute.setup_dest_qp_num(other.queue_pair).setup_rq_psn(other.first_packet);
        attribute.setup_max_dest_read_atomic(0).setup_min_rnr_timer(12);
        self.queue_pair.modify(&attribute).map_err(explain)?;

        // Seven retries of about half a second each: 4.096 µs times 2 to the 17th.
        let mut attribute = QueuePairAttribute::new();
        attribute.setup_state(QueuePairState::ReadyToSend).setup_sq_psn(self.own.first_packet);
        attribute.setup_timeout(17).setup_retry_cnt(7).setup_rnr_retry(6).setup_max_read_atomic(0);
        self.queue_pair.modify(&attribute).map_err(explain)?;
        self.other = (other.start, other.key);
        Ok(())
    }

    /// A part of the memory that no write is under way from or to.
    pub fn memory(&mut self, range: Range<usize>) -> &mut [u8] {
        assert!(range.start <= range.end && range.end <= self.memory.len);
        // SAFETY: the range is inside the mapping, which `self` keeps from being borrowed twice. A
        // peer that writes out of turn changes only bytes, of which every value is valid, and which
        // are passed on without being interpreted.
        unsafe {
            std::slice::from_raw_parts_mut(self.memory.start.as_ptr().add(range.start), range.len())
        }
    }

    /// Starts writing `range` to the other end, which must [`expect`](Self::expect) it. Both ends
    /// get a completion.
    pub fn write(&mut self, range: Range<usize>) -> io::Result<()> {
        assert!(range.start <= range.end && range.end <= self.memory.len);
        let (from, to) =
            (self.own.start + range.start as u64, self.other.0.wrapping_add(range.start as u64));
        let mut posting = self.queue_pair.start_post_send();
        let request = posting.construct_wr(0, WorkRequestFlags::Signaled);
        // With an immediate value, which is what gives the other end its completion. Only that
        // shows that the bytes have reached its memory; ours shows only that its card has them.
        let source = request.setup_write_imm(self.other.1, to, 0);
        // SAFETY: the range is inside the region, which outlives the queue pair.
        unsafe { source.setup_sge(self.region.lkey(), from, range.len() as u32) };
        posting.post().map_err(explain)
    }

    /// Makes ready for one more write from the other end.
    pub fn expect(&mut self) -> io::Result<()> {
        let mut posting = self.queue_pair.start_post_recv();
        // SAFETY: an empty range, at the start of the region. A write brings its own address.
        unsafe { posting.construct_wr(0).setup_sge(self.region.lkey(), self.own.start, 0) };
        posting.post().map_err(explain)
    }

    /// Waits for the oldest unfinished write. At the end that receives it, this gives its length.
    pub fn completion(&mut self, patience: Duration) -> io::Result<Option<usize>> {
        let start = Instant::now();
        loop {
            match self.completions.start_poll().map(|mut poller| poller.next()) {
                Ok(Some(done)) if done.status() == WorkCompletionStatus::Success as u32 => {
                    return Ok(Some(done.byte_len() as usize));
                }
                Ok(Some(done)) => {
                    let status = WorkCompletionStatus::from(done.status());
                    return Err(io::Error::other(format!("an RDMA write failed: {status:?}")));
                }
                Ok(None) | Err(PollCompletionQueueError::CompletionQueueEmpty) => {}
                Err(error) => return Err(explain(error)),
            }
            match start.elapsed() {
                waited if waited >= patience => return Ok(None),
                waited if waited >= SPIN => std::thread::sleep(SPIN),
                _ => std::thread::yield_now(),
            }
        }
    }
}

/// RoCE names a port by its IP addresses, and only its version 2 crosses routers.
fn choose(near: IpAddr) -> Option<(Arc<DeviceContext>, GidEntry)> {
    let near = match near {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    };
    let mut found = Vec::new();
    for device in DeviceList::new().ok()?.iter().filter_map(|device| device.open().ok()) {
        let is_up = |entry: &GidEntry| {
            let port = device.query_port(entry.port_num() as u8);
            port.is_ok_and(|port| port.port_state() == PortState::Active)
        };
        let entries = device.query_gid_table().unwrap_or_default().into_iter().filter(is_up);
        found.extend(entries.map(|entry| (Arc::clone(&device), entry)));
    }
    found.into_iter().min_by_key(|(_, entry)| {
        let (gid, kind) = (entry.gid(), entry.gid_type());
        let is_local = kind != GidType::InfiniBand && gid.is_unicast_link_local();
        (gid.raw != near.octets(), is_local, kind == GidType::RoceV1)
    })
}

/// The binding names the call in its error, and the cause at the end of the chain.
fn explain(error: impl Error + 'static) -> io::Error {
    let chain = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
    io::Error::other(match chain.skip(1).last() {
        Some(cause) => format!("{error}: {cause}"),
        None => error.to_string(),
    })
}

/// Pages of their own, since a device is given whole pages.
struct Memory {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: it is owned memory, like a `Box`.
unsafe impl Send for Memory {}

impl Memory {
    fn map(len: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mmap_anonymous(null_mut(), len, access, MapFlags::PRIVATE)? };
        Ok(Self { start: NonNull::new(start.cast()).expect("a mapping is never at 0"), len })
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows it any more.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
    }
}
