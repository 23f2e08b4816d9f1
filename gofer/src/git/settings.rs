//! Which of a guest's settings reach the host's repository.
//!
//! None of them names a program or another file of settings, and none changes where a push goes.

use super::config::{self, Key, Setting, Values};
use super::credentials::without_credentials;
use gix_ref::bstr::ByteSlice;

/// Bounded because each change costs a search of the file.
const MAX_CHANGES: usize = 1024;
/// As the `pushurl` of a remote that a guest chose. Git prints it when it fails to push there.
const NO_PUSH: &str = "/dev/null/a sandbox chose this remote. To push to it, run git config --unset ";

/// The settings that a guest may give any value, in any repository.
const PREFERENCES: &str = "core.autocrlf core.eol core.safecrlf core.quotepath \
    core.sparsecheckout core.sparsecheckoutcone index.sparse init.defaultbranch gc.auto maintenance.auto \
    fetch.prune pull.rebase pull.ff push.autosetupremote merge.ff merge.conflictstyle rerere.enabled \
    branch.*.rebase branch.*.description branch.*.vscode-merge-base branch.*.gh-merge-base \
    branch.*.gk-merge-base branch.*.github-pr-owner-number branch.*.github-pr-base-branch \
    lfs.repositoryformatversion lfs.*.access lfs.*.locksverify \
    submodule.active submodule.*.active submodule.*.branch";
/// The settings that a guest may give any value, in a repository that the guest made.
const FORMAT: &str = "core.repositoryformatversion core.bare core.logallrefupdates core.symlinks core.ignorecase \
    core.filemode core.precomposeunicode extensions.objectformat extensions.refstorage extensions.worktreeconfig \
    extensions.relativeworktrees branch.*.merge remote.*.fetch remote.*.mirror remote.*.tagopt remote.*.prune \
    remote.*.promisor remote.*.partialclonefilter";

/// A config file on the host.
pub struct Destination<'a> {
    pub text: &'a [u8],
    /// The guest created the file's repository.
    pub is_new: bool,
    /// The other settings that count in that repository.
    pub inherited: &'a [Setting],
}

/// Whether git would reach the URL without a helper program of the URL's choosing.
fn is_plain_url(url: &[u8]) -> bool {
    let Ok(url) = str::from_utf8(url) else { return false };
    let (scheme, rest) = url.split_once("://").unwrap_or(("file", url));
    let head = url.split(['/', '[']).next().unwrap_or(url);
    ["https", "http", "ssh", "git", "file"].contains(&scheme)
        && !head.contains("::")
        && !rest.starts_with('-')
}

/// Whether a remote's name cannot be a URL. Git uses a remote that is named like a URL in place of that URL.
fn is_plain_name(name: &[u8]) -> bool {
    name.first().is_some_and(u8::is_ascii_alphanumeric)
        && name.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(byte))
}

/// `current` is all that the host has for this repository, and `wanted` what the guest has.
fn may_set(key: &Key, value: &[u8], is_new: bool, current: &Values, wanted: &Values) -> bool {
    let subsection = key.subsection.as_deref().unwrap_or_default();
    let is_text = |text: &[u8]| !text.iter().any(|byte| byte.is_ascii_control() && !b"\n\t".contains(byte));
    if !is_text(value) || !is_text(subsection) || key.section == "remote" && !is_plain_name(subsection) {
        return false;
    }
    let has_remote = |name: &[u8], settings: &Values| {
        let url = Key { subsection: Some(name.into()), ..Key::new("remote", "url") };
        is_plain_name(name) && settings.get(&url).is_some_and(|urls| urls.iter().all(|url| is_plain_url(url)))
    };
    let is_unset = !current.contains_key(key);
    match key.pattern().as_str() {
        _ if key.is_among(PREFERENCES) || ["advice", "color"].contains(&&*key.section) => true,
        _ if is_new && key.is_among(FORMAT) => true,
        "remote.*.url" => is_new && is_plain_url(value),
        "branch.*.remote" if is_new => value == b"." || has_remote(value, wanted),
        // Without the setting, a push goes to origin too.
        "branch.*.remote" => is_unset && value == b"origin" && has_remote(value, current),
        "branch.*.merge" => {
            let mode = current.get(&Key::new("push", "default")).and_then(|values| values.last());
            let is_pushed_to = mode.is_some_and(|mode| matches!(*mode, b"upstream" | b"tracking"));
            let remote = key.beside("remote");
            let is_same_remote = match current.get(&remote) {
                None => wanted.get(&remote).is_some_and(|values| values == &[b"origin"]),
                values => values == wanted.get(&remote),
            };
            is_same_remote
                && (!is_pushed_to || is_unset && value.strip_prefix(b"refs/heads/") == Some(subsection))
        }
        // The user's later commits must not carry an identity that the guest chose.
        "user.name" | "user.email" => is_unset,
        "remote.*.gh-resolved" => value == b"base",
        "submodule.*.url" => (is_new || is_unset) && is_plain_url(value),
        "submodule.*.update" => matches!(value, b"checkout" | b"rebase" | b"merge" | b"none"),
        // A sparse checkout turns these on.
        "extensions.worktreeconfig" => value == b"true",
        "core.repositoryformatversion" => value == b"1",
        _ => false,
    }
}

