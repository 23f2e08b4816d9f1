//! Has the linker put the functions of startup.txt side by side.
//!
//! The host maps the neighbours of each page of code that is touched. Scattered, these functions would have every
//! sandbox map most of the binary. `benches/startup.py` makes the list, and a name that is out of date does no harm.

use std::collections::BTreeSet;
use std::env::var;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=tools/startup.txt");
    // mold and gold refuse `INSERT`.
    let has_other_linker =
        var("RUSTC_LINKER").is_ok() || var("CARGO_ENCODED_RUSTFLAGS")?.contains("-fuse-ld");
    if var("PROFILE")? != "release" || has_other_linker {
        return Ok(());
    }
    let names = std::fs::read_to_string("tools/startup.txt")?;
    // The very functions come first. Their hashes change with the compiler, so all others of the same names follow.
    let without_hashes = names.lines().filter_map(|name| Some(&name[..name.rfind("17h")? + 3]));
    let sections: String = (names.lines().chain(BTreeSet::from_iter(without_hashes)))
        .map(|it| format!("*(.text.{it}* .text.unlikely.{it}*)\n"))
        .collect();
    let script = format!("{}/startup.ld", var("OUT_DIR")?);
    let text =
        format!("SECTIONS {{ .text.startup : {{\n{sections}*crt*.o(.text*)\n}} }} INSERT AFTER .text;\n");
    std::fs::write(&script, text)?;
    println!("cargo::rustc-link-arg-bins=-T{script}");
    Ok(())
}
