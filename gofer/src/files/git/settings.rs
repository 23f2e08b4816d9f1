//! Reading git's configuration files, and telling the settings that can run nothing from the rest.

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    /// In lower case, as `name` is.
    pub section: String,
    pub subsection: Option<Vec<u8>>,
    pub name: String,
    pub value: Vec<u8>,
}

/// Those whose every value is harmless. A `*` stands for a subsection.
const HARMLESS: &str = "core.repositoryformatversion core.filemode core.bare core.logallrefupdates core.symlinks \
    core.ignorecase core.precomposeunicode core.autocrlf core.eol core.safecrlf core.quotepath \
    core.sparsecheckout core.sparsecheckoutcone index.sparse \
    extensions.objectformat extensions.refstorage extensions.worktreeconfig extensions.relativeworktrees \
    user.name user.email init.defaultbranch gc.auto maintenance.auto lfs.repositoryformatversion \
    fetch.prune pull.rebase pull.ff push.default push.autosetupremote merge.ff merge.conflictstyle \
    branch.*.merge branch.*.rebase branch.*.description \
    remote.*.fetch remote.*.mirror remote.*.tagopt remote.*.prune remote.*.promisor remote.*.partialclonefilter \
    submodule.active submodule.*.active submodule.*.branch";

fn take_while<'a>(text: &mut &'a [u8], wanted: impl Fn(u8) -> bool) -> &'a [u8] {
    let (taken, rest) = text.split_at(text.iter().position(|byte| !wanted(*byte)).unwrap_or(text.len()));
    *text = rest;
    taken
}

fn skip_blanks(text: &mut &[u8]) {
    take_while(text, |byte| matches!(byte, b' ' | b'\t'));
}

fn word(text: &mut &[u8], also: &[u8]) -> String {
    let word = take_while(text, |byte| byte.is_ascii_alphanumeric() || also.contains(&byte));
    String::from_utf8_lossy(word).to_ascii_lowercase()
}

/// Reads what follows a `[`.
fn header(text: &mut &[u8]) -> Option<(String, Option<Vec<u8>>)> {
    let section = word(text, b"-.");
    if let Some(rest) = text.strip_prefix(b"]") {
        *text = rest;
        return Some(match section.split_once('.') {
            Some((section, subsection)) => (section.into(), Some(subsection.into())),
            None => (section, None),
        });
    }
    skip_blanks(text);
    *text = text.strip_prefix(b"\"")?;
    let mut subsection = Vec::new();
    loop {
        match *text.split_off_first()? {
            b'"' => break,
            b'\\' => subsection.push(*text.split_off_first()?),
            byte => subsection.push(byte),
        }
    }
    *text = text.strip_prefix(b"]").filter(|_| !subsection.contains(&b'\n'))?;
    Some((section, Some(subsection)))
}

/// Reads what follows a `=`.
fn value(text: &mut &[u8]) -> Option<Vec<u8>> {
    let (mut value, mut length, mut quoted) = (Vec::new(), 0, false);
    loop {
        match text.split_off_first().copied().unwrap_or(b'\n') {
            b'\n' => {
                value.truncate(length);
                return (!quoted).then_some(value);
            }
            b'#' | b';' if !quoted => {
                take_while(text, |byte| byte != b'\n');
                continue;
            }
            blank @ (b' ' | b'\t') if !quoted => {
                value.extend((length > 0).then_some(blank));
                continue;
            }
            b'"' => quoted = !quoted,
            b'\\' => match *text.split_off_first()? {
                b'\n' => {}
                b'n' => value.push(b'\n'),
                b't' => value.push(b'\t'),
                b'b' => value.push(8),
                byte @ (b'\\' | b'"') => value.push(byte),
                _ => return None,
            },
            byte => value.push(byte),
        }
        length = value.len();
    }
}

