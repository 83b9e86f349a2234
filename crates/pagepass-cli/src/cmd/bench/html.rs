//! The results as one HTML file, with bars and no script.

use std::fmt::Write;

use super::report::{Job, Report, Row};
use super::table::{LEGEND, cells, grouped};
use crate::base::html::escaped;
use crate::base::units::Size;

pub fn render(report: &Report) -> String {
    let mut page = format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>What zero-copy gains here</title>\n<style>\n{}</style>\n\
         <h1>What zero-copy gains here</h1>\n<p>{}.\n\
         <p>A longer bar is always better. Grey is read-write, which copies every byte.\n",
        include_str!("page.css"),
        escaped(&report.setting()),
    );
    for (job, rows) in report.jobs() {
        let (title, winner, verdict) = (job.title(), report.winner(rows), report.verdict(job));
        let _ = writeln!(
            page,
            "<h2>{title}</h2>\n<p class=\"winner\">{winner}\n<p>{verdict}\n<div class=\"plots\">"
        );
        page += &plot("MiB per CPU second", rows, grouped, |row| {
            Some(1024.0 / row.figures.as_ref()?.cpu_seconds_per_gib())
        });
        page += &plot("MiB per second", rows, grouped, |row| {
            Some(row.figures.as_ref()?.bytes_per_second / f64::from(1 << 20))
        });
        if job == Job::Relay {
            let p99 = |row: &Row| row.figures.as_ref()?.p99_seconds;
            let caption = "Speed of the slowest 1% of round trips, against read-write";
            page += &plot(
                caption,
                rows,
                |gain| format!("{gain:.2}x"),
                |row| Some(p99(rows.iter().find(|base| base.size == row.size)?)? / p99(row)?),
            );
        }
        let table = table(&cells(report, rows));
        let _ = writeln!(
            page,
            "</div>\n<details><summary>All figures</summary>\n<p>{LEGEND}\n{table}</details>"
        );
    }
    report.gaps().for_each(|gap| _ = writeln!(page, "<p>{gap}"));
    page + "</html>\n"
}

/// A bar for each row that has a `value`, of which more is better.
fn plot(
    caption: &str,
    rows: &[Row],
    shown: fn(f64) -> String,
    value: impl Fn(&Row) -> Option<f64>,
) -> String {
    let bars: Vec<_> = rows
        .iter()
        .filter_map(|row| Some((row, value(row).filter(|it| it.is_finite())?)))
        .collect();
    // A reflink moves nothing, and would flatten every other bar.
    let scaled = bars.iter().filter(|(row, _)| row.method != "reflink");
    let longest = scaled.map(|(_, value)| *value).fold(f64::MIN_POSITIVE, f64::max);
    let mut figure = format!("<figure><figcaption>{caption}</figcaption>\n");
    for group in bars.chunk_by(|(a, _), (b, _)| a.size == b.size) {
        let _ = writeln!(figure, "<h3>{}</h3>", Size(group[0].0.size));
        for &(row, value) in group {
            let class = if row.method == "read-write" { "copying" } else { "kernel" };
            let (method, percent) = (row.method, (value / longest).min(1.0) * 100.0);
            let _ = writeln!(
                figure,
                r#"<span>{method}</span><div class="{class}" style="width: {percent:.1}%"></div><data value="{value}">{}</data>"#,
                shown(value),
            );
        }
    }
    figure + "</figure>\n"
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
