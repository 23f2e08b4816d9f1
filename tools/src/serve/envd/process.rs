//! The service `process.Process`. A command is a held process, whose label is what `List` tells of it.

use super::body::{Events, Transfer};
use super::connect::{Context, Receiver, Sender, deadline_exceeded};
use super::errors::at;
use super::user::User;
use crate::serve::{Error, Result, Sandbox, blocking};
use axum::http::StatusCode;
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use client::protocol::{ExitStatus, FileKind, Hold, ProcessSpec, WindowSize};
use client::{Bytes, ErrorKind, EventStream, Output};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::BTreeMap;

/// The SDKs run every command with it. An image that lacks it gets `SH`.
const BASH: &str = "/bin/bash";
const SH: &str = "/bin/sh";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessConfig {
    pub cmd: String,
    pub args: Vec<String>,
    pub envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Label {
    config: ProcessConfig,
    #[serde(skip_serializing_if = "Option::is_none")]
    tag: Option<String>,
}

#[derive(Deserialize)]
pub struct StartRequest {
    process: ProcessConfig,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Pty {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    rows: u16,
    cols: u16,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Selector {
    Pid(u32),
    Tag(String),
}

/// Any request about one process. Each call reads the fields that it has.
#[derive(Deserialize)]
pub struct ProcessRequest {
    process: Selector,
    input: Option<Input>,
    pty: Option<Pty>,
    #[serde(default)]
    signal: Value,
}

/// In base64.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Input {
    Stdin(String),
    Pty(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum InputEvent {
    Start { process: Selector },
    Data { input: Input },
    Keepalive {},
}

impl From<Pty> for WindowSize {
    fn from(Pty { size }: Pty) -> Self {
        Self { rows: size.rows, columns: size.cols }
    }
}

impl Input {
    /// Protobuf's JSON allows either alphabet, with or without padding.
    fn decode(self) -> Result<Vec<u8>> {
        let (Self::Stdin(text) | Self::Pty(text)) = self;
        let text = text.trim_end_matches('=').replace('-', "+").replace('_', "/");
        STANDARD_NO_PAD.decode(text).map_err(|_| Error::bad_request("the input is not base64"))
    }
}

impl Selector {
    /// It blocks.
    fn pid(self, sandbox: &Sandbox) -> Result<i32> {
        let found = match self {
            Self::Pid(pid) => pid.try_into().ok(),
            Self::Tag(tag) => {
                commands(sandbox)?.find(|it| it.1.tag.as_ref() == Some(&tag)).map(|(pid, _)| pid)
            }
        };
        found.ok_or_else(no_such_process)
    }
}

fn no_such_process() -> Error {
    Error::not_found("process not found")
}

fn explain(error: client::Error) -> Error {
    let wrong_state = |message| Error::new(StatusCode::PRECONDITION_FAILED, message);
    match (error.kind, error.errno) {
        (ErrorKind::NoSuchProcess, _) => no_such_process(),
        (ErrorKind::CommandNotFound | ErrorKind::NotExecutable, _) => Error::bad_request(error.message),
        (_, Some(libc::EPIPE)) => {
            wrong_state("the process's input is closed, or it was started without stdin")
        }
        (_, Some(libc::ENOTTY)) => wrong_state("the process has no terminal"),
        (_, Some(libc::EINVAL)) => wrong_state("a terminal's input cannot be closed: send Ctrl+D"),
        (_, Some(libc::EUSERS)) => super::errors::exhausted("too many clients are connected to the process"),
        _ => error.into(),
    }
}

/// The held processes that `start` has started.
fn commands(sandbox: &Sandbox) -> Result<impl Iterator<Item = (i32, Label)> + use<>> {
    let all = sandbox.client.held().list()?.into_iter();
    Ok(all.filter_map(|held| Some((held.pid, serde_json::from_str(&held.label).ok()?))))
}

/// A command as E2B runs it: with the ids, home and name of the user, and the sandbox's variables and directory. It blocks.
pub fn spec(sandbox: &Sandbox, user: Option<&str>, config: &ProcessConfig) -> Result<ProcessSpec> {
    if config.cmd.is_empty() || config.cmd.len() >= libc::PATH_MAX as usize {
        return Err(Error::bad_request("cmd is empty or too long"));
    }
    let user = User::look_up(sandbox, user)?;
    let is_directory = |path: &Bytes| match user.files().stat(path.clone()) {
        Err(error) if error.errno.is_none() => Err(at(path)(error)),
        info => Ok(info.is_ok_and(|info| info.kind == FileKind::Directory)),
    };
    let given = config.cwd.as_deref().filter(|cwd| !cwd.is_empty());
    let cwd = match user.resolve(given.or(sandbox.defaults.workdir.as_deref()).unwrap_or("~"))? {
        cwd if is_directory(&cwd)? => cwd,
        cwd if given.is_some() => return Err(Error::bad_request(format!("cwd {cwd:?} does not exist"))),
        _ => "/".into(),
    };
    let name = user.user_name(user.uid);
    let home = Bytes([b"HOME=", user.home.as_os_str().as_encoded_bytes()].concat());
    let mut env = vec![home, format!("USER={name}").into(), format!("LOGNAME={name}").into()];
    for (name, value) in sandbox.defaults.env.iter().chain(&config.envs) {
        if name.is_empty() || name.contains('=') {
            return Err(Error::bad_request(format!("{name:?} is not the name of a variable")));
        }
        env.push(format!("{name}={value}").into());
    }
    let (uid, gid, groups) = (Some(user.uid), Some(user.gid), Some(user.groups.clone()));
    Ok(ProcessSpec {
        env,
        cwd: Some(cwd),
        uid,
        gid,
        groups,
        ..ProcessSpec::new([&config.cmd].into_iter().chain(&config.args))
    })
}

fn hold(context: &Context, request: StartRequest) -> Result<(i32, EventStream<Output>)> {
    let StartRequest { process: config, pty, tag, stdin } = request;
    let mut hold = Hold {
        process: spec(&context.sandbox, context.user.as_deref(), &config)?,
        stdin: stdin.unwrap_or(true),
        terminal: pty.map(Into::into),
        timeout_ms: context.timeout.map(|timeout| timeout.as_millis() as u64),
        label: json!(Label { config, tag }).to_string(),
    };
    let held = context.sandbox.client.held();
    match held.start(hold.clone()) {
        Err(error) if error.kind == ErrorKind::CommandNotFound && hold.process.args[0] == BASH.into() => {
            hold.process.args[0] = SH.into();
            held.start(hold).map_err(explain)
        }
        started => started.map_err(explain),
    }
}

pub async fn start(context: Context, request: StartRequest, sender: Sender) -> Result<()> {
    let (pid, output) = blocking(move || hold(&context, request)).await?;
    relay(pid, output, sender).await
}

pub async fn connect(
    Context { sandbox, .. }: Context,
    request: ProcessRequest,
    sender: Sender,
) -> Result<()> {
    let attach = move || {
        let pid = request.process.pid(&sandbox)?;
        sandbox.client.held().attach(pid).map(|output| (pid, output)).map_err(explain)
    };
    let (pid, output) = blocking(attach).await?;
    relay(pid, output, sender).await
}

async fn relay(pid: i32, output: EventStream<Output>, sender: Sender) -> Result<()> {
    let mut output = Events::new(output)?;
    sender.send(json!({"event": {"start": {"pid": pid}}})).await;
    loop {
        let (stream, bytes) =
            match sender.keep_alive(|| json!({"event": {"keepalive": {}}}), output.next()).await? {
                Output::Stdout(bytes) => ("stdout", bytes),
                Output::Stderr(bytes) => ("stderr", bytes),
                Output::Terminal(bytes) => ("pty", bytes),
                Output::Exit { timed_out: true, .. } => return Err(deadline_exceeded()),
                Output::Exit { status, .. } => {
                    sender.send(json!({"event": {"end": end_event(status)}})).await;
                    return Ok(());
                }
            };
        sender.send(json!({"event": {"data": {stream: STANDARD.encode(bytes)}}})).await;
    }
}

fn end_event(status: ExitStatus) -> Value {
    let (code, text) = match status {
        ExitStatus::Exited(code) => (i32::from(code), format!("exit status {code}")),
        ExitStatus::Signaled { signal: 9, .. } => (-1, "signal: killed".into()),
        ExitStatus::Signaled { signal: 15, .. } => (-1, "signal: terminated".into()),
        ExitStatus::Signaled { signal, .. } => (-1, format!("signal: {signal}")),
    };
    let mut event = json!({"exitCode": code, "exited": code >= 0, "status": text});
    if code != 0 {
        event["error"] = text.into();
    }
    event
}

pub fn list(context: &Context, _: IgnoredAny) -> Result<Value> {
    let describe = |(pid, label)| {
        let mut info = json!(label);
        info["pid"] = json!(pid);
        info
    };
    Ok(json!({"processes": Vec::from_iter(commands(&context.sandbox)?.map(describe))}))
}

async fn open_input(Context { sandbox, .. }: Context, process: Selector) -> Result<Transfer> {
    let upload = blocking(move || sandbox.client.held().input(process.pid(&sandbox)?).map_err(explain));
    Ok(Transfer::new(upload.await?.into_parts())?)
}

pub async fn send_input(context: Context, request: ProcessRequest) -> Result<Value> {
    let bytes = request.input.ok_or_else(|| Error::bad_request("there is no input"))?.decode()?;
    let mut input = open_input(context, request.process).await?;
    input.write(&bytes).await.map_err(explain)?;
    input.finish().await.map(|()| json!({})).map_err(explain)
}

pub async fn stream_input(context: Context, mut events: Receiver) -> Result<Value> {
    let misplaced = || Error::bad_request("the stream must have one start event, before any other");
    let Some(InputEvent::Start { process }) = events.next().await? else { return Err(misplaced()) };
    let mut input = open_input(context, process).await?;
    while let Some(event) = events.next().await? {
        match event {
            InputEvent::Data { input: data } => input.write(&data.decode()?).await.map_err(explain)?,
            InputEvent::Keepalive {} => {}
            InputEvent::Start { .. } => return Err(misplaced()),
        }
    }
    input.finish().await.map(|()| json!({})).map_err(explain)
}

pub fn close_stdin(Context { sandbox, .. }: &Context, request: ProcessRequest) -> Result<Value> {
    sandbox.client.held().close_input(request.process.pid(sandbox)?).map(|()| json!({})).map_err(explain)
}

pub fn update(Context { sandbox, .. }: &Context, request: ProcessRequest) -> Result<Value> {
    let (held, pid) = (sandbox.client.held(), request.process.pid(sandbox)?);
    let updated = request.pty.map_or_else(|| held.signal(pid, 0), |pty| held.resize(pid, pty.into()));
    updated.map(|()| json!({})).map_err(explain)
}

pub fn send_signal(Context { sandbox, .. }: &Context, request: ProcessRequest) -> Result<Value> {
    let signals = [("SIGNAL_SIGKILL", libc::SIGKILL), ("SIGNAL_SIGTERM", libc::SIGTERM)];
    let found =
        signals.into_iter().find(|(name, number)| request.signal == *name || request.signal == *number);
    let (_, signal) = found.ok_or_else(|| Error::bad_request("the signal must be SIGKILL or SIGTERM"))?;
    sandbox.client.held().signal(request.process.pid(sandbox)?, signal).map(|()| json!({})).map_err(explain)
}
