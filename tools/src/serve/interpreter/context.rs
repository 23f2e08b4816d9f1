//! Contexts. Each is a kernel that runs as a held process, whose label has all that the server knows of it. So a context
//! lasts through a pause, a fork and a restart of the server.

use super::jupyter::Connection;
use super::language;
use crate::serve::envd::{self, ProcessConfig};
use crate::serve::{Error, Result, Sandbox, blocking, ports, tokens};
use axum::http::StatusCode;
use client::protocol::Hold;
use client::{ErrorKind, EventStream, Output};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::{Mutex, OwnedMutexGuard};

const MAX_CONTEXTS: u16 = 32;
/// Above the ephemeral ports.
const FIRST_PORT: u16 = 61_000;
const CHANNELS: [&str; 5] = ["shell", "iopub", "stdin", "control", "hb"];
const START_TIMEOUT: Duration = Duration::from_secs(50);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone, Serialize, Deserialize)]
pub struct Description {
    pub id: String,
    pub language: String,
    pub cwd: String,
    /// It runs the cells that name only its language.
    is_default: bool,
    /// It decides the kernel's ports.
    slot: u16,
    key: String,
}

#[derive(Serialize, Deserialize)]
struct Label {
    jupyter: Description,
}

pub struct Context {
    pub description: Description,
    /// Held while the kernel starts or runs a cell. It says whether the context has been removed.
    turn: Arc<Mutex<bool>>,
}

pub type Turn = OwnedMutexGuard<bool>;

/// `None` until the sandbox has been asked for its kernels.
#[derive(Default)]
struct Contexts(parking_lot::Mutex<Option<Vec<Arc<Context>>>>);

/// The sandbox's kernels, with their pids. It blocks.
fn kernels(sandbox: &Sandbox) -> Result<Vec<(i32, Description)>> {
    let held = sandbox.client.held().list()?.into_iter();
    let kernels =
        held.filter_map(|it| Some((it.pid, serde_json::from_str::<Label>(&it.label).ok()?.jupyter)));
    Ok(kernels.filter(|(_, it)| it.slot < MAX_CONTEXTS).take(MAX_CONTEXTS.into()).collect())
}

/// `work` may block.
async fn with_contexts<T: Send + 'static>(
    sandbox: &Arc<Sandbox>,
    work: impl FnOnce(&Sandbox, &mut Vec<Arc<Context>>) -> Result<T> + Send + 'static,
) -> Result<T> {
    let sandbox = sandbox.clone();
    blocking(move || {
        let contexts = sandbox.local::<Contexts>();
        let mut contexts = contexts.0.lock();
        if contexts.is_none() {
            *contexts = Some(kernels(&sandbox)?.into_iter().map(|(_, it)| Context::new(it)).collect());
        }
        work(&sandbox, contexts.get_or_insert_default())
    })
    .await
}

fn add(
    sandbox: &Sandbox,
    all: &mut Vec<Arc<Context>>,
    language: String,
    cwd: Option<String>,
    is_default: bool,
) -> Result<Arc<Context>> {
    language::kernel_spec(sandbox.client.files(), &language)?;
    let slot = (0..MAX_CONTEXTS).find(|slot| all.iter().all(|it| it.description.slot != *slot));
    let slot =
        slot.ok_or_else(|| Error::conflict(format!("a sandbox has at most {MAX_CONTEXTS} contexts")))?;
    let spec =
        envd::spec(sandbox, None, &ProcessConfig { cmd: "python3".into(), cwd, ..ProcessConfig::default() })?;
    let cwd = String::from_utf8_lossy(&spec.cwd.unwrap_or_default().0).into();
    let context = Context::new(Description {
        id: tokens::new_id(),
        language,
        cwd,
        is_default,
        slot,
        key: tokens::new_token(),
    });
    all.push(context.clone());
    Ok(context)
}

