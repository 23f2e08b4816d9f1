//! `cloison serve`

use crate::cli::flags::NetworkFlags;
use crate::cli::{Global, logger};
use crate::policy::values::{self, Variable};
use crate::serve::ceiling::{self, Ceiling};
use crate::serve::peers::Peers;
use crate::serve::registry::Registry;
use crate::serve::{self, Listeners, Settings, state, tokens};
use crate::{Launcher, Policy, host};
use anyhow::{Context, Result, ensure};
use axum::http::Uri;
use clap::builder::{OsStringValueParser, TypedValueParser};
use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

const EXAMPLES: &str = "\
Examples:
  cloison serve
  cloison serve --template python:3.12 --allow-host pypi.org --allow-host files.pythonhosted.org
  cloison serve --network open --memory 2G --max-sandboxes 50
  cloison serve --listen 0.0.0.0:443 --url https://box.example.com --tls-cert chain.pem --tls-key key.pem";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The address to listen on. Any but loopback needs --tls-cert or --insecure
    #[arg(long, value_name = "ADDR:PORT", default_value = "127.0.0.1:49980")]
    listen: SocketAddr,
    /// Where clients reach the server, if not at the address that it listens on
    #[arg(long, value_parser = parse_url)]
    url: Option<Uri>,
    /// Serve HTTPS with this chain of certificates, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The private key of --tls-cert, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Serve plain HTTP beyond loopback, where the key and all data can be overheard
    #[arg(long, conflicts_with = "tls_cert")]
    insecure: bool,
    /// Read the key from this file [default: one that is made at the first start]
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// The image that the template `base` stands for [default: one that is built on first use]
    #[arg(long, value_name = "IMAGE")]
    template: Option<String>,
    /// Take the ceiling from this TOML file. Flags add to its lists, and replace its other values
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Set a variable in every sandbox, or pass one in from your environment
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    #[arg(value_parser = OsStringValueParser::new().try_map(Variable::parse))]
    env: Vec<Variable>,

    /// Let requests name these images, with * for any text
    #[arg(long, value_name = "PATTERN", default_value = "docker.io/*", help_heading = "Ceiling")]
    allow_image: Vec<String>,
    /// How many sandboxes may run at once
    #[arg(long, value_name = "NUMBER", default_value = "1000", value_parser = values::parse_count)]
    #[arg(help_heading = "Ceiling")]
    max_sandboxes: u64,
    /// Create no sandbox while this many are paused
    #[arg(long, value_name = "NUMBER", default_value = "10000", value_parser = values::parse_count)]
    #[arg(help_heading = "Ceiling")]
    max_paused: u64,
    /// The longest that a sandbox may run without a pause [default: 24h]
    #[arg(long, value_name = "TIME", value_parser = values::parse_duration, help_heading = "Ceiling")]
    timeout: Option<Duration>,
    /// Delete a sandbox that has been paused for this long [default: never]
    #[arg(long, value_name = "TIME", value_parser = values::parse_duration, help_heading = "Ceiling")]
    retention: Option<Duration>,
    /// The most memory that a sandbox may use, such as 512M or 4G
    #[arg(long, value_name = "SIZE", value_parser = values::parse_size, help_heading = "Ceiling")]
    memory: Option<u64>,
    /// How many cores' worth of time it may use, such as 0.5 or 2
    #[arg(long, value_name = "NUMBER", value_parser = values::parse_cores, help_heading = "Ceiling")]
    cpus: Option<f64>,
    /// The most processes and threads that it may have
    #[arg(long, value_name = "NUMBER", value_parser = values::parse_count, help_heading = "Ceiling")]
    pids: Option<u64>,
    /// The most that it may write over its image [default: 32G, or half of the free space]
    #[arg(long, value_name = "SIZE", value_parser = values::parse_size, help_heading = "Ceiling")]
    disk: Option<u64>,

    /// Keep each sandbox's audit log in this directory, for good [default: with the key, for a week]
    #[arg(long, value_name = "DIR", help_heading = "Audit")]
    audit: Option<PathBuf>,
    /// End a sandbox whose log reaches this size [default: 64M]
    #[arg(long, value_name = "SIZE", value_parser = values::parse_size, help_heading = "Audit")]
    audit_limit: Option<u64>,

    #[command(flatten)]
    network: NetworkFlags,
    /// Let sandboxes use a variable of yours in HTTPS headers to this host, without seeing it
    #[arg(long, value_name = "NAME@HOST[:PORT]", help_heading = "Network")]
    secret: Vec<gofer::net::Secret>,

    /// Be one of the replicas that listen at the addresses of this name. It can be repeated, and should cover this one
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_peer, help_heading = "Replicas")]
    #[arg(requires_all = ["peer_listen", "peer_key_file", "registry", "key_file"])]
    peer: Vec<String>,
    /// The address at which the other replicas reach this one
    #[arg(long, value_name = "ADDR:PORT", requires = "peer", help_heading = "Replicas")]
    peer_listen: Option<SocketAddr>,
    /// The key by which replicas know each other. No client may have it
    #[arg(long, value_name = "FILE", requires = "peer", help_heading = "Replicas")]
    peer_key_file: Option<PathBuf>,
    /// Where the replicas keep templates and paused sandboxes
    #[arg(long, value_name = "HOST[:PORT]/REPOSITORY", requires = "peer", help_heading = "Replicas")]
    registry: Option<String>,
}

