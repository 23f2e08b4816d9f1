//! All that requests share.

use super::templates::Templates;
use super::{Sandbox, Settings};
use parking_lot::Mutex;
use std::collections::HashMap;
use std::sync::Arc;

pub struct Server {
    pub settings: Arc<Settings>,
    pub templates: Arc<Templates>,
    /// With each one's access token.
    pub(super) sandboxes: Mutex<HashMap<String, (Arc<Sandbox>, String)>>,
}
