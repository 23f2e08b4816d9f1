//! The limits on an image. docs/reference/image-store.md lists them.

use anyhow::{Context, Result};

/// A manifest, an index of manifests, or a configuration.
pub const JSON_SIZE: u64 = 4 << 20;
/// Indexes of manifests, one inside another.
pub const INDEX_DEPTH: usize = 4;
pub const LAYERS: usize = 256;

/// A layer's blob, holes included, or an archive.
pub const LAYER_SIZE: u64 = 256 << 30;
/// All of a tar that is not the contents of files.
pub const HEADERS_SIZE: u64 = 4 << 30;
/// One PAX header, GNU long name or sparse map.
pub const EXTENSION_SIZE: u64 = 1 << 20;
/// The entries of a layer, and the files of all of an image's layers.
pub const FILES: usize = 2_000_000;
/// The members of an archive of images.
pub const MEMBERS: usize = 20_000;

/// `PATH_MAX`, `NAME_MAX` and `MAXSYMLINKS`.
pub const PATH: usize = 4095;
pub const NAME: usize = 255;
pub const SYMLINKS: usize = 40;
/// Directories, one inside another.
pub const DEPTH: u16 = 2048;
/// The names that are looked up to merge an image's layers.
pub const LOOKUPS: u64 = 100_000_000;
/// The names and values of one file's extended attributes.
pub const XATTRS_SIZE: usize = 64 << 10;
/// The names, link targets and extended attributes of all of an image's layers.
pub const METADATA_SIZE: u64 = 512 << 20;

/// A zstd frame may ask for a window of 128 MiB, which is also the most that `zstd -d` grants.
pub const ZSTD_WINDOW_BITS: u32 = 27;
/// A compressed stream may grow to this many times its size. The layers of one import share `expansion` more.
pub const RATIO: u64 = 100;
pub const EXPANSION_VARIABLE: &str = "CLOISON_MAX_EXPANSION_MIB";
/// The address space of a jailed process.
pub const MEMORY: u64 = 4 << 30;

pub fn expansion() -> Result<u64> {
    let Some(text) = std::env::var_os(EXPANSION_VARIABLE) else { return Ok(2 << 30) };
    let mebibytes = text.to_str().and_then(|text| text.parse::<u32>().ok());
    Ok(u64::from(mebibytes.with_context(|| format!("{EXPANSION_VARIABLE} must be a number"))?) << 20)
}
