//! The AppArmor profile that lets cloison make user namespaces.

use crate::cli::verbs::output::print;
use crate::host::SYSTEM_PATH;
use crate::text::{is_unprintable, sha256};
use anyhow::{Context, Result, ensure};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const PROFILE: &str = include_str!("../../../../package/cloison.apparmor");
const HEADING: &str = "profile cloison /usr/{,local/}bin/cloison ";
const DIRECTORY: &str = "/etc/apparmor.d";

/// The name and text of the profile for a binary. One outside the usual places gets a profile of its own, so that it
/// replaces no other.
fn profile_for(binary: &str) -> Result<(String, String)> {
    if matches!(binary, "/usr/bin/cloison" | "/usr/local/bin/cloison") {
        return Ok((super::NAME.into(), PROFILE.into()));
    }
    let special = binary.chars().find(|it| r#""\*?[]{}^"#.contains(*it) || is_unprintable(*it));
    ensure!(
        special.is_none(),
        "AppArmor would take {binary:?} for a pattern: move cloison to a plainer path"
    );
    let name = format!("{}-{}", super::NAME, &sha256(&[binary.as_bytes()])[..12]);
    let text = PROFILE.replace(HEADING, &format!("profile {name} \"{binary}\" "));
    Ok((name, text))
}

/// Why this host has no use for the profile, if it has none.
fn why_needless() -> Option<&'static str> {
    let enabled = std::fs::read_to_string("/sys/module/apparmor/parameters/enabled");
    if !enabled.is_ok_and(|it| it.trim() == "Y") {
        return Some("AppArmor is off");
    }
    (!Path::new(DIRECTORY).join("abi/4.0").exists()).then_some("AppArmor 4 is not installed")
}

fn load(text: &str) -> Result<()> {
    let mut command = Command::new("apparmor_parser");
    command.args(["--replace", "--skip-cache"]).env("PATH", format!("/usr/sbin:/sbin:{SYSTEM_PATH}"));
    let mut parser =
        command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().context("cannot run apparmor_parser")?;
    // If it does not read, its status says why.
    let _ = parser.stdin.take().map(|mut input| input.write_all(text.as_bytes()));
    let output = parser.wait_with_output().context("cannot wait for apparmor_parser")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

pub fn install(binary: &str, file: Option<PathBuf>, dry_run: bool) -> Result<u8> {
    let (name, text) = profile_for(binary)?;
    if dry_run {
        return print(text.trim_end());
    }
    if let Some(reason) = why_needless() {
        return print(format_args!("{reason}, so cloison needs no profile"));
    }
    ensure!(rustix::process::geteuid().is_root(), "only root can load an AppArmor profile: use sudo");
    // It is loaded first, since a file that the parser refuses would fail apparmor.service at each boot.
    load(&text).context("cannot load the profile")?;
    let path = file.unwrap_or_else(|| Path::new(DIRECTORY).join(name));
    super::replace(&path, &text).with_context(|| format!("cannot write {}", path.display()))?;
    print(format_args!("Loaded {}, which lets {binary} make user namespaces", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_binary_elsewhere_gets_a_profile_for_its_path_alone() {
        assert_eq!(profile_for("/usr/bin/cloison").unwrap(), ("cloison".into(), PROFILE.into()));
        let (name, text) = profile_for("/home/a b/cloison").unwrap();
        assert!(text.contains(&format!("\nprofile {name} \"/home/a b/cloison\" flags=(unconfined) {{\n")));
        assert_ne!(name, profile_for("/opt/cloison").unwrap().0);
        for path in ["/tmp/**", "/a\" {}", "/a\nb", "/@{HOME}"] {
            assert!(profile_for(path).is_err(), "{path}");
        }
    }
}
