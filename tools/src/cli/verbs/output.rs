//! Tables and JSON on standard output.

use anyhow::{Context, Result};
use std::io::Write;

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
