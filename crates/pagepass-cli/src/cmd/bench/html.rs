//! The results as one HTML file, with plots in SVG and no script.

use std::fmt::Write;

use super::report::{Figures, Job, Report, Row};
use super::table::{LEGEND, cells, grouped};
use crate::base::html::escaped;
use crate::base::units::Size;

/// Of a plot, in its own units.
const WIDTH: f64 = 480.0;
const LABELS: f64 = 160.0;
const VALUES: f64 = 60.0;
const LINE: f64 = 18.0;

pub fn render(report: &Report) -> String {
    let mut page = format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>What zero-copy gains here</title>\n<style>\n{}</style>\n\
         <h1>What zero-copy gains here</h1>\n<p>{}.\n<p>{LEGEND}\n",
        include_str!("page.css"),
        escaped(&report.setting()),
    );
    for (job, rows) in report.jobs() {
        let _ = writeln!(
            page,
            "<h2>{}</h2>\n<p>{}\n<div class=\"plots\">",
            job.title(),
            report.verdict(job)
        );
        page += &plot("Throughput in MiB/s: more is better", rows, |figures| {
            [figures.bytes_per_second / f64::from(1 << 20), 0.0]
        });
        page += &plot("CPU in ms per GiB, system and then user: less is better", rows, |figures| {
            [figures.system_seconds_per_gib * 1e3, figures.user_seconds_per_gib * 1e3]
        });
        if job == Job::Relay {
            page += &plot("p99 of a round trip in µs: less is better", rows, |figures| {
                [figures.p99_seconds.unwrap_or(0.0) * 1e6, 0.0]
            });
        }
        page += "</div>\n";
        page += &table(&cells(report, rows));
    }
    report.gaps().for_each(|gap| _ = writeln!(page, "<p>{gap}"));
    page + "</html>\n"
}

/// A bar for each row that ran, in two parts.
fn plot(caption: &str, rows: &[Row], parts: fn(&Figures) -> [f64; 2]) -> String {
    let bars: Vec<_> =
        rows.iter().filter_map(|row| Some((row, parts(row.figures.as_ref()?)))).collect();
    // A reflink moves nothing, and would flatten every other bar.
    let scaled = bars.iter().filter(|(row, _)| row.method != "reflink");
    let longest =
        scaled.map(|(_, [first, second])| first + second).fold(f64::MIN_POSITIVE, f64::max);
    let length = |value: f64| (value / longest).min(1.0) * (WIDTH - LABELS - VALUES);
    let (mut shapes, mut y) = (String::new(), 0.0);
    for group in bars.chunk_by(|(a, _), (b, _)| a.size == b.size) {
        let _ = write!(shapes, r#"<text y="{}">{}</text>"#, y + LINE / 2.0, Size(group[0].0.size));
        for &(row, [first, second]) in group {
            let class = if row.method == "read-write" { "copying" } else { "kernel" };
            let (middle, end) = (LABELS + length(first), LABELS + length(first + second));
            let (top, centre, height) = (y + 2.0, y + LINE / 2.0, LINE - 4.0);
            let _ = writeln!(
                shapes,
                r#"<text x="{:.0}" y="{centre}" text-anchor="end">{}</text><rect class="{class}" x="{LABELS}" y="{top}" width="{:.1}" height="{height}"/><rect class="{class} user" x="{middle:.1}" y="{top}" width="{:.1}" height="{height}"/><text x="{:.1}" y="{centre}">{}</text>"#,
                LABELS - 6.0,
                row.method,
                middle - LABELS,
                end - middle,
                end + 4.0,
                grouped(first + second),
            );
            y += LINE;
        }
        y += LINE / 2.0;
    }
    format!(
        "<figure><figcaption>{caption}</figcaption>\n\
         <svg viewBox=\"0 0 {WIDTH} {y}\" role=\"img\" aria-label=\"{caption}\">\n{shapes}</svg></figure>\n"
    )
}

fn table(cells: &[Vec<String>]) -> String {
    let mut table = String::from("<div class=\"table\"><table>\n");
    for (index, row) in cells.iter().enumerate() {
        let (tag, span) = (if index == 0 { "th" } else { "td" }, cells[0].len() + 1 - row.len());
        table += "<tr>";
        for (column, cell) in row.iter().enumerate() {
            let _ = match span > 1 && column + 1 == row.len() {
                true => write!(table, "<{tag} colspan=\"{span}\">{}", escaped(cell)),
                false => write!(table, "<{tag}>{}", escaped(cell)),
            };
        }
        table += "\n";
    }
    table + "</table></div>\n"
}
