//! What `cloison diff` says of a review's commits, refs and stashes.

use super::merge::Update;
use super::{Import, Repository};
use crate::git::history::{Commit, Objects};
use crate::git::lost_refs::describe;
use crate::git::refs::{STASH, Target};
use crate::review::patch::quote;
use crate::text::is_unprintable;
use anyhow::Result;
use gix_hash::ObjectId;
use gix_object::bstr::{BStr, ByteSlice};
use serde::Serialize;

/// The most commits that are listed for one ref.
const MAX_COMMITS: usize = 100;
/// The most paths that are listed for one commit.
const MAX_PATHS: usize = 100;
const MAX_PATHS_IN_A_LINE: usize = 8;

#[derive(Serialize)]
pub struct RefChange {
    /// The git directory, on the host.
    repository: String,
    #[serde(rename = "ref")]
    name: String,
    status: &'static str,
    /// An object's id, or another ref.
    old: Option<String>,
    new: Option<String>,
    instead_of: Option<String>,
    commit_count: usize,
    commits: Vec<Summary>,
    #[serde(skip)]
    location: String,
}

#[derive(Serialize)]
struct Summary {
    id: String,
    author: String,
    subject: String,
    paths: Vec<String>,
}

fn summarise(commit: &Commit, objects: &Objects) -> Summary {
    let paths = objects.changed_paths(commit, MAX_PATHS).iter().map(|path| quote("", path)).collect();
    let [author, subject] = [&commit.author, &commit.subject].map(|text| text.to_str_lossy().into());
    Summary { id: commit.id.to_string(), author, subject, paths }
}

impl RefChange {
    /// The lines to print. None has a control character, so none can pass for a line of a patch.
    pub fn lines(&self) -> Vec<String> {
        let name = |name: &str| match name {
            STASH => "a stash".into(),
            "HEAD" if self.status == "deleted" => "the repository".into(),
            _ => describe(name.into()),
        };
        let note = match (&self.instead_of, self.new.as_deref().filter(|new| new.starts_with("refs/"))) {
            (Some(git_dir), _) => format!(", since {} has changed on the host", name(git_dir)),
            (_, Some(other)) => format!(" to {}", name(other)),
            _ => String::new(),
        };
        let mut lines = vec![format!("{:8} {}{}{note}", self.status, name(&self.name), self.location)];
        for Summary { id, subject, paths, .. } in &self.commits {
            let more = if paths.len() > MAX_PATHS_IN_A_LINE { " and more" } else { "" };
            let paths = paths[..paths.len().min(MAX_PATHS_IN_A_LINE)].join(" ");
            lines.push(format!("  {id:.12} {subject} | {paths}{more}"));
        }
        let rest = self.commit_count - self.commits.len();
        lines.extend((rest > 0).then(|| format!("  and {rest} earlier commits")));
        let escape = |it: char| if is_unprintable(it) { it.escape_default().to_string() } else { it.into() };
        lines.iter().map(|line| line.chars().map(escape).collect()).collect()
    }
}

impl Import {
    fn report_of(
        &self,
        Repository { git_dir, common, is_new, merge }: &Repository,
    ) -> Result<Vec<RefChange>> {
        let objects = self.objects(common)?;
        let is_main = self.review.description.is_git_directory && common.is_empty() || git_dir == b".git";
        let change = |name: &BStr, status, ends: [Option<String>; 2], commits: Vec<Commit>| RefChange {
            repository: self.host_path(git_dir).to_string_lossy().into(),
            name: name.to_string(),
            status,
            old: ends[0].clone(),
            new: ends[1].clone(),
            instead_of: None,
            commit_count: commits.len(),
            commits: commits.iter().take(MAX_COMMITS).map(|commit| summarise(commit, &objects)).collect(),
            location: if is_main { String::new() } else { format!(" in {}", quote("", git_dir)) },
        };
        let text = |target: &Option<Target>| match target.as_ref()? {
            Target::Id(id) => Some(id.to_string()),
            Target::Symbolic(name) => Some(name.to_string()),
        };
        // Of a new repository only the branches are listed, since the rest was fetched. In an existing one every ref
        // is, since a guest can forge a fetch.
        let is_told = |it: &&Update| !is_new || it.name.starts_with(b"refs/heads/");
        let mut changes = Vec::new();
        for Update { name, old, new, instead_of } in merge.updates.iter().filter(is_told) {
            let status = match (old, new) {
                (None, _) => "added",
                (_, None) => "deleted",
                (Some(Target::Id(old)), Some(Target::Id(new)))
                    if name != "HEAD" && !objects.reaches([*new], *old) =>
                {
                    "rewritten"
                }
                _ => "moved",
            };
            let commits = match new {
                Some(Target::Id(tip)) => objects.new_commits(*tip, merge.host.ids()),
                _ => Vec::new(),
            };
            let instead_of = instead_of.as_ref().map(ToString::to_string);
            changes.push(RefChange {
                instead_of,
                ..change(name.as_ref(), status, [old, new].map(text), commits)
            });
        }
        let (old, new) = (&merge.host.stashes, merge.stashes.as_ref().unwrap_or(&merge.host.stashes));
        let only = |one: &[(ObjectId, _)], other: &[(ObjectId, _)]| {
            Vec::from_iter(one.iter().map(|it| it.0).filter(|id| !other.iter().any(|it| it.0 == *id)))
        };
        for (id, is_added) in only(new, old)
            .into_iter()
            .map(|id| (id, true))
            .chain(only(old, new).into_iter().map(|id| (id, false)))
        {
            let ends = [!is_added, is_added].map(|has| has.then(|| id.to_string()));
            changes.push(change(
                STASH.into(),
                if is_added { "added" } else { "deleted" },
                ends,
                Vec::from_iter(objects.commit(id)),
            ));
        }
        Ok(changes)
    }

    pub fn report(&self) -> Result<Vec<RefChange>> {
        let removal = |path: &[u8]| RefChange {
            repository: self.host_path(path).to_string_lossy().into(),
            name: "HEAD".into(),
            status: "deleted",
            old: None,
            new: None,
            instead_of: None,
            commit_count: 0,
            commits: Vec::new(),
            location: format!(" in {}", quote("", path)),
        };
        let changes = self.repositories.iter().map(|it| self.report_of(it)).collect::<Result<Vec<_>>>()?;
        Ok(changes.into_iter().flatten().chain(self.removed_repositories().map(removal)).collect())
    }
}
