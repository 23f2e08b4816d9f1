//! The answer to `-info`, from which containerd 2 learns what the runtime supports.

use crate::runtime::binary;
use crate::util::failed;
use containerd_shim::protos::protobuf::Message;
use containerd_shim::protos::protobuf::well_known_types::any::Any;
use containerd_shim::protos::types::introspection::{RuntimeInfo, RuntimeVersion};
use containerd_shim::{Error, Result};
use std::process::{Command, Stdio};

const FEATURES_TYPE: &str = "types.containerd.io/opencontainers/runtime-spec/1/features/Features";

/// The input would be the runtime's options, and this one has none.
pub fn print(name: &str) -> Result<()> {
    let features = Command::new(binary()).arg("features").stderr(Stdio::inherit()).output();
    let features = features.map_err(failed("run cloison"))?;
    if !features.status.success() {
        return Err(Error::Other(format!("`cloison features` failed with {}", features.status)));
    }
    let version = RuntimeVersion { version: env!("CARGO_PKG_VERSION").into(), ..Default::default() };
    let features = Any { type_url: FEATURES_TYPE.into(), value: features.stdout, ..Default::default() };
    let info = RuntimeInfo {
        name: name.into(),
        version: Some(version).into(),
        features: Some(features).into(),
        ..Default::default()
    };
    Ok(info.write_to_writer(&mut std::io::stdout().lock())?)
}
