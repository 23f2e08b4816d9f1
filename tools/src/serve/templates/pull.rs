//! Pulls images. That needs a process with one thread, so `cloison image pull` does it.

use crate::image::Reference;
use crate::serve::{Error, Result, Settings};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;
use serde_json::json;
use std::process::{Command, Stdio};

/// `fromImageRegistry`
#[derive(Clone, Deserialize)]
pub struct Login {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    username: String,
    #[serde(default)]
    password: String,
}

impl Login {
    pub fn check(&self) -> Result<()> {
        match self.kind.as_str() {
            "registry" => Ok(()),
            kind => Err(Error::not_implemented(&format!(
                "logins of the type {kind:.20}: give a username and a password"
            ))),
        }
    }

    /// A directory with Docker's config.json.
    fn write(&self, settings: &Settings, image: &str) -> anyhow::Result<tempfile::TempDir> {
        let host = Reference::parse(image)?.host;
        let server = if host == "docker.io" { "https://index.docker.io/v1/" } else { &host };
        let auth = BASE64_STANDARD.encode(format!("{}:{}", self.username, self.password));
        let directory = tempfile::tempdir_in(&settings.directory)?;
        std::fs::write(
            directory.path().join("config.json"),
            json!({"auths": {server: {"auth": auth}}}).to_string(),
        )?;
        Ok(directory)
    }
}

/// Returns the image's id. It blocks. Without `login`, the operator's logins are used.
pub fn pull(settings: &Settings, image: &str, login: Option<&Login>) -> Result<String> {
    let config = login.map(|login| login.write(settings, image)).transpose()?;
    let output = Command::new(&settings.launcher.binary)
        .args(["image", "pull", "--quiet", "--", image])
        .envs(config.iter().map(|directory| ("DOCKER_CONFIG", directory.path())))
        .stdin(Stdio::null())
        .output()?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).trim().into());
    }
    let said = String::from_utf8_lossy(&output.stderr);
    let cause = said.lines().last().unwrap_or("the pull has failed").trim_start_matches("cloison: ");
    Err(Error::not_found(format!("template '{image}' not found: {cause}")))
}
