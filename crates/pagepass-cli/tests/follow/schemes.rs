//! The ways in which programs rotate a log, step by step as they do it.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use fastrand::Rng;
use pagepass_testkit::run;

use crate::rig::Rig;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Naming {
    /// `app.log.1` is the newest.
    Numbered,
    /// `app.1.log` is the newest.
    NumberedBeforeExtension,
    /// `app.log-20250101`.
    Dated,
    /// `app-20250101.log`.
    DatedBeforeExtension,
    /// `app.log.20250101-120000`.
    Kubelet,
    /// `app-1.log` is the oldest.
    Counted,
    /// `app-2025-01-01-1.log`.
    DatedAndCounted,
    /// The writer itself moves on to `app.2025-01-02.log`.
    Daily,
}

#[derive(Clone, Copy, Debug)]
pub struct Compression {
    pub program: &'static str,
    /// Whether the newest rotated file stays plain until the next rotation.
    pub is_delayed: bool,
    /// Whether the compressed file gets the time of the plain one.
    pub keeps_time: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Scheme {
    pub naming: Naming,
    pub copies_and_truncates: bool,
    /// Whether the new file is there before its first line is written.
    pub creates: bool,
    pub compression: Option<Compression>,
    pub rotations: u32,
}

pub const PROGRAMS: [(&str, &str); 4] =
    [("gzip", ".gz"), ("zstd", ".zst"), ("xz", ".xz"), ("bzip2", ".bz2")];

/// Compresses from one stream to another, as a library does, so that no time is carried over.
pub fn compress_stream(program: &str, from: &Path, to: &Path) {
    let (from, to) = (File::open(from).unwrap(), File::create(to).unwrap());
    run(Command::new(program).args(["-1", "-q"]).stdin(from).stdout(to));
}

impl Scheme {
    pub fn random(rng: &mut Rng) -> Self {
        let (program, is_delayed) = (PROGRAMS[rng.usize(..4)].0, rng.bool());
        let kept = Compression { program, is_delayed, keeps_time: true };
        let anew = Compression { program, is_delayed: false, keeps_time: false };
        let (kept, sometimes) = ((rng.u8(..4) > 0).then_some(kept), rng.u8(..4) > 0);
        let logrotate = [
            Naming::Numbered,
            Naming::NumberedBeforeExtension,
            Naming::Dated,
            Naming::DatedBeforeExtension,
        ];
        let base = Self {
            naming: logrotate[rng.usize(..4)],
            copies_and_truncates: false,
            creates: true,
            compression: sometimes.then_some(anew),
            rotations: 0,
        };
        match rng.u8(..9) {
            0..2 => Self { creates: rng.bool(), compression: kept, ..base },
            2..4 => Self { copies_and_truncates: true, compression: kept, ..base },
            4 => {
                let compression = Some(Compression { is_delayed: true, ..anew });
                Self { naming: Naming::Kubelet, compression, ..base }
            }
            // Docker.
            5 => Self { naming: Naming::Numbered, ..base },
            // log4j.
            6 => {
                Self { naming: [Naming::Counted, Naming::DatedAndCounted][rng.usize(..2)], ..base }
            }
            _ => {
                let compression = if rng.bool() { kept } else { base.compression };
                Self { naming: Naming::Daily, creates: false, compression, ..base }
            }
        }
    }

    /// The name that is being written.
    pub fn live(&self) -> String {
        match self.naming {
            Naming::Daily => self.name(self.rotations),
            _ => "app.log".to_owned(),
        }
    }

    /// What the file that was rotated `nth`, from 0, is called now.
    fn name(&self, nth: u32) -> String {
        let (month, day, age) = (1 + nth / 28, 1 + nth % 28, self.rotations - nth);
        match self.naming {
            Naming::Numbered => format!("app.log.{age}"),
            Naming::NumberedBeforeExtension => format!("app.{age}.log"),
            Naming::Dated => format!("app.log-2025{month:02}{day:02}"),
            Naming::DatedBeforeExtension => format!("app-2025{month:02}{day:02}.log"),
            Naming::Kubelet => format!("app.log.2025{month:02}{day:02}-120000"),
            Naming::Counted => format!("app-{}.log", nth + 1),
            Naming::DatedAndCounted => {
                format!("app-2025-01-{:02}-{}.log", 1 + nth / 11, 1 + nth % 11)
            }
            Naming::Daily => format!("app.2025-{month:02}-{day:02}.log"),
        }
    }

    /// Calls `pause` between the steps, where a follower may be looking.
    pub fn rotate(&mut self, rig: &Rig, mut pause: impl FnMut()) {
        let (before, newest) = (*self, self.rotations);
        if self.compression.is_some_and(|how| how.is_delayed) && newest > 0 {
            self.compress(rig, newest - 1, &mut pause);
        }
        self.rotations += 1;
        for nth in (0..newest).filter(|&nth| before.name(nth) != self.name(nth)) {
            for end in [""].into_iter().chain(PROGRAMS.map(|(_, end)| end)) {
                let _ = fs::rename(rig.log(before.name(nth) + end), rig.log(self.name(nth) + end));
            }
        }
        pause();
        if self.copies_and_truncates {
            let mut copy = File::create(rig.log(self.name(newest))).unwrap();
            let bytes = fs::read(rig.log("app.log")).unwrap();
            for half in bytes.chunks(bytes.len() / 2 + 1) {
                pause();
                std::io::Write::write_all(&mut copy, half).unwrap();
            }
            pause();
            rig.truncate("app.log", 0);
        } else if self.naming != Naming::Daily {
            rig.rename("app.log", &self.name(newest));
        }
        pause();
        if self.creates {
            rig.writer(self.live());
        }
        if self.compression.is_some_and(|how| !how.is_delayed) {
            self.compress(rig, newest, &mut pause);
        }
    }

    fn compress(&self, rig: &Rig, nth: u32, pause: &mut impl FnMut()) {
        let Compression { program, keeps_time, .. } = self.compression.unwrap();
        let end = PROGRAMS.iter().find(|(name, _)| *name == program).unwrap().1;
        let (plain, packed) = (rig.log(self.name(nth)), rig.log(self.name(nth) + end));
        if keeps_time {
            run(Command::new(program).args(["-1", "-q", "-k"]).arg(&plain));
        } else if self.naming == Naming::Kubelet {
            let partial = rig.log(self.name(nth) + ".tmp");
            compress_stream(program, &plain, &partial);
            pause();
            fs::rename(partial, packed).unwrap();
        } else {
            compress_stream(program, &plain, &packed);
        }
        pause();
        fs::remove_file(plain).unwrap();
    }
}
