//! What git's settings, and the files that lead git to them, may come to hold.

use super::settings::{self, Setting};
use super::{Role, is};
use crate::files::{Export, Server};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

const POINTER: &str = "it may only lead to a submodule or worktree of a repository in the sandbox";

/// Where `path` leads from `start`, if no name is a link.
fn follow(start: &Path, path: &[u8]) -> PathBuf {
    let mut end = PathBuf::new();
    for part in start.join(OsStr::from_bytes(path)).components() {
        match part {
            Component::ParentDir => _ = end.pop(),
            part => end.push(part),
        }
    }
    end
}

/// Whether the path goes through one of these subdirectories of a repository.
fn goes_through(path: &Path, subdirectories: &[&str]) -> bool {
    let names: Vec<_> = path.iter().map(OsStr::as_bytes).collect();
    names.windows(3).any(|it| it[0].ends_with(b".git") && subdirectories.iter().any(|name| is(it[1], name)))
}

impl Server {
    fn is_guarded(&self, path: &Path) -> bool {
        self.exports.iter().any(|export| export.guards_git && path.starts_with(&export.source))
    }

    /// Why the file at `path` may not go from `old` to `new`, if it may not.
    pub(super) fn objection(
        &self,
        role: Role,
        export: &Export,
        path: &[u8],
        [old, new]: [&[u8]; 2],
    ) -> Option<String> {
        let file = export.host_path(path);
        let directory = file.parent().unwrap_or(&file);
        let line = new.strip_suffix(b"\n").unwrap_or(new);
        let is_allowed = match role {
            Role::Settings => return self.objection_to_settings(directory, old, new),
            Role::Hooks | Role::Hook => false,
            Role::CommonDirectory => {
                directory.parent().is_some_and(|above| above.ends_with("worktrees"))
                    && matches!(line, b"" | b"../..")
            }
            Role::DotGit if self.oversight.own_repository.as_ref() == Some(&file) => false,
            Role::DotGit => {
                let target = line.strip_prefix(b"gitdir: ").map(|target| follow(directory, target));
                let is_inside =
                    |it: PathBuf| self.is_guarded(&it) && goes_through(&it, &["modules", "worktrees"]);
                new.is_empty() || !line.iter().any(u8::is_ascii_control) && target.is_some_and(is_inside)
            }
        };
        (!is_allowed).then(|| POINTER.into())
    }

    fn objection_to_settings(&self, directory: &Path, old: &[u8], new: &[u8]) -> Option<String> {
        let (Some(old), Some(new)) = (settings::parse(old), settings::parse(new)) else {
            return Some("it cannot be read as git's configuration".into());
        };
        let is_own = self.oversight.own_repository.as_deref() == Some(directory);
        let is_address = |it: &Setting| it.section == "remote" && matches!(&*it.name, "url" | "pushurl");
        let remotes: Vec<_> =
            old.iter().filter(|it| is_own && is_address(it)).map(|it| &it.subsection).collect();
        let is_free = |setting: &Setting| match setting.key().as_str() {
            // It says where git writes files.
            "core.worktree" => {
                let tree = follow(directory, &setting.value);
                goes_through(directory, &["modules", "worktrees"])
                    && self.is_guarded(&tree)
                    && !tree.iter().any(|name| is(name.as_bytes(), ".git"))
            }
            _ if is_address(setting) && remotes.contains(&&setting.subsection) => false,
            _ => setting.is_harmless(),
        };
        let [old, new] = [&old, &new].map(|all| all.iter().filter(|it| !is_free(it)).collect::<Vec<_>>());
        let same = old.iter().zip(&new).take_while(|(old, new)| old == new).count();
        let (longer, shorter) = if old.len() > new.len() { (&old, &new) } else { (&new, &old) };
        Some(format!("the sandbox may not change {}", longer.get(same).or(shorter.get(same))?.key()))
    }
}