fn parse_peer(text: &str) -> Result<String, &'static str> {
    let is_valid =
        text.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
    is_valid.then(|| text.into()).ok_or("expected HOST:PORT")
}

fn parse_url(text: &str) -> Result<Uri, &'static str> {
    let is_plain = |url: &Uri| {
        let has_only_host = url.path() == "/" && url.query().is_none() && !text.contains('@');
        matches!(url.scheme_str(), Some("http" | "https")) && has_only_host
    };
    text.to_ascii_lowercase().parse().ok().filter(is_plain).ok_or("expected http[s]://HOST[:PORT]")
}

/// The domain of guests' ports. An address can have no name before it.
fn domain_of(url: &Uri) -> String {
    let name = url.host().filter(|host| host.trim_matches(['[', ']']).parse::<IpAddr>().is_err());
    name.unwrap_or("localhost").to_owned() + &url.port().map(|port| format!(":{port}")).unwrap_or_default()
}

impl Arguments {
    /// What a replica has besides. No other thread may be running.
    fn replica(&self, key: &str) -> Result<Option<(TcpListener, Arc<Registry>)>> {
        let (Some(listen), Some(key_file), Some(repository)) =
            (self.peer_listen, &self.peer_key_file, &self.registry)
        else {
            return Ok(None);
        };
        ensure!(
            !listen.ip().is_unspecified(),
            "--peer-listen needs the very address that the others connect to"
        );
        let peer_key = tokens::read_key(key_file)?;
        ensure!(
            peer_key != key,
            "--peer-key-file has the clients' key, with which any client could pose as a replica"
        );
        let listener = TcpListener::bind(listen).with_context(|| format!("cannot listen on {listen}"))?;
        let peers = Peers::new(listener.local_addr()?, &self.peer, &peer_key)?;
        let registry =
            Registry::open(repository, peers).and_then(|registry| registry.check().map(|()| registry));
        Ok(Some((listener, registry.with_context(|| format!("--registry {repository}"))?.into())))
    }

    fn ceiling(&self, port: u16) -> Result<Ceiling> {
        let Self { timeout, memory, cpus, pids, disk, audit_limit, retention, .. } = *self;
        let (env, audit, secret) = (self.env.clone(), self.audit.clone(), self.secret.clone());
        let network = Policy::from(&self.network);
        let flags = Policy { env, timeout, memory, cpus, pids, disk, audit, audit_limit, secret, ..network };
        let policy =
            self.policy.as_deref().map(Policy::read).transpose()?.unwrap_or_default().overlaid_with(flags);
        for gofer::net::Secret { name, .. } in &policy.secret {
            ensure!(std::env::var_os(name).is_some(), "--secret {name}: you have no such variable");
        }
        Ok(Ceiling {
            policy: ceiling::policy_for_server(policy, port)?,
            images: self.allow_image.clone(),
            sandboxes: self.max_sandboxes as usize,
            paused: self.max_paused as usize,
            retention,
        })
    }
}

/// A key that the operator has given is kept out of the output, which is a pod's log.
fn announce(Settings { url, key, ceiling, .. }: &Settings, shows_key: bool) -> Result<()> {
    logger::print_line(&format!("cloison: serving at {url}; {}", ceiling.describe_network()));
    logger::print_json();
    let key = if shows_key { format!("\nexport E2B_API_KEY={key}") } else { String::new() };
    let variables = format!("export E2B_API_URL={url}\nexport E2B_SANDBOX_URL={url}{key}");
    writeln!(std::io::stdout(), "{variables}").context("cannot write")
}

pub fn run(global: &Global, arguments: Arguments) -> Result<u8> {
    let (listen, files) = (arguments.listen, arguments.tls_cert.as_ref().zip(arguments.tls_key.as_ref()));
    let tls = files.map(|(certificates, key)| serve::load_tls(certificates, key)).transpose()?;
    ensure!(
        listen.ip().to_canonical().is_loopback() || tls.is_some() || arguments.insecure,
        "{} is not a loopback address, so it needs --tls-cert and --tls-key, or --insecure",
        listen.ip()
    );
    let directory = host::serve_directory().context("the server needs a home directory, or XDG_DATA_HOME")?;
    let _lock = state::lock_directory(&directory)?;
    let key = match &arguments.key_file {
        Some(path) => tokens::read_key(path)?,
        None => tokens::load_key(&directory.join("key"))?,
    };
    let ((peers, registry), shows_key) = (arguments.replica(&key)?.unzip(), arguments.key_file.is_none());
    let listener = TcpListener::bind(listen).with_context(|| format!("cannot listen on {listen}"))?;
    let mut address = listener.local_addr()?;
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let own_url = || format!("http{}://{address}", if tls.is_some() { "s" } else { "" }).parse();
    let url = arguments.url.clone().map_or_else(own_url, Ok)?;
    let launcher = Launcher {
        state_root: Some(global.state_root().path()?),
        backend: global.backend(),
        env: Vec::from_iter(global.no_fast_paths.then(|| ("CLOISON_NO_FAST_PATHS".into(), "1".into()))),
        ..Launcher::new(std::env::current_exe()?)
    };
    let settings = Settings {
        directory,
        launcher,
        ceiling: arguments.ceiling(address.port())?,
        default_template: arguments.template,
        url: url.to_string().trim_end_matches('/').into(),
        domain: domain_of(&url),
        key,
        registry,
    };
    serve::run(Listeners { clients: listener, tls, peers }, settings, |it| announce(it, shows_key))
        .map(|()| 0)
}
