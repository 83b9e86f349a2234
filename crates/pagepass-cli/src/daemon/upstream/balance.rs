//! Choosing a backend. The state is shared, so shares and caps are exact over all workers.

use std::net::IpAddr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use super::backend::{Backend, Lease};
use super::values::{Balance, Target};

pub struct Balancer {
    balance: Balance,
    is_checked: bool,
    members: Vec<Member>,
    /// Each member's credit in the smooth weighted round robin.
    credits: Mutex<Vec<i64>>,
    loyalty: Loyalty,
    /// The backend that loyalty is to. It outlives reloads.
    elected: Arc<Mutex<Option<Arc<Backend>>>>,
}

/// How clients are kept with the backends that they were given. Only health checks move them then.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Loyalty {
    /// All go to one backend, as writes to a database must.
    pub is_exclusive: bool,
    /// They do not go back to a backend that has recovered, until their own is down.
    pub stays: bool,
}

struct Member {
    backend: Arc<Backend>,
    weight: u32,
    max: usize,
    is_backup: bool,
    /// From the address alone, so that every relay hashes a client to the same backend.
    seed: u64,
}

pub enum Choice {
    Backend(Lease),
    /// Those that should take the connection are at their caps.
    Full,
    /// All are down or have been tried.
    Nobody,
}

impl Balancer {
    /// A backend that `former` had keeps its state. With `is_checked`, health checks count.
    pub fn new(
        primaries: &[Target],
        backups: &[Target],
        balance: Balance,
        is_checked: bool,
        former: Option<&Self>,
    ) -> Self {
        let member = |target: &Target, is_backup| {
            let mut known = former.into_iter().flat_map(Self::backends);
            let known = known.find(|backend| backend.endpoint == target.endpoint);
            let backend = known.cloned().unwrap_or_else(|| Backend::new(target.endpoint.clone()));
            let seed = hash(0, backend.label.as_bytes());
            Member { backend, weight: target.weight.get(), max: target.max.get(), is_backup, seed }
        };
        let mut members: Vec<_> = primaries.iter().map(|target| member(target, false)).collect();
        members.extend(backups.iter().map(|target| member(target, true)));
        let credits = Mutex::new(vec![0; members.len()]);
        let elected = former.map(|former| Arc::clone(&former.elected)).unwrap_or_default();
        Self { balance, is_checked, credits, members, loyalty: Loyalty::default(), elected }
    }

    #[must_use]
    pub fn with_loyalty(self, loyalty: Loyalty) -> Self {
        Self { loyalty, ..self }
    }

    /// Follows a change of health at once, whether or not a client comes.
    pub(super) fn reconsider(&self) {
        self.elect();
    }

    /// The member that clients go to, or whose rank they go to. `None` without loyalty.
    fn elect(&self) -> Option<&Member> {
        if self.loyalty == Loyalty::default() {
            return None;
        }
        let mut elected = self.elected.lock().unwrap_or_else(PoisonError::into_inner);
        let is_elected =
            |it: &&Member| elected.as_ref().is_some_and(|own| Arc::ptr_eq(own, &it.backend));
        let last = self.members.iter().find(is_elected).filter(|_| self.loyalty.stays);
        let distance = |member: &&Member| {
            last.map(|last| (last.is_backup != member.is_backup, !std::ptr::eq(last, *member)))
        };
        let up = self.members.iter().filter(|member| self.is_up(&member.backend));
        let member = up.min_by_key(distance)?;
        *elected = Some(Arc::clone(&member.backend));
        Some(member)
    }

    pub fn backends(&self) -> impl Iterator<Item = &Arc<Backend>> {
        self.members.iter().map(|member| &member.backend)
    }

    pub fn is_up(&self, backend: &Backend) -> bool {
        !self.is_checked || backend.healthy.load(Relaxed)
    }