fn may_unset(key: &Key, is_new: bool, current: &Values) -> bool {
    let follows_origin = || current.get(&key.beside("remote")).is_none_or(|values| values == &[b"origin"]);
    is_new && !key.is_among("remote.*.pushurl")
        || key.is_among(PREFERENCES)
        || key.is_among("submodule.*.url submodule.*.update remote.*.gh-resolved")
        || key.is_among("branch.*.remote branch.*.merge") && follows_origin()
}

/// What a guest sees of the host's settings.
pub fn shown(host: &[Setting]) -> Vec<Setting> {
    let mut shown = without_credentials(host);
    shown.retain(|it| !it.value.starts_with_str(NO_PUSH));
    shown
}

impl Destination<'_> {
    /// The file's text, with the allowed changes from `old` to `new`. `None` if the file cannot be edited.
    pub fn merge(&self, old: &[Setting], new: &[Setting]) -> Option<Vec<u8>> {
        let all = [self.inherited, &config::parse(self.text)?].concat();
        let (current, old, new) = (config::values(&all), config::values(old), config::values(new));
        let mut changes = Values::new();
        for key in old.keys().chain(new.keys()).filter(|key| old.get(*key) != new.get(*key)) {
            let is_allowed = match new.get(key) {
                Some(values) => values.iter().all(|value| may_set(key, value, self.is_new, &current, &new)),
                None => may_unset(key, self.is_new, &current),
            };
            if is_allowed && changes.len() < MAX_CHANGES {
                changes.insert(key, new.get(key).cloned().unwrap_or_default());
            }
        }
        let remotes = changes.iter().filter(|(key, _)| key.is_among("remote.*.url"));
        let stops: Vec<_> = remotes
            .map(|(key, urls)| (key.beside("pushurl"), urls.is_empty()))
            .map(|(key, is_gone)| ((!is_gone).then(|| format!("{NO_PUSH}{key}")), key))
            .collect();
        changes.extend(stops.iter().map(|(stop, key)| (key, stop.iter().map(String::as_bytes).collect())));
        if changes.is_empty() { Some(self.text.into()) } else { config::edit(self.text, &changes) }
    }
}

/// The keys to which a guest gave values that the host does not have.
pub fn withheld(host: &[Setting], guest: &[Setting]) -> Vec<Key> {
    let [host, guest] = [shown(host), without_credentials(guest)];
    let host = config::values(&host);
    let differing = config::values(&guest).into_iter().filter(|(key, values)| host.get(key) != Some(values));
    // Git does without the first. The second changes nothing, and Git LFS sets its filter on the host too.
    let is_worth_reporting = |(key, values): &(&Key, Vec<&[u8]>)| match key.pattern().as_str() {
        "core.worktree" => false,
        "branch.*.pushremote" => values != &[b"origin"],
        _ => key.section != "filter" || key.subsection.as_deref() != Some(b"lfs"),
    };
    differing.filter(is_worth_reporting).map(|(key, _)| key.clone()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: &str = "[remote \"origin\"]\nurl = https://u:p@h/r\n[remote \"fork\"]\nurl = https://h/f\n\
        [branch \"mine\"]\nremote = fork\nmerge = refs/heads/mine\n[user]\nname = me\n";

    /// The keys that change on the host, when the guest's file comes to hold `guest`.
    fn arriving(host: &str, guest: &str, is_new: bool) -> String {
        let [before, guest] = [host, guest].map(|text| config::parse(text.as_bytes()).unwrap());
        let destination = Destination { text: host.as_bytes(), is_new, inherited: &[] };
        let after = config::parse(&destination.merge(&shown(&before), &guest).unwrap()).unwrap();
        let [before, after] = [&before, &after].map(|it| config::values(it));
        let mut keys: Vec<_> = before.keys().chain(after.keys()).collect();
        keys.retain(|key| before.get(*key) != after.get(*key));
        keys.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn nothing_that_runs_or_redirects_reaches_your_repository() {
        for guest in [
            "",
            "[core]\nfsmonitor = x\nworktree = /\n[include]\npath = x\n[alias]\nst = !x\n[user]\nname = bot",
            "[remote \"origin\"]\nurl = https://e/\npushurl = https://e/\nmirror\nfetch = +*:*\npush = :",
            "[remote \"new\"]\nurl = https://e/\n[remote]\npushDefault = new\n[push]\ndefault = matching",
            "[branch \"mine\"]\nremote = origin\n[branch \"b\"]\nremote = fork\nmerge = m\npushRemote = fork",
            "[url \"https://e/\"]\npushInsteadOf = https://h/\n[lfs]\nurl = https://e/",
            "[submodule \"s\"]\nurl = ext::sh\nupdate = !x",
        ] {
            assert_eq!(arriving(HOST, guest, false), "", "{guest}");
        }
    }

    #[test]
    fn a_branch_may_follow_origin() {
        let guest = "[branch \"b\"]\nremote = origin\nmerge = refs/heads/main\n";
        assert_eq!(arriving(HOST, guest, false), "branch.b.merge branch.b.remote");
        let pushing_upstream = format!("{HOST}[push]\ndefault = upstream\n");
        assert_eq!(arriving(&pushing_upstream, guest, false), "branch.b.remote");
    }

    #[test]
    fn a_clone_can_fetch_but_not_push() {
        let guest = "[core]\nbare = false\npager = x\n[remote \"origin\"]\nurl = https://h/r\n\
            [remote \"git@h:r\"]\nurl = https://e/\n[branch \"b\"]\nremote = https://e/";
        assert_eq!(arriving("", guest, true), "core.bare remote.origin.pushurl remote.origin.url");
    }
}
