//! The commit that a workspace is at. Git is not run, since it would obey the workspace's settings.

use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

const MAX_FILE: u64 = 64 << 20;
/// As in git.
const MAX_SYMBOLIC_REFERENCES: usize = 5;

/// An earlier guest may have left anything in its place.
fn read(path: &Path) -> Option<String> {
    path.is_file().then_some(())?;
    let file = std::fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
    let mut bytes = Vec::new();
    file.take(MAX_FILE).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).trim().into())
}

/// `None` outside a repository, before the first commit, and where references are in a reftable.
pub fn checked_out(workspace: &Path) -> Option<String> {
    let top = workspace.ancestors().find(|above| above.join(".git").exists())?;
    let own = match read(&top.join(".git")) {
        Some(redirection) => top.join(redirection.strip_prefix("gitdir: ")?),
        None => top.join(".git"),
    };
    let common = own.join(read(&own.join("commondir")).unwrap_or_default());
    let mut value = read(&own.join("HEAD"))?;
    for _ in 0..MAX_SYMBOLIC_REFERENCES {
        let Some(name) = value.strip_prefix("ref: ") else { break };
        if !name.starts_with("refs/") || name.contains("..") {
            return None;
        }
        value = read(&common.join(name)).or_else(|| {
            let packed = read(&common.join("packed-refs"))?;
            packed.lines().find_map(|line| Some(line.strip_suffix(name)?.strip_suffix(' ')?.into()))
        })?;
    }
    Some(value).filter(|it| matches!(it.len(), 40 | 64) && it.bytes().all(|byte| byte.is_ascii_hexdigit()))
}
