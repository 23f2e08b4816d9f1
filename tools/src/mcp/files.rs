//! Reads, writes and lists the sandbox's files, as its user. Every call here blocks.

use super::output::{Output, PAGE, add_note, whole_characters};
use crate::text::escape;
use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_STANDARD};
use client::Files;
use client::protocol::{DirEntry, FileKind};
use rmcp::model::ContentBlock;
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use std::path::Path;

/// In base64 it stays below the 5 MiB that models take.
const MAX_IMAGE_SIZE: u64 = 3 << 20;
const MAX_ENTRIES: usize = 100_000;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadFile {
    /// Absolute, or relative to the directory that commands start in.
    path: String,
    /// How many bytes to skip.
    #[serde(default)]
    offset: u64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WriteFile {
    /// Absolute, or relative to the directory that commands start in.
    path: String,
    content: String,
    /// Add to the end of the file, and keep what it has.
    #[serde(default)]
    append: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListFiles {
    /// A directory. By default it is the one that commands start in.
    path: Option<String>,
}

fn image_type(start: &[u8]) -> Option<&'static str> {
    match start {
        [0x89, b'P', b'N', b'G', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        _ => None,
    }
}

pub fn read(files: Files, ReadFile { path, offset }: ReadFile) -> Result<ContentBlock> {
    // One byte more than is wanted tells whether there is more. The size of a file in /proc does not.
    let read = |size: u64| {
        let mut bytes = Vec::new();
        files.read(&path, offset..offset.saturating_add(size + 1), &mut bytes).map(|_| bytes)
    };
    let bytes = read(PAGE as u64).with_context(|| path.clone())?;
    if let Some(media_type) = image_type(&bytes).filter(|_| offset == 0) {
        let image = read(MAX_IMAGE_SIZE)?;
        anyhow::ensure!(
            image.len() as u64 <= MAX_IMAGE_SIZE,
            "the image is larger than {} MiB",
            MAX_IMAGE_SIZE >> 20
        );
        return Ok(ContentBlock::image(BASE64_STANDARD.encode(image), media_type));
    }
    let page = if bytes.len() > PAGE { whole_characters(&bytes[..PAGE]) } else { &bytes };
    let mut text = String::from_utf8_lossy(page).into_owned();
    if str::from_utf8(page).is_err() {
        add_note(&mut text, "bytes that are not UTF-8 were replaced: run base64 or od to see them");
    }
    if page.len() < bytes.len() {
        let next = offset.saturating_add(page.len() as u64);
        add_note(&mut text, format_args!("the file goes on: call read_file with offset {next}"));
    }
    Ok(ContentBlock::text(text))
}

pub fn write(files: Files, WriteFile { path, content, append }: WriteFile) -> Result<String> {
    // It would make a directory of that name, which is dangerous to remove from a shell.
    anyhow::ensure!(
        !Path::new(&path).starts_with("~"),
        "{path}: ~ is not expanded, so give an absolute path"
    );
    let parents = Path::new(&path).ancestors().skip(1).filter(|parent| !parent.as_os_str().is_empty());
    let is_missing =
        |parent: &&Path| files.stat(*parent).is_err_and(|error| error.errno == Some(libc::ENOENT));
    for parent in Vec::from_iter(parents.take_while(is_missing)).into_iter().rev() {
        match files.mkdir(parent, 0o777) {
            // Another call may have made it.
            Err(error) if error.errno == Some(libc::EEXIST) => {}
            made => made.with_context(|| parent.display().to_string())?,
        }
    }
    let content = content.as_bytes();
    let count = if append { files.append(&path, 0o666, content) } else { files.write(&path, 0o666, content) };
    Ok(format!("wrote {} bytes", count.context(path)?))
}

pub fn list(files: Files, ListFiles { path }: ListFiles) -> Result<Output> {
    let (path, mut output) = (path.unwrap_or(".".into()), Output::default());
    for (index, entry) in files.list(&path).enumerate() {
        if index == MAX_ENTRIES {
            output.push(format!("[only the first {MAX_ENTRIES} entries are listed]\n").as_bytes());
            break;
        }
        let DirEntry { name, info } = entry.with_context(|| path.clone())?;
        let suffix = match info.map(|info| (info.kind, info.size)) {
            Some((FileKind::Directory, _)) => "/".into(),
            Some((FileKind::File, size)) => format!("\t{size} bytes"),
            Some((FileKind::Symlink, _)) => "\tsymbolic link".into(),
            Some(_) => "\tspecial file".into(),
            None => String::new(),
        };
        output.push(format!("{}{suffix}\n", escape(&String::from_utf8_lossy(&name.0))).as_bytes());
    }
    Ok(output)
}
