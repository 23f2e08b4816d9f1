//! Finding the files outside a git directory that the host's git runs or reads as configuration: hooks, the scripts
//! that hooks and settings name, and included settings.

use super::config::{self, Setting};
use super::credentials::without_credentials;
use gix_ref::bstr::ByteSlice;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

/// As in git.
const MAX_INCLUDE_DEPTH: usize = 10;
/// As in Linux.
const MAX_LINKS: usize = 40;
/// The most config files and scripts that are read for one repository.
const MAX_FILES: usize = 256;
const MAX_DIRECTORIES: usize = 8;
const MAX_VALUE: usize = 256;
/// Delimits a variable's name in a parsed command.
const VARIABLE: char = '\0';
const MAX_SCRIPT: usize = 64 << 10;

/// From githooks(5).
const HOOKS: &str = "applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit \
    prepare-commit-msg commit-msg post-commit pre-rebase post-checkout post-merge pre-push pre-receive update \
    proc-receive post-receive post-update reference-transaction push-to-checkout pre-auto-gc post-rewrite \
    sendemail-validate fsmonitor-watchman p4-changelist p4-prepare-changelist p4-post-changelist p4-pre-submit \
    post-index-change";
/// Hook managers: a word that identifies one in a hook, and the configuration files whose commands it runs.
const MANAGERS: [(&str, &str); 5] = [
    ("pre-commit run", ".pre-commit-config.yaml"),
    ("hook-impl", ".pre-commit-config.yaml prek.toml"),
    (
        "lefthook",
        "lefthook.yml lefthook.yaml lefthook.toml lefthook.json lefthook-local.yml .lefthook.yml .lefthook.yaml \
        .lefthook.toml .lefthook.json .lefthook-local.yml .lefthook .lefthook-local",
    ),
    // Its hooks spell it both Overcommit and overcommit.
    ("vercommit", ".overcommit.yml .git-hooks"),
    ("lint-staged", ".lintstagedrc .lintstagedrc.json .lintstagedrc.js lint-staged.config.js"),
];
/// Words that are followed by a command.
const PREFIXES: &str = "if then elif else do while until ! { exec env command time nice xargs - entry: run:";
/// Interpreters: the next word that is not an option is a script.
const INTERPRETERS: &str = ". source sh bash dash zsh node python python3 ruby perl php";
/// Directories of dependencies, whose contents package managers must be able to replace.
const DEPENDENCIES: [&str; 4] = ["node_modules", ".venv", "venv", "vendor"];

/// Access to the host's files. No path may contain a symbolic link, except as the last component for `read_link`.
pub trait Files {
    /// `None` for all but a regular file. It may stop after `config::MAX_SIZE` and one byte.
    fn read(&self, path: &Path) -> Option<Vec<u8>>;
    /// `None` for all but a directory.
    fn list(&self, path: &Path) -> Option<Vec<OsString>>;
    fn read_link(&self, path: &Path) -> Option<PathBuf>;
}

/// What a file or directory is to git. If a path has two roles, the greater one applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PathRole {
    /// A script, included settings, or a symbolic link on the way to something.
    ScriptOrConfig,
    /// A hook or a directory of hooks. Hook managers rewrite these often.
    Hooks,
    /// An included configuration file that holds credentials.
    Credentials,
}

/// The file of settings that could not be understood.
#[derive(Debug)]
pub struct Unreadable(pub PathBuf);

/// Scans settings and scripts for the files that git runs or reads as configuration.
pub struct ProgramScanner<'a> {
    files: &'a dyn Files,
    home: Option<&'a Path>,
    /// By paths without links.
    pub found: BTreeMap<PathBuf, PathRole>,
    scanned: BTreeSet<(PathBuf, PathBuf)>,
}

fn is_among(word: &str, words: &str) -> bool {
    words.split(' ').any(|known| known == word)
}

/// Whether this is the name of a hook, or of a directory of one hook's scripts.
pub fn is_hook_name(name: &[u8]) -> bool {
    let name = name.to_str_lossy().to_ascii_lowercase();
    is_among(name.strip_suffix(".d").or(name.strip_suffix(".legacy")).unwrap_or(&name), HOOKS)
}

