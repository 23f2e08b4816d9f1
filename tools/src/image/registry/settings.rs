//! The caller's settings for registries: mirrors, credentials, certificates and proxies.

use super::url::Url;
use crate::host::SYSTEM_PATH;
use crate::image::reference::DOCKER_HUB;
use anyhow::{Context, Result, anyhow, ensure};
use docker_credential::{CredentialRetrievalError, DockerCredential};
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig};

const MIRRORS: &str = "CLOISON_REGISTRY_MIRRORS";
const HELPER_PATH: &str = "CLOISON_CREDENTIAL_HELPER_PATH";
/// What `docker login` calls Docker Hub.
const DOCKER_HUB_LOGIN: &str = "https://index.docker.io/v1/";

#[derive(Serialize, Deserialize)]
pub enum Credential {
    Password { user: String, password: String },
    IdentityToken(String),
}

/// Those of a rootless dockerd, and of the system's.
fn docker_directories() -> impl Iterator<Item = PathBuf> {
    let chosen = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let own = chosen.or_else(|| Some(std::env::home_dir()?.join(".config")));
    own.into_iter().chain(["/etc".into()]).map(|directory| directory.join("docker"))
}

/// The mirrors of a registry, in the order in which they are tried.
pub fn mirrors(host: &str) -> Result<Vec<Url>> {
    if let Some(list) = std::env::var_os(MIRRORS) {
        return parse_mirrors(&list.to_string_lossy(), host).with_context(|| format!("your {MIRRORS}"));
    }
    let mut mirrors = Vec::new();
    for path in docker_directories().map(|it| it.join("daemon.json")).filter(|_| host == DOCKER_HUB) {
        let settings = std::fs::read(&path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        let settings: serde_json::Value = settings.unwrap_or_default();
        for url in settings["registry-mirrors"].as_array().into_iter().flatten().filter_map(|it| it.as_str())
        {
            mirrors.push(Url::parse(url).with_context(|| format!("a mirror in {}", path.display()))?);
        }
    }
    Ok(mirrors)
}

/// `[REGISTRY=]URL`, with commas between them.
fn parse_mirrors(list: &str, host: &str) -> Result<Vec<Url>> {
    let entries = list.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    let entries = entries.map(|entry| entry.split_once('=').unwrap_or((DOCKER_HUB, entry)));
    entries.filter(|(registry, _)| *registry == host).map(|(_, url)| Url::parse(url)).collect()
}

/// What `docker login` has kept for a registry. No other thread may be running.
pub fn credential(host: &str) -> Result<Option<Credential>> {
    let server = if host == DOCKER_HUB { DOCKER_HUB_LOGIN } else { host };
    let look_up = || look_up_credential(server).map_err(|error| format!("{error:#}"));
    crate::jail::process::run_in_child(look_up)?.map_err(|message| anyhow!(message))
}

/// Changes this process's `PATH` and directory, since a guest may have written a program in either.
fn look_up_credential(server: &str) -> Result<Option<Credential>> {
    let chosen = std::env::var_os("DOCKER_CONFIG").filter(|it| !it.is_empty()).map(PathBuf::from);
    let Some(directory) = chosen.or_else(|| Some(std::env::home_dir()?.join(".docker"))) else {
        return Ok(None);
    };
    let path = directory.join("config.json");
    let config = match std::fs::read(&path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        outcome => outcome.with_context(|| format!("cannot read {}", path.display()))?,
    };
    let trusted = std::env::var_os(HELPER_PATH).unwrap_or_default();
    let trusted = std::env::split_paths(&trusted).filter(|directory| directory.is_absolute());
    let search_path = std::env::join_paths(trusted.chain(std::env::split_paths(SYSTEM_PATH)))?;
    // SAFETY: this is a child process with one thread.
    unsafe { std::env::set_var("PATH", search_path) };
    std::env::set_current_dir("/")?;
    match docker_credential::get_credential_from_reader(&config[..], server) {
        Ok(DockerCredential::IdentityToken(token)) => Ok(Some(Credential::IdentityToken(token))),
        Ok(DockerCredential::UsernamePassword(user, password)) => {
            Ok((!user.is_empty() || !password.is_empty()).then_some(Credential::Password { user, password }))
        }
        Err(CredentialRetrievalError::NoCredentialConfigured) => Ok(None),
        Err(CredentialRetrievalError::HelperFailure { helper, stdout, stderr }) => {
            let said = if stderr.trim().is_empty() { stdout.trim() } else { stderr.trim() };
            ensure!(stdout.starts_with("credentials not found"), "{helper} failed: {said:.300}");
            Ok(None)
        }
        Err(CredentialRetrievalError::HelperCommunicationError) => Err(anyhow!(
            "the credential helper of {} is not in {SYSTEM_PATH} or {HELPER_PATH}",
            path.display()
        )),
        Err(error) => Err(anyhow!("{}: {error}", path.display())),
    }
}

/// The host's authorities, or those of `SSL_CERT_FILE` and `SSL_CERT_DIR`, with what Docker's `certs.d` has for this server.
pub fn tls(url: &Url) -> Result<TlsConfig> {
    let native = rustls_native_certs::load_native_certs().certs;
    let mut roots: Vec<_> = native.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
    let mut client = None;
    for directory in docker_directories().map(|it| it.join("certs.d").join(url.authority())) {
        for path in std::fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()) {
            let context = || format!("cannot use {}", path.display());
            match path.extension().and_then(|extension| extension.to_str()) {
                Some("crt") => roots.extend(certificates(&path).with_context(context)?),
                Some("cert") if client.is_none() => {
                    client = client_certificate(&path).with_context(context)?
                }
                _ => {}
            }
        }
    }
    ensure!(
        !roots.is_empty(),
        "this host has no certificate authorities: install them, or set SSL_CERT_FILE"
    );
    #[expect(deprecated, reason = "ring has no post-quantum key exchange")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let builder = TlsConfig::builder().unversioned_rustls_crypto_provider(provider);
    Ok(builder.root_certs(RootCerts::new_with_certs(&roots)).client_cert(client).build())
}

