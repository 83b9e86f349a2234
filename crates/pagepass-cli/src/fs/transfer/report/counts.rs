//! Counters that many threads add to without sharing a cache line.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use pagepass::Method;

/// How a file's bytes moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    By(Method),
    /// `O_DIRECT`.
    Direct,
    Rdma,
}

impl Way {
    const COUNT: usize = Method::ALL.len() + 2;

    pub fn all() -> impl Iterator<Item = Self> {
        Method::ALL.iter().copied().map(Self::By).chain([Self::Direct, Self::Rdma])
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::By(method) => method.name(),
            Self::Direct => "direct",
            Self::Rdma => "rdma",
        }
    }

    fn index(self) -> usize {
        match self {
            Self::By(method) => method as usize,
            Self::Direct => Method::ALL.len(),
            Self::Rdma => Method::ALL.len() + 1,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Count {
    Files,
    Directories,
    Symlinks,
    HardLinks,
    SpecialFiles,
    /// Files left as they were: by `-n` or `-u`, or because they were up to date.
    Skipped,
    Vanished,
    Verified,
    Errors,
    SkippedBytes,
    ResumedBytes,
    HoleBytes,
    // The rest are shown only by a sync.
    Listed,
    ListedBytes,
    Repaired,
    Deleted,
    /// Held back by `--max-delete`.
    Undeleted,
    /// Sources, by `--remove-source-files`.
    Removed,
    /// Taken from an old file.
    MatchedBytes,
    /// Of files' data and block sums, as they crossed the network.
    WireBytes,
    SourceErrors,
    EmptySources,
}

impl Count {
    /// With their names in JSON.
    pub const ALL: [(Self, &str); 22] = [
        (Self::Files, "files"),
        (Self::Directories, "directories"),
        (Self::Symlinks, "symlinks"),
        (Self::HardLinks, "hard_links"),
        (Self::SpecialFiles, "special_files"),
        (Self::Skipped, "skipped"),
        (Self::Vanished, "vanished"),
        (Self::Verified, "verified"),
        (Self::Errors, "errors"),
        (Self::SkippedBytes, "skipped_bytes"),
        (Self::ResumedBytes, "resumed_bytes"),
        (Self::HoleBytes, "hole_bytes"),
        (Self::Listed, "listed"),
        (Self::ListedBytes, "listed_bytes"),
        (Self::Repaired, "repaired"),
        (Self::Deleted, "deleted"),
        (Self::Undeleted, "undeleted"),
        (Self::Removed, "removed_sources"),
        (Self::MatchedBytes, "matched_bytes"),
        (Self::WireBytes, "wire_bytes"),
        (Self::SourceErrors, "source_errors"),
        (Self::EmptySources, "empty_sources"),
    ];
}

const SHARDS: usize = 16;

#[derive(Default)]
#[repr(align(128))]
struct Shard {
    counts: [AtomicU64; Count::ALL.len()],
    bytes: [AtomicU64; Way::COUNT],
    files: [AtomicU64; Way::COUNT],
}

#[derive(Default)]
pub struct Counts {
    shards: [Shard; SHARDS],
    /// The bytes that had moved at the last [`restart`](Self::restart).
    moved_earlier: AtomicU64,
}

impl Counts {
    pub fn add(&self, count: Count, amount: u64) {
        self.own().counts[count as usize].fetch_add(amount, Relaxed);
    }

    pub fn add_bytes(&self, way: Way, bytes: u64) {
        self.own().bytes[way.index()].fetch_add(bytes, Relaxed);
    }

    pub fn add_files(&self, way: Way, files: u64) {
        self.own().files[way.index()].fetch_add(files, Relaxed);
    }

    pub fn get(&self, count: Count) -> u64 {
        self.sum(|shard| &shard.counts[count as usize])
    }

    pub fn bytes_by(&self, way: Way) -> u64 {
        self.sum(|shard| &shard.bytes[way.index()])
    }

    pub fn files_by(&self, way: Way) -> u64 {
        self.sum(|shard| &shard.files[way.index()])
    }

    pub fn bytes_moved(&self) -> u64 {
        Way::all().map(|way| self.bytes_by(way)).sum()
    }

    /// The source bytes that need no more work.
    pub fn position(&self) -> u64 {
        let spared =
            [Count::SkippedBytes, Count::ResumedBytes, Count::HoleBytes, Count::MatchedBytes];
        spared
            .into_iter()
            .map(|count| self.get(count))
            .fold(self.bytes_moved(), u64::saturating_add)
            .saturating_sub(self.moved_earlier.load(Relaxed))
    }

    /// For another walk over the same sources, which counts everything anew but the bytes moved.
    pub fn restart(&self) {
        let counters = self.shards.iter().flat_map(|shard| shard.counts.iter().chain(&shard.files));
        counters.for_each(|counter| counter.store(0, Relaxed));
        self.moved_earlier.store(self.bytes_moved(), Relaxed);
    }

    fn sum(&self, counter: impl Fn(&Shard) -> &AtomicU64) -> u64 {
        self.shards.iter().map(|shard| counter(shard).load(Relaxed)).fold(0, u64::saturating_add)
    }

    fn own(&self) -> &Shard {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static INDEX: usize = THREADS.fetch_add(1, Relaxed) % SHARDS);
        &self.shards[INDEX.with(|index| *index)]
    }
}
