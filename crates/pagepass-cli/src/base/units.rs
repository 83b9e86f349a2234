//! Sizes, rates and times as people type them, on the command line and in the config file.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

/// A count of bytes: `4096`, `64K`, `10MiB`, `1.5G`, `2 MB`. As in dd, `K` and `KiB` are 1024 and
/// `KB` is 1000. A rate is a size, with or without `/s`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

/// A length of time: `250ms`, `30s`, `1.5m`, `2h`, `7d`, `1m30s`. A bare number is seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub Duration);

/// Far enough to mean "never", and near enough to add to any `Instant`.
const LONGEST: Duration = Duration::from_secs(100 * 365 * 86_400);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        let (number, unit) = split_number(lower.strip_suffix("/s").unwrap_or(&lower));
        let scale = match unit.as_bytes() {
            b"" | b"b" => Some(1),
            [prefix, rest @ ..] => {
                let power = b"kmgtp".iter().position(|letter| letter == prefix);
                let base = match rest {
                    b"" | b"i" | b"ib" => Some(1024_u128),
                    b"b" => Some(1000),
                    _ => None,
                };
                base.zip(power).map(|(base, power)| base.pow(power as u32 + 1))
            }
        };
        let bytes = scale.and_then(|scale| scaled(number, scale)?.try_into().ok());
        bytes
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not a size (write it like 4096, 64K or 1.5GiB)"))
    }
}

impl FromStr for Time {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let nanos = nanos(&text.trim().to_ascii_lowercase());
        let nanos = nanos
            .ok_or_else(|| format!("{text:?} is not a time (write it like 250ms, 30s or 5m)"))?;
        if nanos > LONGEST.as_nanos() {
            return Err(format!("{text:?} is too long (the limit is 100 years)"));
        }
        Ok(Self(Duration::from_nanos(nanos as u64)))
    }
}

fn nanos(text: &str) -> Option<u128> {
    const SECOND: u128 = 1_000_000_000;
    let (number, rest) = split_number(text);
    let (unit, rest) = rest.split_at(rest.find(|c: char| !c.is_alphabetic()).unwrap_or(rest.len()));
    let scale = match unit {
        "us" | "µs" => SECOND / 1_000_000,
        "ms" => SECOND / 1000,
        "" if rest.is_empty() => SECOND,
        "s" | "sec" | "secs" | "second" | "seconds" => SECOND,
        "m" | "min" | "mins" | "minute" | "minutes" => 60 * SECOND,
        "h" | "hour" | "hours" => 3600 * SECOND,
        "d" | "day" | "days" => 86_400 * SECOND,
        _ => return None,
    };
    let more = if rest.is_empty() { 0 } else { nanos(rest.trim_start())? };
    scaled(number, scale)?.checked_add(more)
}

fn split_number(text: &str) -> (&str, &str) {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    (&text[..end], text[end..].trim_start())
}

/// A decimal times `scale`, exactly: a float would round a large offset.
fn scaled(number: &str, scale: u128) -> Option<u128> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = [whole, fraction].concat().parse().ok()?;
    Some(digits.checked_mul(scale)? / 10_u128.checked_pow(fraction.len().try_into().ok()?)?)
}

impl fmt::Display for Size {
    /// For people: `512 B`, `1.5 MiB`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = self.0.max(1).ilog(1024);
        let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize];
        let tenths = (self.0 as f64 / 1024_f64.powi(power as i32) * 10.0).round();
        write!(f, "{} {unit}", tenths / 10.0)
    }
}

/// Reads a config value through its `FromStr`, whether it was written as a string or a number.
macro_rules! deserialize_by_parsing {
    ($($type:ty),+) => {$(
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                from.deserialize_any($crate::base::units::Parsing(std::marker::PhantomData))
            }
        }
    )+};
}
pub(crate) use deserialize_by_parsing;

deserialize_by_parsing!(Size, Time);

/// The visitor behind [`deserialize_by_parsing`].
pub struct Parsing<T>(pub std::marker::PhantomData<T>);

impl<T: FromStr<Err: fmt::Display>> serde::de::Visitor<'_> for Parsing<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string or a number")
    }

    fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: serde::de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: serde::de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: serde::de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_typed() {
        for (text, bytes) in [
            ("0", 0),
            ("64K", 65_536),
            ("10MiB", 10 << 20),
            ("1.5g", 3 << 29),
            (" 2 MB/s", 2_000_000),
            ("18446744073709551615", u64::MAX),
        ] {
            assert_eq!(text.parse(), Ok(Size(bytes)), "{text}");
        }
        for text in ["", "K", "-1", "1,5G", "1.2.3", "5X", "18446744073709551616"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
        assert_eq!([0, 1024, 3 << 19].map(|n| Size(n).to_string()), ["0 B", "1 KiB", "1.5 MiB"]);
    }

    #[test]
    fn times_read_as_typed() {
        for (text, millis) in [("30", 30_000), ("250MS", 250), ("1.5m", 90_000), ("1m 30s", 90_000)]
        {
            assert_eq!(text.parse(), Ok(Time(Duration::from_millis(millis))), "{text}");
        }
        for text in ["", "s", "-1s", "1,5s", "3 weeks", "99999d"] {
            assert!(text.parse::<Time>().is_err(), "{text}");
        }
    }
}
