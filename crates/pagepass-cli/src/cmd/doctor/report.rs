//! The findings, for people and for programs.

use std::fmt::Write;

use serde::Serialize;

use super::cards::Card;
use super::finding::{Finding, Status};
use super::link::{Link, bits};
use super::methods::Choice;
use crate::base::failure::printable;
use crate::base::units::Size;

#[derive(Serialize)]
pub struct Report {
    /// Of these fields.
    pub version: u32,
    pub pagepass: &'static str,
    pub kernel: String,
    pub path: String,
    pub file_system: String,
    pub mechanisms: Vec<Finding>,
    pub cards: Vec<Card>,
    pub commands: Vec<Choice>,
    pub limits: Vec<Finding>,
    pub link: Option<Link>,
}

impl Report {
    pub fn json(&self) -> String {
        serde_json::to_string_pretty(self).expect("it has only strings and numbers") + "\n"
    }

    pub fn text(&self) -> String {
        let mut page = Page::default();
        let Self { pagepass, kernel, path, file_system, .. } = self;
        page.line(format!("pagepass {pagepass} on Linux {kernel}; {path} is on {file_system}"));
        page.section("Mechanisms", &self.mechanisms);
        for card in &self.cards {
            page.section(&format!("Offloads of {}", card.name), &card.offloads);
        }
        page.section("Methods that the commands would take", &[]);
        for Choice { command, case, method, why } in &self.commands {
            page.line(format!("  {command:8} {case:30} {:16} {why}", method.unwrap_or("?")));
        }
        page.section("Limits", &self.limits);
        if let Some(link) = &self.link {
            page.link(link);
        }
        page.section(if page.fixes.is_empty() { "Nothing to fix." } else { FIXES }, &[]);
        for (name, command) in std::mem::take(&mut page.fixes) {
            page.line(format!("  {command}  # {name}"));
        }
        page.text
    }
}

const FIXES: &str = "Commands that would fix the findings. None was run";

#[derive(Default)]
struct Page {
    text: String,
    /// Each with its finding's name.
    fixes: Vec<(String, String)>,
}

impl Page {
    fn line(&mut self, line: String) {
        let _ = writeln!(self.text, "{}", printable(line));
    }

    fn section(&mut self, title: &str, findings: &[Finding]) {
        self.text.push('\n');
        self.line(title.to_owned());
        for Finding { name, status, detail, fix } in findings {
            let mark = match status {
                Status::Ok => "ok",
                Status::Warning => "warning",
                Status::Missing => "no",
                Status::Unknown => "?",
            };
            self.line(format!("  {mark:8} {name:19} {detail}"));
            self.fixes.extend(fix.iter().map(|command| (name.clone(), command.clone())));
        }
    }

    fn link(&mut self, link: &Link) {
        let (speed, rtt) = (bits(link.bytes_per_second as f64), link.rtt_seconds * 1e6);
        let title = format!(
            "A link of {speed} and {} ms has {} in flight, which needs buffers of {}",
            rtt.round() / 1e3,
            Size(link.bytes_in_flight),
            Size(link.buffer_bytes),
        );
        self.section(&title, &link.findings);
        if let Some(streams @ 2..) = link.streams {
            self.line(format!("  With these buffers it takes {streams} streams (copy --jobs)."));
        }
    }
}
