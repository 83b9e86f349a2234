//! Running one sync in each of its three ways.

use std::process::Command;

use serde_json::Value;

use crate::scene::{self, PAGEPASS, Scene};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Local,
    Push,
    Pull,
}

pub const WAYS: [Way; 3] = [Way::Local, Way::Push, Way::Pull];
pub const HOST: &str = "127.0.0.1";

pub struct Stage {
    pub scene: Scene,
    pub way: Way,
    binary: String,
}

impl std::ops::Deref for Stage {
    type Target = Scene;

    fn deref(&self) -> &Scene {
        &self.scene
    }
}

impl Stage {
    pub fn new(way: Way) -> Self {
        Self::on(Scene::new(), way)
    }

    /// With the shell `./rsh`, which runs the far end in the same directory.
    pub fn on(scene: Scene, way: Way) -> Self {
        let own = scene.path(".bin");
        let binary = if own.exists() { own.display().to_string() } else { PAGEPASS.into() };
        scene.sh(&format!(
            "cat > rsh <<'END'\n#!/bin/sh\necho $$ > far.pid; shift 2; export SSH_CONNECTION='{HOST} 1 {HOST} 22'\n\
             exec '{binary}' \"$@\"\nEND\nchmod +x rsh"
        ));
        Self { scene, way, binary }
    }

    /// `line` is read as by a shell. `@` stands in front of each source, and `%` of each destination.
    pub fn sync(&self, line: &str) -> Command {
        let word = |word: String| match (word.split_at_checked(1), self.way) {
            (Some(("@", path)), Way::Pull) | (Some(("%", path)), Way::Push) => {
                format!("{HOST}:{path}")
            }
            (Some(("@" | "%", path)), _) => path.to_owned(),
            _ => word,
        };
        let mut command = self.program(&self.binary);
        command
            .args(["sync", "-e", "./rsh"])
            .args(shlex::split(line).unwrap().into_iter().map(word));
        command
    }

    /// A sync that must succeed; returns its totals.
    #[track_caller]
    pub fn totals(&self, line: &str) -> Value {
        scene::totals(&mut self.sync(line))
    }

    /// A sync that must succeed; returns what it lists, sorted and joined by commas.
    #[track_caller]
    pub fn listed(&self, line: &str) -> String {
        sorted(&pagepass_testkit::run(&mut self.sync(line)).stdout).join(", ")
    }

    #[track_caller]
    pub fn ends(&self, line: &str, code: i32, text: &str) {
        scene::fails(&mut self.sync(line), code, text);
    }
}

/// With transfers pointing the same way wherever they go.
pub fn sorted(output: &[u8]) -> Vec<String> {
    let line = |line: &str| line.strip_prefix('<').map_or(line.into(), |rest| format!(">{rest}"));
    let mut lines: Vec<_> = String::from_utf8_lossy(output).lines().map(line).collect();
    lines.sort();
    lines
}

pub fn in_each_way(test: impl Fn(Stage)) {
    for way in WAYS {
        println!("{way:?}");
        test(Stage::new(way));
    }
}
