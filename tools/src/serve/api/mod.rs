//! The control routes of sandboxes. The router has checked the key.

mod create;
mod describe;
mod metrics;
mod request;
mod snapshots;
mod update;

pub use create::idempotency_key;
pub use describe::{NEXT_HEADER, Page, merge_pages};

use super::lifecycle::Turn;
use super::{Error, Result, Server, blocking};
use axum::Router;
use axum::http::StatusCode;
use axum::routing::{get, post, put};
use std::sync::Arc;

/// Of a control call.
pub const MAX_BODY: usize = 1 << 20;

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/metrics", get(metrics::of_server))
        .route("/snapshots", get(snapshots::list))
        .route("/sandboxes", post(create::create))
        .route("/v2/sandboxes", post(create::create).get(describe::list))
        .route("/sandboxes/{id}", get(describe::get).delete(update::kill))
        .route("/sandboxes/{id}/connect", post(update::connect))
        .route("/v2/sandboxes/{id}/connect", post(update::connect))
        .route("/sandboxes/{id}/timeout", post(update::set_timeout))
        .route("/sandboxes/{id}/pause", post(update::pause))
        .route("/sandboxes/{id}/paused-retention", put(update::set_retention))
        .route("/sandboxes/{id}/network", put(update::set_network))
        .route("/sandboxes/{id}/snapshots", post(snapshots::create))
        .route("/sandboxes/{id}/fork", post(create::fork))
        .route("/sandboxes/{id}/metrics", get(metrics::of_sandbox))
}

/// Runs `work`, which may block, in a sandbox's turn.
async fn in_turn<T: Send + 'static>(
    server: &Server,
    id: &str,
    work: impl FnOnce(&Turn<'_>) -> Result<T> + Send + 'static,
) -> Result<T> {
    let lifecycle = server.sandboxes.get(id).ok_or_else(|| Error::no_sandbox(id))?;
    let outcome = blocking(move || {
        let turn = lifecycle.turn()?;
        turn.resume_if_evicted()?;
        work(&turn)
    })
    .await;
    // It has died just now.
    outcome
        .map_err(|error| if error.status == StatusCode::BAD_GATEWAY { Error::no_sandbox(id) } else { error })
}