/// The simple commands of a shell script, without quotes, and with `$` for the output of each inner one.
fn commands(script: &str) -> Vec<String> {
    let (mut done, mut open) = (Vec::new(), vec![String::new()]);
    let lines = script.lines().filter(|line| !line.trim_start().starts_with('#'));
    let mut characters = lines.flat_map(|line| line.chars().chain(['\n'])).peekable();
    while let Some(character) = characters.next() {
        let (depth, mut command) = (open.len(), open.pop().unwrap_or_default());
        match character {
            '"' | '\'' => {}
            '$' if characters.next_if_eq(&'(').is_some() => open.push(std::mem::take(&mut command) + "$"),
            '$' => {
                let is_braced = characters.next_if_eq(&'{').is_some();
                let is_part =
                    |it: &char| if is_braced { *it != '}' } else { it.is_alphanumeric() || *it == '_' };
                let name: String = std::iter::from_fn(|| characters.next_if(is_part)).collect();
                characters.next_if(|_| is_braced);
                command += &format!("{VARIABLE}{name}{VARIABLE}");
            }
            ')' if depth > 1 => done.push(std::mem::replace(&mut command, open.pop().unwrap_or_default())),
            '\n' | ';' | '|' | '&' | '(' | ')' | '`' => done.push(std::mem::take(&mut command)),
            other => command.push(other),
        }
        open.push(command);
    }
    done
}

/// Each variable becomes its value, or `$` if that is not known.
fn substitute(command: &str, variables: &BTreeMap<String, String>) -> String {
    let value = |(at, part)| if at % 2 == 0 { part } else { variables.get(part).map_or("$", String::as_str) };
    command.split(VARIABLE).enumerate().map(value).collect()
}

/// The file that a simple command runs, if it names one.
fn script_of(command: &str) -> Option<&str> {
    let mut is_interpreted = false;
    for word in command.split_whitespace() {
        let name = word.rsplit('/').next()?;
        if is_among(name, INTERPRETERS) {
            is_interpreted = true;
        } else if !is_among(name, PREFIXES) && !word.starts_with('-') && !word.contains('=') {
            let is_path = word.contains('/') || is_interpreted && word.contains('.');
            return Some(word).filter(|_| is_path && !word.contains(['*', '?', '[', '<', '>', ':', '%']));
        }
    }
    None
}

/// Whether a setting's value may be a command. That of any unknown setting may be, so this lists those that are not.
fn may_be_command(Setting { key, .. }: &Setting) -> bool {
    !is_among(&key.section, "branch submodule url user include includeif color pretty format")
        && !is_among(&key.name, "url pushurl fetch push worktree template")
        && !key.name.ends_with("file")
        && !key.is_among("core.hookspath init.templatedir safe.directory maintenance.repo")
}

impl<'a> ProgramScanner<'a> {
    pub fn new(files: &'a dyn Files, home: Option<&'a Path>) -> Self {
        Self { files, home, found: BTreeMap::new(), scanned: BTreeSet::new() }
    }

    fn add(&mut self, path: PathBuf, kind: PathRole) {
        let known = self.found.entry(path).or_insert(kind);
        *known = kind.max(*known);
    }

    /// Where an absolute path leads, and the links on the way.
    pub fn trace(&self, path: &Path) -> (PathBuf, Vec<PathBuf>) {
        let (mut end, mut links, mut rest) = (PathBuf::new(), Vec::new(), path.to_owned());
        loop {
            let mut parts = rest.components();
            let Some(part) = parts.next() else { return (end, links) };
            let mut next = parts.as_path().to_owned();
            match part {
                Component::ParentDir => _ = end.pop(),
                Component::CurDir => {}
                part => end.push(part),
            }
            if let Some(target) = self.files.read_link(&end).filter(|_| links.len() < MAX_LINKS) {
                links.push(end.clone());
                end.pop();
                next = target.join(next);
            }
            rest = next;
        }
    }

    /// Like `trace`, and guards the symbolic links on the way.
    fn follow(&mut self, path: &Path) -> PathBuf {
        let (end, links) = self.trace(path);
        links.into_iter().for_each(|link| self.add(link, PathRole::ScriptOrConfig));
        end
    }

    fn expand(&self, base: &Path, path: &[u8]) -> PathBuf {
        match path.strip_prefix(b"~/").zip(self.home) {
            Some((rest, home)) => home.join(OsStr::from_bytes(rest)),
            None => base.join(OsStr::from_bytes(path)),
        }
    }

    /// The path that a file such as `.git` or `commondir` holds after `prefix`.
    pub fn pointer(&self, file: &Path, prefix: &str) -> Option<PathBuf> {
        let text = self.files.read(file)?;
        let target = text.strip_prefix(prefix.as_bytes())?.trim_end_with(|it| it == '\n' || it == '\r');
        Some(self.trace(&file.parent()?.join(OsStr::from_bytes(target))).0)
    }

