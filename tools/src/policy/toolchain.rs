//! Where toolchains live in a user's home directory.
//!
//! Only the paths listed here are shared, so an unknown credential file beside them is not.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Toolchain {
    Rust,
    Python,
    Node,
    Go,
}

/// The variable that overrides a directory's location, its default location in the home directory, and the entries to
/// share.
type ToolchainDir = (Option<&'static str>, &'static str, &'static [&'static str]);

const WHOLE: &[&str] = &[""];
/// Files within those parts that may hold a token.
pub const CREDENTIALS: [&str; 3] = ["/*/pip.conf", "/*/*/etc/npmrc", "/*/.git/config"];
/// Cargo needs this file for mirrors and linkers. It is shared only if it seems to hold no credential.
const CARGO_SETTINGS: &str = "config.toml";

/// What a toolchain adds to a sandbox.
#[derive(Default)]
pub struct Installation {
    /// Host paths to share, each at the same path in the guest.
    pub paths: Vec<PathBuf>,
    pub variables: Vec<(&'static str, OsString)>,
    /// Variables that point to the default locations, for a guest whose home directory is not the caller's.
    pub default_directories: Vec<(&'static str, OsString)>,
}

fn may_hold_credential(path: &Path) -> bool {
    let is_suspect =
        |text: String| ["token", "secret", "password", "key", "@"].iter().any(|word| text.contains(word));
    std::fs::read_to_string(path).map(|text| text.to_lowercase()).map_or(true, is_suspect)
}

impl Toolchain {
    pub const ALL: [Self; 4] = [Self::Rust, Self::Python, Self::Node, Self::Go];

    pub fn name(self) -> &'static str {
        match self {
            Self::Rust => "rust",
            Self::Python => "python",
            Self::Node => "node",
            Self::Go => "go",
        }
    }

    fn directories(self) -> &'static [ToolchainDir] {
        match self {
            Self::Rust => &[
                (Some("RUSTUP_HOME"), ".rustup", WHOLE),
                (Some("CARGO_HOME"), ".cargo", &["bin", "registry", "git", CARGO_SETTINGS]),
            ],
            Self::Python => &[
                (
                    Some("PYENV_ROOT"),
                    ".pyenv",
                    &["bin", "libexec", "shims", "versions", "version", "pyenv.d", "plugins"],
                ),
                (Some("UV_PYTHON_INSTALL_DIR"), ".local/share/uv/python", WHOLE),
                (Some("UV_TOOL_DIR"), ".local/share/uv/tools", WHOLE),
                (Some("UV_CACHE_DIR"), ".cache/uv", WHOLE),
                (Some("PIPX_HOME"), ".local/share/pipx", &["venvs", "shared"]),
                (Some("PIP_CACHE_DIR"), ".cache/pip", WHOLE),
                (Some("PYTHONUSERBASE"), ".local", &["bin", "lib"]),
            ],
            Self::Node => &[
                (Some("NVM_DIR"), ".nvm", &["versions", "alias", "nvm.sh", "nvm-exec"]),
                (Some("FNM_DIR"), ".local/share/fnm", &["node-versions", "aliases"]),
                (Some("VOLTA_HOME"), ".volta", &["bin", "tools"]),
                (Some("PNPM_HOME"), ".local/share/pnpm", WHOLE),
                (Some("COREPACK_HOME"), ".cache/node/corepack", WHOLE),
                (Some("npm_config_cache"), ".npm", &["_cacache"]),
                (None, ".npm-global", &["bin", "lib"]),
            ],
            Self::Go => &[
                (Some("GOROOT"), "sdk", WHOLE),
                (Some("GOPATH"), "go", &["bin", "pkg/mod", "pkg/sumdb"]),
                (Some("GOMODCACHE"), "go/pkg/mod", WHOLE),
                (Some("GOCACHE"), ".cache/go-build", WHOLE),
            ],
        }
    }

    /// Finds the parts of the toolchain that the caller has installed.
    pub fn find(self) -> Installation {
        let mut found = Installation::default();
        for (variable, default, parts) in self.directories() {
            let moved = variable.and_then(|name| Some((name, std::env::var_os(name)?)));
            let moved = moved.filter(|(_, value)| Path::new(value).is_absolute());
            let chosen = moved.as_ref().and_then(|(_, value)| std::env::split_paths(value).next());
            let Some(top) = chosen.or_else(|| Some(std::env::home_dir()?.join(default))) else { continue };
            // GOROOT stays unset, since each Go binary finds its own.
            let unset = variable.filter(|name| moved.is_none() && *name != "GOROOT" && top.exists());
            found.default_directories.extend(unset.map(|name| (name, top.clone().into())));
            found.variables.extend(moved);
            // A variable that names the home directory must not share all of it.
            let is_fit = |path: &PathBuf| {
                path.canonicalize()
                    .is_ok_and(|real| !super::home().is_some_and(|home| home.starts_with(real)))
                    && !(path.ends_with(CARGO_SETTINGS) && may_hold_credential(path))
            };
            found.paths.extend(parts.iter().map(|part| top.join(part).components().collect()).filter(is_fit));
        }
        found
    }
}
