//! Ranges, paths and chunks against simple models of their own.

use pagepass_http::chunked::{Decoder, Next};
use pagepass_http::path::{self, BadPath};
use pagepass_http::range::{self, Selection};
use pagepass_testkit::seeded;
use proptest::prelude::*;

fn decoded(encoded: &[u8]) -> Result<Vec<u8>, BadPath> {
    let mut out = Vec::new();
    path::decode(encoded, &mut out).map(|()| out)
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn ranges_select_the_bytes_that_were_asked_for(
        size in 1..40_u64,
        specs in prop::collection::vec((0..3, 0..60_u64, 0..30_u64), 1..5),
    ) {
        let (mut texts, mut expected) = (Vec::new(), Vec::new());
        for (kind, a, span) in specs {
            let (text, wanted): (_, Vec<_>) = match kind {
                0 => (format!("{a}-{}", a + span), (0..size).filter(|at| (a..=a + span).contains(at)).collect()),
                1 => (format!("{a}-"), (0..size).filter(|&at| at >= a).collect()),
                _ => (format!("-{span}"), (0..size).filter(|at| size - at <= span).collect()),
            };
            texts.push(text);
            expected.extend((!wanted.is_empty()).then_some(wanted));
        }
        let value = format!("bytes={}", texts.join(", "));
        let selected: Vec<Vec<u64>> = match range::select(value.as_bytes(), size) {
            Selection::Unsatisfiable => Vec::new(),
            Selection::One { offset, len } => vec![(offset..offset + len).collect()],
            Selection::Many(ranges) => ranges.iter().map(Iterator::collect).collect(),
            Selection::Whole => {
                prop_assert!(expected.concat().len() as u64 > 2 * size, "{value}");
                return Ok(());
            }
        };
        prop_assert_eq!(selected, expected, "{}", value);
    }

    #[test]
    fn a_path_resolves_as_a_stack_of_names_however_it_is_escaped(
        segments in prop::collection::vec(prop::sample::select(&["", ".", "..", "...", "a", ".b", "%", "+"][..]), 0..7),
        escapes: u64,
    ) {
        let mut stack = Some(Vec::new());
        for &segment in &segments {
            match segment {
                "" | "." => {}
                ".." => stack = stack.and_then(|mut stack| stack.pop().map(|_| stack)),
                name => stack.iter_mut().for_each(|stack| stack.push(name)),
            }
        }
        let slash = if matches!(segments.last(), None | Some(&("" | "." | ".."))) { "/" } else { "" };
        let expected = stack.map(|stack| (stack.iter().map(|name| format!("/{name}")).collect::<String>() + slash).into_bytes());
        let escape = |(at, c): (usize, char)| if c == '%' || escapes >> at & 1 == 1 { format!("%{:02x}", c as u8) } else { c.into() };
        let encoded = format!("/{}", segments.join("/").chars().enumerate().map(escape).collect::<String>());
        prop_assert_eq!(decoded(encoded.as_bytes()), expected.ok_or(BadPath::AboveRoot), "{}", encoded);
    }

    #[test]
    fn any_name_survives_being_a_link(name in prop::collection::vec(1..=255_u8, 3..20)) {
        prop_assume!(!name.contains(&b'/'));
        let mut link = vec![b'/'];
        path::encode_segment(&name, &mut link);
        prop_assert!(link[1..].iter().all(|byte| byte.is_ascii_alphanumeric() || b"%-._~".contains(byte)));
        prop_assert_eq!(decoded(&link), Ok([b"/", &name[..]].concat()));
    }

    #[test]
    fn chunks_decode_alike_wherever_they_are_cut(
        chunks in prop::collection::vec(prop::collection::vec(any::<u8>(), 1..40), 0..5),
        cut in 1..30_usize,
    ) {
        let framed = chunks.iter().flat_map(|chunk| [format!("{:x} ;e\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
        let wire: Vec<u8> = framed.chain(*b"000\r\nA: b\r\n\r\n").collect();
        let (mut decoder, mut next, mut data) = (Decoder::default(), Next::NeedMore, Vec::new());
        for mut piece in wire.chunks(cut) {
            while !piece.is_empty() {
                next = match next {
                    Next::Data(left) => {
                        data.push(*piece.split_off_first().unwrap());
                        if left == 1 { Next::NeedMore } else { Next::Data(left - 1) }
                    }
                    Next::NeedMore => decoder.decode(&mut piece).unwrap(),
                    Next::End => panic!("it ended early"),
                };
            }
        }
        prop_assert_eq!((next, data), (Next::End, chunks.concat()));
    }
}
