//! .dockerignore, and `COPY --exclude`, which has the same rules.

use super::pattern::{Pattern, absolute, chars};
use crate::archive::Selection;
use anyhow::{Context, Result, ensure};

#[derive(Default)]
pub struct Ignored(Vec<Rule>);

struct Rule {
    pattern: Pattern,
    /// For a rule that starts with `!`: a pattern for each component, up to any `**`, and whether there is one.
    exception: Option<(Vec<Pattern>, bool)>,
}

impl Rule {
    /// `None` for a rule that can match nothing in the context.
    fn parse(line: &str) -> Result<Option<Self>> {
        let (text, is_exception) = line.strip_prefix('!').map_or((line, false), |rest| (rest.trim(), true));
        ensure!(!text.is_empty(), "! needs a pattern");
        // No line has a line feed, so this directory is gone only if the rule leads out of the context.
        let clean = absolute("/\n", text);
        let clean = if text.starts_with('/') { clean.strip_prefix('/') } else { clean.strip_prefix("/\n/") };
        let Some(clean) = clean.filter(|clean| !clean.is_empty()) else { return Ok(None) };
        let names: Vec<_> = clean
            .split('/')
            .map_while(|it| Pattern::of_path(it).ok().filter(|_| !it.contains("**")))
            .collect();
        let is_open = names.len() < clean.split('/').count();
        Ok(Some(Self {
            pattern: Pattern::of_path(clean)?,
            exception: is_exception.then_some((names, is_open)),
        }))
    }

    fn may_include_below(&self, directory: &[char]) -> bool {
        self.exception.as_ref().is_some_and(|(names, is_open)| {
            let components = || directory.split(|it| *it == '/');
            (*is_open || names.len() > components().count())
                && names.iter().zip(components()).all(|(it, name)| it.matches(name))
        })
    }
}

impl Ignored {
    pub fn parse(text: &str) -> Result<Self> {
        let lines = text.trim_start_matches('\u{feff}').lines().zip(1..);
        let lines = lines.filter(|(line, _)| !line.starts_with('#') && !line.trim().is_empty());
        let rules =
            lines.map(|(line, number)| Rule::parse(line.trim()).with_context(|| format!("line {number}")));
        Ok(Self(rules.filter_map(Result::transpose).collect::<Result<_>>()?))
    }

    /// Rules that are not from a file, and so have no comments.
    pub fn of_rules(rules: &[String]) -> Result<Self> {
        Ok(Self(rules.iter().filter_map(|rule| Rule::parse(rule).transpose()).collect::<Result<_>>()?))
    }

    /// The last rule that matches the path, or a directory above it, decides.
    pub fn select(&self, path: &[u8]) -> Selection {
        let path = chars(path);
        let matches = |rule: &Rule| {
            rule.pattern.prefixes(&path).into_iter().any(|end| path.get(end).is_none_or(|it| *it == '/'))
        };
        match self.0.iter().rposition(matches).filter(|last| self.0[*last].exception.is_none()) {
            None => Selection::Included,
            Some(last) if self.0[last..].iter().any(|rule| rule.may_include_below(&path)) => {
                Selection::Searched
            }
            Some(_) => Selection::Excluded,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rules_are_dockers() {
        // The rules, the paths that they leave out, and those that they keep.
        for (rules, out, kept) in [
            ("a", "a a/b", "ab b/a"),
            ("/a/./b/../c/", "a/c a/c/d", "a a/b"),
            ("*/t*\n*/*/u?", "a/tmp a/b/u1/x", "tmp a/b/tmp a/b/u a/b/u12"),
            ("**/*.go", "a.go a/b/.c.go", "a.gox"),
            ("**.md", "a.md a/b.md", "md"),
            ("a/**/z", "a/z a/b/c/z", "az a/bz"),
            ("a/**", "a/b a/b/c", "a"),
            ("[a-c]x\n[^a-z]\n\\*", "bx 1 *", "dx q"),
            ("*.md\n!README*.md\nREADME-secret.md", "a.md README-secret.md", "README.md d/a.md"),
            ("*\n! d/keep", "a d d/other", "d/keep d/keep/x"),
            ("!a\na", "a", "b"),
            ("\u{feff}#a\r\n  b  \r\n #c\r\n\r\n.\n../d\n/../e", "b #c e", "#a a d"),
        ] {
            let ignored = Ignored::parse(rules).unwrap();
            let is_kept = |path: &str| ignored.select(path.as_bytes()) == Selection::Included;
            assert!(!out.split(' ').any(is_kept) && kept.split(' ').all(is_kept), "{rules}");
        }
        for wrong in ["a\n!", "a\n[", "a\n[]", "a\nb\\"] {
            assert_eq!(Ignored::parse(wrong).err().unwrap().to_string(), "line 2");
        }
    }

    #[test]
    fn a_directory_is_searched_only_if_an_exception_could_match_in_it() {
        let select = |rules, path: &str| Ignored::parse(rules).unwrap().select(path.as_bytes());
        assert!(
            ["*\n!d/*/x", "d\n!**/x", "d\n!*/e/**"].map(|rules| select(rules, "d/e"))
                == [Selection::Searched; 3]
        );
        assert!(
            ["d\n!*.md", "d\n!e/**", "!d/x\nd"].map(|rules| select(rules, "d")) == [Selection::Excluded; 3]
        );
    }
}
