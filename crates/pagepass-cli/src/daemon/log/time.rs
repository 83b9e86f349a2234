//! Time stamps in UTC, formatted once a second.

use std::time::{Duration, UNIX_EPOCH};

use rustix::time::{ClockId, clock_gettime};

use super::record::push_millis;

const MONTHS: [&str; 12] =
    ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];

/// The current second in each form that logs use.
#[derive(Default)]
pub struct Clock {
    second: Option<u64>,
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
        let second = now.tv_sec.try_into().unwrap_or(0);
        if self.second != Some(second) {
            self.set(second);
        }
        (now.tv_nsec / 1_000_000) as u32
    }

    fn set(&mut self, second: u64) {
        // Fixed columns: `Sun, 01 Mar 2026 09:05:00 GMT`.
        let date = httpdate::fmt_http_date(UNIX_EPOCH + Duration::from_secs(second));
        let (day, month, year, time) = (&date[5..7], &date[8..11], &date[12..16], &date[17..25]);
        let number = MONTHS.iter().take_while(|name| **name != month).count() + 1;
        self.rfc3339 = format!("{year}-{number:02}-{day}T{time}");
        self.common = format!("{day}/{month}/{year}:{time} +0000");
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
