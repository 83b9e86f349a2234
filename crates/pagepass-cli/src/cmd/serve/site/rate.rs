//! A limit on each client's requests to a site, exact over all workers and kept across reloads.

use std::hash::BuildHasher;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use foldhash::fast::FixedState;

use crate::cmd::serve::clients::owner_of;

/// So that workers seldom meet at a lock.
const SHARDS: usize = 16;
/// In each shard, of clients that have yet to earn their last requests back: 16 MiB in all.
const MOST_CLIENTS: usize = 14_000;

/// By site and client, when all its requests so far will have been earned.
type Debts = HashMap<(u64, Option<IpAddr>), Instant>;

static DEBTS: LazyLock<[Mutex<Debts>; SHARDS]> = LazyLock::new(Default::default);

pub struct RateLimit {
    site: u64,
    /// What one request costs.
    interval: Duration,
    burst: u32,
}

impl RateLimit {
    pub fn new(
        site: &str,
        (count, period): (NonZeroU32, Duration),
        burst: Option<NonZeroU32>,
    ) -> Self {
        let site = FixedState::default().hash_one(site);
        Self { site, interval: period / count.get(), burst: burst.unwrap_or(count).get() }
    }

    /// Counts a request, or says how long it is too early.
    pub fn admit(&self, client: Option<IpAddr>, now: Instant) -> Result<(), Duration> {
        let key = (self.site, client.map(owner_of));
        let shard = &DEBTS[FixedState::default().hash_one(key) as usize % SHARDS];
        let mut debts = shard.lock().unwrap_or_else(PoisonError::into_inner);
        if debts.len() >= MOST_CLIENTS {
            // The half that owes least is forgiven, so a crowd cannot free a heavy user.
            let mut times: Vec<_> = debts.values().copied().collect();
            let middle = now.max(*times.select_nth_unstable(MOST_CLIENTS / 2).1);
            debts.retain(|_, earned| *earned > middle);
        }
        let earned = debts.entry(key).or_insert(now);
        let owed = earned.saturating_duration_since(now);
        match owed.checked_sub(self.interval * (self.burst - 1)) {
            Some(early) if !early.is_zero() => Err(early),
            _ => {
                *earned = now + owed + self.interval;
                Ok(())
            }
        }
    }
}

#[test]
fn a_burst_passes_and_is_earned_back_at_the_rate() {
    let rate = (NonZeroU32::new(10).unwrap(), Duration::from_secs(1));
    let (limit, now) = (RateLimit::new("a", rate, NonZeroU32::new(3)), Instant::now());
    let passed = |last: u8, millis| {
        let (client, at) = (Some([10, 0, 0, last].into()), now + Duration::from_millis(millis));
        (0..9).filter(|_| limit.admit(client, at).is_ok()).count()
    };
    assert_eq!([passed(1, 0), passed(2, 0), passed(1, 99), passed(1, 200)], [3, 3, 0, 2]);
    assert_eq!(passed(1, 60_000), 3);
}
