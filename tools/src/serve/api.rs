//! The control routes.

use super::templates::Source;
use super::{Error, Result, Sandbox, Server, blocking, envd, tokens};
use crate::policy::values::Name;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{delete, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use std::sync::Arc;

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/sandboxes", post(create))
        .route("/v2/sandboxes", post(create))
        .route("/sandboxes/{id}", delete(kill))
}

async fn create(
    State(server): State<Arc<Server>>,
    Json(body): Json<Value>,
) -> Result<(StatusCode, Json<Value>)> {
    let template = server.templates.resolve(body["templateID"].as_str().unwrap_or("base")).await?;
    let (id, token, settings) = (tokens::new_id(), tokens::new_token(), server.settings.clone());
    let mut policy = settings.ceiling.policy.clone();
    (policy.name, policy.detach) = (Some(Name(id.clone())), true);
    let client = blocking(move || match template.source {
        Source::Image(image) => settings.launcher.start(&crate::Policy { image: Some(image), ..policy }),
        Source::Snapshot(name) => settings.launcher.restore(&name.0, &policy),
    });
    let mut defaults = template.defaults;
    defaults.env.extend(
        serde_json::from_value::<std::collections::BTreeMap<_, _>>(body["envVars"].clone())
            .unwrap_or_default(),
    );
    let sandbox = Sandbox::new(id.clone(), client.await?, defaults, Default::default());
    server.sandboxes.lock().insert(id.clone(), (Arc::new(sandbox), token.clone()));
    let reply = json!({
        "sandboxID": id, "templateID": template.id, "clientID": "cloison", "envdVersion": envd::VERSION,
        "envdAccessToken": token, "domain": server.settings.domain,
    });
    Ok((StatusCode::CREATED, Json(reply)))
}

async fn kill(State(server): State<Arc<Server>>, Path(id): Path<String>) -> Result<StatusCode> {
    let (sandbox, _) = server.sandboxes.lock().remove(&id).ok_or(Error::not_found("no such sandbox"))?;
    sandbox.end();
    blocking(move || server.settings.launcher.delete(&id)).await?;
    Ok(StatusCode::NO_CONTENT)
}
