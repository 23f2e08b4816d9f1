//! The operator's policy, which no request can raise.

use super::error::{Error, Result};
use crate::image::{self, Reference};
use crate::policy::Policy;

pub struct Ceiling {
    /// What every sandbox has at most: limits, egress and secrets. It has no workspace, and shares nothing of the host's.
    pub policy: Policy,
    /// The images that a request may name.
    pub images: Vec<String>,
    /// How many sandboxes may run at once.
    pub sandboxes: usize,
}

impl Ceiling {
    /// Refuses an image that a request may not name, such as a file of the host's.
    pub fn check_image(&self, name: &str) -> Result<()> {
        if image::is_file(name) {
            return Err(Error::bad_request("a request cannot name a file of the host's"));
        }
        Reference::parse(name).map_err(|error| Error::bad_request(error.to_string()))?;
        match self.images.is_empty() || self.images.iter().any(|allowed| allowed == name) {
            true => Ok(()),
            false => Err(Error::forbidden(format!("the operator has not allowed the image {name}"))),
        }
    }
}