/// `None` for what git would refuse, and for what two versions of it might read differently.
pub fn parse(file: &[u8]) -> Option<Vec<Setting>> {
    let file = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file);
    let ends_line = |at: usize| file[at..].starts_with(b"\r\n");
    let clean: Vec<u8> = (0..file.len()).filter(|at| !ends_line(*at)).map(|at| file[at]).collect();
    if clean.iter().any(|byte| byte.is_ascii_control() && !matches!(byte, b'\n' | b'\t')) {
        return None;
    }
    let (mut text, mut current, mut settings) = (&clean[..], None, Vec::new());
    while let Some(first) = text.first() {
        match first {
            b' ' | b'\t' | b'\n' => text = &text[1..],
            b'#' | b';' => _ = take_while(&mut text, |byte| byte != b'\n'),
            b'[' => {
                text = &text[1..];
                // Each setting gets a copy, so a long one would multiply.
                current = header(&mut text).filter(|(a, b)| a.len() + b.as_ref().map_or(0, Vec::len) < 1024);
                current.as_ref()?;
            }
            first if first.is_ascii_alphabetic() => {
                let (name, (section, subsection)) = (word(&mut text, b"-"), current.clone()?);
                skip_blanks(&mut text);
                let value = match text.split_off_first() {
                    None | Some(b'\n') => b"true".into(),
                    Some(b'=') => value(&mut text)?,
                    Some(_) => return None,
                };
                settings.push(Setting { section, subsection, name, value });
            }
            _ => return None,
        }
    }
    Some(settings)
}

/// Whether git would reach it without a helper program of the URL's choosing.
fn is_plain_url(url: &[u8]) -> bool {
    let Ok(url) = str::from_utf8(url) else { return false };
    let (scheme, rest) = url.split_once("://").unwrap_or(("file", url));
    let head = url.split(['/', '[']).next().unwrap_or(url);
    ["https", "http", "ssh", "git", "file"].contains(&scheme)
        && !head.contains("::")
        && !rest.starts_with('-')
        && !rest.contains(char::is_control)
}

impl Setting {
    /// With `*` for its subsection.
    pub fn key(&self) -> String {
        format!("{}.{}{}", self.section, if self.subsection.is_some() { "*." } else { "" }, self.name)
    }

    /// It can make git neither run a program nor read other settings.
    pub fn is_harmless(&self) -> bool {
        match self.key().as_str() {
            "remote.*.url" | "remote.*.pushurl" | "submodule.*.url" => is_plain_url(&self.value),
            "branch.*.remote" | "branch.*.pushremote" => is_plain_url(&self.value),
            "submodule.*.update" => matches!(&self.value[..], b"checkout" | b"rebase" | b"merge" | b"none"),
            "commit.gpgsign" | "tag.gpgsign" => self.value == b"false",
            key => ["advice", "color"].contains(&&*self.section) || HARMLESS.split(' ').any(|it| it == key),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn harmful(text: &str) -> Option<Vec<String>> {
        Some(parse(text.as_bytes())?.iter().filter(|it| !it.is_harmless()).map(Setting::key).collect())
    }

    #[test]
    fn a_setting_is_found_however_it_is_spelled() {
        for text in [
            "[core]\n\tpager = x\n",
            "\u{feff}[CORE]PAGER=x",
            "[user]\r\nname = a\r\n[core] pager\r\n",
            "[user]\nname = a # \\\n[core]\npager = x",
            "[user]\nname = \"a\\\\\"\n[core]\npager = x",
            "[branch \"a\\\"]\"] merge = b\n[user][core]pager=x",
        ] {
            assert_eq!(harmful(text).unwrap(), ["core.pager"], "{text}");
        }
        assert_eq!(harmful("[user]\nname = a\\\n[core] pager = x").unwrap(), [""; 0]);
        assert_eq!(harmful("[remote.a]\nurl = ext::sh").unwrap(), ["remote.*.url"]);
        assert_eq!(harmful("[remote \"a\"]\nurl = git@host:a/b\nurl = https://[::1]/a").unwrap(), [""; 0]);
        for text in ["name = a", "[user]\rname=a", "[user]\nname = \"a", "[user]\nname = a\0", "[user"] {
            assert_eq!(harmful(text), None, "{text}");
        }
    }
}
