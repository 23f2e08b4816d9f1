//! Checking the packs that guests add.
//!
//! Git trusts a pack's index. A pack could have other contents under the id of one of the user's objects. Git would
//! then read those, and the next `git gc` would drop the real object.

use super::refs::GitDir;
use anyhow::{Result, ensure};
use gix_pack::{Bundle, cache::lru::MemoryCappedHashmap, index};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const MAX_OBJECT: usize = 4 << 30;
const CACHE_BYTES: usize = 96 << 20;

/// `cloison verify-pack`: fails unless each object that the repository also has elsewhere is what its id says.
pub fn verify(index: PathBuf) -> Result<()> {
    let [packs, objects, common] = [1, 2, 3].map(|up| index.ancestors().nth(up).unwrap_or(&index));
    let hash = GitDir::new(common, common).hash;
    let mut bundle = Bundle::at(&index, hash)?;
    bundle.pack.alloc_limit_bytes = Some(MAX_OBJECT);
    let others = packs.read_dir()?.flatten().map(|entry| entry.path());
    let others = others.filter(|path| *path != index && path.extension().is_some_and(|it| it == "idx"));
    let others: Vec<_> = others.filter_map(|path| index::File::at(path, hash).ok()).collect();
    let is_loose =
        |id: &gix_hash::oid| objects.join(&id.to_string()[..2]).join(&id.to_string()[2..]).exists();

    let mut shared: Vec<_> = (0..bundle.index.num_objects()).collect();
    shared.retain(|at| {
        let id = bundle.index.oid_at_index(*at);
        others.iter().any(|other| other.lookup(id).is_some()) || is_loose(id)
    });
    // Read in pack order, since a delta is near its base.
    shared.sort_by_cached_key(|at| bundle.index.pack_offset_at_index(*at));
    let (mut buffer, mut inflate, mut cache) =
        (Vec::new(), Default::default(), MemoryCappedHashmap::new(CACHE_BYTES));
    for at in shared {
        let id = bundle.index.oid_at_index(at);
        ensure!(
            bundle
                .get_object_by_index(at, &mut buffer, &mut inflate, &mut cache)?
                .0
                .verify_checksum(id)
                .is_ok(),
            "{id} is false"
        );
    }
    Ok(())
}

/// Verifies a pack, and renames its index if that fails. Returns whether it is valid. Another process reads it, since a
/// guest's pack may crash the reader.
pub fn check(index: &Path) -> bool {
    let mut verifier = Command::new("/proc/self/exe");
    let status = verifier.arg("verify-pack").arg(index).stdin(Stdio::null()).stderr(Stdio::null()).status();
    let is_interrupted = |signal| [libc::SIGINT, libc::SIGTERM, libc::SIGHUP].contains(&signal);
    if status.as_ref().is_ok_and(|status| status.success()) {
        return true;
    }
    let aside = index.with_added_extension("unsound");
    match status {
        Ok(status)
            if !status.signal().is_some_and(is_interrupted) && std::fs::rename(index, &aside).is_ok() =>
        {
            log::warn!(
                "a pack from the sandbox is damaged or has false copies of your objects, so it is out of use: {}",
                aside.display()
            )
        }
        _ => log::warn!("cannot check {}, which is from the sandbox: run `git fsck`", index.display()),
    }
    false
}
