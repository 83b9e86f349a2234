//! The order of a listing: folders first, and then names as people count.

use std::cmp::Ordering;

use crate::cmd::serve::files::directory::Named;

/// For programs.
pub fn by_bytes(a: Named<'_>, b: Named<'_>) -> Ordering {
    (a.1.size.is_some(), a.0).cmp(&(b.1.size.is_some(), b.0))
}

/// For people: `a2` comes before `A10`. A browser would take seconds to sort a large folder so.
pub fn natural(a: Named<'_>, b: Named<'_>) -> Ordering {
    let by_kind = a.1.size.is_some().cmp(&b.1.size.is_some());
    by_kind.then_with(|| compare_names(a.0, b.0)).then_with(|| a.0.cmp(b.0))
}

fn compare_names(a: &[u8], b: &[u8]) -> Ordering {
    // Names mostly start alike. A number that straddles the first difference is read whole.
    let same = a.iter().zip(b).take_while(|(a, b)| a == b).count();
    let start = a[..same].iter().rposition(|byte| !byte.is_ascii_digit()).map_or(0, |at| at + 1);
    let (mut a, mut b) = (&a[start..], &b[start..]);
    while let (Some(first), Some(second)) = (a.first(), b.first()) {
        let order = if first.is_ascii_digit() && second.is_ascii_digit() {
            let (first, second) = (take_number(&mut a), take_number(&mut b));
            (first.len(), first).cmp(&(second.len(), second))
        } else {
            (a, b) = (&a[1..], &b[1..]);
            first.to_ascii_lowercase().cmp(&second.to_ascii_lowercase())
        };
        if order.is_ne() {
            return order;
        }
    }
    a.len().cmp(&b.len())
}

/// The digits that `name` starts with, without leading zeros.
fn take_number<'a>(name: &mut &'a [u8]) -> &'a [u8] {
    let digits;
    (digits, *name) = name.split_at(name.iter().take_while(|byte| byte.is_ascii_digit()).count());
    &digits[digits.iter().take_while(|&&digit| digit == b'0').count()..]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(pagepass_testkit::seeded(2000))]
        /// The standard sort may panic on an order that is not total.
        #[test]
        fn names_compare_like_their_lists_of_numbers_and_letters(a in "[0-2aAb.]{0,6}", b in "[0-2aAb.]{0,6}") {
            let key = |name: &str| -> Vec<(u8, u32)> {
                let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit());
                let number = |run| str::from_utf8(run).unwrap().parse();
                runs.map(|run| number(run).map_or((run[0].to_ascii_lowercase(), 0), |n| (b'0', n))).collect()
            };
            prop_assert_eq!(compare_names(a.as_bytes(), b.as_bytes()), key(&a).cmp(&key(&b)));
        }
    }
}
