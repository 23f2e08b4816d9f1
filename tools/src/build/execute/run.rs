//! `RUN`

use super::sandbox::Sandbox;
use super::tree::{self, BUFFER_SIZE};
use super::{Builder, Event, Files, Stages, copy};
use crate::build::plan::step::{Cache, Mount, MountKind, Run};
use crate::failure::{Failure, TIMED_OUT};
use crate::planner::trust;
use anyhow::{Context, Result};
use client::protocol::{Exit, ExitStatus, NewMount, ProcessSpec, Stream};
use client::{Bytes, Streams, Upload};
use sentry::archive::{Entry, Kind};
use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read};
use std::time::Duration;

/// The status of a build in which a command has failed, as Docker's.
const FAILED: u8 = 1;
/// How often the supervisor's messages are fetched.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// A longer line of output is split.
const MAX_LINE: u64 = 8192;
/// What a mount's one entry is called in its tar stream.
const TOP: &[u8] = b"mount";

fn caches(run: &Run) -> impl Iterator<Item = (&Mount, &Cache)> {
    run.mounts.iter().filter_map(|mount| {
        if let MountKind::Cache(cache) = &mount.kind { Some((mount, cache)) } else { None }
    })
}

/// As in BuildKit, a cache with another owner or mode is another cache.
fn key(Cache { id, mode, uid, gid, .. }: &Cache) -> String {
    format!("{mode:o} {uid} {gid} {id}")
}

