//! Tables and JSON on standard output, and the files that a verb writes.

use anyhow::{Context, Result};
use std::fs::File;
use std::io::Write;
use std::path::Path;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
}

pub fn print(text: impl std::fmt::Display) -> Result<u8> {
    writeln!(std::io::stdout(), "{text}").context("cannot write").map(|()| 0)
}

/// Prints a table. The cells are escaped, since they may quote a guest.
pub fn print_table<const N: usize>(titles: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Result<u8> {
    let rows = rows.map(|row| row.map(|cell| crate::text::escape(&cell)));
    let rows: Vec<_> = [titles.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell}{}", " ".repeat(width + 3 - cell.chars().count())));
        cells.collect::<String>().trim_end().to_string()
    };
    print(rows.iter().map(line).collect::<Vec<_>>().join("\n"))
}

/// Writes a file whole or not at all. A device or a FIFO, such as /dev/stdout, is written in place.
pub fn replace(path: &Path, write: impl FnOnce(&File) -> Result<()>) -> Result<()> {
    if path.starts_with("/dev/fd") || path == "/dev/stdout" || path.metadata().is_ok_and(|it| !it.is_file()) {
        return write(&File::options().append(true).open(path)?);
    }
    let directory = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(".".as_ref());
    // tempfile's own error would name a file that the user never asked for.
    rustix::fs::access(directory, rustix::fs::Access::WRITE_OK)?;
    let new = tempfile::Builder::new().prefix(".cloison-save-").tempfile_in(directory)?;
    write(new.as_file())?;
    new.as_file().sync_all()?;
    Ok(new.persist(path).map(drop).map_err(|failure| failure.error)?)
}