fn certificates(path: &Path) -> Result<Vec<Certificate<'static>>> {
    let mut certificates = Vec::new();
    for item in ureq::tls::parse_pem(&std::fs::read(path)?) {
        if let PemItem::Certificate(certificate) = item? {
            certificates.push(certificate);
        }
    }
    Ok(certificates)
}

/// `None` if the key is another user's, such as dockerd's.
fn client_certificate(path: &Path) -> Result<Option<ClientCert>> {
    let key = match std::fs::read(path.with_extension("key")) {
        Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => return Ok(None),
        outcome => outcome.context("its .key file")?,
    };
    Ok(Some(ClientCert::new_with_certs(&certificates(path)?, PrivateKey::from_pem(&key)?)))
}

/// The proxy for a server, by the same rules as for a guest's connections.
pub fn proxy(url: &Url) -> Result<Option<ureq::Proxy>> {
    if url.is_loopback() {
        return Ok(None);
    }
    let read = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().into_owned());
    let proxies = gofer::net::Proxies::from_variables(read).map_err(|message| anyhow!(message))?;
    let Some(variable) = proxies.variable_for_tls(&url.host(), url.port()) else { return Ok(None) };
    // Where there is a proxy, it is often the only one that can resolve a name.
    let address = read(variable).unwrap_or_default().trim().replacen("socks5://", "socks5h://", 1);
    ureq::Proxy::new(&address).map(Some).map_err(|_| anyhow!("your {variable} is malformed"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mirror_is_docker_hubs_unless_it_names_a_registry() {
        let list = "https://a.test, quay.test=https://b.test/quay,http://127.0.0.1:5000,";
        let of =
            |host| Vec::from_iter(parse_mirrors(list, host).unwrap().iter().map(|it| it.uri().to_string()));
        assert_eq!(of(DOCKER_HUB), ["https://a.test/", "http://127.0.0.1:5000/"]);
        assert_eq!(of("quay.test"), ["https://b.test/quay"]);
        assert!(of("other.test").is_empty() && parse_mirrors("a.test", DOCKER_HUB).is_err());
    }
}