fn default_in(sandbox: &Sandbox, all: &mut Vec<Arc<Context>>, language: String) -> Result<Arc<Context>> {
    let known =
        all.iter().find(|it| it.description.is_default && it.description.language == language).cloned();
    known.map_or_else(|| add(sandbox, all, language, None, true), Ok)
}

fn not_found(id: &str) -> Error {
    Error::not_found(format!("Context {id:.64} not found"))
}

impl Context {
    fn new(description: Description) -> Arc<Self> {
        Arc::new(Self { description, turn: Arc::default() })
    }

    pub fn to_json(&self) -> Value {
        let Description { id, language, cwd, .. } = &self.description;
        json!({"id": id, "language": language, "cwd": cwd})
    }

    /// The default one for Python is always among them, though its kernel starts only with its first cell.
    pub async fn list(sandbox: &Arc<Sandbox>) -> Result<Vec<Arc<Self>>> {
        with_contexts(sandbox, |sandbox, all| {
            default_in(sandbox, all, language::PYTHON.into()).map(|_| all.clone())
        })
        .await
    }

    pub async fn find(sandbox: &Arc<Sandbox>, id: String) -> Result<Arc<Self>> {
        with_contexts(sandbox, move |_, all| {
            all.iter().find(|it| it.description.id == id).cloned().ok_or_else(|| not_found(&id))
        })
        .await
    }

    pub async fn default_for(sandbox: &Arc<Sandbox>, language: String) -> Result<Arc<Self>> {
        with_contexts(sandbox, |sandbox, all| default_in(sandbox, all, language)).await
    }

    pub async fn create(sandbox: &Arc<Sandbox>, language: String, cwd: Option<String>) -> Result<Arc<Self>> {
        let context = with_contexts(sandbox, |sandbox, all| {
            // Others must not take its slot.
            default_in(sandbox, all, language::PYTHON.into())?;
            add(sandbox, all, language, cwd, false)
        })
        .await?;
        if let Err(error) = context.connect(sandbox).await {
            return context.remove(sandbox).await.and(Err(error));
        }
        Ok(context)
    }

