//! `cloison features`

use anyhow::Result;

pub fn run() -> Result<u8> {
    super::output::print(format_args!("{:#}", crate::oci::features()))
}
