//! The results as a table.

use super::report::{Job, Report, Row};
use crate::base::failure::printable;
use crate::base::units::Size;

pub const LEGEND: &str = "The costs are per GiB, of the thread that moves the bytes. Speed and CPU are gains over read-write: more is better. Every byte was checked.";

/// A job's cells, from the headings down. A method that could not run has its reason as the third
/// and last. A column with no figure in it is left out.
pub fn cells(report: &Report, rows: &[Row]) -> Vec<Vec<String>> {
    let headings = [
        "Size",
        "Method",
        "MiB/s",
        "User ms",
        "System ms",
        "Syscalls",
        "Switches",
        "Cache misses",
        "p99 µs",
        "Speed",
        "CPU",
    ];
    let mut table = vec![Vec::from(headings.map(|heading| Some(heading.to_owned())))];
    for row in rows {
        let mut cells = vec![Some(Size(row.size).to_string()), Some(row.method.to_owned())];
        match &row.figures {
            None => cells.push(row.unsupported.clone()),
            Some(figures) => {
                let numbers = [
                    Some(figures.bytes_per_second / f64::from(1 << 20)),
                    Some(figures.user_seconds_per_gib * 1e3),
                    Some(figures.system_seconds_per_gib * 1e3),
                    figures.syscalls_per_gib,
                    Some(figures.context_switches_per_gib),
                    figures.cache_misses_per_gib,
                    figures.p99_seconds.map(|seconds| seconds * 1e6),
                ];
                cells.extend(numbers.map(|number| number.map(grouped)));
                let gain = report.gain(row);
                let gains = [gain.map(|gain| gain.speed), gain.map(|gain| gain.cpu)];
                cells.extend(
                    gains.map(|gain| gain.filter(|g| g.is_finite()).map(|g| format!("{g:.2}x"))),
                );
            }
        }
        table.push(cells);
    }
    let is_used =
        |&column: &usize| table[1..].iter().any(|row| row.get(column).is_some_and(Option::is_some));
    let columns: Vec<_> = (0..headings.len()).filter(is_used).collect();
    let pick = |row: &Vec<Option<String>>| {
        columns
            .iter()
            .filter_map(|&column| Some(row.get(column)?.clone().unwrap_or_default()))
            .collect()
    };
    table.iter().map(pick).collect()
}

/// Rounded, as `12,345`.
pub fn grouped(number: f64) -> String {
    indicatif::HumanCount(number.round() as u64).to_string()
}

pub fn render(report: &Report) -> String {
    let mut lines = vec![printable(report.setting())];
    for (job, rows) in report.jobs() {
        lines.extend([String::new(), Job::title(job).to_owned()]);
        let table = cells(report, rows);
        let width = |column: usize| {
            let full = table.iter().filter(|row| column < 2 || row.len() == table[0].len());
            full.map(|row| row[column].chars().count()).max().unwrap_or(0)
        };
        lines.extend(table.iter().map(|row| {
            let cells = row.iter().enumerate().map(|(column, cell)| match column {
                1 => format!("  {cell:0$}", width(column)),
                _ => format!("  {cell:>0$}", width(column)),
            });
            cells.collect()
        }));
        lines.extend([report.winner(rows), report.verdict(job)].map(|text| format!("  {text}")));
    }
    lines.push(String::new());
    lines.extend(LEGEND.split_inclusive(". ").map(|sentence| sentence.trim_end().to_owned()));
    lines.extend(report.gaps().map(str::to_owned));
    lines.join("\n") + "\n"
}
