//! Accepts connections.

use super::templates::Templates;
use super::{Server, Settings, router};
use anyhow::Result;
use std::sync::Arc;

pub fn run(listener: std::net::TcpListener, settings: Settings) -> Result<()> {
    tokio::runtime::Builder::new_multi_thread().enable_all().build()?.block_on(async {
        listener.set_nonblocking(true)?;
        let settings = Arc::new(settings);
        let templates = Arc::new(Templates::open(settings.clone())?);
        let server = Arc::new(Server { settings, templates, sandboxes: Default::default() });
        let listener =
            axum::serve::ListenerExt::tap_io(tokio::net::TcpListener::from_std(listener)?, |stream| {
                let _ = stream.set_nodelay(true);
            });
        Ok(axum::serve(listener, router::new(server)).await?)
    })
}
