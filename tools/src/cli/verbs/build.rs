//! `cloison build`

use super::output::print;
use crate::build::{self, Event, Request, Settings};
use crate::cli::flags::NetworkFlags;
use crate::cli::{Global, logger};
use crate::image::{Pull, Reference, Store};
use crate::launcher::Launcher;
use crate::policy::{Policy, Secret, values};
use anyhow::{Context, Result, ensure};
use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

/// How many of a step's last lines `--quiet` shows if the step fails.
const KEPT_LINES: usize = 40;
/// A large layer takes long to stream, and a slow disk long to answer.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(600);

const EXAMPLES: &str = "\
Examples:
  cloison build -t task .                                   Build with no network
  cloison build -t task --allow-host deb.debian.org .       Let the steps reach one host
  cloison build -t task --network open --target test .      Build one stage, with the public internet";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Give the image this name
    #[arg(short, long, value_name = "NAME")]
    tag: Vec<String>,
    /// The Dockerfile, or - for standard input [default: CONTEXT/Dockerfile]
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// Give an ARG a value, or pass one in from your environment
    #[arg(long, value_name = "NAME[=VALUE]")]
    build_arg: Vec<String>,
    /// Build this stage instead of the last
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Run every step, and start cache mounts empty
    #[arg(long)]
    no_cache: bool,
    /// Ask the registry for each image, even one that is stored
    #[arg(long)]
    pull: bool,
    /// Add a label to the image
    #[arg(long, value_name = "NAME[=VALUE]")]
    label: Vec<String>,
    /// Write the image's id to this file
    #[arg(long, value_name = "FILE")]
    iidfile: Option<PathBuf>,
    /// Print only the image's id, and the end of a failed step's output
    #[arg(short, long)]
    quiet: bool,
    /// Add a record of each RUN to this file, or to a new one in this directory
    #[arg(long, value_name = "FILE")]
    audit: Option<PathBuf>,
    /// The directory that COPY and ADD read
    context: PathBuf,

    /// End a step after this long, such as 90s or 10m, and exit with 124
    #[arg(long, value_name = "TIME", value_parser = values::parse_duration, help_heading = "Limits")]
    timeout: Option<Duration>,
    /// The most memory that a step may use, such as 512M or 4G
    #[arg(long, value_name = "SIZE", value_parser = values::parse_size, help_heading = "Limits")]
    memory: Option<u64>,
    /// How many cores' worth of time it may use, such as 0.5 or 2
    #[arg(long, value_name = "NUMBER", value_parser = values::parse_cores, help_heading = "Limits")]
    cpus: Option<f64>,
    /// The most processes and threads that it may have
    #[arg(long, value_name = "NUMBER", value_parser = values::parse_count, help_heading = "Limits")]
    pids: Option<u64>,
    /// The most that it may write [default: 32G, or half of the free space]
    #[arg(long, value_name = "SIZE", value_parser = values::parse_size, help_heading = "Limits")]
    disk: Option<u64>,

    #[command(flatten)]
    network: NetworkFlags,
    /// Let the steps use a variable of yours in HTTPS headers to this host, without seeing it
    #[arg(long, value_name = "NAME@HOST[:PORT]", help_heading = "Network")]
    secret: Vec<Secret>,
}

impl Arguments {
    fn policy(&self) -> Policy {
        let Self { timeout, memory, cpus, pids, disk, .. } = *self;
        let (audit, secret) = (self.audit.clone(), self.secret.clone());
        Policy { timeout, memory, cpus, pids, disk, audit, secret, ..Policy::from(&self.network) }
    }

    fn request(&self) -> Result<Request> {
        let pair = |(name, value): (&str, &str)| (name.to_string(), value.to_string());
        let argument = |text: &String| match (text.split_once('='), std::env::var(text)) {
            (Some(given), _) => Some(Ok(pair(given))),
            (None, Err(std::env::VarError::NotPresent)) => None,
            (None, value) => {
                Some(value.map(|value| (text.clone(), value)).ok().context(format!("{text} is not UTF-8")))
            }
        };
        let arguments: Vec<_> = self.build_arg.iter().filter_map(argument).collect::<Result<_>>()?;
        for secret in &self.secret {
            let is_passed = arguments.iter().any(|(name, _)| *name == secret.name);
            ensure!(!is_passed, "{} cannot be both a secret and a build argument", secret.name);
        }
        Ok(Request {
            context: self.context.clone(),
            file: self.file.clone(),
            arguments,
            labels: self.label.iter().map(|text| pair(text.split_once('=').unwrap_or((text, "")))).collect(),
            target: self.target.clone(),
            pull: if self.pull { Pull::Always } else { Pull::Missing },
        })
    }
}

pub(super) fn launcher(global: &Global) -> Result<Launcher> {
    let no_fast_paths = (!global.has_fast_paths()).then(|| ("CLOISON_NO_FAST_PATHS".into(), "1".into()));
    Ok(Launcher {
        state_root: global.root.clone(),
        backend: global.backend(),
        env: no_fast_paths.into_iter().collect(),
        timeout: REQUEST_TIMEOUT,
        ..Launcher::new(std::env::current_exe().context("cannot find this program")?)
    })
}

fn describe(event: &Event) -> String {
    match event {
        Event::Step { number, count, text } => format!("[{number}/{count}] {text}"),
        Event::Cached => "  cached".into(),
        Event::Output(line) => format!("  {}", line.replace('\t', "    ")),
    }
}

pub fn run(global: &Global, arguments: Arguments) -> Result<u8> {
    ensure!(
        !global.strace,
        "--strace cannot follow a build: run the step's command with `cloison do --image`"
    );
    arguments.tag.iter().try_for_each(|name| Reference::parse_tag(name).map(drop))?;
    if let Some(path) = arguments.iidfile.as_ref().filter(|path| path.is_file()) {
        // An earlier build's id must not pass for that of one which fails.
        std::fs::write(path, "").with_context(|| path.display().to_string())?;
    }
    let kept = Mutex::new(VecDeque::new());
    let report = |event: Event| match kept.lock() {
        Ok(mut kept) if arguments.quiet => {
            let room = if matches!(event, Event::Output(_)) { KEPT_LINES - 1 } else { 0 };
            let excess = kept.len().saturating_sub(room);
            kept.drain(..excess);
            kept.extend((room > 0).then(|| describe(&event)));
        }
        _ => logger::print_line(&describe(&event)),
    };
    let settings = Settings {
        launcher: launcher(global)?,
        policy: arguments.policy(),
        uses_cache: !arguments.no_cache,
        report: &report,
    };
    let store = Store::open()?;
    let image = build::build(&store, &arguments.request()?, &settings).inspect_err(|_| {
        kept.lock().iter().for_each(|lines| lines.iter().for_each(|line| logger::print_line(line)))
    })?;
    arguments.tag.iter().try_for_each(|name| store.tag(name, &image))?;
    if let Some(path) = &arguments.iidfile {
        std::fs::write(path, image.id.as_str()).with_context(|| path.display().to_string())?;
    }
    print(&image.id)
}
