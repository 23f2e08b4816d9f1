//! The arguments of `COPY` and `ADD`.

use super::scope::{Scope, checked_user};
use super::step::{Copy, Origin, Source};
use crate::build::dockerfile::Instruction;
use crate::build::ignore::Ignored;
use crate::build::pattern::{Pattern, absolute, has_wildcard};
use crate::image::Digest;
use anyhow::{Context, Result, bail, ensure};
use client::protocol::ModeChange;

pub fn boolean(name: &str, value: &str) -> Result<bool> {
    value.to_ascii_lowercase().parse().ok().with_context(|| format!("{name} must be true or false"))
}

/// As the owner of new files, a number alone stands for the group too.
pub fn owner(user: String) -> String {
    if user.parse::<u32>().is_ok() { format!("{user}:{user}") } else { user }
}

/// A mode as chmod(1) takes it, in octal or as clauses such as `u+x,go=rX`.
fn modes(text: &str) -> Option<Vec<ModeChange>> {
    if let Ok(set) = u32::from_str_radix(text, 8) {
        return (set <= 0o7777).then(|| vec![ModeChange { clear: 0o7777, set, set_if_executable: 0 }]);
    }
    let clause = |clause: &str| {
        let (who, rest) = clause.split_at(clause.find(['+', '-', '='])?);
        let bits = |letters: &str, table: &[(char, u32)]| {
            letters.chars().try_fold(0, |bits, letter| Some(bits | table.iter().find(|it| it.0 == letter)?.1))
        };
        let who = bits(
            if who.is_empty() { "a" } else { who },
            &[('u', 0o4700), ('g', 0o2070), ('o', 0o1007), ('a', 0o7777)],
        )?;
        let set = who
            & bits(
                &rest[1..],
                &[('r', 0o444), ('w', 0o222), ('x', 0o111), ('X', 0), ('s', 0o6000), ('t', 0o1000)],
            )?;
        let set_if_executable = if rest.contains('X') { who & 0o111 } else { 0 };
        Some(match &rest[..1] {
            "+" => ModeChange { clear: 0, set, set_if_executable },
            "=" => ModeChange { clear: who, set, set_if_executable },
            _ => ModeChange { clear: set | set_if_executable, ..ModeChange::default() },
        })
    };
    text.split(',').map(clause).collect()
}

fn source(scope: &Scope, instruction: &Instruction, word: &str, keeps_parents: bool) -> Result<Source> {
    let (text, is_add) = (scope.expand(instruction, word)?, instruction.keyword == "ADD");
    let unpacks = instruction.flag("unpack").map(|value| boolean("--unpack", value)).transpose()?;
    let is_url = text.starts_with("http://") || text.starts_with("https://");
    let is_git = ["git@", "git://", "ssh://"].iter().any(|start| text.starts_with(start))
        || is_url && text.split(['#', '?']).next().is_some_and(|url| url.ends_with(".git"));
    ensure!(!is_add || !is_git, "ADD of a git repository is not supported: use RUN git clone");
    let checksum = scope.flag(instruction, "checksum")?;
    if is_url {
        ensure!(is_add, "COPY cannot take a URL: use ADD");
        checksum.clone().map(Digest::try_from).transpose().context("--checksum")?;
        return Ok(Source::Url { url: text, checksum, unpacks: unpacks.unwrap_or(false) });
    }
    ensure!(checksum.is_none(), "--checksum is only for a URL");
    ensure!(!text.is_empty(), "{word} is empty");
    if has_wildcard(&text) {
        Pattern::of_path(&text)?;
    }
    let (pattern, below) = if keeps_parents {
        let (directory, below) = text.split_once("/./").unwrap_or(("", &text));
        (directory.into(), Some(absolute("/", below)[1..].into()))
    } else {
        (text, None)
    };
    Ok(Source::Path { pattern, below, unpacks: unpacks.unwrap_or(is_add) })
}

pub fn plan(scope: &Scope, instruction: &Instruction, origin: Origin) -> Result<Copy> {
    let mut arguments = instruction.arguments.clone();
    let mut texts = Vec::new();
    for document in &instruction.here_documents {
        arguments = arguments.replacen(&document.marker, "", 1);
        let contents = if document.expands {
            scope.expand_here_document(&document.contents())?
        } else {
            document.contents()
        };
        ensure!(!document.name.contains('/'), "the name of a here-document cannot have a slash");
        texts.push(Source::Text { name: document.name.clone(), contents });
    }
    let words =
        instruction.json().unwrap_or_else(|| arguments.split_whitespace().map(String::from).collect());
    let Some((destination, sources)) =
        words.split_last().filter(|(_, sources)| sources.len() + texts.len() > 0)
    else {
        bail!("{} needs a source and a destination", instruction.keyword);
    };
    let keeps_parents = boolean("--parents", instruction.flag("parents").unwrap_or("false"))?;
    let excluded = instruction.flags.iter().filter(|(name, _)| name == "exclude");
    let excluded = excluded.map(|(_, rule)| scope.expand(instruction, rule)).collect::<Result<Vec<_>>>()?;
    Ignored::of_rules(&excluded).context("--exclude")?;
    ensure!(
        matches!(origin, Origin::Context) || !keeps_parents && excluded.is_empty(),
        "--parents and --exclude are not supported with --from"
    );
    let sources = sources
        .iter()
        .map(|word| source(scope, instruction, word, keeps_parents))
        .chain(texts.into_iter().map(Ok));
    let written = scope.expand(instruction, destination)?;
    let mut destination = absolute(&scope.directory(), &written);
    if matches!(written.rsplit('/').next(), Some("" | "." | "..")) && !destination.ends_with('/') {
        destination.push('/');
    }
    // The copy is the same either way, but for links at the destination. Only BuildKit's cache tells them apart.
    instruction.flag("link").map(|value| boolean("--link", value)).transpose()?;
    let owner = scope.flag(instruction, "chown")?.filter(|owner| !owner.is_empty()).map(owner);
    let mode = scope.flag(instruction, "chmod")?.filter(|mode| !mode.is_empty());
    let modes = mode.map(|mode| {
        modes(&mode).with_context(|| format!("--chmod={mode} is not a mode, such as 755 or u+x"))
    });
    Ok(Copy {
        origin,
        sources: sources.collect::<Result<_>>()?,
        excluded,
        destination,
        owner: owner.map(checked_user).transpose().context("--chown")?,
        modes: modes.transpose()?.unwrap_or_default(),
    })
}
