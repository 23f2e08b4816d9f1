//! All that requests share.

use super::Settings;
use super::counters::Counters;
use super::sandboxes::Sandboxes;
use super::templates::Templates;
use std::sync::Arc;

pub struct Server {
    pub settings: Arc<Settings>,
    pub templates: Arc<Templates>,
    pub(super) sandboxes: Arc<Sandboxes>,
    pub(super) counters: Arc<Counters>,
}

impl Server {
    /// Reads what earlier servers have left. It blocks, and needs a runtime.
    pub fn open(settings: Settings) -> anyhow::Result<Arc<Self>> {
        let (settings, counters) = (Arc::new(settings), Arc::<Counters>::default());
        let templates = Arc::new(Templates::open(settings.clone())?);
        let sandboxes = Arc::new(Sandboxes::recover(settings.clone(), counters.clone())?);
        tokio::spawn(sandboxes.clone().maintain());
        Ok(Arc::new(Self { settings, templates, sandboxes, counters }))
    }
}
