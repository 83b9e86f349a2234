//! Prometheus's text format, version 0.0.4.

use std::fmt::{Display, Write};

/// The answer to one scrape. Name a family, then give all of its samples.
#[derive(Default)]
pub struct Page {
    pub(super) text: String,
    family: &'static str,
}

impl Page {
    /// Starts a family that only rises. Its name ends in `_total`, and gets `pagepass_` in front.
    pub fn counter(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.family(name, "counter", help)
    }

    /// Starts a family that rises and falls. Its name gets `pagepass_` in front.
    pub fn gauge(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.family(name, "gauge", help)
    }

    /// Adds a sample to the current family. Label values may hold any text.
    pub fn sample(&mut self, labels: &[(&str, &str)], value: impl Display) -> &mut Self {
        self.series("", labels, value)
    }

    pub(super) fn series(
        &mut self,
        suffix: &str,
        labels: &[(&str, &str)],
        value: impl Display,
    ) -> &mut Self {
        let _ = write!(self.text, "pagepass_{}{suffix}", self.family);
        for (index, (name, text)) in labels.iter().enumerate() {
            let text = text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
            let _ = write!(self.text, "{}{name}=\"{text}\"", if index == 0 { '{' } else { ',' });
        }
        let _ = writeln!(self.text, "{} {value}", if labels.is_empty() { "" } else { "}" });
        self
    }

    pub(super) fn family(&mut self, name: &'static str, kind: &str, help: &str) -> &mut Self {
        let _ = writeln!(self.text, "# HELP pagepass_{name} {help}\n# TYPE pagepass_{name} {kind}");
        self.family = name;
        self
    }
}
