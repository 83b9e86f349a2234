//! Time stamps in UTC, formatted once a second.

use rustix::time::{ClockId, clock_gettime};
use time::OffsetDateTime;

use super::record::push_millis;

/// The current second in each form that logs use.
#[derive(Default)]
pub struct Clock {
    second: Option<i64>,
    rfc3339: String,
    common: String,
}

impl Clock {
    /// Appends `2026-03-01T09:05:00.120Z`.
    pub fn rfc3339(&mut self, line: &mut Vec<u8>) {
        let millis = self.read();
        line.extend_from_slice(self.rfc3339.as_bytes());
        push_millis(line, millis);
        line.push(b'Z');
    }

    /// Appends `01/Mar/2026:09:05:00 +0000`, the form of the common log format.
    pub fn common(&mut self, line: &mut Vec<u8>) {
        self.read();
        line.extend_from_slice(self.common.as_bytes());
    }

    /// Brings the texts up to date, and returns the millisecond.
    fn read(&mut self) -> u32 {
        let now = clock_gettime(ClockId::RealtimeCoarse);
        if self.second != Some(now.tv_sec) {
            self.set(now.tv_sec);
        }
        (now.tv_nsec / 1_000_000) as u32
    }

    fn set(&mut self, second: i64) {
        let now = OffsetDateTime::from_unix_timestamp(second).unwrap_or(OffsetDateTime::UNIX_EPOCH);
        let (year, month, day) = now.to_calendar_date();
        let time = format!("{:02}:{:02}:{:02}", now.hour(), now.minute(), now.second());
        self.rfc3339 = format!("{}T{time}", now.date());
        self.common = format!("{day:02}/{:.3}/{year}:{time} +0000", month.to_string());
        self.second = Some(second);
    }
}

#[test]
fn a_leap_day_is_spelled_both_ways() {
    let mut clock = Clock::default();
    clock.set(1_709_210_096);
    assert_eq!(clock.rfc3339, "2024-02-29T12:34:56");
    assert_eq!(clock.common, "29/Feb/2024:12:34:56 +0000");
}