    /// `path` is the hash of a request's path.
    pub fn choose(
        &self,
        client: Option<IpAddr>,
        path: u64,
        tried: &[Arc<Backend>],
        now: Instant,
    ) -> Choice {
        if let ([only], []) = (&self.members[..], tried)
            && self.is_up(&only.backend)
        {
            return Lease::take(&only.backend, only.max).map_or(Choice::Full, Choice::Backend);
        }
        let elected = self.elect();
        let is_eligible = |member: &Member| match elected {
            Some(elected) if self.loyalty.is_exclusive => std::ptr::eq(elected, member),
            Some(elected) => elected.is_backup == member.is_backup,
            None => true,
        };
        // Only the best rank that has a member is used: primaries, then backups, then the same for
        // those whose last connect failed. Being full does not lower a rank.
        let rank = |member: &Member| {
            let is_new = !tried.iter().any(|backend| Arc::ptr_eq(backend, &member.backend));
            (is_new && is_eligible(member) && self.is_up(&member.backend))
                .then(|| (member.backend.is_avoided(now), member.is_backup))
        };
        let ranks: Vec<_> = self.members.iter().map(rank).collect();
        let Some(&best) = ranks.iter().flatten().min() else { return Choice::Nobody };
        let mut credits = self.credits.lock().unwrap_or_else(PoisonError::into_inner);
        let mut open: Vec<_> =
            (0..ranks.len()).filter(|&index| ranks[index] == Some(best)).collect();
        open.retain(|&index| self.members[index].open() < self.members[index].max);
        let chosen = match self.balance {
            Balance::RoundRobin => self.rotate(&open, &mut credits),
            Balance::LeastConnections => self.rotate(&self.least_loaded(open), &mut credits),
            Balance::SourceHash => self.rendezvous(&open, &octets(client)),
            Balance::PathHash => self.rendezvous(&open, &path.to_le_bytes()),
        };
        let member = chosen.map(|index| &self.members[index]);
        let lease = member.and_then(|member| Lease::take(&member.backend, member.max));
        lease.map_or(Choice::Full, Choice::Backend)
    }

    /// Weights of 2 and 1 give a, b, a, and not a, a, b.
    fn rotate(&self, among: &[usize], credits: &mut [i64]) -> Option<usize> {
        let weight = |index: usize| i64::from(self.members[index].weight);
        among.iter().for_each(|&index| credits[index] += weight(index));
        let chosen = *among.iter().min_by_key(|&&index| -credits[index])?;
        credits[chosen] -= among.iter().map(|&index| weight(index)).sum::<i64>();
        Some(chosen)
    }

    fn least_loaded(&self, among: Vec<usize>) -> Vec<usize> {
        let load = |member: &Member| member.open() as f64 / f64::from(member.weight);
        let loads: Vec<_> = among.iter().map(|&index| load(&self.members[index])).collect();
        let least = loads.iter().copied().fold(f64::INFINITY, f64::min);
        among.into_iter().zip(loads).filter(|&(_, load)| load == least).map(|pair| pair.0).collect()
    }

    /// Weighted rendezvous hashing: when a backend comes or goes, only its own clients move.
    fn rendezvous(&self, among: &[usize], key: &[u8]) -> Option<usize> {
        let score = |&index: &usize| {
            let member = &self.members[index];
            let uniform = ((hash(member.seed, key) >> 11) as f64 + 0.5) / (1_u64 << 53) as f64;
            (f64::from(member.weight) / -uniform.ln(), index)
        };
        among.iter().map(score).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, index)| index)
    }
}

impl Member {
    fn open(&self) -> usize {
        self.backend.open.load(SeqCst)
    }
}

fn octets(client: Option<IpAddr>) -> [u8; 16] {
    match client {
        Some(IpAddr::V4(ip)) => ip.to_ipv6_mapped().octets(),
        Some(IpAddr::V6(ip)) => ip.octets(),
        None => [0; 16],
    }
}

/// The same in every process and version, which a hash table's hasher does not promise.
fn hash(seed: u64, bytes: &[u8]) -> u64 {
    let mut first = [0; 8];
    blake3::Hasher::new().update(&seed.to_le_bytes()).update(bytes).finalize_xof().fill(&mut first);
    u64::from_le_bytes(first)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spread(targets: &[&str]) -> Vec<String> {
        let to: Vec<_> = targets.iter().map(|target| target.parse().unwrap()).collect();
        let balancer = Balancer::new(&to, &[], Balance::SourceHash, false, None);
        let choose = |client: u32| match balancer.choose(
            Some(client.to_be_bytes().into()),
            0,
            &[],
            Instant::now(),
        ) {
            Choice::Backend(lease) => lease.backend().label.clone(),
            _ => panic!("no backend"),
        };
        (0..4000).map(choose).collect()
    }

    #[test]
    fn source_hash_follows_weights_and_moves_only_a_lost_backends_clients() {
        let (before, after) =
            (spread(&["a:1,weight=2", "b:1", "c:1"]), spread(&["a:1,weight=2", "b:1"]));
        let share = before.iter().filter(|label| *label == "a:1").count();
        assert!((1850..2150).contains(&share), "{share}");
        assert!(before.iter().zip(&after).all(|(old, new)| old == new || old == "c:1"));
    }
}
