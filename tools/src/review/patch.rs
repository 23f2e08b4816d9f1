//! Changes in the format of `git diff --binary`.

use super::changes::{Change, Changes};
use super::tree::{Entry, Tree};
use abi::file::FileKind;
use anyhow::{Context, Result, ensure};
use ring::digest::{Context as Digest, SHA1_FOR_LEGACY_USE_ONLY};
use similar::{Algorithm, DiffTag};
use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::time::{Duration, Instant};

const CONTEXT_LINES: usize = 3;
/// After this long, the diff settles for a patch that is not the shortest.
const DIFF_TIMEOUT: Duration = Duration::from_secs(2);
/// The largest file whose contents go in a patch, since both versions are held in memory.
const MAX_SIZE: u64 = 256 << 20;
const BASE_85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

/// One change; or a removal and an addition with the same contents, which is a rename.
pub struct Item<'a> {
    pub change: &'a Change,
    pub renamed_from: Option<&'a Change>,
}

/// An item's text, with the lines that it adds and removes unless it is binary.
pub struct Patch {
    pub text: Vec<u8>,
    pub lines: Option<(usize, usize)>,
    /// The file is too large for `text` to hold its contents.
    pub is_partial: bool,
}

/// As git quotes a path: all but printable ASCII is escaped.
pub fn quote(prefix: &str, path: &[u8]) -> String {
    let spell = |byte: &u8| match byte {
        b'"' | b'\\' => format!("\\{}", *byte as char),
        b' '..=b'~' => (*byte as char).into(),
        _ => format!("\\{byte:03o}"),
    };
    let text: String = path.iter().map(spell).collect();
    if text.len() == path.len() { format!("{prefix}{text}") } else { format!("\"{prefix}{text}\"") }
}

pub fn git_mode(entry: &Entry) -> &'static str {
    match entry.kind() {
        FileKind::Symlink => "120000",
        _ if entry.mode & 0o100 != 0 => "100755",
        _ => "100644",
    }
}

