//! `cloison diff`, `cloison apply` and `cloison discard`

use crate::policy::patterns::SharedPaths;
use crate::policy::values::{Glob, Name, goes_up};
use crate::review::changes::{Change, Changes};
use crate::review::flags::{Flag, Flagger};
use crate::review::git::Import;
use crate::review::patch::{Item, quote};
use crate::review::tree::significant_mode;
use crate::review::{Review, bypass_own_modes, finish_removal};
use crate::text::{escape_json, is_unprintable};
use abi::file::FileKind;
use anyhow::{Context, Result, ensure};
use serde_json::json;
use std::io::{BufWriter, ErrorKind, IsTerminal, Write};
use std::path::{Component, Path, PathBuf};

const JSON_VERSION: u32 = 1;

#[derive(clap::Args)]
pub struct DiffArguments {
    /// The name that `cloison do --review` was given
    name: Name,
    /// Print a line for each file, and no patch
    #[arg(long)]
    stat: bool,
    /// Print the same as JSON
    #[arg(long, conflicts_with = "stat")]
    json: bool,
    /// Flag changes outside these patterns [default: the run's --scope]
    #[arg(long, value_name = "GLOB")]
    scope: Vec<Glob>,
    /// The caller knows that the sandbox runs, so do not wait for it to end
    #[arg(long, hide = true)]
    running: bool,
}

impl DiffArguments {
    pub fn patch_of(name: &str) -> Result<Self> {
        Ok(Self {
            name: name.parse().map_err(anyhow::Error::msg)?,
            stat: false,
            json: false,
            scope: Vec::new(),
            running: false,
        })
    }
}

#[derive(clap::Args)]
pub struct ApplyArguments {
    name: Name,
    /// Only these files and directories, named from the workspace's root. The rest stays in the review
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
}

#[derive(clap::Args)]
pub struct DiscardArguments {
    name: Name,
}

/// Escapes what a terminal would obey.
fn readable(text: &[u8]) -> String {
    let mut shown = String::new();
    for chunk in text.utf8_chunks() {
        for it in chunk.valid().chars() {
            if is_unprintable(it) && !matches!(it, '\n' | '\t') {
                shown.extend(it.escape_default())
            } else {
                shown.push(it)
            }
        }
        shown.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    shown
}

fn status(item: &Item) -> &'static str {
    match item.change {
        _ if item.renamed_from.is_some() => "renamed",
        Change { old: None, .. } => "added",
        Change { new: None, .. } => "deleted",
        _ => "modified",
    }
}

fn warn_of_left_out(changes: &Changes) {
    for path in &changes.left_out {
        log::warn!("{} is left out: a review holds no FIFO or socket", quote("", path));
    }
}

pub fn diff(arguments: DiffArguments) -> Result<u8> {
    bypass_own_modes();
    let review = Review::open(&arguments.name)?;
    if !arguments.running && review.lock().is_err() {
        log::warn!("the review {} is in use, so `apply` may write more than this shows", review.name);
    }
    drop(review);
    match write_diff(arguments, std::io::stdout().lock(), std::io::stdout().is_terminal()) {
        Err(error)
            if error.downcast_ref().is_some_and(|it: &std::io::Error| it.kind() == ErrorKind::BrokenPipe) =>
        {
            Ok(0)
        }
        outcome => outcome.and(Ok(0)),
    }
}

