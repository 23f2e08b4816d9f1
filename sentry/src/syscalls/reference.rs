//! The manual's page of syscalls, made from the table.

use super::table::{Support, TABLE};
use abi::sysno;

/// The text of docs/reference/syscalls.md.
pub fn syscall_reference() -> String {
    let mut calls: Vec<_> = (0..)
        .zip(TABLE)
        .filter_map(|(number, row)| Some((sysno::name(number)?, row.map(|row| row.support))))
        .collect();
    calls.sort_by_key(|(name, _)| *name);
    let (mut full, mut partial, mut refused, mut missing) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (name, support) in calls {
        match support {
            Some(Support::Full) => full.push(format!("`{name}`")),
            Some(Support::Partial(gap)) => partial.push(format!("| `{name}` | {gap} |")),
            Some(Support::Refused(reason)) => refused.push(format!("| `{name}` | {reason} |")),
            None => missing.push(format!("`{name}`")),
        }
    }
    let list = |names: &[String]| names.chunks(6).map(|line| line.join(", ")).collect::<Vec<_>>().join(",\n");
    format!(
        "# Syscalls\n\n\
         This page is made from the Sentry's table by `UPDATE_DOCS=1 cargo test reference`. A missing call or flag\n\
         gives the error of a Linux built without it, and `--debug` logs its first use.\n\n\
         ## In part ({})\n\n| Call | What is missing |\n|---|---|\n{}\n\n\
         ## Always refused ({})\n\n| Call | Why |\n|---|---|\n{}\n\n\
         ## Not implemented: `ENOSYS` ({})\n\n{}\n\n\
         ## In full ({})\n\n{}\n",
        partial.len(),
        partial.join("\n"),
        refused.len(),
        refused.join("\n"),
        missing.len(),
        list(&missing),
        full.len(),
        list(&full),
    )
}

#[test]
fn the_reference_page_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/reference/syscalls.md");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, syscall_reference()).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == syscall_reference(),
        "run `UPDATE_DOCS=1 cargo test reference`"
    );
}
