//! The user's git settings, and the part of them that a guest gets.

use super::HostFiles;
use gix_config::file::{Metadata, includes, init};
use gix_config::path::interpolate;
use gofer::git::config::{self, Key, Setting};
use gofer::git::programs::Files;
use std::ffi::OsStr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

const SYSTEM_FILE: &str = "/etc/gitconfig";
/// The settings that a guest gets: those that decide what a commit holds and who made it.
const PASSED: &str = "user.name user.email author.name author.email committer.name committer.email \
    core.autocrlf core.eol core.safecrlf init.defaultbranch pull.rebase pull.ff merge.ff \
    filter.*.clean filter.*.smudge filter.*.process filter.*.required";
const VARIABLES: [(&str, &str, &str); 4] = [
    ("GIT_AUTHOR_NAME", "author", "name"),
    ("GIT_AUTHOR_EMAIL", "author", "email"),
    ("GIT_COMMITTER_NAME", "committer", "name"),
    ("GIT_COMMITTER_EMAIL", "committer", "email"),
];
/// The settings that name a list of patterns, each with that file's default path.
const LISTS: [(&str, &str); 2] = [("excludesfile", "git/ignore"), ("attributesfile", "git/attributes")];

fn variable(name: &str) -> Option<PathBuf> {
    std::path::absolute(std::env::var_os(name)?).ok()
}

fn config_home() -> Option<PathBuf> {
    variable("XDG_CONFIG_HOME").or_else(|| Some(std::env::home_dir()?.join(".config")))
}

/// The files of the system's and the user's settings, in order, each with whether git reads it in this environment.
pub fn files() -> Vec<(PathBuf, bool)> {
    let has_system = std::env::var_os("GIT_CONFIG_NOSYSTEM").is_none_or(|it| it.is_empty() || it == "0");
    let (system, global) = (variable("GIT_CONFIG_SYSTEM"), variable("GIT_CONFIG_GLOBAL"));
    let files = [
        (Some(SYSTEM_FILE.into()), has_system && system.is_none()),
        (Some("/usr/local/etc/gitconfig".into()), has_system && system.is_none()),
        (system, has_system),
        (config_home().map(|it| it.join("git/config")), global.is_none()),
        (std::env::home_dir().map(|it| it.join(".gitconfig")), global.is_none()),
        (global, true),
    ];
    files.into_iter().filter_map(|(path, is_read)| Some((path?, is_read))).collect()
}

fn files_in_use() -> Vec<PathBuf> {
    files().into_iter().filter(|it| it.1).map(|it| it.0).collect()
}

/// The settings of these files, with the includes whose conditions hold in this repository.
fn effective(files: &[PathBuf], git_directory: Option<&Path>) -> Option<Vec<Setting>> {
    let (home, head) = (std::env::home_dir(), git_directory.and_then(|it| HostFiles.read(&it.join("HEAD"))));
    let branch =
        head.as_ref().and_then(|head| str::from_utf8(head.strip_prefix(b"ref: ")?.trim_ascii()).ok());
    let branch = branch.and_then(|name| gix_ref::FullName::try_from(name).ok());
    let places = interpolate::Context { home_dir: home.as_deref(), ..Default::default() };
    let conditions = includes::conditional::Context {
        git_dir: git_directory,
        branch_name: branch.as_ref().map(AsRef::as_ref),
    };
    let includes = includes::Options {
        err_on_missing_config_path: false,
        ..includes::Options::follow(places, conditions)
    };
    let files = files
        .iter()
        .filter(|path| path.is_file())
        .map(|path| Metadata::from(gix_config::Source::User).at(path));
    let file = gix_config::File::from_paths_metadata(
        files,
        init::Options { includes, lossy: false, ignore_io_errors: true },
    );
    config::parse(&file.ok()??.to_bstring())
}

/// Files for the guest's home directory, by their paths in it. `trusted` is a worktree that is not the guest's own.
/// Git is to ignore new files at `unwanted`, such as hooks, which the host will not have and must not check out.
pub fn for_guest(
    repository: Option<[&Path; 2]>,
    trusted: Option<&Path>,
    unwanted: &[&Path],
) -> Vec<(PathBuf, Vec<u8>)> {
    let mut files = files_in_use();
    let git_dir = repository.map(|[git_dir, _]| git_dir);
    let global = effective(&files, git_dir).unwrap_or_default();
    // The repository's config may include a file that the guest cannot see.
    files.extend(repository.map(|[_, common]| common.join("config")));
    let all = effective(&files, git_dir).unwrap_or_else(|| global.clone());

    let is_passed =
        |key: &Key| key.is_among(PASSED) && key.subsection.as_ref().is_none_or(|name| name == b"lfs");
    let setting = |section, name, value| Setting { key: Key::new(section, name), value };
    let from_environment =
        |(variable, section, name)| Some(setting(section, name, std::env::var_os(variable)?.into_vec()));
    let mut passed = Vec::from_iter(from_environment(("EMAIL", "user", "email")));
    // The guest reads /etc/gitconfig itself. If that has every setting, its home directory stays empty.
    let system = effective(&[SYSTEM_FILE.into()], git_dir).unwrap_or_default();
    let [all, system] =
        [all, system].map(|it| Vec::from_iter(it.into_iter().filter(|it| is_passed(&it.key))));
    passed.extend(Some(all).filter(|all| *all != system).into_iter().flatten());
    passed.extend(VARIABLES.into_iter().filter_map(from_environment));
    passed.extend(trusted.map(|top| setting("safe", "directory", top.as_os_str().as_bytes().into())));

    // Only the user's own settings may name a file to show: a repository may have come from anywhere.
    let [mut ignored, attributes] = LISTS.map(|(name, default)| {
        let named = config::last(&global, "core", name).map(|path| Path::new(OsStr::from_bytes(path)));
        let path = named
            .map_or_else(|| Some(config_home()?.join(default)), |it| crate::policy::values::expand(it).ok());
        let text = path.filter(|it| it.is_absolute()).and_then(|path| HostFiles.read(&path));
        (Path::new(".config").join(default), text.unwrap_or_default())
    });
    for path in unwanted {
        let escaped = |byte: &u8| br"\*?[ ".contains(byte).then_some(b'\\').into_iter().chain([*byte]);
        ignored.1.extend(b"\n/".iter().copied().chain(path.as_os_str().as_bytes().iter().flat_map(escaped)));
    }
    let mut files =
        vec![(".gitconfig".into(), config::write(&passed).unwrap_or_default()), ignored, attributes];
    files.retain(|(_, text)| !text.is_empty());
    files
}

/// The system's and the user's settings, without conditional includes.
pub fn settings() -> Vec<Setting> {
    effective(&files_in_use(), None).unwrap_or_default()
}
