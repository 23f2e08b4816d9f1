//! Flags the changes that the user should read with care.

use super::Review;
use super::changes::Change;
use super::kinds::KINDS;
use crate::policy::patterns::SharedPaths;
use abi::file::FileKind;
use anyhow::{Result, anyhow};
use gofer::rules::{Effect, PathRule, PathRules, RuleMatches};
use std::path::Path;

#[derive(Clone, Copy)]
pub struct Flag {
    pub name: &'static str,
    pub words: &'static str,
}

/// Patterns, and how the workspace's path matches them.
struct Matcher(PathRules, RuleMatches);

pub struct Flagger {
    scope: Option<Matcher>,
    kinds: Vec<(Flag, Matcher)>,
}

impl Matcher {
    fn new<'a>(texts: impl Iterator<Item = &'a str>, workspace: &Path) -> Result<Self> {
        let mut rules = PathRules::default();
        for text in texts {
            let glob = text.parse().map_err(|error| anyhow!("{text}: {error}"))?;
            let patterns = SharedPaths::of_workspace(workspace).place(&glob)?;
            let rule = |pattern| PathRule { effect: Effect::Protect, pattern, label: String::new() };
            rules.0.extend(patterns.into_iter().map(rule));
        }
        let start = rules.locate(workspace, FileKind::Directory);
        Ok(Self(rules, start))
    }

    fn matches(&self, path: &[u8]) -> bool {
        self.0.descend(&self.1, path, FileKind::Regular).protected.is_some()
    }
}

impl Flagger {
    pub fn new(review: &Review) -> Result<Self> {
        let (scope, workspace) = (&review.description.scope, review.workspace());
        let kind = |(name, words, patterns): (_, _, &str)| {
            Ok((Flag { name, words }, Matcher::new(patterns.split_whitespace(), workspace)?))
        };
        Ok(Self {
            scope: (!scope.is_empty())
                .then(|| Matcher::new(scope.iter().map(|it| &**it), workspace))
                .transpose()?,
            kinds: KINDS.into_iter().map(kind).collect::<Result<_>>()?,
        })
    }

    pub fn flags(&self, change: &Change) -> Vec<Flag> {
        let is_outside = self.scope.as_ref().is_some_and(|scope| !scope.matches(&change.path));
        let is_link = change.new.is_some_and(|new| new.kind() == FileKind::Symlink);
        let general = [
            (change.is_conflict, Flag { name: "conflict", words: "changed on the host meanwhile" }),
            (is_outside, Flag { name: "outside-scope", words: "outside the scope" }),
            (is_link, Flag { name: "symlink", words: "symbolic link" }),
        ];
        let kinds = self.kinds.iter().map(|(flag, matcher)| (matcher.matches(&change.path), *flag));
        general.into_iter().chain(kinds).filter_map(|(applies, flag)| applies.then_some(flag)).collect()
    }
}