    pub async fn restart(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<()> {
        self.signal(sandbox, libc::SIGKILL).await?;
        self.connect(sandbox).await.map(drop)
    }

    pub async fn remove(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<()> {
        let mut turn = std::pin::pin!(self.turn.lock());
        // Each cell that was waiting starts the kernel again.
        let mut is_removed = loop {
            self.signal(sandbox, libc::SIGKILL).await?;
            if let Ok(turn) = tokio::time::timeout(POLL_INTERVAL, &mut turn).await {
                break turn;
            }
        };
        *is_removed = true;
        self.signal(sandbox, libc::SIGKILL).await?;
        let this = self.clone();
        with_contexts(sandbox, move |_, all| {
            all.retain(|it| !Arc::ptr_eq(it, &this));
            Ok(())
        })
        .await
    }

    /// It does nothing if the kernel does not run, and fails if the sandbox does not.
    pub async fn signal(&self, sandbox: &Arc<Sandbox>, signal: i32) -> Result<()> {
        let (sandbox, id) = (sandbox.clone(), self.description.id.clone());
        blocking(move || {
            let pid = kernels(&sandbox)?.into_iter().find(|(_, it)| it.id == id).map(|(pid, _)| pid);
            match pid.map(|pid| sandbox.client.held().signal(pid, signal)) {
                Some(Err(error)) if error.kind != ErrorKind::NoSuchProcess => Err(error.into()),
                _ => Ok(()),
            }
        })
        .await
    }

    /// Waits for the context's turn, and starts the kernel unless it runs.
    pub async fn connect(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<(Turn, Connection)> {
        let turn = self.turn.clone().lock_owned().await;
        if *turn {
            return Err(not_found(&self.description.id));
        }
        let (this, sandbox) = (self.clone(), sandbox.clone());
        // A start goes on if the client gives up, so that a short timeout does not prevent it for ever.
        let task = tokio::spawn(async move {
            let connection = match this.open(&sandbox).await {
                Ok(connection) => connection,
                Err(_) => this.start(&sandbox).await?,
            };
            Ok((turn, connection))
        });
        task.await.unwrap_or_else(|_| Err(Error::sandbox_gone()))
    }

    fn port(&self, channel: usize) -> u16 {
        FIRST_PORT + self.description.slot * CHANNELS.len() as u16 + channel as u16
    }

    async fn open(&self, sandbox: &Sandbox) -> Result<Connection> {
        let (shell, iopub) =
            (ports::connect(sandbox, self.port(0)).await?, ports::connect(sandbox, self.port(1)).await?);
        Ok(Connection::open(shell, iopub, &self.description.key).await?)
    }

    /// It blocks.
    fn spawn(&self, sandbox: &Sandbox) -> Result<EventStream<Output>> {
        let Description { language, cwd, slot, key, .. } = &self.description;
        let (files, path) =
            (sandbox.client.files_as(0, 0).privileged(), format!("/dev/shm/jupyter-kernel-{slot}.json"));
        let kernel = language::kernel_spec(files, language)?;
        let mut argv = kernel.argv.iter().map(|word| word.replace("{connection_file}", &path));
        let config = ProcessConfig {
            cmd: argv.next().unwrap_or_default(),
            args: argv.collect(),
            envs: kernel.env,
            cwd: Some(cwd.clone()),
        };
        let process = envd::spec(sandbox, None, &config)?;
        let mut contents =
            json!({"transport": "tcp", "ip": "127.0.0.1", "signature_scheme": "hmac-sha256", "key": key});
        (0..)
            .zip(CHANNELS)
            .for_each(|(index, name)| contents[format!("{name}_port")] = self.port(index).into());
        let as_user = process
            .uid
            .zip(process.gid)
            .map_or(sandbox.client.files(), |(uid, gid)| sandbox.client.files_as(uid, gid));
        as_user.write(&path, 0o600, contents.to_string().as_bytes())?;
        let label = json!(Label { jupyter: self.description.clone() }).to_string();
        let started = sandbox.client.held().start(Hold { process, label, ..Hold::default() });
        let (_, output) = started.map_err(|error| match error.kind {
            ErrorKind::CommandNotFound | ErrorKind::NotExecutable => self.failure(&error.message),
            _ => error.into(),
        })?;
        output.socket().set_nonblocking(true)?;
        Ok(output)
    }

    fn failure(&self, cause: &str) -> Error {
        let message = format!(
            "the template's Jupyter kernel for {} did not start: {cause:.500}",
            self.description.language
        );
        Error::new(StatusCode::UNPROCESSABLE_ENTITY, message)
    }

    async fn start(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<Connection> {
        // One that has died stays held while its children have its pipes.
        self.signal(sandbox, libc::SIGKILL).await?;
        let mut output = blocking({
            let (this, sandbox) = (self.clone(), sandbox.clone());
            move || this.spawn(&sandbox)
        })
        .await?;
        let (started, mut last_line) = (Instant::now(), String::from("it printed nothing"));
        while started.elapsed() < START_TIMEOUT {
            match output.read() {
                Ok(Output::Exit { .. }) => return Err(self.failure(&last_line)),
                Ok(Output::Stdout(bytes) | Output::Stderr(bytes) | Output::Terminal(bytes)) => {
                    String::from_utf8_lossy(&bytes)
                        .trim()
                        .lines()
                        .last()
                        .inspect(|line| last_line = line.to_string());
                    tokio::task::yield_now().await;
                }
                Err(error) if error.kind() != std::io::ErrorKind::WouldBlock => {
                    return Err(client::Error::from(error).into());
                }
                Err(_) => match self.open(sandbox).await {
                    Ok(connection) => return Ok(connection),
                    Err(_) => tokio::time::sleep(POLL_INTERVAL).await,
                },
            }
        }
        self.signal(sandbox, libc::SIGKILL).await?;
        Err(self.failure(&format!("it did not listen within {} seconds", START_TIMEOUT.as_secs())))
    }
}
