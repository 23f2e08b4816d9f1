//! `cloison supervise`, the hidden verb by which a `Launcher` starts a sandbox.

use crate::cli::Global;
use crate::cli::engine::EngineFlags;
use crate::container::{Creator, Launch};
use crate::failure::{OWN_FAILURE, for_client};
use crate::launcher::StartRequest;
use crate::policy::{Policy, values::Name};
use crate::{host, messages, planner, snapshot};
use anyhow::{Context, Result, ensure};
use client::protocol::{ServerFrame, VERSION};
use client::{Error, ErrorKind};
use rustix::rand::GetRandomFlags;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

/// Standard input is a socket to the client. This process exits once a child of its own serves that socket.
pub fn run(global: &Global) -> Result<u8> {
    let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    socket.peer_addr().context("standard input must be a Unix socket")?;
    // The client can fetch the warnings of the planner, too.
    messages::keep_transcript();
    start(global, &socket).or_else(|error| {
        let error =
            Some(error.downcast().unwrap_or_else(|error| for_client(host::explain_host_limit(error))));
        client::send_frame(&socket, &ServerFrame { error, ..ServerFrame::default() })?;
        Ok(OWN_FAILURE)
    })
}

fn start(global: &Global, socket: &UnixStream) -> Result<u8> {
    let StartRequest::<serde_json::Value> { version, policy, from } = client::receive_frame(socket)?;
    let mismatch = format!("this cloison speaks version {VERSION} of the protocol, not {version}");
    ensure!(version == VERSION, Error::new(ErrorKind::Incompatible, mismatch));
    let invalid = |error| Error::new(ErrorKind::InvalidRequest, format!("invalid policy: {error}"));
    let mut policy: Policy = serde_json::from_value(policy).map_err(invalid)?;
    let name = policy.name.get_or_insert(random_name()?).0.clone();
    let (options, root) = (global.sentry_options(), global.state_root());
    let (plan, review) = match from.map(Name) {
        Some(from) => {
            let snapshot = (snapshot::Store::open()?.get(&from)?, Some(&from));
            planner::plan_restore(&policy, None, snapshot, options, &root)?
        }
        None => planner::plan(&policy, None, options, &root)?,
    };
    let has_new_review = plan.restores_review();
    let outcome = Launch::named(&root, &name, plan).and_then(|(mut launch, mode)| {
        launch.creator = Some(Creator { socket: socket.try_clone()?.into(), owns_sandbox: !policy.detach });
        EngineFlags::default().launch(global, launch, &name, mode)
    });
    review.into_iter().filter(|_| has_new_review && outcome.is_err()).for_each(|review| review.abandon());
    outcome
}

fn random_name() -> Result<Name> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, GetRandomFlags::empty())?;
    Ok(Name(format!("sandbox-{:016x}", u64::from_ne_bytes(bytes))))
}