    /// The git directory that the `.git` of this directory is or names.
    pub fn git_directory(&self, worktree: &Path) -> Option<PathBuf> {
        let target = self.trace(&worktree.join(".git")).0;
        self.pointer(&target, "gitdir: ").or_else(|| self.files.list(&target).and(Some(target)))
    }

    pub fn common_directory(&self, git_directory: &Path) -> PathBuf {
        self.pointer(&git_directory.join("commondir"), "").unwrap_or_else(|| git_directory.into())
    }

    /// The settings of a file and of all that it includes, on any condition: a guest can change the branch.
    /// Unless `is_guarded`, as the files of a git directory are, the file itself is one of those found.
    pub fn load(&mut self, file: &Path, is_guarded: bool) -> Result<Vec<Setting>, Unreadable> {
        let (mut settings, mut pending) = (Vec::new(), vec![(file.to_owned(), 0)]);
        for _ in 0..MAX_FILES {
            let Some((named, depth)) = pending.pop() else { return Ok(settings) };
            let path = self.follow(&named);
            let text = self.files.read(&path).unwrap_or_default();
            let own = config::parse(&text).filter(|_| text.len() as u64 <= config::MAX_SIZE);
            let own = own.ok_or_else(|| Unreadable(path.clone()))?;
            for Setting { key, value } in own.iter().filter(|_| depth < MAX_INCLUDE_DEPTH) {
                if key.is_among("include.path includeif.*.path") {
                    pending.push((self.expand(named.parent().unwrap_or(&named), value), depth + 1));
                }
            }
            if !is_guarded || path != file {
                let has_credentials = without_credentials(&own) != own;
                self.add(
                    path,
                    if has_credentials { PathRole::Credentials } else { PathRole::ScriptOrConfig },
                );
            }
            settings.extend(own);
        }
        Err(Unreadable(file.into()))
    }

    /// Finds what git runs in this worktree. Without a git directory, that is what it would run if there were one.
    pub fn worktree(
        &mut self,
        top: &Path,
        git_directory: Option<&Path>,
        global: &[Setting],
    ) -> Result<(), Unreadable> {
        let mut settings = global.to_vec();
        if let Some(own) = git_directory {
            let common = self.common_directory(own);
            settings.extend(self.load(&common.join("config"), true)?);
            settings.extend(self.load(&own.join("config.worktree"), true)?);
            let hooks = self.follow(&common.join("hooks"));
            if hooks == common.join("hooks") { self.scan_hooks(&hooks, top) } else { self.hooks(&hooks, top) }
        }
        for setting @ Setting { key, value } in &settings {
            if key.is_among("core.hookspath") {
                let hooks = self.follow(&self.expand(top, value));
                // Husky's wrappers, in `_`, run the scripts in the parent of `_`.
                let scripts = hooks.parent().filter(|_| hooks.ends_with("_"));
                [&*hooks].into_iter().chain(scripts).for_each(|directory| self.hooks(directory, top));
            } else if key.is_among("init.templatedir") && !value.is_empty() {
                let hooks = self.follow(&self.expand(top, value).join("hooks"));
                self.add(hooks, PathRole::Hooks);
            } else if key.is_among("filter.*.process") && key.subsection.as_deref() == Some(b"lfs") {
                // `.lfsconfig` says where a push sends large files.
                self.add(top.join(".lfsconfig"), PathRole::ScriptOrConfig);
            } else if may_be_command(setting) && value.find_byteset("/ ").is_some() {
                self.scan(value.strip_prefix(b"!").unwrap_or(value), top, top);
            }
        }
        Ok(())
    }

    fn hooks(&mut self, directory: &Path, top: &Path) {
        let name = directory.file_name().unwrap_or_default().as_bytes().to_ascii_lowercase();
        if !top.starts_with(directory)
            && (name.contains_str("hook") || name.contains_str("husky") || name == b"_")
        {
            self.add(directory.into(), PathRole::Hooks);
        } else {
            // The directory has other files too, which the guest may change.
            for hook in HOOKS.split(' ').flat_map(|hook| [hook.into(), format!("{hook}.d")]) {
                self.add(directory.join(hook), PathRole::Hooks);
            }
        }
        self.scan_hooks(directory, top);
    }

