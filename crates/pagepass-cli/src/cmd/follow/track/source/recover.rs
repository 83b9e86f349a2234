//! Gives the generations that went missing their copies, and owns up to those that have none.

use std::io;
use std::sync::Arc;

use super::copies::Candidate;
use super::{PADDING, Source, Surroundings};
use crate::base::failure::say;
use crate::cmd::follow::track::file::LogFile;
use crate::cmd::follow::track::generation::{Content, Generation};

type Fit = fn(&Generation, &Candidate) -> io::Result<bool>;

impl Source {
    /// Afterwards no generation is sought. `candidates` come oldest first.
    pub fn recover(
        &mut self,
        mut candidates: Vec<Candidate>,
        around: &mut Surroundings,
    ) -> io::Result<()> {
        for fit in [is_whole_copy as Fit, is_early_copy] {
            for generation in self.generations.iter_mut().filter(|g| g.is_sought()) {
                let Some(index) = best(generation, &candidates, fit)? else { continue };
                let copy = candidates.remove(index);
                if generation.lag() > 0 || copy.end.offset > generation.seen.offset {
                    let (path, copy) = (self.path.display(), copy.path.display());
                    say(format_args!("{path} was rotated; reading the rest from {copy}"));
                }
                take_copy(generation, copy)?;
                around.counts.recoveries += 1;
            }
        }
        for candidate in candidates {
            if candidate.is_missed && !self.has(candidate.end, candidate.log.identity)? {
                // One that was still empty has no fingerprint, so it turns up as a missed one.
                self.generations.retain(|old| !(old.is_sought() && old.seen.is_empty()));
                self.insert_missed(candidate)?;
                around.counts.recoveries += 1;
            }
        }
        while let Some(index) = self.generations.iter().position(Generation::is_sought) {
            if !self.go_on_after_cut(index)? {
                self.give_up(index, around.is_rotation_target);
            }
        }
        Ok(())
    }

    /// Adds a generation that came and went between two looks.
    fn insert_missed(&mut self, candidate: Candidate) -> io::Result<()> {
        let (path, missed) = (self.path.display(), candidate.path.display());
        if !self.is_fresh {
            say(format_args!("{path} was rotated; also reading {missed}"));
        }
        let revived = self.revive(&candidate.log)?;
        let mut missed = revived.unwrap_or_else(|| Generation::new(candidate.log, Some(PADDING)));
        missed.look()?;
        (missed.rank, missed.modified) = (Some(candidate.rank), candidate.modified);
        let is_newer = |other: &Generation| {
            let by_time = other.modified > missed.modified;
            other.is_live || other.rank.map_or(by_time, |rank| rank > candidate.rank)
        };
        let index = self.generations.iter().position(is_newer).unwrap_or(self.generations.len());
        self.generations.insert(index, missed);
        Ok(())
    }

    /// If the live file only lost its end, and kept all that was sent, it is still the same
    /// generation: starting it again would repeat bytes.
    fn go_on_after_cut(&mut self, index: usize) -> io::Result<bool> {
        let [old, next] = &mut self.generations[index..] else { return Ok(false) };
        let (Content::Truncated(log), Some(live)) = (&old.content, next.log()) else {
            return Ok(false);
        };
        let shrank = next.seen.offset < old.seen.offset;
        let kept_start = if old.sent.is_empty() {
            shrank && old.seen.head_holds(log)?
        } else {
            old.sent.holds(log)?
        };
        if !Arc::ptr_eq(log, live) || !kept_start || next.seen.offset < old.sent.offset {
            return Ok(false);
        }
        // In a file that has grown again, the place of the cut is unknown.
        let lost = old.seen.offset - if shrank { next.seen.offset } else { old.sent.offset };
        say(format_args!("{} lost its end to a truncation", self.path.display()));
        old.attach(Arc::<LogFile>::clone(live));
        (old.seen, old.modified) = (next.seen, next.modified);
        old.owed_gap = Some(old.owed_gap.unwrap_or(0) + lost);
        (old.is_live, old.recorded) = (true, false);
        self.generations.pop();
        Ok(true)
    }

    fn give_up(&mut self, index: usize, is_rotation_target: bool) {
        let generation = &mut self.generations[index];
        // Nobody writes to another log's rotated file, so nothing unseen went with it.
        generation.was_live &= !is_rotation_target;
        let fate = match std::mem::replace(&mut generation.content, Content::Lost) {
            Content::Truncated(_) => "was truncated",
            _ => "was deleted or replaced",
        };
        generation.lost_until = generation.end();
        if generation.was_live || generation.lag() > 0 {
            say(format_args!("{} {fate}, and no rotated copy was found", self.path.display()));
        }
        // Nobody saw how much more was written before it went.
        if self.is_restored && generation.was_live {
            generation.owed_gap.get_or_insert(0);
        }
    }
}

/// The first that fits and was written no earlier than the generation, or else the last that fits.
fn best(generation: &Generation, candidates: &[Candidate], fit: Fit) -> io::Result<Option<usize>> {
    let mut found = None;
    for (index, candidate) in candidates.iter().enumerate() {
        if !generation.seen.is_empty() && fit(generation, candidate)? {
            found = Some(index);
            if candidate.modified >= generation.modified {
                break;
            }
        }
    }
    Ok(found)
}

fn is_whole_copy(generation: &Generation, candidate: &Candidate) -> io::Result<bool> {
    generation.seen.holds(&candidate.log)
}

/// A copy that lacks what was written between the copying and the truncation.
fn is_early_copy(generation: &Generation, candidate: &Candidate) -> io::Result<bool> {
    let (len, log) = (candidate.end.offset, &candidate.log);
    let agrees = |mark: &crate::cmd::follow::track::Mark| {
        Ok::<_, io::Error>(len < mark.offset || mark.holds(log)?)
    };
    Ok(generation.was_live
        && len < generation.seen.offset
        && generation.seen.head_holds(log)?
        && agrees(&generation.sent)?
        && agrees(&generation.delivered)?)
}

fn take_copy(generation: &mut Generation, copy: Candidate) -> io::Result<()> {
    if copy.end.offset < generation.seen.offset {
        generation.lost_until = generation.end();
        generation.seen = copy.end;
    }
    generation.attach(copy.log);
    generation.rank = Some(copy.rank);
    generation.look().map(drop)
}