impl Builder<'_> {
    fn mount(&self, sandbox: &Sandbox, mount: &Mount, stages: &Stages) -> Result<()> {
        let tmpfs_size = if let MountKind::Tmpfs { size } = mount.kind { Some(size) } else { None };
        let send = |write: &dyn Fn(&mut Upload) -> Result<()>| {
            let mut upload = sandbox
                .files()
                .mount(&mount.target, NewMount { read_only: mount.is_read_only, tmpfs_size })?;
            write(&mut upload)?;
            Ok(upload.finish().map(drop)?)
        };
        let send_entry = |entry: Entry, data: &[u8]| send(&|upload| tree::write_entry(&entry, data, upload));
        match &mount.kind {
            MountKind::Tmpfs { .. } => send_entry(tree::new_entry(TOP, Kind::Directory, 0o1777), b""),
            MountKind::Script(text) => {
                send_entry(tree::new_entry(TOP, Kind::Regular(text.len() as u64), 0o755), text.as_bytes())
            }
            MountKind::Bind { origin, source } => {
                let tree = self.tree(*origin, stages)?;
                let found = tree.get(&source.as_bytes()[1..])?;
                send(&|upload| tree.write(&found, TOP, upload))
            }
            MountKind::Cache(cache) => {
                if let Some(saved) =
                    self.store.open_cache_mount(&key(cache))?.filter(|_| self.settings.uses_cache)
                {
                    match send(&|upload| {
                        Ok(std::io::copy(&mut BufReader::with_capacity(BUFFER_SIZE, &saved), upload)
                            .map(drop)?)
                    }) {
                        Ok(()) => return Ok(()),
                        Err(error) => {
                            log::warn!("the cache {} starts empty: {}", cache.id, Failure::from(error))
                        }
                    }
                }
                send_entry(
                    Entry {
                        uid: cache.uid,
                        gid: cache.gid,
                        ..tree::new_entry(TOP, Kind::Directory, cache.mode)
                    },
                    b"",
                )
            }
        }
    }

    /// Of two builds that share a cache, the later one to finish leaves its copy.
    fn save_caches(&self, sandbox: &Sandbox, run: &Run) {
        for (mount, cache) in caches(run).filter(|(mount, _)| !mount.is_read_only) {
            let save = || {
                let tree = sandbox.files().archive(&mount.target, Bytes(TOP.into()), true)?;
                self.store.save_cache_mount(&key(cache), |file| self.copy_within_limit(tree, file))
            };
            save().unwrap_or_else(|error| {
                log::warn!("the cache {} is not saved: {}", cache.id, Failure::from(error))
            });
        }
    }

    fn relay(&self, output: impl Read) {
        let (mut output, mut line) = (BufReader::new(output), Vec::new());
        while (&mut output).take(MAX_LINE).read_until(b'\n', &mut line).is_ok_and(|count| count > 0) {
            // A progress bar redraws its line, and only its last state matters.
            let text = String::from_utf8_lossy(&line);
            (self.settings.report)(Event::Output(
                text.trim_end_matches(['\n', '\r']).rsplit('\r').next().unwrap_or_default(),
            ));
            line.clear();
        }
    }

    fn wait(&self, sandbox: &Sandbox, spec: ProcessSpec, streams: Streams) -> Result<Exit> {
        let (process, mut seen) = (sandbox.client.exec(spec, streams)?, 0);
        loop {
            let exit = process.wait_timeout(POLL_INTERVAL)?;
            // The sandbox may have ended.
            if let Ok(messages) = sandbox.client.messages(seen) {
                messages
                    .lines
                    .iter()
                    .for_each(|line| (self.settings.report)(Event::Output(&format!("cloison: {line}"))));
                seen = messages.count;
            }
            if let Some(exit) = exit {
                return Ok(exit);
            }
        }
    }

    fn spec(&self, run: &Run, has_secrets: bool) -> ProcessSpec {
        // These must stay as the sandbox has set them.
        let is_for_secrets = |entry: &&String| {
            let name = entry.split('=').next().unwrap_or_default();
            trust::VARIABLES.contains(&name)
                || self.settings.policy.secret.iter().any(|secret| secret.name == name)
        };
        let environment = run.environment.iter().filter(|entry| !has_secrets || !is_for_secrets(entry));
        let env = environment.chain(&self.proxies).map(Into::into).collect();
        ProcessSpec { env, cwd: Some((&run.directory).into()), ..ProcessSpec::new(&run.arguments) }
    }

    pub(super) fn run(&self, run: &Run, parent: &Files, stages: &Stages) -> Result<Files> {
        // In one order, so that two builds cannot wait for each other.
        let locked: BTreeSet<_> =
            caches(run).filter(|(_, cache)| cache.is_locked).map(|(_, cache)| key(cache)).collect();
        let _locks = locked.iter().map(|key| self.store.lock_cache_mount(key)).collect::<Result<Vec<_>>>()?;
        let policy = self.settings.policy_for(run.has_network);
        let has_secrets = !policy.secret.is_empty();
        let sandbox = Sandbox::in_image(self.settings, policy, parent, &run.user)?;
        let scanner =
            has_secrets.then(|| super::secret_leaks::SecretLeakScanner::of(&sandbox)).transpose()?;
        copy::make_directory(sandbox.files(), &run.directory)?;
        for mount in &run.mounts {
            self.mount(&sandbox, mount, stages).with_context(|| format!("cannot mount {}", mount.target))?;
        }
        let (mut streams, pipes) = Streams::pipes()?;
        streams.kinds = vec![Stream::Null, Stream::Descriptor, Stream::SameAs(1)];
        streams.fds = vec![streams.fds.swap_remove(1)];
        std::thread::scope(|scope| {
            scope.spawn(|| self.relay(pipes.stdout));
            let files = self.wait(&sandbox, self.spec(run, has_secrets), streams).and_then(|exit| {
                if exit.timed_out {
                    return Err(
                        Failure { status: TIMED_OUT, message: "it ran until --timeout".into() }.into()
                    );
                }
                // What the command has left running must change nothing more.
                let frozen = sandbox.client.freeze().map(|()| self.save_caches(&sandbox, run));
                let message = match exit.status {
                    ExitStatus::Exited(0) => {
                        return frozen
                            .map_err(Into::into)
                            .and_then(|()| self.commit(&sandbox, parent, scanner));
                    }
                    ExitStatus::Exited(status) => format!("it exited with status {status}"),
                    ExitStatus::Signaled { signal, .. } => format!("it was killed by signal {signal}"),
                };
                Err(Failure { status: FAILED, message }.into())
            });
            // Such processes also keep the output open.
            sandbox.end();
            files
        })
    }
}
