//! Processes and files, as E2B's agent serves them. docs/reference/e2b.md has the limits and the differences.
//!
//! No agent runs in the guest: a command is a held process, and the Sentry does the work on files. The modules are declared
//! lowest first.

/// The statuses of errors about files.
mod errors;

/// The bodies of requests and replies, and the sockets to a Sentry behind them.
mod body;

/// The Connect protocol, with JSON.
mod connect;

/// The user that a call names.
mod user;

/// How a file is described.
mod entry;

/// The service `process.Process`.
mod process;

/// The service `filesystem.Filesystem`, but for watches.
mod filesystem;

/// Watches of directories.
mod watch;

/// The parts of a `multipart/form-data` body.
mod multipart;

/// `/files`: downloads and uploads.
mod files;

pub use process::{ProcessConfig, spec};

use super::{Error, Result, Sandbox, blocking};
use axum::Json;
use axum::extract::Request;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use connect::Call;
use std::sync::Arc;

pub const PORT: u16 = 49983;
/// The version of E2B's agent whose features are served.
pub const VERSION: &str = "0.6.4";

pub async fn serve(sandbox: Arc<Sandbox>, request: Request) -> Response {
    let (method, path) = (request.method().clone(), request.uri().path().to_owned());
    match (method, path.as_str()) {
        (Method::GET, "/health") => health(sandbox).await.into_response(),
        (Method::GET, "/envs") => Json(&sandbox.defaults.env).into_response(),
        (Method::GET, "/files") => files::download(sandbox, request).await.into_response(),
        (Method::POST, "/files") => files::upload(sandbox, request).await.into_response(),
        (Method::POST, _) if path.contains('.') => call(&path, Call::new(sandbox, request)).await,
        (method, _) => Error::not_implemented(&format!("{method} {path}")).into_response(),
    }
}

/// It asks the supervisor, since a client whose stream has been cut may be here before the server has seen the sandbox end.
async fn health(sandbox: Arc<Sandbox>) -> Result<StatusCode> {
    blocking(move || sandbox.client.process_defaults()).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn call(path: &str, call: Call) -> Response {
    match path {
        "/process.Process/Start" => call.server_stream(process::start).await,
        "/process.Process/Connect" => call.server_stream(process::connect).await,
        "/process.Process/List" => call.blocking(process::list).await,
        "/process.Process/SendInput" => call.unary(process::send_input).await,
        "/process.Process/StreamInput" => call.client_stream(process::stream_input).await,
        "/process.Process/CloseStdin" => call.blocking(process::close_stdin).await,
        "/process.Process/Update" => call.blocking(process::update).await,
        "/process.Process/SendSignal" => call.blocking(process::send_signal).await,
        "/filesystem.Filesystem/Stat" => call.blocking(filesystem::stat).await,
        "/filesystem.Filesystem/MakeDir" => call.blocking(filesystem::make_dir).await,
        "/filesystem.Filesystem/Move" => call.blocking(filesystem::rename).await,
        "/filesystem.Filesystem/ListDir" => call.blocking(filesystem::list_dir).await,
        "/filesystem.Filesystem/Remove" => call.blocking(filesystem::remove).await,
        "/filesystem.Filesystem/WatchDir" => call.server_stream(watch::watch_dir).await,
        "/filesystem.Filesystem/CreateWatcher" => call.blocking(watch::create_watcher).await,
        "/filesystem.Filesystem/GetWatcherEvents" => call.blocking(watch::get_watcher_events).await,
        "/filesystem.Filesystem/RemoveWatcher" => call.blocking(watch::remove_watcher).await,
        _ => connect::failure(Error::not_implemented(path)),
    }
}
