//! What a build does, with every variable expanded. An action, as JSON, is a part of its key in the cache of steps.

use client::protocol::ModeChange;
use serde::Serialize;

pub struct Step {
    pub line: usize,
    pub text: String,
    /// `None` for an instruction that only changes the configuration.
    pub action: Option<Action>,
}

#[derive(Serialize)]
pub enum Action {
    Run(Run),
    Copy(Copy),
    MakeDirectory { path: String, user: String },
}

/// Where files come from. The key has their digests instead.
#[derive(Clone, Copy, Default)]
pub enum Origin {
    #[default]
    Context,
    /// An index into the plan's stages. An image is a stage with no steps.
    Stage(usize),
}

#[derive(Serialize)]
pub struct Run {
    pub arguments: Vec<String>,
    pub environment: Vec<String>,
    pub directory: String,
    pub user: String,
    pub has_network: bool,
    pub mounts: Vec<Mount>,
}

#[derive(Serialize)]
pub struct Mount {
    pub target: String,
    pub is_read_only: bool,
    pub kind: MountKind,
}

#[derive(Serialize)]
pub enum MountKind {
    Bind {
        #[serde(skip)]
        origin: Origin,
        source: String,
    },
    Cache(Cache),
    Tmpfs {
        size: u64,
    },
    /// A here-document that starts with `#!`.
    Script(String),
}

#[derive(Serialize)]
pub struct Cache {
    pub id: String,
    /// No other build may use it meanwhile.
    pub is_locked: bool,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

#[derive(Serialize)]
pub struct Copy {
    #[serde(skip)]
    pub origin: Origin,
    pub sources: Vec<Source>,
    /// The rules of `--exclude`.
    pub excluded: Vec<String>,
    /// Absolute. It ends in a slash if it must be a directory.
    pub destination: String,
    pub owner: Option<String>,
    pub modes: Vec<ModeChange>,
}

#[derive(Serialize)]
pub enum Source {
    /// It may have wildcards. With `unpacks`, a tar archive is extracted.
    Path {
        pattern: String,
        /// For `--parents`: `pattern` is a directory, and this is the pattern of what is taken from it.
        below: Option<String>,
        unpacks: bool,
    },
    Text {
        name: String,
        contents: String,
    },
    Url {
        url: String,
        checksum: Option<String>,
        unpacks: bool,
    },
}

impl Action {
    pub fn origins(&self) -> Vec<Origin> {
        let of_mount =
            |mount: &Mount| if let MountKind::Bind { origin, .. } = mount.kind { Some(origin) } else { None };
        match self {
            Self::Run(run) => run.mounts.iter().filter_map(of_mount).collect(),
            Self::Copy(copy) => vec![copy.origin],
            Self::MakeDirectory { .. } => Vec::new(),
        }
    }
}
