//! Completions and man pages, made from the same definitions as `--help`.

use std::io;
use std::path::Path;

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use crate::base::failure::{Failure, print};
use crate::cli::Cli;

pub fn completions(shell: Shell) -> Result<(), Failure> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "pagepass", &mut script);
    print(script)
}

pub fn man_pages(directory: &Path) -> Result<(), Failure> {
    let mut top = Cli::command().disable_help_subcommand(true);
    top.build();
    let write = |command: &Command| {
        let page =
            Man::new(command.clone()).source(concat!("pagepass ", env!("CARGO_PKG_VERSION")));
        std::fs::write(directory.join(page.get_filename()), render(command, &page)?)
    };
    std::fs::create_dir_all(directory)
        .and_then(|()| [&top].into_iter().chain(top.get_subcommands()).try_for_each(write))
        .map_err(|error| Failure::cannot(format_args!("write to {}", directory.display()), error))
}

fn render(command: &Command, page: &Man) -> io::Result<Vec<u8>> {
    let mut out = Vec::new();
    page.render_title(&mut out)?;
    page.render_name_section(&mut out)?;
    page.render_synopsis_section(&mut out)?;
    page.render_description_section(&mut out)?;
    page.render_options_section(&mut out)?;
    if command.has_subcommands() {
        page.render_subcommands_section(&mut out)?;
    }
    // Left to the library, the examples would be filled into one paragraph.
    let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let (examples, notes) = help.split_once("\n\n").unwrap_or((&help, ""));
    let mut roff = Roff::new();
    roff.control("SH", ["EXAMPLES"]).control("nf", []);
    examples.lines().skip(1).for_each(|line| _ = roff.text([roman(line.trim_start())]));
    roff.control("fi", []).control("PP", []).text([roman(notes)]);
    roff.control("SH", ["SEE ALSO"])
        .text([roman("The manual, in /usr/share/doc/pagepass or the source's docs folder.")]);
    roff.to_writer(&mut out)?;
    Ok(out)
}
