//! The files that nobody expects to be kept: temporary ones, caches, and what tools note down for themselves.

/// What a guest creates directly in these is temporary. A directory that leads to a workspace there is not.
const TEMPORARY: [&str; 3] = ["/tmp", "/var/tmp", "/run"];
const SYSTEM: [&str; 5] = ["/dev", "/var/cache", "/var/lib/apt/lists", "/var/lock", "/var/log"];
/// The state of container engines, which no shared directory can hold.
#[rustfmt::skip]
const ENGINES: [&str; 8] = [
    "/etc/cni", "/etc/containers/networks", "/etc/docker/key.json", "/opt/containerd", "/var/lib/cni", "/var/lib/containerd",
    "/var/lib/containers", "/var/lib/docker",
];

/// Trailing components of scratch paths. They match anywhere, since variables can move most of them.
#[rustfmt::skip]
const PLACES: &[&str] = &[
    // Caches that the endings below miss.
    "__pycache__", "_cacache", "cache", "Cache", "caches", "CACHEDIR.TAG", ".ccache", "go-build", "gocache",
    // Shells, editors and desktops.
    ".dbus", ".fontconfig", ".lesshst", ".local/state", ".rnd", ".sudo_as_admin_successful", ".viminfo", ".wget-hsts",
    ".Xauthority", ".config/dconf", ".config/htop", ".config/procps", ".config/pulse", ".local/share/nano",
    ".local/share/recently-used.xbel", ".emacs.d/auto-save-list", ".parallel", ".nv", ".texlive", ".pki",
    // Version control. A repository above the workspace has its own messages.
    ".git", ".gitconfig", ".ssh/known_hosts", ".ssh/known_hosts.old", ".subversion", ".gnupg/pubring.kbx",
    ".gnupg/pubring.kbx~", ".gnupg/random_seed", ".gnupg/trustdb.gpg",
    // Rust and Go.
    "git/checkouts", "git/db", "registry/index", "registry/src", ".package-cache-mutate", ".rustup/downloads",
    ".rustup/settings.toml", ".rustup/tmp", ".rustup/update-hashes", "pkg/mod", "pkg/sumdb", "go/telemetry",
    // Python.
    ".conda/environments.txt", ".config/matplotlib", ".matplotlib", ".ipython", ".keras/keras.json",
    ".local/share/jupyter/runtime", ".local/share/virtualenv", ".pyenv/shims", ".pylint.d", ".python-eggs",
    // JavaScript.
    ".npm", ".node-gyp", ".babel.json", ".config/configstore", ".config/nextjs-nodejs", ".config/yarn", ".yarn",
    ".yarnrc", ".pnpm-state", ".pnpm-store", "pnpm/store", "pnpm/.tools", ".config/chromium", ".config/google-chrome",
    ".mozilla",
    // Other languages.
    ".gradle", ".ivy2", ".java", ".m2/repository", ".m2/wrapper", ".sbt", ".kotlin", ".android", ".dotnet", ".nuget",
    ".local/share/NuGet", ".aspnet", ".gem/specs", ".local/share/gem/specs", ".cpan", ".cpanm", ".cmake/packages",
    ".cabal/packages", ".stack", ".hex", ".dart-tool", ".terraform.d",
];

const ENDINGS: &[&str] = &["-cache", "_cache", ".cache", ".pyc", ".lock", ".pid", ".swp", ".tmp"];
/// These pin a project's dependencies, and are not locks.
#[rustfmt::skip]
const LOCKFILES: &[&str] = &[
    "bun.lock", "Cargo.lock", "composer.lock", "deno.lock", "flake.lock", "Gemfile.lock", "mix.lock", "pdm.lock",
    "Pipfile.lock", "pixi.lock", "poetry.lock", "pubspec.lock", "uv.lock", "yarn.lock",
];
/// Endings that count only for names that start with a dot.
const HIDDEN_ENDINGS: &[&str] = &["history", "_hist"];
const BEGINNINGS: &[&str] = &[".zcompdump", ".v8flags", "hsperfdata_"];

/// Whether the path itself is scratch. The caller must check the directories above it.
pub fn is_scratch(path: &[u8], is_guests: bool) -> bool {
    let start = path.iter().rposition(|byte| *byte == b'/').unwrap_or(0);
    let (directory, name) = (&path[..start], path.get(start + 1..).unwrap_or_default());
    let ends_in = |known: &&str| path.strip_suffix(known.as_bytes()).is_some_and(|rest| rest.ends_with(b"/"));
    let has_ending = |endings: &[&str]| endings.iter().any(|ending| name.ends_with(ending.as_bytes()));
    is_guests && TEMPORARY.iter().any(|known| known.as_bytes() == directory)
        || SYSTEM.iter().chain(&ENGINES).any(|known| known.as_bytes() == path)
        || PLACES.iter().any(ends_in)
        || has_ending(ENDINGS) && !LOCKFILES.iter().any(ends_in)
        || name.starts_with(b".") && has_ending(HIDDEN_ENDINGS)
        || BEGINNINGS.iter().any(|beginning| name.starts_with(beginning.as_bytes()))
}