pub fn write_diff(
    DiffArguments { name, stat, json, scope, .. }: DiffArguments,
    output: impl Write,
    is_terminal: bool,
) -> Result<()> {
    let mut review = Review::open(&name)?;
    if !scope.is_empty() {
        SharedPaths::of_workspace(review.workspace()).check("scope", &scope)?;
        review.description.scope = scope.into_iter().map(|glob| glob.text).collect();
    }
    let (changes, flagger) = (review.changes()?, Flagger::new(&review)?);
    let mut output = BufWriter::new(output);
    let (mut records, mut warnings, mut totals) = (Vec::new(), Vec::new(), (0, 0));
    let items = changes.items()?;
    let refs = review.imports()?.iter().map(Import::report).collect::<Result<Vec<_>>>()?;
    let refs: Vec<_> = refs.into_iter().flatten().collect();
    for line in refs.iter().filter(|_| !json).flat_map(|change| change.lines()) {
        // `git apply` passes over what comes before the first file.
        writeln!(output, "{}{line}", if stat { "" } else { "# " })?;
    }
    let text = |path: &[u8]| String::from_utf8(path.into()).unwrap_or_else(|_| quote("", path));
    for item in &items {
        let (change, patch) = (item.change, changes.patch(item)?);
        let mut flags: Vec<_> =
            item.renamed_from.iter().chain([&change]).flat_map(|it| flagger.flags(it)).collect();
        // A patch shows no permission but the owner's to execute.
        let modes = change.old.zip(change.new).filter(|(old, new)| old.kind() == new.kind());
        let is_open_to_all =
            change.new.is_some_and(|new| new.kind() == FileKind::Regular && new.mode & 0o2 != 0);
        if modes.map_or(is_open_to_all, |(old, new)| (significant_mode(old.mode) ^ new.mode) & 0o666 != 0) {
            flags.push(Flag { name: "permissions", words: "who may read or write it changes" });
        }
        flags.extend(patch.is_partial.then_some(Flag { name: "large", words: "too large for the patch" }));
        flags.sort_by_key(|flag| flag.name);
        flags.dedup_by_key(|flag| flag.name);
        let (path, words) =
            (quote("", &change.path), flags.iter().map(|it| it.words).collect::<Vec<_>>().join("; "));
        totals = patch.lines.map_or(totals, |(added, removed)| (totals.0 + added, totals.1 + removed));
        if json {
            let mode = |mode: Option<u32>| mode.map(|mode| format!("{:o}", significant_mode(mode)));
            records.push(json!({
                "path": text(&change.path),
                "status": status(item),
                "from": item.renamed_from.map(|from| text(&from.path)),
                "old_mode": mode(item.renamed_from.unwrap_or(change).old.map(|it| it.mode)),
                "new_mode": mode(change.new.map(|it| it.mode)),
                "added": patch.lines.map(|lines| lines.0),
                "removed": patch.lines.map(|lines| lines.1),
                "flags": flags.iter().map(|flag| flag.name).collect::<Vec<_>>(),
            }));
        } else if stat {
            let from = item.renamed_from.map(|from| quote("", &from.path) + " => ").unwrap_or_default();
            let size = patch.lines.map_or("binary".into(), |(added, removed)| format!("+{added} -{removed}"));
            let note = if flags.is_empty() { String::new() } else { format!("  [{words}]") };
            writeln!(output, "{:8} {from}{path} | {size}{note}", status(item))?;
        } else {
            output.write_all(&if is_terminal { readable(&patch.text).into_bytes() } else { patch.text })?;
            warnings.extend((!flags.is_empty()).then(|| format!("look at {path}: {words}")));
        }
    }
    let mut others = Vec::new();
    for other in changes.non_patch_changes()? {
        let path = if other.path.is_empty() { b"." } else { other.path };
        let shown = quote("", path) + if other.is_directory { "/" } else { "" };
        match other.words {
            _ if json => others
                .push(json!({"path": text(path), "directory": other.is_directory, "change": other.name})),
            Some(words) if stat => writeln!(output, "{:8} {shown} | {words}", "other")?,
            words => warnings.extend(words.map(|words| format!("the patch does not show {shown}: {words}"))),
        }
    }
    if json {
        let workspace = review.workspace().to_string_lossy();
        let all = json!({"version": JSON_VERSION, "name": review.name, "workspace": workspace, "changes": records, "other_changes": others, "refs": refs});
        writeln!(output, "{}", escape_json(&format!("{all:#}")))?;
    } else if stat {
        let files = if items.len() == 1 { "file" } else { "files" };
        writeln!(output, "{} {files} changed, +{} -{}", items.len(), totals.0, totals.1)?;
    }
    output.flush()?;
    warnings.iter().for_each(|warning| log::warn!("{warning}"));
    warn_of_left_out(&changes);
    Ok(())
}

fn within(workspace: &Path, path: &Path) -> Result<Vec<u8>> {
    let rest = if path.is_absolute() { path.strip_prefix(workspace).ok() } else { Some(path) };
    let rest = rest
        .filter(|rest| !goes_up(rest))
        .with_context(|| format!("{} is not in the workspace", path.display()))?;
    Ok(crate::plan::path_bytes(
        rest.components().filter(|part| *part != Component::CurDir).collect::<PathBuf>(),
    ))
}

pub fn apply(ApplyArguments { name, paths }: ApplyArguments) -> Result<u8> {
    crate::review::apply::start_access_server()?;
    bypass_own_modes();
    if finish_removal(&name)? {
        return Ok(0);
    }
    let review = Review::open(&name)?;
    review.lock()?;
    let paths = paths.iter().map(|path| within(review.workspace(), path)).collect::<Result<Vec<_>>>()?;
    let chosen_changes = || {
        let (mut changes, files) = (review.changes()?, paths.iter().filter(|path| *path != b".git"));
        (!paths.is_empty()).then(|| changes.narrow(&files.cloned().collect::<Vec<_>>())).transpose()?;
        anyhow::Ok(changes)
    };
    let (mut changes, mut imports) = (chosen_changes()?, review.imports()?);
    let count_pending = |imports: &[Import]| imports.iter().map(Import::count_pending).sum::<usize>();
    let news = count_pending(&imports);
    imports.iter_mut().filter(|_| !paths.is_empty()).for_each(|import| import.narrow(&paths));
    let leaves_pending = count_pending(&imports) < news;
    let conflicts: Vec<_> = changes.files.iter().filter(|change| change.is_conflict).collect();
    for conflict in &conflicts {
        log::warn!("{} has changed on the host meanwhile", quote("", &conflict.path));
    }
    if !conflicts.is_empty() {
        log::warn!("nothing was applied; to take the other changes, name their paths");
        return Ok(1);
    }
    // A stash may hold what the files are about to lose.
    let has_removals = imports.iter().any(|import| import.removed_repositories().next().is_some());
    if imports.iter().try_fold(false, |has, import| anyhow::Ok(import.set_aside_replaced()? || has))? {
        imports = review.imports()?;
        imports.iter_mut().filter(|_| !paths.is_empty()).for_each(|import| import.narrow(&paths));
    }
    imports.iter().try_for_each(Import::apply)?;
    if has_removals {
        // Their directories can go now.
        changes = chosen_changes()?;
        ensure!(!changes.files.iter().any(|change| change.is_conflict), "the workspace has just changed");
    }
    review.apply(&changes)?;
    if leaves_pending {
        log::warn!(
            "commits, branches or stashes stay in the review: `cloison apply {} .git` takes them",
            review.name
        );
    }
    if paths.is_empty() {
        ensure!(
            review.changes()?.is_empty(),
            "the workspace changed while it was written, so the review is kept"
        );
        warn_of_left_out(&changes);
        review.remove(true)?;
    } else {
        review.forget(&changes)?;
    }
    Ok(0)
}

pub fn discard(DiscardArguments { name }: DiscardArguments) -> Result<u8> {
    bypass_own_modes();
    let review = Review::open_unmigrated(&name)?;
    review.lock()?;
    review.remove(false).and(Ok(0))
}
