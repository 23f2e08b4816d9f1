//! Dropping from a layer what is no longer a change, so that the host's file shows again and guests see its later edits.

use super::Review;
use super::tree::{Tree, significant_mode, split};
use abi::file::FileKind;
use anyhow::Result;
use gofer::layer::{ORIGINALS, Record, name_of_original};
use rustix::fs::AtFlags;
use std::io::{self, Write};

/// Whether the layer's entry for a path, or its removal, no longer differs from the host.
fn is_redundant(host: &Tree, layer: &Tree, path: &[u8], Record { base, .. }: &Record) -> io::Result<bool> {
    let now = host.entry(path)?;
    let Some(own) = layer.entry(path)? else { return Ok(now.is_none() || base.is_none()) };
    if !own.is_file() {
        return Ok(false);
    }
    if let Some(base) = base
        && own.stamp.modified == base.stamp.modified
        // Another name may be a change, which must stay a link to this one.
        && own.links == 1
        && layer.matches_base(path, &own, base)?
        && layer.xattrs(path, &own)? == base.xattrs
    {
        return Ok(true);
    }
    let Some(now) = now.filter(|now| !base.as_ref().is_some_and(|base| now.is_untouched_since(base))) else {
        return Ok(false);
    };
    Ok((significant_mode(now.mode), now.stamp.size) == (significant_mode(own.mode), own.stamp.size)
        && host.digest(path, &now)? == layer.digest(path, &own)?)
}

impl Review {
    /// Drops those of the journal's paths, and of the paths just `applied`, that are no longer changes. The lock must
    /// be held.
    pub(super) fn prune_unchanged<'a>(&self, applied: impl Iterator<Item = &'a [u8]>) -> Result<()> {
        let (host, layer) = (Tree::open(self.workspace())?, Tree::open(&self.upper())?);
        let (mut journal, mut records) = (self.prepare_to_append()?, self.records()?.0);
        let mut append = |path: &[u8], record: Record| {
            let mut frame = Vec::new();
            record.encode(path, &mut frame)?;
            anyhow::Ok(journal.write_all(&frame)?)
        };
        for path in applied {
            records.entry(path.into()).or_default();
            if let Some(now) = host.entry(path)?.filter(|it| it.kind() == FileKind::Directory)
                && let Some(own) = layer.entry(path)?.filter(|it| it.kind() == FileKind::Directory)
            {
                // The directory may hold other changes, so it stays, with the host's present state as its new base.
                let base =
                    gofer::layer::Base { mode: own.mode, xattrs: layer.xattrs(path, &own)?, ..now.as_base() };
                append(path, Record { base: Some(base), is_removed: false })?;
            }
        }
        // What cannot be read or removed stays, and is still no change.
        for (path, record) in
            records.iter().filter(|(path, it)| is_redundant(&host, &layer, path, it).unwrap_or(false))
        {
            if record.is_removed {
                append(path, Record { is_removed: false, ..record.clone() })?;
            }
            let (above, name) = split(path);
            let removed =
                layer.directory(above).and_then(|above| rustix::fs::unlinkat(above, name, AtFlags::empty()));
            // The original of a removed file is kept, since the guest may have packed that ref.
            if removed.is_ok() {
                let _ = std::fs::remove_file(self.layer().join(ORIGINALS).join(name_of_original(path)));
            }
            if removed.is_ok() || layer.entry(path).is_ok_and(|entry| entry.is_none()) {
                append(path, Record::default())?;
            }
        }
        Ok(())
    }
}