    fn scan_hooks(&mut self, directory: &Path, top: &Path) {
        for name in self.files.list(directory).unwrap_or_default() {
            let (path, name) = (directory.join(&name), name.to_string_lossy());
            let (hook, extension) = name.split_once('.').unwrap_or((&name, ""));
            let hooks = match extension {
                _ if !is_among(hook, HOOKS) => continue,
                "d" => self.files.list(&path).iter().flatten().map(|name| path.join(name)).collect(),
                "" | "legacy" => vec![path],
                _ => continue,
            };
            for hook in hooks {
                let (end, links) = self.trace(&hook);
                if !links.is_empty() {
                    links
                        .into_iter()
                        .skip(1)
                        .chain([end.clone()])
                        .for_each(|it| self.add(it, PathRole::ScriptOrConfig));
                }
                self.scan_file(&end, top);
            }
        }
    }

    fn scan_file(&mut self, path: &Path, top: &Path) {
        if self.scanned.len() < MAX_FILES && self.scanned.insert((path.into(), top.into())) {
            let text = self.files.read(path).filter(|text| text.len() <= MAX_SCRIPT).unwrap_or_default();
            for (_, files) in MANAGERS.iter().filter(|(sign, _)| text.contains_str(sign)) {
                files.split(' ').for_each(|file| self.script(&top.join(file), top));
            }
            let interpreter = text.lines().next().filter(|line| line.starts_with(b"#!"));
            let is_shell = interpreter.map_or_else(
                || path.extension().is_none_or(|it| is_among(&it.to_string_lossy(), "sh bash yml yaml")),
                |line| line.contains_str("sh"),
            );
            if is_shell {
                self.scan(&text, path.parent().unwrap_or(top), top);
            }
        }
    }

    /// Git runs its commands in `top`. An expansion that starts a path is taken for that or for `own_directory`.
    fn scan(&mut self, text: &[u8], own_directory: &Path, top: &Path) {
        let (mut directories, mut variables) = (vec![top.to_owned()], BTreeMap::new());
        for command in commands(&text.to_str_lossy()) {
            let command = substitute(&command, &variables);
            let words: Vec<_> =
                command.split_whitespace().filter(|it| !is_among(it, "export local readonly")).collect();
            match words[..] {
                [.., "cd", "$"] if directories.len() < MAX_DIRECTORIES => {
                    directories.push(own_directory.into())
                }
                [.., "cd", target] if directories.len() < MAX_DIRECTORIES => {
                    directories.extend(self.candidate_paths(target, [own_directory, top], &directories))
                }
                [word]
                    if let Some((name, value)) = word.split_once('=').filter(|_| word.len() < MAX_VALUE) =>
                {
                    variables.insert(name.to_owned(), value.to_owned());
                }
                _ => {}
            }
            let Some(word) = script_of(&command) else { continue };
            for path in self.candidate_paths(word, [own_directory, top], &directories) {
                let is_dependency = word.split('/').any(|name| DEPENDENCIES.contains(&name));
                let is_known = !path.as_os_str().as_bytes().contains(&b'$');
                if is_known && !is_dependency && self.files.list(&self.trace(&path).0).is_none() {
                    self.script(&path, top);
                }
            }
        }
    }

    /// What a path in a script may mean, in which the shell may be in any of `directories`.
    fn candidate_paths(&self, word: &str, expansions: [&Path; 2], directories: &[PathBuf]) -> Vec<PathBuf> {
        match word.strip_prefix("$/") {
            Some(rest) => expansions.map(|start| start.join(rest)).into(),
            None => directories.iter().map(|directory| self.expand(directory, word.as_bytes())).collect(),
        }
    }

    fn script(&mut self, path: &Path, top: &Path) {
        if self.found.len() < MAX_FILES * 4 {
            let end = self.follow(path);
            self.add(end.clone(), PathRole::ScriptOrConfig);
            self.scan_file(&end, top);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scripts_are_told_from_their_arguments() {
        for (text, scripts) in [
            ("#!/bin/sh\n# ./old.sh\nexec ./check.sh src/a.c", "./check.sh"),
            ("A=1 python3 -u lint.py a.py && eslint src/a.js | tee out/log", "lint.py"),
            (". \"$(dirname -- \"$0\")/lib.sh\"; ${top%/}/bin/x", "$/lib.sh $/bin/x"),
            ("if [ -x a/b ]; then /usr/bin/env bash a/b; fi; x=$(c/d)", "a/b c/d"),
            ("case $f in src/*) npm test;; esac\n  - entry: tools/fmt", "tools/fmt"),
        ] {
            let commands: Vec<_> = commands(text).iter().map(|it| substitute(it, &BTreeMap::new())).collect();
            let found: Vec<_> = commands.iter().filter_map(|command| script_of(command)).collect();
            assert_eq!(found.join(" "), scripts, "{text}");
        }
    }
}
