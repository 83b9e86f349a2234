//! `--chmod`: chmod's clauses, each for directories (`D`), for other things (`F`) or for both.

use serde::{Deserialize, Serialize};

const EXECUTE: u32 = 0o111;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Clause {
    /// `Some(true)` for directories only.
    only: Option<bool>,
    clears: u32,
    sets: u32,
    /// `X`: execute bits count only for a directory, or what has one already.
    is_conditional: bool,
}

impl Clause {
    /// A clause that names nobody leaves out the bits of `umask`.
    pub fn parse(text: &str, umask: u32) -> Result<Self, String> {
        let wrong = || format!("'{text}' is not a mode such as D755, F644 or ug+rwX");
        let only = text.strip_prefix(['D', 'F']).map(|_| text.starts_with('D'));
        let rest = &text[usize::from(only.is_some())..];
        let Some(at) = rest.find(['+', '-', '=']) else {
            let sets = u32::from_str_radix(rest, 8).ok().filter(|&mode| mode <= 0o7777);
            return Ok(Self {
                only,
                clears: 0o7777,
                sets: sets.ok_or_else(wrong)?,
                ..Self::default()
            });
        };
        let bits = |letters: &str, table: &[(char, u32)]| {
            let bit = |letter| table.iter().find(|row| row.0 == letter).map(|row| row.1);
            letters.chars().try_fold(0, |all, letter| Some(all | bit(letter)?)).ok_or_else(wrong)
        };
        let who = bits(&rest[..at], &[('u', 0o4700), ('g', 0o2070), ('o', 0o7), ('a', 0o777)])?;
        let rights = [
            ('r', 0o444),
            ('w', 0o222),
            ('x', EXECUTE),
            ('X', EXECUTE),
            ('s', 0o6000),
            ('t', 0o1000),
        ];
        let what = bits(&rest[at + 1..], &rights)?;
        let set_ids = if who & 0o6000 == 0 { 0o4000 } else { 0 };
        let named = what & (0o1000 | set_ids | if who == 0 { 0o777 & !umask } else { who });
        let (clears, sets) = match rest.as_bytes()[at] {
            b'+' => (0, named),
            b'-' => (named, 0),
            _ if who == 0 => (0o777, named),
            _ => (who & if what & 0o7000 == 0 { 0o777 } else { 0o7777 }, named),
        };
        Ok(Self { only, clears, sets, is_conditional: rest.contains('X') })
    }
}

pub fn apply(clauses: &[Clause], original: u32, is_directory: bool) -> u32 {
    let may_execute = is_directory || original & EXECUTE != 0;
    let apply = |mode, clause: &Clause| {
        let withheld = if clause.is_conditional && !may_execute { EXECUTE } else { 0 };
        mode & !clause.clears | clause.sets & !withheld
    };
    clauses.iter().filter(|clause| clause.only != Some(!is_directory)).fold(original, apply)
}
