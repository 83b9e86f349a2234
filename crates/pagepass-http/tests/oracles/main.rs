//! The fuzz targets as seeded property tests: each oracle judges its seeds and a few thousand
//! mutations of them. `fuzz/run` gives the same oracles to libFuzzer.

mod targets;

use fastrand::Rng;

fn run(check: fn(&[u8]) -> bool, seeds: &[Vec<u8>], cases: usize) {
    let mut rng = Rng::with_seed(0x7061_6765);
    let mutants: Vec<_> = (0..cases).map(|_| mutant(&mut rng, seeds)).collect();
    let accepted = seeds.iter().chain(&mutants).filter(|input| {
        let verdict = std::panic::catch_unwind(|| check(input));
        verdict.unwrap_or_else(|_| panic!("on the input b\"{}\"", input.escape_ascii()))
    });
    // An oracle that saw only one side of its parser would prove little.
    let share = accepted.count() as f64 / cases as f64;
    assert!((0.03..0.97).contains(&share), "{share} of the inputs were accepted");
}

fn mutant(rng: &mut Rng, seeds: &[Vec<u8>]) -> Vec<u8> {
    let mut input = seeds[rng.usize(..seeds.len())].clone();
    for _ in 0..rng.usize(1..4) {
        let (at, other) = (rng.usize(..=input.len()), &seeds[rng.usize(..seeds.len())]);
        let (end, from) = (input.len().min(at + 1), rng.usize(..other.len()));
        let (replaced, with) = match rng.u8(..7) {
            0 => (at..end, vec![rng.u8(..)]),
            1 => (at..end, input[at..end].iter().map(|byte| byte ^ 1 << rng.u8(..8)).collect()),
            2 => (at..end, vec![other[from]]),
            3 => (at..end, vec![]),
            4 => (at..at, other[from..other.len().min(from + rng.usize(1..12))].to_vec()),
            5 => (at..input.len(), other[from..].to_vec()),
            _ => (input.len()..input.len(), other.clone()),
        };
        input.splice(replaced, with);
    }
    input
}

macro_rules! oracles {
    ($($target:ident: $cases:literal),*) => {$(
        #[test]
        fn $target() {
            run(targets::$target::check, &targets::$target::seeds(), $cases);
        }
    )*};
}

oracles!(http1: 5000, range: 20_000, path: 20_000, http2: 2000, hpack: 1500, proxy: 5000, hello: 3000,
    response: 5000, http2_client: 5000, caching: 2000);
