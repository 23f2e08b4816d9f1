//! Path rules, matched one name at a time. Nothing here does any I/O.
//!
//! Rules are about absolute host paths, so they hold in every export that shows a file.

mod paths;
mod pattern;

pub use pattern::Pattern;

use abi::file::FileKind;
use pattern::Part;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Hide,
    Protect,
}

#[derive(Clone, Debug)]
pub struct PathRule {
    pub effect: Effect,
    pub pattern: Pattern,
    /// The rule's name in a denial.
    pub label: String,
}

/// Of the rules with one effect, the last that matches a name decides, and what it gives a directory it gives to
/// all below.
#[derive(Clone, Debug, Default)]
pub struct PathRules(pub Vec<PathRule>);

/// What the rules say of a path, each verdict by the number of its rule.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RuleMatches {
    pub hidden: Option<usize>,
    pub protected: Option<usize>,
    /// The rule names this path as a directory above its match, so a symbolic link here would divert the rule.
    pub ancestor_of_match: Option<usize>,
    /// The rules that may match further down, each with the part that comes next.
    pending: Vec<(usize, usize)>,
}

impl RuleMatches {
    /// The rule that forbids changing the file.
    pub fn read_only_rule(&self) -> Option<usize> {
        self.hidden.or(self.protected)
    }

    /// No rule applies here or below.
    pub fn is_free(&self) -> bool {
        self.pending.is_empty() && self.read_only_rule().is_none()
    }
}

impl PathRules {
    /// The match state of an absolute path that has no symbolic links.
    pub fn locate(&self, path: &Path, kind: FileKind) -> RuleMatches {
        let root =
            RuleMatches { pending: (0..self.0.len()).map(|rule| (rule, 0)).collect(), ..Default::default() };
        self.descend(&root, path.as_os_str().as_bytes(), kind)
    }

    /// `path` is names joined by slashes, and `kind` is that of the last.
    pub fn descend(&self, from: &RuleMatches, path: &[u8], kind: FileKind) -> RuleMatches {
        let mut match_state = from.clone();
        let mut names = path.split(|byte| *byte == b'/').filter(|name| !name.is_empty()).peekable();
        while !match_state.is_free()
            && let Some(name) = names.next()
        {
            match_state = self.step(&match_state, name, names.peek().map_or(kind, |_| FileKind::Directory));
        }
        if names.peek().is_some() {
            match_state.ancestor_of_match = None;
        }
        match_state
    }

    pub fn step(&self, from: &RuleMatches, name: &[u8], kind: FileKind) -> RuleMatches {
        let mut next = RuleMatches::default();
        for &(number, mut at) in &from.pending {
            let PathRule { effect, pattern, .. } = &self.0[number];
            if pattern.parts.get(at) == Some(&Part::AnyDepth) {
                next.pending.push((number, at));
                at += 1;
            }
            if !pattern.parts.get(at).is_some_and(|part| part.matches(name, pattern.ignores_case)) {
                continue;
            }
            let verdict = (!pattern.negated).then_some(number);
            // A link may lead to a directory.
            let is_directory = kind == FileKind::Directory || kind == FileKind::Symlink && !pattern.negated;
            if at + 1 < pattern.parts.len() {
                next.pending.push((number, at + 1));
                next.ancestor_of_match = next.ancestor_of_match.or(verdict);
            } else if is_directory || !pattern.directories_only {
                *(if *effect == Effect::Hide { &mut next.hidden } else { &mut next.protected }) = verdict;
            }
        }
        next.pending.sort_unstable();
        next.pending.dedup();
        (next.hidden, next.protected) = (from.hidden.or(next.hidden), from.protected.or(next.protected));
        next
    }

    /// Whether anything here or below could be hidden.
    pub fn may_hide(&self, match_state: &RuleMatches) -> bool {
        match_state.hidden.is_some()
            || match_state.pending.iter().any(|(number, _)| self.0[*number].effect == Effect::Hide)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hides(patterns: &str, path: &str) -> bool {
        let rule = |text: &str| PathRule {
            effect: Effect::Hide,
            pattern: text.parse::<Pattern>().unwrap().below("/w".as_ref()),
            label: String::new(),
        };
        let kind = if path.ends_with('/') { FileKind::Directory } else { FileKind::Regular };
        let rules = PathRules(patterns.split(',').map(rule).collect());
        rules.locate(&Path::new("/w").join(path), kind).hidden.is_some()
    }

    #[test]
    fn patterns_mean_what_they_do_to_git() {
        for (patterns, matched, spared) in [
            (".env", ".env a/b/.env .env/x", ".envrc a.env /other/.env"),
            ("/a", "a a/b", "b/a"),
            ("./a", "a", "b/a"),
            ("a/b", "a/b a/b/c", "a/ x/a/b"),
            ("a/", "a/ x/a/ a/b", "a x/a"),
            ("*.p?m", "k.pem .pem d/k.pam", "k.pm k.pems"),
            ("a*b*c", "abc axbxbxc", "ab a/b/c"),
            ("a/**", "a/b a/b/c", "a/"),
            ("a/**/z", "a/z a/b/c/z", "z a/b"),
            ("**/a/b", "a/b x/y/a/b", "a/x/b"),
            ("[a-c][!x][[:digit:]]", "ay1", "dy1 ax1 ayz"),
            (r"\!a\*,b  ", "!a* b", "!ab"),
            (".env*,!.env.example", ".env.local", ".env.example"),
            ("a,!a/b", "a/b", "b"),
            ("p/[id].js", "p/[id].js p/i.js", "p/id.js"),
            ("../s/k", "/s/k", "s/k"),
        ] {
            assert!(matched.split(' ').all(|path| hides(patterns, path)), "{patterns}");
            assert!(!spared.split(' ').any(|path| hides(patterns, path)), "{patterns}");
        }
    }

    #[test]
    fn case_can_be_ignored() {
        for (text, name) in [
            (".env", ".ENV"),
            ("*.Key", "a.\u{212a}EY"),
            ("[A-C]s", "b\u{17f}"),
            ("é", "É"),
            ("clé*", "cle\u{301}s"),
        ] {
            let matches = |ignores_case| {
                text.parse::<Pattern>().unwrap().parts[1].matches(name.as_bytes(), ignores_case)
            };
            assert!(matches(true) && !matches(false), "{text}");
        }
    }

    #[test]
    fn malformed_patterns_are_refused() {
        for text in ["", "/", ".", "!", "a[b", "a\\", "a/../b", "[[:nope:]]"] {
            assert!(text.parse::<Pattern>().is_err(), "{text}");
        }
    }
}