fn blob_id(contents: Option<&[u8]>) -> String {
    let Some(contents) = contents else { return "0".repeat(40) };
    let mut digest = Digest::new(&SHA1_FOR_LEGACY_USE_ONLY);
    digest.update(format!("blob {}\0", contents.len()).as_bytes());
    digest.update(contents);
    digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn write_literal(text: &mut Vec<u8>, contents: &[u8]) -> Result<()> {
    writeln!(text, "literal {}", contents.len())?;
    for line in miniz_oxide::deflate::compress_to_vec_zlib(contents, 6).chunks(52) {
        text.push(BASE_85[9 + line.len()]);
        for group in line.chunks(4) {
            let number = (0..4).fold(0, |number, at| number << 8 | u32::from(*group.get(at).unwrap_or(&0)));
            text.extend((0..5).rev().map(|digit| BASE_85[(number / 85u32.pow(digit) % 85) as usize]));
        }
        text.push(b'\n');
    }
    Ok(writeln!(text)?)
}

/// Ends a file's header so that `git apply` refuses it. Without the index line, git would pass over it in silence.
fn write_without_contents(text: &mut Vec<u8>, [old, new]: &[String; 2]) -> Result<()> {
    Ok(writeln!(text, "index 0000000..0000000\nBinary files {old} and {new} differ")?)
}

/// Returns how many lines are added and removed.
fn write_hunks(text: &mut Vec<u8>, old: &[u8], new: &[u8]) -> Result<(usize, usize)> {
    let [old, new] = [old, new].map(|all| all.split_inclusive(|byte| *byte == b'\n').collect::<Vec<_>>());
    let steps = similar::capture_diff_slices_deadline(
        Algorithm::Myers,
        &old,
        &new,
        Some(Instant::now() + DIFF_TIMEOUT),
    );
    let (mut added, mut removed, mut growth) = (0, 0, 0);
    for hunk in similar::group_diff_ops(steps, CONTEXT_LINES) {
        let start =
            hunk.iter().map(|step| step.old_range()).find(|it| !it.is_empty()).map_or(0, |it| it.start);
        let old_length: usize = hunk.iter().map(|step| step.old_range().len()).sum();
        let new_length: usize = hunk.iter().map(|step| step.new_range().len()).sum();
        let range = |start: usize, length: usize| format!("{},{length}", start + usize::from(length > 0));
        writeln!(
            text,
            "@@ -{} +{} @@",
            range(start, old_length),
            range(start.saturating_add_signed(growth), new_length)
        )?;
        growth += new_length as isize - old_length as isize;
        for step in hunk {
            let (from, to) = (&old[step.old_range()], &new[step.new_range()]);
            let sides = if step.tag() == DiffTag::Equal {
                [(b' ', from), (b' ', &[][..])]
            } else {
                [(b'-', from), (b'+', to)]
            };
            for (sign, line) in sides.iter().flat_map(|(sign, lines)| lines.iter().map(|line| (*sign, line)))
            {
                (added, removed) = (added + usize::from(sign == b'+'), removed + usize::from(sign == b'-'));
                text.push(sign);
                text.extend(*line);
                if !line.ends_with(b"\n") {
                    text.extend(b"\n\\ No newline at end of file\n");
                }
            }
        }
    }
    Ok((added, removed))
}

fn read(tree: &Tree, path: &[u8], entry: Option<&Entry>) -> Result<Option<Vec<u8>>> {
    let Some(entry) = entry else { return Ok(None) };
    let mut contents = Vec::new();
    tree.reader(path, entry)?.take(MAX_SIZE + 1).read_to_end(&mut contents)?;
    ensure!(contents.len() as u64 <= MAX_SIZE, "it is growing");
    Ok(Some(contents))
}

impl Changes {
    pub fn items(&self) -> Result<Vec<Item<'_>>> {
        let mut removed = BTreeMap::<_, Vec<_>>::new();
        for change in self.files.iter().filter(|change| change.new.is_none() && !change.is_conflict) {
            let old = change.old.filter(|old| old.stamp.size > 0);
            old.inspect(|old| removed.entry((old.mode, old.stamp.size)).or_default().push((change, None)));
        }
        let mut items = Vec::new();
        for change in &self.files {
            let mut renamed_from = None;
            if let (None, Some(new), false) = (&change.old, &change.new, change.is_conflict)
                && let Some(candidates) = removed.get_mut(&(new.mode, new.stamp.size))
            {
                for (from, digest) in candidates.iter_mut().filter(|(_, digest)| digest.is_none()) {
                    *digest = Some(self.host.digest(&from.path, new)?);
                }
                let digest = Some(self.layer.digest(&change.path, new)?);
                renamed_from =
                    candidates.iter().position(|it| it.1 == digest).map(|at| candidates.remove(at).0);
            }
            items.push(Item { change, renamed_from });
        }
        let sources: std::collections::BTreeSet<_> =
            items.iter().filter_map(|it| Some(&it.renamed_from?.path)).collect();
        items.retain(|item| !sources.contains(&item.change.path));
        Ok(items)
    }

    pub fn patch(&self, item: &Item) -> Result<Patch> {
        let Change { path, old, new, .. } = item.change;
        let mut patch = Patch { text: Vec::new(), lines: Some((0, 0)), is_partial: false };
        let written = match (item.renamed_from, old, new) {
            (Some(Change { path: from, .. }), ..) => {
                writeln!(
                    patch.text,
                    "diff --git {} {}\nsimilarity index 100%",
                    quote("a/", from),
                    quote("b/", path)
                )?;
                Ok(writeln!(patch.text, "rename from {}\nrename to {}", quote("", from), quote("", path))?)
            }
            (_, Some(old), Some(new)) if old.kind() != new.kind() => self
                .write(&mut patch, path, Some(old), None)
                .and_then(|()| self.write(&mut patch, path, None, Some(new))),
            _ => self.write(&mut patch, path, old.as_ref(), new.as_ref()),
        };
        written.with_context(|| format!("cannot compare {}", quote("", path)))?;
        if item.change.is_conflict {
            // The patch starts from the host's new version, so applying it would undo the host's work.
            let (shown, names) = (std::mem::take(&mut patch.text), [quote("a/", path), quote("b/", path)]);
            writeln!(patch.text, "diff --git {} {}", names[0], names[1])?;
            write_without_contents(&mut patch.text, &names)?;
            writeln!(
                patch.text,
                "# Conflict: this file has changed on the host. From the host's version to the guest's:"
            )?;
            shown
                .split_inclusive(|byte| *byte == b'\n')
                .for_each(|line| patch.text.extend([b"# ", line].concat()));
        }
        Ok(patch)
    }

    fn write(&self, patch: &mut Patch, path: &[u8], old: Option<&Entry>, new: Option<&Entry>) -> Result<()> {
        let (text, names) = (&mut patch.text, [quote("a/", path), quote("b/", path)]);
        let start = text.len();
        writeln!(text, "diff --git {} {}", names[0], names[1])?;
        let (old_mode, new_mode) = (old.map(git_mode), new.map(git_mode));
        match (old_mode, new_mode) {
            (None, Some(mode)) => writeln!(text, "new file mode {mode}")?,
            (Some(mode), None) => writeln!(text, "deleted file mode {mode}")?,
            (Some(old), Some(new)) if old != new => writeln!(text, "old mode {old}\nnew mode {new}")?,
            _ => {}
        }
        if old.iter().chain(&new).any(|entry| entry.stamp.size > MAX_SIZE) {
            (patch.lines, patch.is_partial) = (None, true);
            return write_without_contents(text, &names);
        }
        let (before, after) = (read(&self.host, path, old)?, read(&self.layer, path, new)?);
        if before == after {
            // Git knows no permission but the owner's to execute.
            text.truncate(if old_mode == new_mode { start } else { text.len() });
            return Ok(());
        }
        let mode =
            old_mode.filter(|_| old_mode == new_mode).map(|mode| format!(" {mode}")).unwrap_or_default();
        writeln!(text, "index {}..{}{mode}", blob_id(before.as_deref()), blob_id(after.as_deref()))?;
        let (before, after) = (before.unwrap_or_default(), after.unwrap_or_default());
        if [&before, &after].iter().any(|contents| contents.iter().take(8000).any(|byte| *byte == 0)) {
            patch.lines = None;
            writeln!(text, "GIT binary patch")?;
            return write_literal(text, &after).and_then(|()| write_literal(text, &before));
        }
        if before != after {
            for (sign, name, entry) in [("---", &names[0], old), ("+++", &names[1], new)] {
                let name = entry.map_or("/dev/null", |_| name);
                writeln!(text, "{sign} {name}{}", if name.contains(' ') { "\t" } else { "" })?;
            }
            let (added, removed) = write_hunks(text, &before, &after)?;
            patch.lines = patch.lines.map(|lines| (lines.0 + added, lines.1 + removed));
        }
        Ok(())
    }
}
